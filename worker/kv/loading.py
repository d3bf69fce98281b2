"""Copy a prefix from the shared tiers to the device. Threads read it, and the loop copies it in."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from protocol.results import Tier
from worker.engine.interface import SavedState
from worker.kv.checkpoints import Checkpoint
from worker.kv.device import DeviceTier
from worker.kv.shared import SharedTiers, StoredEntry
from worker.kv.stored import StoredPrefix
from worker.scheduling.sequence import Sequence

_AHEAD_BYTES = 2**28  # that the threads read before the loop takes them
_AHEAD_ENTRIES = 32


class Load:
    """Brings a stored prefix into a sequence, one entry at a time.

    It stops at the first entry that is gone, damaged or without room. A dense cache keeps the
    blocks before that one. Any other cache cannot use them without the checkpoint, and is emptied.
    """

    def __init__(
        self, sequence: Sequence, prefix: StoredPrefix, tiers: SharedTiers, device: DeviceTier
    ) -> None:
        self._sequence = sequence
        self._prefix = prefix
        self._tiers = tiers
        self._device = device
        self._unread = deque(prefix.to_read)
        self._reads: deque[tuple[StoredEntry, Future[SavedState | None]]] = deque()
        self.target_length = prefix.usable
        self.partial_state: SavedState | None = None  # of the prefix's checkpoint, once it is read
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

    def advance(self, reserve: Callable[[int], bool]) -> None:
        """Copy in the next entry. `reserve` frees so many cells."""
        stored, read = self._reads.popleft()
        state = read.result()
        if state is not None and self._copy_in(stored, state, reserve):
            self._read_ahead()
        else:
            self.cancel()

    def cancel(self) -> None:
        """Stop reading, and free the blocks that still lack their checkpoint."""
        while self._reads:
            _, read = self._reads.pop()
            read.cancel()
        if self._device.cells.lengths[self._sequence.id] > self._sequence.n_computed:
            self._device.clear(self._sequence.id)

    def _copy_in(
        self, stored: StoredEntry, state: SavedState, reserve: Callable[[int], bool]
    ) -> bool:
        """Take a checkpoint, a block or a whole state. Return whether the load can go on."""
        if stored is self._prefix.checkpoint:
            self.partial_state = state
            return True
        entry = stored.entry
        leaves_a_gap = entry.start > self._device.cells.lengths[self._sequence.id]
        if leaves_a_gap or not reserve(entry.end - entry.start):
            return False
        if self._prefix.in_blocks:
            return self._load_block(stored, state)
        return self._load_whole_state(stored, state)

    def _load_block(self, stored: StoredEntry, state: SavedState) -> bool:
        sequence = self._sequence
        end = min(stored.entry.end, self.target_length)
        if end <= self._device.cells.lengths[sequence.id]:
            return True
        if not self._device.load_block(sequence.id, end, state):
            self._tiers.discard(stored)
            return False
        self._record_tier(stored)
        if self.partial_state is None:
            sequence.n_computed = end
            return True
        # Until its checkpoint is in place, none of it counts, and no other task may start from it.
        sequence.n_computed = 0
        if end == self.target_length and self._device.rewind(sequence.id, end, self.partial_state):
            sequence.n_computed = end
        return True

    def _load_whole_state(self, stored: StoredEntry, state: SavedState) -> bool:
        sequence = self._sequence
        if not self._device.load(sequence.id, stored.entry.end, state):
            self._tiers.discard(stored)
            return False
        checkpoint = None
        if self.partial_state:
            checkpoint = Checkpoint(self.target_length, len(self.partial_state), self.partial_state)
        sequence.n_computed = self._device.go_back(sequence.id, self._prefix.shared, checkpoint)
        self._record_tier(stored)
        return True

    def _record_tier(self, stored: StoredEntry) -> None:
        """Note the slowest tier that the sequence has had an entry from."""
        if self._sequence.tier is not Tier.DISK:
            self._sequence.tier = stored.tier.kind

    def _read_ahead(self) -> None:
        n_bytes = sum(stored.row.n_bytes for stored, _ in self._reads)
        while self._unread and n_bytes < _AHEAD_BYTES and len(self._reads) < _AHEAD_ENTRIES:
            stored = self._unread.popleft()
            self._reads.append((stored, self._tiers.read(stored)))
            n_bytes += stored.row.n_bytes
