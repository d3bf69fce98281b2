"""An HTTP client that uses almost no CPU, because it shares its cores with the servers.

While a reply streams, it only records the bytes and when they came. It parses them at the end.
"""

import asyncio
import secrets
import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, cast
from urllib.parse import urlsplit

import orjson

from bench.processes import ServerProcess

CHAT = "/v1/chat/completions"
COMPLETION = "/completion"
KEYS = ("first", "second", "third", "fourth")  # for the rows whose servers ask for one
_POLL_SECONDS = 0.02

Json = dict[str, Any]


class BadReply(Exception):
    """A contender did not do the work, so its time would mean nothing."""


@dataclass(frozen=True)
class Reply:
    """A finished reply, with the times at which it was requested and its events arrived."""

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
        times = self.token_times
        return times[0] - self.sent if times else self.seconds

    @property
    def text(self) -> str:
        return "".join(_text_of(event) for _, event in self.events)

    def timing(self, name: str) -> int:
        """Return a count from the reply's `timings`, such as `prompt_n`, or 0 if it is missing."""
        timings = next(e["timings"] for _, e in reversed(self.events) if "timings" in e)
        return int(timings.get(name, 0))


def sum_timing(replies: Sequence[Reply], timing: str) -> int:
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

    async def wait_for_events(self, n_events: int) -> None:
        """Wait until `n_events` events have arrived in all."""
        while self.n_events < n_events:
            if self._closed.is_set():
                raise BadReply(f"a stream ended too early: {b''.join(self._reads)[-500:]!r}")
            await asyncio.sleep(_POLL_SECONDS)

    def disconnect(self) -> None:
        self._transport.abort()

    async def reply(self) -> Reply:
        """Wait until the connection closes, and parse the reply. Raise `BadReply` on an error."""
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
            for end, line in _split_lines(raw, len(raw) - len(body))
            if line.startswith(b"data: {")
        ]
        if errors := [event["error"] for _, event in events if "error" in event]:
            raise BadReply(f"a stream failed: {errors[0]}")
        return Reply(self._sent, events)


async def worst_gap(streams: Sequence[Call], since: float) -> float:
    """End the streams, and return the longest gap between tokens that ended after `since`."""
    for stream in streams:
        await stream.wait_for_events(stream.n_events + 2)  # so that the last gap has its end
        stream.disconnect()
    gaps = [
        after - before
        for stream in streams
        for before, after in pairwise((await stream.reply()).token_times)
        if after > since
    ]
    return max(gaps)


def _split_lines(raw: bytes, offset: int) -> Iterator[tuple[int, bytes]]:
    """Yield each whole line of a chunked body, with the offset at which its chunk ends."""
    rest = b""
    while (size_end := raw.find(b"\r\n", offset)) > 0:
        end = min(size_end + 2 + int(raw[offset:size_end], 16), len(raw))
        *lines, rest = (rest + raw[size_end + 2 : end]).split(b"\n")
        yield from ((end, line) for line in lines)
        offset = end + 2


class Client:
    """A client of one or more servers."""

    def __init__(self, servers: Sequence[ServerProcess], *, resumable: bool = False) -> None:
        """With `resumable`, each request has a conversation id of its own."""
        self.servers = servers
        self._resumable = resumable
        self._open = dict.fromkeys(servers, 0)

    async def start(self, path: str, body: Json, key: str = "") -> Call:
        """Send a request to the first server, and return without waiting for the reply."""
        return await _connect(self.servers[0], path, body, key, self._resumable)

    async def post(self, path: str, body: Json, key: str = "") -> Reply:
        """Send a request to the server with the fewest open ones, and return the reply."""
        server = min(self._open, key=self._open.__getitem__)
        self._open[server] = self._open.pop(server) + 1  # moved to the end, so ties take turns
        try:
            return await (await _connect(server, path, body, key, self._resumable)).reply()
        finally:
            self._open[server] -= 1


async def _connect(server: ServerProcess, path: str, body: Json, key: str, resumable: bool) -> Call:
    url = urlsplit(server.url)
    data = orjson.dumps(body)
    conversation = f"X-Conversation-Id: {secrets.token_hex(8)}\r\n" if resumable else ""
    head = (
        f"POST {path} HTTP/1.1\r\nHost: {url.netloc}\r\nConnection: close\r\n"
        f"Authorization: Bearer {key or KEYS[0]}\r\n{conversation}"
        f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
    )
    assert url.hostname and url.port
    _, call = await asyncio.get_running_loop().create_connection(
        lambda: Call(head.encode() + data), url.hostname, url.port
    )
    return call
