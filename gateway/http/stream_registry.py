"""The resumable streams of one server, by owner and conversation id, within limits on memory."""

import asyncio
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from aiohttp import web

from gateway.http import limits
from gateway.http.errors import ApiError
from gateway.http.replay import BLOCK_BYTES, ReplayBuffer
from gateway.http.request_log import CLIENT_LEFT


@dataclass(eq=False, slots=True)
class ResumableStream:
    """A stream that outlives its connection."""

    owner: str
    conversation_id: str
    buffer: ReplayBuffer
    interrupt: Callable[[ApiError], None] | None  # ends its request; None once that has ended
    started_at: int = field(default_factory=lambda: int(time.time()))
    completed_at: int | None = None
    expiry: asyncio.TimerHandle | None = None
    request_ended: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass(slots=True)
class _Account:
    """One owner's streams, by conversation id, and the memory that they take."""

    running: dict[str, ResumableStream] = field(default_factory=dict)
    finished: dict[str, ResumableStream] = field(default_factory=dict)  # oldest first
    n_bytes: int = 0


class StreamRegistry:
    """Finds an owner's streams, and frees their memory. Each conversation has at most one.

    Over a limit, the owner who holds the most loses its oldest finished streams, and then the
    older bytes of its running ones. No generation is ever stopped for memory.
    """

    def __init__(self) -> None:
        self._accounts: dict[str, _Account] = {}
        self.n_bytes = 0

    def open(
        self, owner: str, conversation_id: str, interrupt: Callable[[ApiError], None]
    ) -> ResumableStream:
        """Add a stream, and stop the conversation's last one."""
        if previous := self.find(owner, conversation_id):
            self.stop(previous, "a newer request with the same X-Conversation-Id replaced it")
        account = self._accounts.setdefault(owner, _Account())
        buffer = ReplayBuffer(partial(self._resize, account))
        stream = ResumableStream(owner, conversation_id, buffer, interrupt)
        account.running[conversation_id] = stream
        self._resize(account, buffer.size)
        return stream

    def find(self, owner: str, conversation_id: str) -> ResumableStream | None:
        account = self._accounts.get(owner)
        if account is None:
            return None
        return account.running.get(conversation_id) or account.finished.get(conversation_id)

    def streams_of(self, owner: str) -> Iterable[ResumableStream]:
        account = self._accounts.get(owner, _Account())
        return [*account.finished.values(), *account.running.values()]

    def finish(self, stream: ResumableStream) -> None:
        """End a stream, and keep it for a while."""
        stream.buffer.finish()
        stream.completed_at = int(time.time())
        if not self._has(stream):
            return
        account = self._accounts[stream.owner]
        account.finished[stream.conversation_id] = account.running.pop(stream.conversation_id)
        loop = asyncio.get_running_loop()
        stream.expiry = loop.call_later(limits.STREAM_SECONDS, self.remove, stream)

    def stop(self, stream: ResumableStream, reason: str) -> None:
        """Remove a stream, and end its generation. Its readers get the reason as an error."""
        self.remove(stream)
        if stream.interrupt and not stream.buffer.is_finished:
            stream.interrupt(ApiError(CLIENT_LEFT, f"this stream was stopped: {reason}"))

    def remove(self, stream: ResumableStream) -> None:
        """Forget a stream. The readers that keep up still get its end."""
        if not self._has(stream):
            return
        account = self._accounts[stream.owner]
        account.running.pop(stream.conversation_id, None)
        account.finished.pop(stream.conversation_id, None)
        if not account.running and not account.finished:
            del self._accounts[stream.owner]
        if stream.expiry:
            stream.expiry.cancel()
        self._resize(account, -stream.buffer.size)
        stream.buffer.on_resize = lambda _: None
        stream.buffer.disconnect_stalled_readers()

    def _has(self, stream: ResumableStream) -> bool:
        return self.find(stream.owner, stream.conversation_id) is stream

    def _resize(self, account: _Account, change: int) -> None:
        account.n_bytes += change
        self.n_bytes += change
        if change > 0:
            self._enforce_limits(account)

    def _enforce_limits(self, grown: _Account) -> None:
        while grown.n_bytes > limits.KEY_STREAM_BYTES:
            if not self._free_memory(grown):
                break
        while self.n_bytes > limits.ALL_STREAM_BYTES:
            largest_first = sorted(self._accounts.values(), key=lambda account: -account.n_bytes)
            if not any(self._free_memory(account) for account in largest_first):
                break

    def _free_memory(self, account: _Account) -> bool:
        """Free some of an account's memory. Return False if it has none to spare."""
        if account.finished:
            self.remove(next(iter(account.finished.values())))
            return True
        buffer = max((stream.buffer for stream in account.running.values()), key=lambda b: b.size)
        if buffer.size == BLOCK_BYTES:
            return False
        buffer.keep_newest(buffer.size // 2 - 1)
        return True


STREAMS = web.AppKey("streams", StreamRegistry)
