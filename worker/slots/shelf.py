"""The RAM tier: caches that lost their slot, kept in host memory until they are the oldest."""

from collections.abc import Iterator

from worker.slots.slot import Cached


class Shelf:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        self._states: dict[Cached, bytearray] = {}  # least recently used first

    def __iter__(self) -> Iterator[Cached]:
        return iter(self._states)

    def put(self, cached: Cached, state: bytearray) -> None:
        size = _size(cached, state)
        if size > self.capacity:
            return
        while self.used + size > self.capacity:
            self.take(next(iter(self._states)))
        self._states[cached] = state
        self.used += size

    def take(self, cached: Cached) -> bytearray:
        state = self._states.pop(cached)
        self.used -= _size(cached, state)
        return state


def _size(cached: Cached, state: bytearray) -> int:
    return len(state) + sum(len(checkpoint.state) for checkpoint in cached.checkpoints)
