"""The host tier: saved states and checkpoints in RAM, within one budget of bytes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from worker.engine.interface import SavedState
from worker.kv.index import SequenceIndex
from worker.scheduling.sequence import Sequence


@dataclass(eq=False, slots=True)
class Snapshot:
    """The cells between two positions, or as a checkpoint what it takes to go back to `end`."""

    start: int
    end: int
    state: SavedState
    n_holders: int = 0


class HostTier:
    """Sequences that share a snapshot pay for it once. The least recently used goes first.

    One that is on the device has only its checkpoints here, and loses only those.
    """

    def __init__(self, capacity: int, on_forget: Callable[[Sequence], None]) -> None:
        self.capacity, self.used, self._on_forget = capacity, 0, on_forget
        self.index = SequenceIndex()
        self._blocks: dict[Sequence, list[Snapshot]] = {}
        self._checkpoints: dict[Sequence, list[Snapshot]] = {}
        self._holders: dict[Sequence, None] = {}  # least recently used first

    def blocks(self, sequence: Sequence) -> list[Snapshot]:
        """In order. Each is used up to the start of the next."""
        return self._blocks.get(sequence, [])

    def checkpoints(self, sequence: Sequence) -> list[Snapshot]:
        return self._checkpoints.get(sequence, [])

    def set_blocks(self, sequence: Sequence, blocks: list[Snapshot]) -> None:
        self._set(self._blocks, sequence, blocks)
        self.index.put(sequence)

    def set_checkpoints(self, sequence: Sequence, checkpoints: list[Snapshot]) -> None:
        self._set(self._checkpoints, sequence, checkpoints)

    def reserve(self, sequence: Sequence, n_bytes: int) -> bool:
        """Make room for more of this sequence. False, with nothing evicted, if it cannot fit."""
        if n_bytes + size_of(self.blocks(sequence) + self.checkpoints(sequence)) > self.capacity:
            return False
        while self.used + n_bytes > self.capacity:
            self.drop(next(other for other in self._holders if other is not sequence))
        return True

    def renew(self, sequence: Sequence) -> None:
        self._holders.pop(sequence, None)
        if sequence in self._blocks or sequence in self._checkpoints:
            self._holders[sequence] = None

    def drop(self, sequence: Sequence) -> None:
        lived_here = sequence in self._blocks
        self._set(self._blocks, sequence, [])
        self._set(self._checkpoints, sequence, [])
        self.index.discard(sequence)
        if lived_here:
            self._on_forget(sequence)

    def faults(self, on_device: Iterable[Sequence]) -> Iterable[str]:
        held = [
            each for own in (*self._blocks.values(), *self._checkpoints.values()) for each in own
        ]
        if not size_of(set(held)) == self.used <= self.capacity:
            yield f"the host tier holds {size_of(set(held))} bytes, and counts {self.used}"
        if sum(each.n_holders for each in set(held)) != len(held):
            yield "a snapshot's holders are miscounted"
        if {*self.index} != self._blocks.keys() or self._blocks.keys() & on_device:
            yield "the host tier's index is not that of its sequences"
        if self._checkpoints.keys() - self._blocks.keys() - {*on_device}:
            yield "a forgotten sequence still has checkpoints"
        for sequence, blocks in self._blocks.items():
            wanted = [*(block.start for block in blocks), sequence.n_reusable]
            reached = [0, *(block.end for block in blocks)]
            if any(start > end for start, end in zip(wanted, reached, strict=True)):
                yield f"the blocks of task {sequence.task} have a gap"

    def _set(
        self, table: dict[Sequence, list[Snapshot]], sequence: Sequence, new: list[Snapshot]
    ) -> None:
        for snapshot in new:
            self.used += 0 if snapshot.n_holders else len(snapshot.state)
            snapshot.n_holders += 1
        for snapshot in table.pop(sequence, ()):
            snapshot.n_holders -= 1
            self.used -= 0 if snapshot.n_holders else len(snapshot.state)
        if new:
            table[sequence] = new
        self.renew(sequence)


def size_of(snapshots: Iterable[Snapshot]) -> int:
    return sum(len(snapshot.state) for snapshot in snapshots)
