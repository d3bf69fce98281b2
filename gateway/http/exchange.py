"""The declaration of a route, and the per-request object that its handler gets."""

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
from gateway.http.body import B, T, parse_json, read_body, run_json_work, validate
from gateway.http.body_memory import BodyMemory, Claim
from gateway.http.caller import ANONYMOUS, Caller
from gateway.http.errors import ApiError, without_tracebacks
from gateway.http.request_log import RequestRecord, find_trace_headers, log_request

log = logging.getLogger("slotpool")


class Access(Enum):
    """Who may call a route, and how a drain at shutdown treats it."""

    OPEN = auto()  # needs no key
    READ = auto()  # needs the key, and answers during a drain
    WORK = auto()  # needs the key; a drain refuses new requests, and waits for the rest
    ADMIN = auto()  # like WORK, but it changes the server, and so may need the admin key

    @property
    def is_work(self) -> bool:
        """Whether a request counts towards quotas, and a drain waits for it."""
        return self in (Access.WORK, Access.ADMIN)


class Exchange:
    """One HTTP request while it is served: its caller, its body and its error."""

    def __init__(
        self, http: web.Request, settings: ServerSettings, id: str, memory: BodyMemory
    ) -> None:
        self.http = http
        self.settings = settings
        self.id = id
        self.record = RequestRecord(id, http.method, trace_headers=find_trace_headers(http.headers))
        http.content.on_eof(self.record.mark_received)
        self.claim = Claim(memory, ANONYMOUS.name)
        self.caller: Caller = ANONYMOUS
        self.data: Any = None  # the body, once it is read
        self.n_body_bytes = 0
        self.error: ApiError | None = None  # one that ended a stream after its status was sent
        self._interruption: ApiError | None = None
        self._scopes: list[asyncio.Timeout] = []

    @property
    def n_computed(self) -> int:
        """The tokens that the request has cost so far, for its caller's quota."""
        return 0

    @asynccontextmanager
    async def interruptible(self) -> AsyncIterator[None]:
        """Open a block in which `interrupt` raises its error, whatever the block awaits."""
        try:
            async with asyncio.timeout(None) as scope:
                self._scopes.append(scope)
                yield
        except TimeoutError as timeout:
            raise self._interruption or timeout from None
        finally:
            self._scopes.pop()

    def interrupt(self, error: ApiError) -> None:
        """Raise an error in the innermost `interruptible` block now.

        Each outer block ends a second after the one inside it, which leaves time to tell the
        client.
        """
        if not self._interruption:
            self._interruption = error
            now = asyncio.get_running_loop().time()
            for seconds, scope in enumerate(reversed(self._scopes)):
                scope.reschedule(now + seconds)

    async def json(self) -> Any:
        """Return the parsed body, reading it on the first call."""
        if self.data is None:
            raw = await read_body(self.http, self.settings.client_timeout, self.claim)
            self.n_body_bytes = len(raw)
            self.data = await self.run_body_work(lambda: parse_json(raw))
            self.claim.shrink(len(raw))
        return self.data

    async def body(self, model: type[B]) -> B:
        """Return the body, validated against a pydantic model."""
        data = await self.json()
        return await self.run_body_work(lambda: validate(model, data))

    async def run_body_work(self, work: Callable[[], T]) -> T:
        """Run work whose cost grows with the body: in a thread, if the body is large."""
        return await run_json_work(self.caller.name, self.n_body_bytes, work)

    def error_for_client(self, cause: Exception) -> ApiError:
        """Return the error that the client gets for an exception, with the request's id."""
        error = self.as_api_error(cause)
        without_tracebacks(cause)
        error.request_id = self.id
        self.record.keep_error(error)
        return error

    def as_api_error(self, error: Exception) -> ApiError:
        """Map an exception to an ApiError. An unexpected one is logged, and becomes a 500."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, web.HTTPException):
            return ApiError(error.status, error.reason)
        log.error("a request failed unexpectedly", exc_info=error)
        return ApiError(500, "an unexpected error; the server's log has its traceback")

    def close(self) -> None:
        """Release what the request holds. It is called at the end of every request."""

    def end(self) -> None:
        """Log a WORK or ADMIN request that has ended."""
        log_request(self.record.fields(self.caller.name))


E = TypeVar("E", bound=Exchange)


@dataclass(frozen=True, slots=True)
class Route(Generic[E]):
    """One endpoint: its method, paths, handler and access, and its bodies for /openapi.json."""

    method: str
    paths: tuple[str, ...]  # the first names it in logs and metrics
    handler: Callable[[E], Awaitable[web.StreamResponse]]  # its docstring is its summary
    bodies: tuple[type[BaseModel], ...] = ()  # all read from the one JSON object
    access: Access = Access.WORK
    error_shape: Callable[[ApiError], Any] = ApiError.as_openai


def reply(content: Any, status: int = 200) -> web.Response:
    """Return a JSON response."""
    body = orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)
    return web.Response(body=body, status=status, content_type="application/json", charset="utf-8")
