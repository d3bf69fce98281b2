"""Checkpoints: the places that a hybrid or sliding-window sequence on the device can go back to.

A checkpoint holds the part of the cache that cannot be cut: a recurrent state, or a window's cells.
Where the device has snapshot sequences, it stays there and nothing is copied. Otherwise it is
copied to the worker's own RAM.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from protocol.costs import Costs
from protocol.media import whole_spans
from worker.engine.interface import Capabilities, Memory, SavedState
from worker.kv.names import TEMPLATE_TAIL
from worker.scheduling.sequence import Phase, Sequence

_QUESTION = 512  # tokens at a prompt's end that the next prompt may well replace
_SPACING = 8192  # tokens between the checkpoints along a long prompt
_CHANCE_MIDWAY = 0.15  # that a later prompt branches at such a one, against one at a prompt's end


@dataclass(eq=False, slots=True)
class Checkpoint:
    position: int
    n_bytes: int
    state: SavedState | None = None  # in RAM
    snapshot: int | None = None  # or else the sequence id that holds it on the device
    n_holders: int = 0
    used_at: int = 0  # by the count of tasks that have ended

    def read(self, memory: Memory) -> SavedState:
        if self.snapshot is not None:
            return memory.save(self.snapshot, partial=True)
        assert self.state is not None
        return self.state


def marks_of(sequence: Sequence, capabilities: Capabilities) -> set[int]:
    """Return the positions at which the rest of a prompt should leave checkpoints."""
    start = sequence.n_computed
    end = len(sequence.tokens) - TEMPLATE_TAIL
    spacing = max(_SPACING, capabilities.n_ubatch)
    places = {sequence.fork, end, *range(start, end - spacing // 4, spacing)}
    if not capabilities.uploads_weights:  # there, one more pass takes seconds
        places.add(end - _QUESTION)
    return {whole_spans(sequence.tokens, place) for place in places if place > start}


class Checkpoints:
    """The checkpoints of all sequences on the device. Sequences that share one pay for it once."""

    def __init__(
        self,
        memory: Memory,
        capabilities: Capabilities,
        costs: Costs,
        capacity: int,
        n_each: int,
        on_resize: Callable[[int], None],
    ) -> None:
        """`capacity` is in bytes of RAM, and `on_resize` is told how many are in use."""
        self.n_each = n_each
        self._memory, self._capabilities, self._costs = memory, capabilities, costs
        self._capacity, self._on_resize = capacity, on_resize
        self._used = 0
        self._free_snapshots = list(capabilities.snapshot_ids)
        self._held: dict[Sequence, list[Checkpoint]] = {}  # each list by position
        self._n_ended = 0

    def of(self, sequence: Sequence) -> list[Checkpoint]:
        return self._held.get(sequence, [])

    def set(self, sequence: Sequence, new: list[Checkpoint]) -> None:
        """Replace a sequence's checkpoints, and free those that no other sequence has."""
        for each in new:
            each.n_holders += 1
        for each in self._held.pop(sequence, ()):
            each.n_holders -= 1
            if not each.n_holders:
                self._free(each)
        if new:
            self._held[sequence] = new

    def keep_until(self, sequence: Sequence, n: int) -> None:
        self.set(sequence, [each for each in self.of(sequence) if each.position <= n])

    def note_end(self, sequence: Sequence) -> None:
        """Its task has ended, so its checkpoints begin to age."""
        self._n_ended += 1
        for each in self.of(sequence):
            each.used_at = self._n_ended

    def take(self, sequence: Sequence, state: SavedState | None = None) -> None:
        """Add a checkpoint where the sequence is now, unless others are worth more.

        `state` is its partial state, if the caller has that already.
        """
        held = self.of(sequence)
        n_bytes = self._memory.size(sequence.id, partial=True)
        since = held[-1].position if held else 0
        # Going back costs a copy each way, wherever the checkpoint is kept.
        pays = self._costs.worth_copying(2 * n_bytes, 2, since, sequence.n_computed)
        fits = self._capabilities.n_snapshots or n_bytes <= self._capacity
        if not (self.n_each and since < sequence.n_computed and pays and fits):
            return
        new = Checkpoint(sequence.n_computed, n_bytes)
        self.set(sequence, [*held, new])
        if len(self.of(sequence)) > self.n_each:
            least = min(self._worths(sequence), key=lambda pair: pair[1])[0]
            self.set(sequence, [each for each in self.of(sequence) if each is not least])
        while new.n_holders and not self._has_room(n_bytes):
            self._drop_least_worth()
        if new.n_holders:
            self._fill(new, sequence, state)

    def faults(self, on_device: Iterable[Sequence]) -> Iterator[str]:
        holders = Counter(each for own in self._held.values() for each in own)
        n_bytes = sum(each.n_bytes for each in holders if each.state is not None)
        if not n_bytes == self._used <= self._capacity:
            yield f"checkpoints take {n_bytes} bytes, and {self._used} are counted"
        if any(each.n_holders != n for each, n in holders.items()):
            yield "a checkpoint's holders are miscounted"
        snapshots = [each.snapshot for each in holders if each.snapshot is not None]
        if sorted(snapshots + self._free_snapshots) != list(self._capabilities.snapshot_ids):
            yield "a snapshot is lost, or is given twice"
        if self._held.keys() - {*on_device}:
            yield "a sequence that has left the device still has checkpoints"

    def _has_room(self, n_bytes: int) -> bool:
        if self._capabilities.n_snapshots:
            return bool(self._free_snapshots)
        return self._used + n_bytes <= self._capacity

    def _fill(self, checkpoint: Checkpoint, sequence: Sequence, state: SavedState | None) -> None:
        if self._capabilities.n_snapshots:
            checkpoint.snapshot = self._free_snapshots.pop()
            self._memory.snapshot(sequence.id, checkpoint.snapshot)
            return
        checkpoint.state = state or self._memory.save(sequence.id, partial=True)
        self._used += checkpoint.n_bytes
        self._on_resize(self._used)

    def _free(self, checkpoint: Checkpoint) -> None:
        if checkpoint.snapshot is not None:
            self._memory.clear(checkpoint.snapshot)
            self._free_snapshots.append(checkpoint.snapshot)
        elif checkpoint.state is not None:
            self._used -= checkpoint.n_bytes
            self._on_resize(self._used)

    def _drop_least_worth(self) -> None:
        totals: dict[Checkpoint, float] = {}
        for sequence in self._held:
            for each, worth in self._worths(sequence):
                totals[each] = totals.get(each, 0.0) + worth
        least = min(totals, key=totals.__getitem__)
        for sequence, own in list(self._held.items()):
            if least in own:
                self.set(sequence, [each for each in own if each is not least])

    def _worths(self, sequence: Sequence) -> Iterator[tuple[Checkpoint, float]]:
        """Yield each checkpoint with the computing that it is expected to save this sequence.

        That is the way from the checkpoint before, times the chance of a branch there. It halves
        each time that as many tasks have ended as there are slots.
        """
        since = 0
        for each in self.of(sequence):
            near_the_end = each.position >= sequence.n_prompt - TEMPLATE_TAIL - _QUESTION
            chance = 1.0 if near_the_end or each.position == sequence.fork else _CHANCE_MIDWAY
            age = self._n_ended - each.used_at if sequence.phase is Phase.CACHED else 0
            saved = self._costs.computing(since, each.position)
            yield each, saved * chance * 0.5 ** (age / self._capabilities.n_slots)
            since = each.position
