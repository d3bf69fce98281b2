"""The device tier: llama.cpp's sequences, who has each, and the cells that they take.

A cache that loses its slot moves to a spare sequence, which copies nothing. Callers see to it that
the cells which an operation needs are free.
"""

from collections.abc import Iterator

from worker.engine.interface import Capabilities, Memory, SavedState
from worker.kv.cells import Cells
from worker.kv.checkpoints import Checkpoint
from worker.kv.index import SequenceIndex
from worker.scheduling.sequence import Phase, Sequence


class DeviceTier:
    def __init__(self, memory: Memory, capabilities: Capabilities) -> None:
        self.memory, self._capabilities = memory, capabilities
        self.cells, self.index = Cells(capabilities.n_cells), SequenceIndex()
        self.slots: list[Sequence | None] = [None] * capabilities.n_slots
        self.slot_ids = list(range(capabilities.n_slots))
        self.spare_ids = list(
            range(capabilities.n_slots + 1, capabilities.n_slots + capabilities.n_spare)
        )  # those unused

    @property
    def running(self) -> list[Sequence]:
        return [s for s in self.slots if s and s.phase is not Phase.CACHED]

    def seat(self, sequence: Sequence) -> None:
        """It takes over its slot, and whatever cells are there."""
        self.slots[sequence.slot], sequence.id = sequence, self.slot_ids[sequence.slot]
        self.index.put(sequence)

    def unseat(self, sequence: Sequence) -> int:
        """Returns the id that it had, whose cells stay."""
        id, sequence.id = sequence.id, -1
        self.index.discard(sequence)
        if self.slots[sequence.slot] is sequence:
            self.slots[sequence.slot] = None
        else:
            self.spare_ids.append(id)
        return id

    def move_to_spare(self, sequence: Sequence) -> None:
        """Its cells stay in the slot too."""
        self.share(sequence.id, spare := self.spare_ids.pop(), sequence.n_computed)
        self.slots[sequence.slot], sequence.id = None, spare

    def share(self, source: int, target: int, n: int) -> None:
        # What cannot be rewound is shared whole, and the caller then goes back through a state.
        self.memory.share(source, target, *((0, n) if self._capabilities.rewinds else ()))
        if self._capabilities.shares_cells:
            self.cells.share(source, target, n)
        else:
            self.cells.grow(target, n)

    def clear(self, id: int) -> None:
        self.memory.clear(id)
        self.cells.truncate(id, 0)

    def truncate(self, id: int, n: int) -> bool:
        done = n >= self.cells.lengths[id] or self.memory.truncate(id, n)
        if done:
            self.cells.truncate(id, n)
        return done

    def take_back(self, id: int, n: int) -> bool:
        done = n >= self.cells.lengths[id] or self.memory.take_back(id, n)
        if done:
            self.cells.truncate(id, n)
        return done

    def rewind(self, id: int, n: int, partial_state: SavedState) -> bool:
        done = self.memory.rewind(id, n, partial_state)
        self.cells.truncate(id, n if done else 0)
        return done

    def go_back(self, id: int, n: int, checkpoint: Checkpoint | None) -> int:
        """Cut a sequence to n tokens, or else to the checkpoint. Returns how many are left."""
        if n and self.truncate(id, n):
            return n
        if checkpoint and self.rewind(id, checkpoint.position, checkpoint.read(self.memory)):
            return checkpoint.position
        self.clear(id)
        return 0

    def load(self, id: int, n: int, state: SavedState) -> bool:
        """Replace a sequence with a whole state of n tokens."""
        self.cells.truncate(id, 0)
        done = self.memory.load(id, state)
        self.cells.grow(id, n * done)
        return done

    def save_block(self, id: int, start: int, end: int) -> SavedState | None:
        """Save the full-attention cells of these positions. None if they cannot be set apart."""
        scratch = self._capabilities.scratch
        assert scratch is not None
        self.memory.share(id, scratch, start, end)
        is_apart = self._capabilities.rewinds or self.memory.drop_partial(scratch)
        state = self.memory.save(scratch) if is_apart else None
        self.memory.clear(scratch)
        return state

    def load_block(self, id: int, end: int, state: SavedState) -> bool:
        """Extend a sequence's cells to `end`. For a moment, all of the block's cells are needed.

        A hybrid or sliding-window sequence then needs a partial state before it can go on.
        """
        scratch = self._capabilities.scratch
        assert scratch is not None
        if done := self.memory.load(scratch, state):
            start = self.cells.lengths[id]
            self.memory.share(scratch, id, start, end)
            self.memory.clear(scratch)
            self.cells.grow(id, end - start)
        return done

    def swap(self, first: int, second: int) -> None:
        """Exchange two slots' sequence ids, and with them their separate caches."""
        ids = self.slot_ids[first], self.slot_ids[second]
        held = [(id, n, self.memory.save(id)) for id in ids if (n := self.cells.lengths[id])]
        for id in ids:
            self.clear(id)
        for id, n, state in held:
            if not self.load(sum(ids) - id, n, state):
                raise RuntimeError("llama.cpp cannot read back a sequence's state")
        self.slot_ids[second], self.slot_ids[first] = ids
        for slot in (first, second):
            if sequence := self.slots[slot]:
                sequence.id = self.slot_ids[slot]

    def faults(self) -> Iterator[str]:
        cells, by_id = self.cells, {sequence.id: sequence for sequence in self.index}
        if len(by_id) != len([*self.index]) or by_id.keys() & self.spare_ids:
            yield "a sequence id is given twice"
        for slot, sequence in enumerate(self.slots):
            if by_id.get(self.slot_ids[slot]) is not sequence:
                yield f"slot {slot} and the index disagree"
        for id in range(self._capabilities.n_slots + self._capabilities.n_spare):
            n_real, own = self.memory.length(id), by_id.get(id)
            if (
                own
                and own.phase is Phase.LOADING
                and not (own.n_computed or self._capabilities.rewinds)
            ):
                continue  # llama.cpp does not count cells that lack their partial state
            n_known = own.n_computed if own else 0
            may_guess = own is not None and own.phase is not Phase.CACHED
            if (
                n_real != cells.lengths[id]
                or n_real < n_known
                or (n_real > n_known and not may_guess)
            ):
                yield f"id {id} has {n_real} cells: {cells.lengths[id]} counted, {n_known} used"
        if not 0 <= cells.free == cells.capacity - cells.held_by(cells.lengths):
            yield f"{cells.free} cells are counted as free"
