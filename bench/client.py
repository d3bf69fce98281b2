"""An HTTP client that costs almost nothing, as it shares its cores with the servers.

While a reply flows, it only notes what came and when. Parsing waits for the end.
"""

import asyncio
import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, cast
from urllib.parse import urlsplit

import orjson

from bench.processes import Running

CHAT = "/v1/chat/completions"
COMPLETION = "/completion"
KEYS = ("first", "second", "third", "fourth")  # for the rows whose servers ask for one
_POLL_SECONDS = 0.02

Json = dict[str, Any]


class BadReply(Exception):
    """A contender did not do the work, so its time would mean nothing."""


@dataclass(frozen=True)
class Reply:
    sent: float
    events: list[tuple[float, Json]]  # with their times; a reply that is not streamed has one

    @property
    def seconds(self) -> float:
        return self.events[-1][0] - self.sent

    @property
    def token_times(self) -> list[float]:
        return [when for when, event in self.events if _text_of(event) or event.get("tokens")]

    @property
    def first_token_seconds(self) -> float:
        return (self.token_times or [self.events[-1][0]])[0] - self.sent

    @property
    def text(self) -> str:
        return "".join(_text_of(event) for _, event in self.events)

    def timing(self, name: str) -> int:
        timings = next(e["timings"] for _, e in reversed(self.events) if "timings" in e)
        return int(timings.get(name, 0))


def total(replies: Sequence[Reply], timing: str) -> int:
    return sum(reply.timing(timing) for reply in replies)


def _text_of(event: Json) -> str:
    part = event["choices"][0]["delta"] if event.get("choices") else event
    return str(part.get("content") or part.get("reasoning_content") or "")


class Call(asyncio.Protocol):
    """One request, on a connection of its own."""

    def __init__(self, request: bytes) -> None:
        self._request = request
        self._times: list[float] = []
        self._reads: list[bytes] = []
        self._closed = asyncio.Event()
        self.n_events = self.n_bytes = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._sent = time.perf_counter()
        self._transport.write(self._request)

    def data_received(self, data: bytes) -> None:
        self._times.append(time.perf_counter())
        self._reads.append(data)
        self.n_events += data.count(b"data: ")
        self.n_bytes += len(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._closed.set()

    async def flowing(self, n_events: int) -> None:
        """Wait until so many events have come."""
        while self.n_events < n_events:
            if self._closed.is_set():
                raise BadReply(f"a stream ended too early: {b''.join(self._reads)[-500:]!r}")
            await asyncio.sleep(_POLL_SECONDS)

    def hang_up(self) -> None:
        self._transport.abort()

    async def reply(self) -> Reply:
        await self._closed.wait()
        raw = b"".join(self._reads)
        head, _, body = raw.partition(b"\r\n\r\n")
        if not head.startswith(b"HTTP/1.1 200"):
            raise BadReply(f"a request failed: {raw[:1000]!r}")
        if b"text/event-stream" not in head:
            return Reply(self._sent, [(self._times[-1], orjson.loads(body))])
        ends = list(accumulate(map(len, self._reads)))
        events = [
            (self._times[bisect_left(ends, end)], orjson.loads(line.removeprefix(b"data: ")))
            for end, line in _lines(raw, len(raw) - len(body))
            if line.startswith(b"data: {")
        ]
        if errors := [event["error"] for _, event in events if "error" in event]:
            raise BadReply(f"a stream failed: {errors[0]}")
        return Reply(self._sent, events)


def _lines(raw: bytes, at: int) -> Iterator[tuple[int, bytes]]:
    """The whole lines of a chunked body, each with the offset at which its chunk ends."""
    rest = b""
    while (size_end := raw.find(b"\r\n", at)) > 0:
        end = min(size_end + 2 + int(raw[at:size_end], 16), len(raw))
        *lines, rest = (rest + raw[size_end + 2 : end]).split(b"\n")
        yield from ((end, line) for line in lines)
        at = end + 2


class Client:
    """Of several servers it asks the one with the fewest open requests, and equals in turn."""

    def __init__(self, servers: Sequence[Running]) -> None:
        self.servers = servers
        self._open = dict.fromkeys(servers, 0)

    async def start(self, path: str, body: Json, key: str = "") -> Call:
        return await _connect(self.servers[0], path, body, key)

    async def post(self, path: str, body: Json, key: str = "") -> Reply:
        server = min(self._open, key=self._open.__getitem__)
        self._open[server] = self._open.pop(server) + 1
        try:
            return await (await _connect(server, path, body, key)).reply()
        finally:
            self._open[server] -= 1


async def _connect(server: Running, path: str, body: Json, key: str) -> Call:
    url, data = urlsplit(server.url), orjson.dumps(body)
    head = (
        f"POST {path} HTTP/1.1\r\nHost: {url.netloc}\r\nConnection: close\r\n"
        f"Authorization: Bearer {key or KEYS[0]}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
    )
    assert url.hostname and url.port
    _, call = await asyncio.get_running_loop().create_connection(
        lambda: Call(head.encode() + data), url.hostname, url.port
    )
    return call
