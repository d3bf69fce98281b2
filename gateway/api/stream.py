"""Server-sent events: one write for each step, and keep-alives in between."""

import asyncio
import time
from typing import Any

import orjson
from aiohttp import web

from gateway.pool.request import Request

_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}
_KEEP_ALIVE = b": keep-alive\n\n"
_TICK_SECONDS = 1.0


def event(data: Any, name: str = "") -> bytes:
    line = b"data: %b\n\n" % orjson.dumps(data)
    return b"event: %b\n%b" % (name.encode(), line) if name else line


class EventStream:
    """The status line waits for the first result or keep-alive, so an early error is a status.

    One slow timer does all the timing, which keeps timers off the path of each token.
    """

    def __init__(
        self, http: web.Request, request: Request, ping_interval: float, patience: float
    ) -> None:
        self._http, self._request = http, request
        self._ping_interval, self._patience = ping_interval, patience
        self.response = web.StreamResponse(headers=_HEADERS)
        self._written_at = time.monotonic()
        self._writing = False
        self._tick_seconds = (
            min(ping_interval, _TICK_SECONDS) if ping_interval > 0 else _TICK_SECONDS
        )
        self._timer = asyncio.get_running_loop().call_later(self._tick_seconds, self._tick)

    async def write(self, data: bytes) -> None:
        """With no data, send a keep-alive if one is due."""
        if not self.response.prepared:
            await self.response.prepare(self._http)
        if data or self._ping_is_due():
            self._writing, self._written_at = True, time.monotonic()
            await self.response.write(data or _KEEP_ALIVE)
            self._writing = False

    def close(self) -> None:
        self._timer.cancel()

    def _ping_is_due(self) -> bool:
        return 0 < self._ping_interval <= time.monotonic() - self._written_at

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._tick_seconds, self._tick)
        stuck = self._writing and time.monotonic() - self._written_at > self._patience
        if stuck and self._http.transport:
            self._http.transport.abort()
        elif self._ping_is_due():
            self._request.wake()
