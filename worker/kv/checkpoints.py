"""What it takes for a hybrid or sliding-window sequence on the device to go back."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from protocol.costs import Costs
from worker.engine.interface import Memory, SavedState
from worker.scheduling.sequence import Sequence


@dataclass(eq=False, slots=True)
class Checkpoint:
    position: int
    state: SavedState
    n_holders: int = 0


class Checkpoints:
    """In the worker's own RAM. Sequences that share one pay for it once."""

    def __init__(self, capacity: int, n_each: int, on_resize: Callable[[int], None]) -> None:
        self.n_each, self._capacity, self._on_resize = n_each, capacity, on_resize
        self._used = 0
        self._held: dict[Sequence, list[Checkpoint]] = {}  # least recently used first

    def of(self, sequence: Sequence) -> list[Checkpoint]:
        return self._held.get(sequence, [])

    def set(self, sequence: Sequence, new: list[Checkpoint]) -> None:
        before = self._used
        for each in new:
            self._used += 0 if each.n_holders else len(each.state)
            each.n_holders += 1
        for each in self._held.pop(sequence, ()):
            each.n_holders -= 1
            self._used -= 0 if each.n_holders else len(each.state)
        if new:
            self._held[sequence] = new
        if self._used > self._capacity:
            self.set(next(iter(self._held)), [])
        elif self._used != before:
            self._on_resize(self._used)

    def take(self, sequence: Sequence, memory: Memory, costs: Costs) -> None:
        """Where it is now, if the way there and back costs less than computing from the last."""
        kept, n = self.of(sequence).copy(), sequence.n_computed
        n_bytes = memory.size(sequence.id, partial=True)
        since = kept[-1].position if kept else 0
        if n_bytes > self._capacity or not costs.worth_copying(2 * n_bytes, 2, since, n):
            return
        # The first is most likely the end of a system prompt that others share.
        while len(kept) >= min(self.n_each, self._capacity // n_bytes):
            del kept[min(1, len(kept) - 1)]
        self.set(sequence, [*kept, Checkpoint(n, memory.save(sequence.id, partial=True))])

    def faults(self, on_device: Iterable[Sequence]) -> Iterable[str]:
        held = [each for own in self._held.values() for each in own]
        if (
            not (n_bytes := sum(len(each.state) for each in {*held}))
            == self._used
            <= self._capacity
        ):
            yield f"checkpoints take {n_bytes} bytes, and {self._used} are counted"
        if sum(each.n_holders for each in {*held}) != len(held):
            yield "a checkpoint's holders are miscounted"
        if self._held.keys() - {*on_device}:
            yield "a sequence that has left the device still has checkpoints"
