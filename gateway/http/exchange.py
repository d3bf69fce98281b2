"""A route, and one exchange of a request and its reply."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Generic, TypeVar

import orjson
from aiohttp import web
from pydantic import BaseModel

from gateway.config.settings import ServerSettings
from gateway.http.body import B, T, json_work, parse_json, read_body, validate
from gateway.http.body_memory import BodyMemory, Claim
from gateway.http.caller import ANONYMOUS, Caller
from gateway.http.errors import ApiError

log = logging.getLogger("slotpool")


class Access(Enum):
    OPEN = auto()
    READ = auto()  # needs the key, and answers during a drain
    WORK = auto()  # a drain refuses new ones, and waits for the rest
    ADMIN = auto()  # work that changes the server

    @property
    def works(self) -> bool:
        return self in (Access.WORK, Access.ADMIN)


class Exchange:
    def __init__(
        self, http: web.Request, settings: ServerSettings, id: str, memory: BodyMemory
    ) -> None:
        self.http, self.settings, self.id = http, settings, id
        self.claim = Claim(memory, ANONYMOUS.name)
        self.caller: Caller = ANONYMOUS
        self.data: Any = None  # the body, once it is read
        self._n_bytes = 0
        self.error: ApiError | None = None  # also one that ended a stream
        self._interruption: ApiError | None = None
        self._scopes: list[asyncio.Timeout] = []

    @property
    def n_computed(self) -> int:
        """The tokens that it has cost so far."""
        return 0

    @asynccontextmanager
    async def interruptible(self) -> AsyncIterator[None]:
        """A block in which `interrupt` raises its error, whatever the block is waiting for."""
        try:
            async with asyncio.timeout(None) as scope:
                self._scopes.append(scope)
                yield
        except TimeoutError as timeout:
            raise self._interruption or timeout from None
        finally:
            self._scopes.pop()

    def interrupt(self, error: ApiError) -> None:
        """End the innermost block now, and the next a second later: time to tell the client."""
        if not self._interruption:
            self._interruption, now = error, asyncio.get_running_loop().time()
            for seconds, scope in enumerate(reversed(self._scopes)):
                scope.reschedule(now + seconds)

    async def json(self) -> Any:
        if self.data is None:
            raw = await read_body(self.http, self.settings.client_timeout, self.claim)
            self._n_bytes = len(raw)
            self.data = await self.digest(lambda: parse_json(raw))
            self.claim.shrink(len(raw))
        return self.data

    async def body(self, model: type[B]) -> B:
        data = await self.json()
        return await self.digest(lambda: validate(model, data))

    async def digest(self, work: Callable[[], T]) -> T:
        """Do work that grows with the body."""
        return await json_work(self.caller.name, self._n_bytes, work)

    def explain(self, cause: Exception) -> ApiError:
        """Return the error that the client gets for an exception."""
        error = self.as_api_error(cause)
        error.request_id = self.id
        return error

    def as_api_error(self, error: Exception) -> ApiError:
        if isinstance(error, ApiError):
            return error
        if isinstance(error, web.HTTPException):
            return ApiError(error.status, error.reason)
        log.error("a request failed unexpectedly", exc_info=error)
        return ApiError(500, "an unexpected error; the server's log has its traceback")

    def close(self) -> None:
        """Let go of what it holds. Called for every route."""

    def end(self, route: str, outcome: str) -> dict[str, Any]:
        """Called once for a route that works. Returns further fields for its line in the log."""
        return {}


E = TypeVar("E", bound=Exchange)


@dataclass(frozen=True, slots=True)
class Route(Generic[E]):
    method: str
    paths: tuple[str, ...]  # the first names it in logs and metrics
    handler: Callable[[E], Awaitable[web.StreamResponse]]  # its docstring is its summary
    bodies: tuple[type[BaseModel], ...] = ()  # all read from the one JSON object
    access: Access = Access.WORK
    error_shape: Callable[[ApiError], Any] = ApiError.as_openai


def reply(content: Any, status: int = 200) -> web.Response:
    body = orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)
    return web.Response(body=body, status=status, content_type="application/json", charset="utf-8")
