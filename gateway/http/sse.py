"""Server-sent events: one write for each step, and keep-alives in between."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import orjson
from aiohttp import HttpVersion11, web

T = TypeVar("T")

_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}
KEEP_ALIVE = b": keep-alive\n\n"
_SHORTEST_WAIT = 0.1
BEGUN = web.RequestKey("stream", web.StreamResponse)  # one that has had keep-alives, and no event


def event(data: Any, name: str = "") -> bytes:
    line = b"data: %b\n\n" % orjson.dumps(data)
    return b"event: %b\n%b" % (name.encode(), line) if name else line


async def keep_alive_until(done: asyncio.Event, http: web.Request, interval: float) -> None:
    """For a stream that cannot yet be opened."""
    while not done.is_set():
        try:
            async with asyncio.timeout(max(interval, _SHORTEST_WAIT)):
                await done.wait()
        except TimeoutError:
            if BEGUN not in http:
                http[BEGUN] = web.StreamResponse(headers=_HEADERS)
                await http[BEGUN].prepare(http)
            await http[BEGUN].write(KEEP_ALIVE)


class Mailbox(Protocol[T]):
    """Where a stream's news gathers."""

    on_news: Callable[[], object] | None  # called in place of waking the reader

    @property
    def finished(self) -> bool: ...

    @property
    def ending(self) -> bool:
        """Whether the reader itself must see what comes next."""

    async def read(self) -> list[T]: ...

    def take(self) -> list[T]: ...

    def wake(self) -> None: ...


class EventStream(Generic[T]):
    """The status line waits for the first result or keep-alive, so an early error is a status.

    Waking the handler for a token costs more than rendering it. So while the client keeps up,
    tokens go straight to its socket, and one slow timer does all the timing.
    """

    def __init__(
        self,
        http: web.Request,
        mailbox: Mailbox[T],
        render: Callable[[list[T]], bytes],
        ping_interval: float,
        patience: float,
        keep_alive: Callable[[], bytes] = lambda: KEEP_ALIVE,
    ) -> None:
        self._http, self._protocol, self._mailbox, self._render = (
            http,
            http.protocol,
            mailbox,
            render,
        )
        self._ping_interval, self._patience = ping_interval, patience
        self._keep_alive = keep_alive
        self._loop = asyncio.get_running_loop()
        self.response = http[BEGUN] if BEGUN in http else web.StreamResponse(headers=_HEADERS)
        self.has_begun = False
        self._written_at = time.monotonic()
        self._fault: Exception | None = None
        self._period = min(ping_interval, patience) if ping_interval > 0 else patience
        self._timer = self._loop.call_later(max(self._period, _SHORTEST_WAIT), self._tick)

    async def follow(self, opening: Callable[[], bytes]) -> None:
        """Until the mailbox is finished."""
        while not self._mailbox.finished:
            news = await self._mailbox.read()
            if self._fault:
                raise self._fault
            await self.write((b"" if self.has_begun else opening()) + self._render(news))

    async def write(self, data: bytes) -> None:
        """With no data, send a keep-alive if one is due."""
        if not self.has_begun:
            self.has_begun = True
            await self.response.prepare(self._http)
            if self._http.version == HttpVersion11:  # so aiohttp has announced chunks
                self._mailbox.on_news = partial(self._loop.call_soon, self._write_directly)
        if data or self._ping_is_due():
            self._written_at = time.monotonic()
            await self.response.write(data or self._keep_alive())
            await self._http.writer.drain()

    def close(self) -> None:
        self._timer.cancel()
        self._mailbox.on_news = None

    def _write_directly(self) -> None:
        mailbox, protocol = self._mailbox, self._protocol
        transport = protocol.transport
        if mailbox.ending or protocol.writing_paused or not transport:
            mailbox.wake()
            return
        try:
            if data := self._render(mailbox.take()):
                self._written_at = time.monotonic()
                transport.write(b"%x\r\n%b\r\n" % (len(data), data))
        except Exception as fault:
            self._fault = ConnectionResetError() if transport.is_closing() else fault
            mailbox.wake()

    def _ping_is_due(self) -> bool:
        return 0 < self._ping_interval <= time.monotonic() - self._written_at

    def _tick(self) -> None:
        silent = time.monotonic() - self._written_at
        wait = self._period - silent % self._period
        self._timer = self._loop.call_later(max(wait, _SHORTEST_WAIT), self._tick)
        if self._protocol.writing_paused and silent > self._patience:
            if transport := self._protocol.transport:
                transport.abort()
        elif self._ping_is_due():
            self._mailbox.wake()
