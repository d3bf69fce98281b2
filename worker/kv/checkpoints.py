"""Checkpoints: the places that a hybrid or sliding-window sequence on the device can go back to.

A checkpoint holds a *partial state*, which is the part of the cache that cannot be cut: a recurrent
state, or a window's cells. Where the device has snapshot sequences, it stays there and nothing is
copied. Otherwise it is copied to the worker's own RAM.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from protocol.costs import Costs
from protocol.media import prefix_of_whole_spans
from worker.engine.interface import Capabilities, Memory, SavedState
from worker.kv.names import TEMPLATE_TAIL
from worker.scheduling.sequence import Phase, Sequence

_QUESTION_TOKENS = 512  # at a prompt's end, which the next prompt may well replace
_SPACING = 8192  # tokens between the checkpoints along a long prompt
_CHANCE_MIDWAY = 0.15  # of a branch at one of those, if a branch at the prompt's end counts as 1


@dataclass(eq=False, slots=True)
class Checkpoint:
    """A sequence's partial state at one position. Several sequences may hold it."""

    position: int
    n_bytes: int
    state: SavedState | None = None  # if it is in RAM
    snapshot: int | None = None  # if it is on the device, the sequence id that holds it
    n_holders: int = 0
    used_at: int = 0  # how many tasks had ended when it was last used

    def read(self, memory: Memory) -> SavedState:
        if self.snapshot is not None:
            return memory.save(self.snapshot, partial=True)
        assert self.state is not None
        return self.state


def plan_checkpoints(sequence: Sequence, capabilities: Capabilities) -> set[int]:
    """Return the positions at which the rest of a prompt should leave checkpoints."""
    start = sequence.n_computed
    end = len(sequence.tokens) - TEMPLATE_TAIL
    spacing = max(_SPACING, capabilities.n_ubatch)
    positions = {sequence.fork, end, *range(start, end - spacing // 4, spacing)}
    if not capabilities.uploads_weights:  # with uploads, one more pass takes seconds
        positions.add(end - _QUESTION_TOKENS)
    return {prefix_of_whole_spans(sequence.tokens, each) for each in positions if each > start}


class Checkpoints:
    """The checkpoints of all sequences on the device. A shared one is stored once."""

    def __init__(
        self,
        memory: Memory,
        capabilities: Capabilities,
        costs: Costs,
        capacity: int,
        max_per_sequence: int,
        on_resize: Callable[[int], None],
    ) -> None:
        """`capacity` is in bytes of RAM, and `on_resize` is called with the bytes in use."""
        self._memory = memory
        self._capabilities = capabilities
        self._costs = costs
        self._capacity = capacity
        self._max_per_sequence = max_per_sequence
        self._on_resize = on_resize
        self._used = 0
        self._free_snapshots = list(capabilities.snapshot_ids)
        self._held: dict[Sequence, list[Checkpoint]] = {}  # each list is sorted by position
        self._n_ended = 0  # tasks; checkpoints age by this count

    @property
    def are_enabled(self) -> bool:
        return bool(self._max_per_sequence)

    def of(self, sequence: Sequence) -> list[Checkpoint]:
        return self._held.get(sequence, [])

    def set(self, sequence: Sequence, new: list[Checkpoint]) -> None:
        """Replace a sequence's checkpoints, and free those that no other sequence holds."""
        for each in new:
            each.n_holders += 1
        for each in self._held.pop(sequence, ()):
            each.n_holders -= 1
            if not each.n_holders:
                self._free(each)
        if new:
            self._held[sequence] = new

    def keep_until(self, sequence: Sequence, n: int) -> None:
        """Drop a sequence's checkpoints that lie beyond its first n tokens."""
        self.set(sequence, [each for each in self.of(sequence) if each.position <= n])

    def start_aging(self, sequence: Sequence) -> None:
        """Note that a sequence's task has ended, from when its checkpoints lose worth."""
        self._n_ended += 1
        for each in self.of(sequence):
            each.used_at = self._n_ended

    def take(self, sequence: Sequence, state: SavedState | None = None) -> None:
        """Add a checkpoint at the sequence's current position, unless others are worth more.

        `state` is its partial state, if the caller has that already.
        """
        held = self.of(sequence)
        n_bytes = self._memory.size(sequence.id, partial=True)
        previous = held[-1].position if held else 0
        # Going back costs a copy each way, wherever the checkpoint is kept.
        pays = self._costs.worth_copying(2 * n_bytes, 2, previous, sequence.n_computed)
        fits = self._capabilities.n_snapshots or n_bytes <= self._capacity
        if not (self.are_enabled and previous < sequence.n_computed and pays and fits):
            return
        new = Checkpoint(sequence.n_computed, n_bytes)
        self.set(sequence, [*held, new])
        if len(self.of(sequence)) > self._max_per_sequence:
            self._drop(sequence, self._least_worth([sequence]))
        while new.n_holders and not self._has_room(n_bytes):
            least = self._least_worth(self._held)
            for holder in list(self._held):
                self._drop(holder, least)
        if new.n_holders:
            self._save_state(new, sequence, state)

    def faults(self, on_device: Iterable[Sequence]) -> Iterator[str]:
        """Yield a message for each inconsistency in the bookkeeping."""
        holders = Counter(each for held in self._held.values() for each in held)
        n_bytes = sum(each.n_bytes for each in holders if each.state is not None)
        if n_bytes != self._used or self._used > self._capacity:
            yield f"checkpoints take {n_bytes} bytes, and {self._used} are counted"
        if any(each.n_holders != n for each, n in holders.items()):
            yield "a checkpoint's holders are miscounted"
        snapshots = [each.snapshot for each in holders if each.snapshot is not None]
        if sorted(snapshots + self._free_snapshots) != list(self._capabilities.snapshot_ids):
            yield "a snapshot is lost, or is given twice"
        if self._held.keys() - set(on_device):
            yield "a sequence that has left the device still has checkpoints"

    def _has_room(self, n_bytes: int) -> bool:
        if self._capabilities.n_snapshots:
            return bool(self._free_snapshots)
        return self._used + n_bytes <= self._capacity

    def _save_state(self, new: Checkpoint, sequence: Sequence, state: SavedState | None) -> None:
        if self._capabilities.n_snapshots:
            new.snapshot = self._free_snapshots.pop()
            self._memory.snapshot(sequence.id, new.snapshot)
            return
        new.state = state or self._memory.save(sequence.id, partial=True)
        self._used += new.n_bytes
        self._on_resize(self._used)

    def _drop(self, sequence: Sequence, checkpoint: Checkpoint) -> None:
        if checkpoint in self.of(sequence):
            self.set(sequence, [each for each in self.of(sequence) if each is not checkpoint])

    def _free(self, checkpoint: Checkpoint) -> None:
        if checkpoint.snapshot is not None:
            self._memory.clear(checkpoint.snapshot)
            self._free_snapshots.append(checkpoint.snapshot)
        elif checkpoint.state is not None:
            self._used -= checkpoint.n_bytes
            self._on_resize(self._used)

    def _least_worth(self, sequences: Iterable[Sequence]) -> Checkpoint:
        """Return the checkpoint that is expected to save these sequences the least computing.

        It saves the tokens since the checkpoint before, times the chance of a branch there. An idle
        sequence's share halves each time that as many tasks have ended as there are slots.
        """
        worths: defaultdict[Checkpoint, float] = defaultdict(float)
        for sequence in sequences:
            previous = 0
            for each in self.of(sequence):
                near_the_end = each.position >= sequence.n_prompt - TEMPLATE_TAIL - _QUESTION_TOKENS
                chance = 1.0 if near_the_end or each.position == sequence.fork else _CHANCE_MIDWAY
                age = self._n_ended - each.used_at if sequence.phase is Phase.CACHED else 0
                saved = self._costs.prefill_seconds(previous, each.position)
                worths[each] += saved * chance * 0.5 ** (age / self._capabilities.n_slots)
                previous = each.position
        return min(worths, key=worths.__getitem__)
