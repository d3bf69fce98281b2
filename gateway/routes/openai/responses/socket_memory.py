"""Limits on the memory of all WebSockets together, since a client may open any number of them."""

import asyncio
from collections import Counter
from collections.abc import Callable

_SMALL_BYTES = 2**18  # a socket that holds no more is never refused


class SharedBudget:
    """The bytes that each key's sockets hold, with a limit for one key and a limit for all."""

    def __init__(self, key_limit: int, total_limit: int) -> None:
        self.held = Counter[str]()  # by owner
        self._key_limit = key_limit
        self._total_limit = total_limit

    def room_for(self, owner: str) -> int:
        return min(self._key_limit - self.held[owner], self._total_limit - self.held.total())


class ReceivedBytes(asyncio.Protocol):
    """Counts what a socket has received and not yet answered, and drops what exceeds the budget.

    aiohttp buffers a message until it is whole, and does not say how much it holds. So this
    protocol stands between it and the transport.
    """

    def __init__(
        self,
        transport: asyncio.Transport,
        budget: SharedBudget,
        owner: str,
        on_overflow: Callable[[], None],
    ) -> None:
        inner = transport.get_protocol()
        assert isinstance(inner, asyncio.Protocol)
        self._inner = inner
        self._budget = budget
        self._owner = owner
        self._on_overflow = on_overflow
        self._n_bytes = 0
        self._has_overflowed = False
        transport.set_protocol(self)

    def release(self, n_bytes: int) -> None:
        n_bytes = min(n_bytes, self._n_bytes)
        self._n_bytes -= n_bytes
        self._budget.held[self._owner] -= n_bytes

    def data_received(self, data: bytes) -> None:
        if self._has_overflowed:
            return
        is_large = self._n_bytes + len(data) > _SMALL_BYTES
        if is_large and len(data) > self._budget.room_for(self._owner):
            self._has_overflowed = True
            self._on_overflow()
            return
        self._n_bytes += len(data)
        self._budget.held[self._owner] += len(data)
        self._inner.data_received(data)

    def connection_lost(self, error: Exception | None) -> None:
        self.release(self._n_bytes)
        self._inner.connection_lost(error)

    def eof_received(self) -> bool | None:
        return self._inner.eof_received()

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()
