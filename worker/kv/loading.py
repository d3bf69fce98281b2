"""From the shared tiers to the device. Threads read and check; the loop copies what is ready."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from protocol.results import Tier
from worker.engine.interface import SavedState
from worker.kv.checkpoints import Checkpoint
from worker.kv.device import DeviceTier
from worker.kv.shared import SharedTiers, Stored
from worker.kv.stored import StoredPrefix
from worker.scheduling.sequence import Sequence

_AHEAD_BYTES, _AHEAD_BLOCKS = 2**28, 32  # that are read before the loop takes them

Reserve = Callable[[int], bool]  # frees so many cells


class Load:
    """Brings a stored prefix into a sequence, one entry at a time.

    It stops at the first entry that is gone, damaged or without room. A dense cache keeps the
    blocks before that one. Any other cache cannot use them without the checkpoint, and is emptied.
    """

    def __init__(
        self, sequence: Sequence, prefix: StoredPrefix, tiers: SharedTiers, device: DeviceTier
    ) -> None:
        self._sequence, self._prefix, self._tiers, self._device = sequence, prefix, tiers, device
        self._unread = deque(prefix.wanted)
        self._reads: deque[tuple[Stored, Future[SavedState | None]]] = deque()
        self.position = prefix.usable
        self.partial_state: SavedState | None = None
        """That of the prefix's checkpoint, once it has been read."""
        self._read_ahead()
        tiers.renew(prefix.parts[-1].entry)
        if prefix.checkpoint:
            tiers.renew(prefix.checkpoint.entry)

    @property
    def is_over(self) -> bool:
        return not self._reads

    @property
    def is_ready(self) -> bool:
        """Whether `advance` has an entry to copy."""
        return bool(self._reads) and self._reads[0][1].done()

    def advance(self, reserve: Reserve) -> None:
        """Take the next entry: a checkpoint, a block or a whole state."""
        stored, read = self._reads.popleft()
        entry, state = stored.entry, read.result()
        if state is None:
            done = False
        elif stored is self._prefix.checkpoint:
            self.partial_state, done = state, True
        else:
            n_cells = self._device.cells.lengths[self._sequence.id]
            copy = self._add_block if self._prefix.in_blocks else self._replace
            done = (
                entry.start <= n_cells and reserve(entry.end - entry.start) and copy(stored, state)
            )
        if not done:
            self.cancel()
            return
        self._read_ahead()

    def cancel(self) -> None:
        while self._reads:
            self._reads.pop()[1].cancel()
        if self._device.cells.lengths[self._sequence.id] > self._sequence.n_computed:
            self._device.clear(self._sequence.id)

    def _add_block(self, stored: Stored, state: SavedState) -> bool:
        sequence, device, usable = self._sequence, self._device, self._prefix.usable
        end = min(stored.entry.end, usable)
        if end <= device.cells.lengths[sequence.id]:
            return True
        if not device.load_block(sequence.id, end, state):
            self._tiers.discard(stored)
            return False
        self._note_tier(stored)
        if self.partial_state is None:
            sequence.n_computed = end
            return True
        # Until its checkpoint is in place, none of it counts, and no other task may start from it.
        sequence.n_computed = 0
        if end == usable and device.rewind(sequence.id, end, self.partial_state):
            sequence.n_computed = end
        return True

    def _replace(self, stored: Stored, state: SavedState) -> bool:
        sequence, prefix, partial = self._sequence, self._prefix, self.partial_state
        if not self._device.load(sequence.id, stored.entry.end, state):
            self._tiers.discard(stored)
            return False
        checkpoint = Checkpoint(prefix.usable, len(partial), partial) if partial else None
        sequence.n_computed = self._device.go_back(sequence.id, prefix.shared, checkpoint)
        self._note_tier(stored)
        return True

    def _note_tier(self, stored: Stored) -> None:
        if self._sequence.tier is not Tier.DISK:
            self._sequence.tier = stored.tier.kind

    def _read_ahead(self) -> None:
        n_bytes = sum(stored.row.n_bytes for stored, _ in self._reads)
        while self._unread and n_bytes < _AHEAD_BYTES and len(self._reads) < _AHEAD_BLOCKS:
            stored = self._unread.popleft()
            self._reads.append((stored, self._tiers.read(stored)))
            n_bytes += stored.row.n_bytes
