"""The background responses of one node: those that it holds, and those that it takes over."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import NamedTuple

from sqlalchemy import Connection

from gateway.http.errors import ApiError, without_tracebacks
from gateway.routes.call import Service
from gateway.routes.openai.responses.held import HeldResponse, HoldLost, is_temporary
from gateway.routes.openai.responses.resuming import resume_response
from gateway.routes.openai.responses.step_writer import StepWriter
from gateway.store import background
from gateway.store.background import Hold, Orphan
from gateway.store.errors import StoreError
from protocol.model import Purpose

log = logging.getLogger("slotpool")

POLL_SECONDS = 1.0
MAX_CRASHES = 4  # of the nodes that held a response, with no token of it in between
_SUSPECT_CRASHES = 2  # a node takes one such response at a time, so that it harms no other
_RETRY_SECONDS = 5.0  # for which a node leaves a response to the others, after an error
_SETBACK_SECONDS = 3600  # for which it remembers that error
_ORPHAN_SECONDS = 86400  # for which a response waits for a node with its model and its key
_CLAIMS_A_POLL = 64

Work = Callable[[HeldResponse], Awaitable[None]]


class _Running(NamedTuple):
    held: HeldResponse
    task: asyncio.Task[None]
    is_suspect: bool


class _Setback(NamedTuple):
    """An error that this node had with a response."""

    retry_at: float
    is_temporary: bool


class BackgroundNode:
    """Runs a task for each response that this node holds, and tells its readers of new steps.

    A task that ends early writes nothing. The next poll finds its hold unused, and releases it.
    """

    def __init__(self, service: Service) -> None:
        self._service = service
        self._store = service.store
        self._writer = StepWriter(service.store)
        self._running: dict[str, _Running] = {}
        self._readers: dict[str, set[asyncio.Event]] = {}
        self._setbacks: dict[str, _Setback] = {}

    def find_held(self, id: str) -> HeldResponse | None:
        return self._running[id].held if id in self._running else None

    @contextmanager
    def watch(self, id: str, changed: asyncio.Event) -> Iterator[None]:
        """Have an event set whenever this node stores a step of a response, or stops it."""
        readers = self._readers.setdefault(id, set())
        readers.add(changed)
        try:
            yield
        finally:
            readers.remove(changed)
            if not readers:
                del self._readers[id]

    def start(self, hold: Hold, work: Work, *, is_suspect: bool = False) -> asyncio.Task[None]:
        held = HeldResponse(self._store, self._writer, hold, partial(self._wake_readers, hold.id))
        task = asyncio.create_task(self._attend(held, work))
        task.add_done_callback(lambda _: self._forget(hold.id))
        self._running[hold.id] = _Running(held, task, is_suspect)
        return task

    def stop_ended(self, id: str) -> None:
        """Stop generating a response that was cancelled or deleted."""
        if running := self._running.get(id):
            running.held.has_ended = True
            running.task.cancel()
        self._wake_readers(id)

    async def run(self) -> None:
        """Write and poll until cancelled, and then leave the responses to the next node."""
        try:
            async with asyncio.TaskGroup() as loops:
                loops.create_task(self._writer.run())
                loops.create_task(self._poll_for_ever())
        finally:
            await self._hand_over()

    async def _hand_over(self) -> None:
        def release_all(connection: Connection) -> None:
            background.release(connection, background.find_holds(connection, self._store.node_id))

        tasks = [running.task for running in self._running.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if tasks or self._setbacks:
            with suppress(StoreError):
                await self._store.write(release_all)

    async def _attend(self, held: HeldResponse, work: Work) -> None:
        with self._service.node_lease.held(), suppress(HoldLost):
            try:
                await work(held)
            except HoldLost:
                raise
            except ApiError as error:
                await self._handle_error(held, without_tracebacks(error))
            except Exception:
                log.exception("the background response %s failed unexpectedly", held.hold.id)
                problem = "an unexpected error; the server's log has its traceback"
                await self._handle_error(held, ApiError(500, problem))

    async def _handle_error(self, held: HeldResponse, error: ApiError) -> None:
        """Leave a response to the other nodes for a while. Fail it at a second lasting error."""
        id = held.hold.id
        if held.has_ended:
            return
        earlier = self._setbacks.get(id)
        if earlier and not earlier.is_temporary and not is_temporary(error):
            await held.fail(error)
            return
        log.info("the background response %s will be tried again (status %d)", id, error.status)
        self._setbacks[id] = _Setback(time.monotonic() + _RETRY_SECONDS, is_temporary(error))

    def _forget(self, id: str) -> None:
        del self._running[id]
        self._wake_readers(id)

    def _wake_readers(self, id: str) -> None:
        for changed in self._readers.get(id, ()):
            changed.set()

    async def _poll_for_ever(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if self._store.exists:
                with suppress(StoreError):
                    await self._poll()

    async def _poll(self) -> None:
        """Stop what this node has lost, release what it has stopped, and claim what it can."""
        # Only a response that was stored before the query can be missed by it.
        stored = [running for running in self._running.values() if running.held.recent]

        def look(connection: Connection) -> tuple[dict[str, int], list[Hold], list[Orphan]]:
            epochs = background.read_epochs(connection, [each.held.hold.id for each in stored])
            holds = background.find_holds(connection, self._store.node_id)
            return epochs, holds, background.find_orphans(connection)

        epochs, holds, orphans = await self._store.read(look)
        for held, task, _ in stored:
            if held.is_finishing:  # its own write may have ended it, and tells it if not
                continue
            if held.hold.id not in epochs:
                held.has_ended = True
            if epochs.get(held.hold.id) != held.hold.epoch:
                task.cancel()
        oldest = time.monotonic() - _SETBACK_SECONDS
        self._setbacks = {id: each for id, each in self._setbacks.items() if each.retry_at > oldest}
        if unused := [hold for hold in holds if hold.id not in self._running]:
            await self._store.write(partial(background.release, holds=unused))
        n_claimed = 0
        for orphan in orphans:
            work = self._plan(orphan)
            if work and await self._claim(orphan, work):
                n_claimed += 1
            if n_claimed == _CLAIMS_A_POLL:
                break

    async def _claim(self, orphan: Orphan, work: Work) -> bool:
        claim = partial(background.claim, orphan=orphan, node_id=self._store.node_id)
        is_claimed = await self._store.write(claim)
        if is_claimed:
            log.info("taking over the background response %s", orphan.id)
            self.start(orphan.hold, work, is_suspect=orphan.n_crashes >= _SUSPECT_CRASHES)
        return is_claimed

    def _plan(self, orphan: Orphan) -> Work | None:
        """Return what this node would do with a response, or None to leave it for now."""
        service = self._service
        setback = self._setbacks.get(orphan.id)
        is_deferred = setback is not None and setback.retry_at > time.monotonic()
        if service.draining or is_deferred or orphan.id in self._running:
            return None
        if orphan.n_crashes >= MAX_CRASHES:
            return _failing(f"a server died {MAX_CRASHES} times while it held this response")
        if orphan.n_crashes >= _SUSPECT_CRASHES and self._has_suspect():
            return None

        caller = service.keyring.find_owner(orphan.owner)
        served = None
        if caller:
            with suppress(ApiError):
                served = service.catalog.find(caller, orphan.model, Purpose.COMPLETION)
        # A server with one model answers to any name.
        if not (caller and served and served.name == orphan.model):
            is_overdue = orphan.created_at < time.time() - _ORPHAN_SECONDS
            if is_overdue and service.catalog.models:
                return _failing("no server has this response's model and its key any more")
            return None
        if served.pool.load_queue.is_open and not served.pool.ready:
            return None
        if served.is_unloaded and not service.autoloads:
            return None
        return partial(resume_response, service, caller=caller, model=served.name)

    def _has_suspect(self) -> bool:
        running = self._running.values()
        return any(each.is_suspect and not each.held.has_progressed for each in running)


def _failing(problem: str) -> Work:
    return lambda held: held.fail(ApiError(500, problem))


@cache
def node_of(service: Service) -> BackgroundNode:
    """Return the one `BackgroundNode` of a server."""
    return BackgroundNode(service)
