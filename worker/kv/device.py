"""The device tier: llama.cpp's sequence ids, which sequence has each, and the cells that they take.

The ids are, in order: one for each slot, the scratch id through which blocks are copied, the spare
ids, and the snapshots of checkpoints.py. A cache that loses its slot moves to a spare id, which
copies nothing.
"""

from collections.abc import Iterator

from worker.engine.interface import Capabilities, Memory, SavedState
from worker.kv.cells import Cells
from worker.kv.checkpoints import Checkpoint
from worker.kv.prefix_index import SequenceIndex
from worker.scheduling.sequence import Phase, Sequence


class DeviceTier:
    """llama.cpp's cache with its bookkeeping. Callers first free the cells that a method needs."""

    def __init__(self, memory: Memory, capabilities: Capabilities) -> None:
        n_slots = capabilities.n_slots
        self.memory = memory
        self._capabilities = capabilities
        self.cells = Cells(capabilities.n_cells)
        self.index = SequenceIndex()
        self.slots: list[Sequence | None] = [None] * n_slots
        self.slot_ids = list(range(n_slots))
        self.free_spare_ids = list(range(n_slots + 1, n_slots + capabilities.n_spare))

    @property
    def running(self) -> list[Sequence]:
        return [s for s in self.slots if s and s.phase is not Phase.CACHED]

    def is_in_spare(self, sequence: Sequence) -> bool:
        return sequence.id >= self._capabilities.n_slots

    def add(self, sequence: Sequence) -> None:
        """Give a sequence its slot, with whatever cells are there."""
        self.slots[sequence.slot] = sequence
        sequence.id = self.slot_ids[sequence.slot]
        self.index.put(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Take a sequence's slot or spare id from it. The cells stay."""
        self.index.discard(sequence)
        if self.slots[sequence.slot] is sequence:
            self.slots[sequence.slot] = None
        else:
            self.free_spare_ids.append(sequence.id)
        sequence.id = -1

    def move_to_spare(self, sequence: Sequence) -> None:
        """Move a sequence from its slot to a spare id. The slot's id goes on sharing the cells."""
        spare = self.free_spare_ids.pop()
        self.share(sequence.id, spare, sequence.n_computed)
        self.slots[sequence.slot] = None
        sequence.id = spare

    def share(self, source: int, target: int, n: int) -> None:
        """Give the source's first n tokens to the target, which must be empty."""
        if self._capabilities.rewinds:
            self.memory.share(source, target, 0, n)
        else:  # all is shared, and the caller then goes back through a partial state
            self.memory.share(source, target)
        if self._capabilities.shares_cells:
            self.cells.share(source, target, n)
        else:
            self.cells.grow(target, n)

    def clear(self, id: int) -> None:
        self.memory.clear(id)
        self.cells.truncate(id, 0)

    def truncate(self, id: int, n: int) -> bool:
        """Keep the first n tokens. Return False, with no change, if the cache cannot do that."""
        done = n >= self.cells.lengths[id] or self.memory.truncate(id, n)
        if done:
            self.cells.truncate(id, n)
        return done

    def roll_back(self, id: int, n: int) -> bool:
        """Truncate within the chunk that has just run, which a recurrent state can do too."""
        done = n >= self.cells.lengths[id] or self.memory.roll_back(id, n)
        if done:
            self.cells.truncate(id, n)
        return done

    def rewind(self, id: int, n: int, partial_state: SavedState) -> bool:
        """Go back to n tokens through a partial state saved there. A failure leaves none."""
        done = self.memory.rewind(id, n, partial_state)
        self.cells.truncate(id, n if done else 0)
        return done

    def go_back(self, id: int, n: int, checkpoint: Checkpoint | None) -> int:
        """Cut a sequence to n tokens, or else to the checkpoint. Return how many are left."""
        if n and self.truncate(id, n):
            return n
        if checkpoint and self.rewind(id, checkpoint.position, checkpoint.read(self.memory)):
            return checkpoint.position
        self.clear(id)
        return 0

    def load(self, id: int, n: int, state: SavedState) -> bool:
        """Replace a sequence with a whole state of n tokens. A failure leaves it empty."""
        self.cells.truncate(id, 0)
        done = self.memory.load(id, state)
        if done:
            self.cells.grow(id, n)
        return done

    def save_block(self, id: int, start: int, end: int) -> SavedState | None:
        """Save the full-attention cells of these positions. Return None if that fails."""
        scratch = self._capabilities.scratch
        assert scratch is not None
        self.memory.share(id, scratch, start, end)
        has_only_cells = self._capabilities.rewinds or self.memory.drop_partial(scratch)
        state = self.memory.save(scratch) if has_only_cells else None
        self.memory.clear(scratch)
        return state

    def load_block(self, id: int, end: int, state: SavedState) -> bool:
        """Extend a sequence's cells to `end`. For a moment, all of the block's cells are needed.

        A hybrid or sliding-window sequence then needs a partial state before it can go on.
        """
        scratch = self._capabilities.scratch
        assert scratch is not None
        if not self.memory.load(scratch, state):
            return False
        start = self.cells.lengths[id]
        self.memory.share(scratch, id, start, end)
        self.memory.clear(scratch)
        self.cells.grow(id, end - start)
        return True

    def swap_ids(self, first: int, second: int) -> None:
        """Exchange two slots' sequence ids, and with them their separate caches."""
        other = {first: second, second: first}
        lengths = self.cells.lengths
        saved = [(id, lengths[id], self.memory.save(id)) for id in other if lengths[id]]
        for id in other:
            self.clear(id)
        for id, n, state in saved:
            if not self.load(other[id], n, state):
                raise RuntimeError("llama.cpp cannot read back a sequence's state")
        self.slot_ids = [other.get(id, id) for id in self.slot_ids]
        for sequence, id in zip(self.slots, self.slot_ids, strict=True):
            if sequence:
                sequence.id = id

    def faults(self) -> Iterator[str]:
        """Yield a message for each disagreement within the bookkeeping, or with llama.cpp."""
        cells = self.cells
        by_id = {sequence.id: sequence for sequence in self.index}
        if len(by_id) != len(list(self.index)) or by_id.keys() & self.free_spare_ids:
            yield "a sequence id is given twice"
        for slot, sequence in enumerate(self.slots):
            if by_id.get(self.slot_ids[slot]) is not sequence:
                yield f"slot {slot} and the index disagree"
        for id in range(self._capabilities.n_slots + self._capabilities.n_spare):
            holder = by_id.get(id)
            phase = holder.phase if holder else Phase.CACHED
            n_used = holder.n_computed if holder else 0
            if phase is Phase.LOADING and not (n_used or self._capabilities.rewinds):
                continue  # llama.cpp does not count cells that lack their partial state
            n_real = self.memory.length(id)
            # A running sequence may have more cells, for a draft or for padding.
            agrees = n_real == n_used if phase is Phase.CACHED else n_real >= n_used
            if n_real != cells.lengths[id] or not agrees:
                yield f"id {id} has {n_real} cells: {cells.lengths[id]} counted, {n_used} used"
        if cells.free < 0 or cells.free != cells.capacity - cells.held_by(cells.lengths):
            yield f"{cells.free} cells are counted as free"
