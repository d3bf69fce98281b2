"""Streams server-sent events: one write for each worker step, and keep-alives in between."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import orjson
from aiohttp import HttpVersion11, web

from gateway.http.replay import ReplayBuffer

T = TypeVar("T")

_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}
KEEP_ALIVE = b": keep-alive\n\n"
_SHORTEST_WAIT = 0.1
# A request's response, if it was opened for keep-alives before the first event.
EARLY_STREAM = web.RequestKey("stream", web.StreamResponse)
# Where a resumable request's events go, in place of its connection. That includes its keep-alives,
# because a client resumes from the number of bytes that it has received.
REPLAY_BUFFER = web.RequestKey("replay_buffer", ReplayBuffer)


def make_response() -> web.StreamResponse:
    return web.StreamResponse(headers=_HEADERS)


def event(data: Any, name: str = "") -> bytes:
    """Encode a value as one event of JSON, with an optional event name."""
    line = b"data: %b\n\n" % orjson.dumps(data)
    return b"event: %b\n%b" % (name.encode(), line) if name else line


async def keep_alive_until(done: asyncio.Event, http: web.Request, interval: float) -> None:
    """Send keep-alives until `done` is set, for a request whose `EventStream` cannot yet begin."""
    while not done.is_set():
        try:
            async with asyncio.timeout(max(interval, _SHORTEST_WAIT)):
                await done.wait()
        except TimeoutError:
            if REPLAY_BUFFER in http:
                http[REPLAY_BUFFER].append(KEEP_ALIVE)
                continue
            if EARLY_STREAM not in http:
                http[EARLY_STREAM] = make_response()
                await http[EARLY_STREAM].prepare(http)
            await http[EARLY_STREAM].write(KEEP_ALIVE)


class Mailbox(Protocol[T]):
    """The source of an `EventStream`. It collects output until the stream takes it."""

    on_output: Callable[[], object] | None  # called in place of waking the reader

    @property
    def finished(self) -> bool: ...

    @property
    def is_ending(self) -> bool:
        """Whether what comes next must go through `read`, since it may end the stream."""

    async def read(self) -> list[T]:
        """Wait for output or a `wake`, and then take all that there is."""

    def take(self) -> list[T]:
        """Take all output that there is, without waiting."""

    def wake(self) -> None:
        """Make `read` return."""


class EventStream(Generic[T]):
    """Writes a mailbox's output to a client, and drops a client that has stopped reading.

    The status line waits for the first output or keep-alive, so an early error is an HTTP status.

    Waking the handler for a token costs more than rendering it. So while the client keeps up,
    tokens go straight to its socket, and one slow timer does all the timing.

    If the request has a `REPLAY_BUFFER`, all output goes there, and the connection is left alone.
    """

    def __init__(
        self,
        http: web.Request,
        mailbox: Mailbox[T],
        render: Callable[[list[T]], bytes],
        ping_interval: float,
        client_timeout: float,
        keep_alive: Callable[[], bytes] = lambda: KEEP_ALIVE,
    ) -> None:
        self._http = http
        self._protocol = http.protocol
        self._mailbox = mailbox
        self._render = render
        self._ping_interval = ping_interval
        self._client_timeout = client_timeout
        self._keep_alive = keep_alive
        self._loop = asyncio.get_running_loop()
        self._buffer = http.get(REPLAY_BUFFER)
        self.response = http[EARLY_STREAM] if EARLY_STREAM in http else make_response()
        self.has_begun = False
        self._written_at = time.monotonic()
        self._error: Exception | None = None
        self._period = min(ping_interval, client_timeout) if ping_interval > 0 else client_timeout
        self._timer = self._loop.call_later(max(self._period, _SHORTEST_WAIT), self._tick)

    async def follow(self, opening: Callable[[], bytes]) -> None:
        """Write the opening, and then the mailbox's output until it is finished."""
        while not self._mailbox.finished:
            outputs = await self._mailbox.read()
            if self._error:
                raise self._error
            head = b"" if self.has_begun else opening()
            await self.write(head + self._render(outputs))

    async def write(self, data: bytes) -> None:
        """Write events. With no data, send a keep-alive if one is due."""
        if not self.has_begun:
            self.has_begun = True
            await self._begin()
        if not data and not self._ping_is_due():
            return
        self._written_at = time.monotonic()
        if self._buffer:
            self._buffer.append(data or self._keep_alive())
        else:
            await self.response.write(data or self._keep_alive())
            await self._http.writer.drain()

    def close(self) -> None:
        self._timer.cancel()
        self._mailbox.on_output = None

    async def _begin(self) -> None:
        if self._buffer:
            append = self._buffer.append
            self._mailbox.on_output = partial(self._loop.call_soon, self._record_directly, append)
            return
        await self.response.prepare(self._http)
        if self._http.version == HttpVersion11:  # so aiohttp has announced chunks
            self._mailbox.on_output = partial(self._loop.call_soon, self._write_directly)

    def _record_directly(self, append: Callable[[bytes], None]) -> None:
        """Append new output to the replay buffer, or else wake the handler to do it."""
        mailbox = self._mailbox
        if mailbox.is_ending:
            mailbox.wake()
            return
        try:
            if data := self._render(mailbox.take()):
                self._written_at = time.monotonic()
                append(data)
        except Exception as error:
            self._error = error
            mailbox.wake()

    def _write_directly(self) -> None:
        """Write new output to the socket as one HTTP chunk, or else wake the handler to do it."""
        mailbox = self._mailbox
        transport = self._protocol.transport
        if mailbox.is_ending or self._protocol.writing_paused or not transport:
            mailbox.wake()
            return
        try:
            if data := self._render(mailbox.take()):
                self._written_at = time.monotonic()
                transport.write(b"%x\r\n%b\r\n" % (len(data), data))
        except Exception as error:
            self._error = ConnectionResetError() if transport.is_closing() else error
            mailbox.wake()

    def _ping_is_due(self) -> bool:
        return 0 < self._ping_interval <= time.monotonic() - self._written_at

    def _tick(self) -> None:
        """Drop a client that has not read for too long, or wake the handler for a keep-alive."""
        silent = time.monotonic() - self._written_at
        wait = self._period - silent % self._period
        self._timer = self._loop.call_later(max(wait, _SHORTEST_WAIT), self._tick)
        is_stalled = self._protocol.writing_paused and not self._buffer
        if is_stalled and silent > self._client_timeout:
            if transport := self._protocol.transport:
                transport.abort()
        elif self._ping_is_due():
            self._mailbox.wake()
