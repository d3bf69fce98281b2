"""`Store`, through which the event loop uses the database without ever waiting for it."""

import asyncio
import logging
import os
import secrets
import sqlite3
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from enum import Enum, auto
from pathlib import Path
from typing import TypeVar

from alembic.util import CommandError
from sqlalchemy import Connection, Engine
from sqlalchemy.exc import DatabaseError, IntegrityError, InterfaceError

from gateway.store import engine
from gateway.store.errors import StoreOff, StoreUnavailable

log = logging.getLogger("slotpool")

T = TypeVar("T")

OFF = "off"
_RETRY_SECONDS = 1.0  # for which calls fail at once, after one has found no database
_PURGE_TRIES = 3
_SHARE_BEFORE_COMMIT = 0.8  # of a client's wait; the rest is left for the commit
_LOG_SECONDS = 60  # between two lines for one cause


class _State(Enum):
    """How the last call went."""

    WORKING = auto()
    FAILING = auto()  # the database answered with an error
    UNREACHABLE = auto()  # it did not answer


class _FailureLog:
    """Logs a cause once a minute. On a full disk, failed writes and good reads take turns."""

    def __init__(self) -> None:
        self._cause = ""
        self._logged_at = 0.0
        self._says_unavailable = False  # whether its last line does

    def note_failure(self, cause: str) -> None:
        now = time.monotonic()
        is_recent = now - self._logged_at < _LOG_SECONDS
        if cause == self._cause and (self._says_unavailable or is_recent):
            return
        log.error("the store is unavailable: %s", cause)
        self._cause = cause
        self._logged_at = now
        self._says_unavailable = True

    def note_success(self) -> None:
        if self._says_unavailable:
            log.info("the store answers again")
            self._says_unavailable = False


class Store:
    """The database of one server. It connects, and makes its file, at the first use.

    Each call runs a function on a connection, as one transaction, in a thread. A call raises
    StoreError if the database cannot be used, and passes on what the function itself raises.
    """

    def __init__(self, location: str) -> None:
        """`location` is a path, a PostgreSQL URL, "off", or empty for the default file."""
        self.node_id = secrets.token_hex(8)  # of this process, among those that share the store
        self._location = _resolve(location)
        self.is_enabled = self._location != OFF
        self._is_sqlite = not engine.is_postgres_url(location)
        self._engine: Engine | None = None
        self._opening = threading.Lock()
        self._threads = ThreadPoolExecutor(engine.N_CONNECTIONS - 1, "store")
        # SQLite takes one writer at a time, and its own waiting is slow.
        self._writers = ThreadPoolExecutor(1, "store") if self._is_sqlite else self._threads
        self._retry_at = 0.0
        self._state = _State.WORKING
        self._log = _FailureLog()

    @property
    def seems_up(self) -> bool:
        """Whether it is on, and the last call did not wait for the database in vain."""
        return self.is_enabled and self._state is not _State.UNREACHABLE

    @property
    def exists(self) -> bool:
        """Whether there may be anything in it. A timer asks this, so as not to make the file."""
        if not self.is_enabled:
            return False
        if self._engine or not self._is_sqlite:
            return True
        return os.path.exists(self._location)  # noqa: PTH110 (pathlib raises in a closed folder)

    async def check(self) -> None:
        """Raise StoreError if the store cannot be used. One that has just worked is not asked."""
        if self._engine is None or self._state is not _State.WORKING:
            await self.read(lambda _: None)

    async def read(self, query: Callable[[Connection], T]) -> T:
        return await self._run(self._threads, lambda: self._transact(query, writes=False))

    async def write(self, change: Callable[[Connection], T]) -> T:
        """Run a change. One that has begun goes on even if its caller is cancelled."""
        return await self._run(self._writers, lambda: self._transact(change, writes=True))

    async def write_in_time(
        self, change: Callable[[Connection], T], seconds: float = engine.TIMEOUT_SECONDS
    ) -> T:
        """Run a change that a client waits for, and roll it back if it is late.

        The client is told of a failure after `seconds`, and may then send the change again.
        """
        deadline = time.monotonic() + seconds * _SHARE_BEFORE_COMMIT

        def change_in_time(connection: Connection) -> T:
            result = change(connection)
            if time.monotonic() > deadline:
                raise StoreUnavailable("it took too long")
            return result

        return await self.write(change_in_time)

    async def erase(self, change: Callable[[Connection], T]) -> T:
        """Run a change that deletes, and return once no file of SQLite's holds the deleted data."""
        result = await self.write(change)
        for _ in range(_PURGE_TRIES):
            if await self._run(self._writers, lambda: engine.purge_deleted(self._open())):
                return result
        raise StoreUnavailable("it was deleted, but another process keeps it in the store's log")

    async def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._writers.shutdown(wait=False, cancel_futures=True)
        if self._engine:
            await asyncio.to_thread(self._engine.dispose)

    async def _run(self, threads: ThreadPoolExecutor, work: Callable[[], T]) -> T:
        if not self.is_enabled:
            raise StoreOff
        if time.monotonic() < self._retry_at:
            raise StoreUnavailable("the database cannot be reached")
        try:
            async with asyncio.timeout(engine.TIMEOUT_SECONDS):
                result = await asyncio.wrap_future(threads.submit(work))
        except IntegrityError:
            raise
        except (DatabaseError, InterfaceError, CommandError, sqlite3.Error, OSError) as error:
            raise self._describe_failure(error) from None
        if self._state is not _State.WORKING:
            self._state = _State.WORKING
            self._log.note_success()
        return result

    def _transact(self, work: Callable[[Connection], T], *, writes: bool) -> T:
        with self._open().connect() as connection:
            connection.execution_options(writes=writes)
            with connection.begin():
                return work(connection)

    def _open(self) -> Engine:
        with self._opening:
            if self._engine is None:
                self._engine = engine.open_engine(self._location)
            return self._engine

    def _describe_failure(self, error: Exception) -> StoreUnavailable:
        """Note a failure, and return the error for clients."""
        cause = str(getattr(error, "orig", error)).partition("\n")[0] or "it took too long"
        if isinstance(error, CommandError):
            cause = f"a later release of slotpool has changed its tables ({cause})"
        self._log.note_failure(cause)
        self._state = _State.FAILING
        if "disk is full" in cause or "No space" in cause:
            return StoreUnavailable("its disk is full")
        if isinstance(error, TimeoutError) or "connection" in cause:
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            self._state = _State.UNREACHABLE
        return StoreUnavailable("the server's log says why")


def _resolve(location: str) -> str:
    """Return the value of --store with its default, and with ~ expanded."""
    if location == OFF or engine.is_postgres_url(location):
        return location
    try:
        return str(Path(location).expanduser().absolute() if location else engine.default_path())
    except RuntimeError:  # as for a container's user who has no name
        log.warning("the store is off, as its home folder is unknown; give --store a whole path")
        return OFF
