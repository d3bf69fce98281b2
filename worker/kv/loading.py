"""From the shared tiers to the device. Threads read and check; the loop copies what is ready."""

import math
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
    """It stops at the first part that is gone, damaged or without room, and keeps those before."""

    def __init__(self, prefix: StoredPrefix, tiers: SharedTiers, *, in_parts: bool) -> None:
        self._prefix, self._tiers, self._in_parts = prefix, tiers, in_parts
        self._unread = deque(prefix.wanted)
        self._reads: deque[tuple[Stored, Future[SavedState | None]]] = deque()
        self.checkpoints: list[Checkpoint] = []
        self._read_ahead()
        tiers.renew(prefix.parts[-1].entry)

    @property
    def is_over(self) -> bool:
        return not self._reads

    @property
    def is_ready(self) -> bool:
        """For `advance`."""
        needed = [*self._reads][: 1 if self._in_parts else None]
        return bool(needed) and all(read.done() for _, read in needed)

    def advance(self, sequence: Sequence, device: DeviceTier, reserve: Reserve) -> None:
        """Copy one block, or a whole state."""
        stored, read = self._reads.popleft()
        entry, state, n = stored.entry, read.result(), 0
        if state and entry.start <= sequence.n_computed and reserve(entry.end - entry.start):
            n = (self._add if self._in_parts else self._replace)(sequence, device, stored, state)
        if n > sequence.n_computed:
            sequence.n_computed = n
            sequence.tier = Tier.DISK if sequence.tier is Tier.DISK else stored.tier.kind
        self._read_ahead() if n and self._in_parts else self.cancel()

    def cancel(self) -> None:
        while self._reads:
            self._reads.pop()[1].cancel()

    def _add(
        self, sequence: Sequence, device: DeviceTier, stored: Stored, state: SavedState
    ) -> int:
        end = min(stored.entry.end, self._prefix.usable)
        if end <= sequence.n_computed or device.load_part(sequence.id, end, state):
            return max(end, sequence.n_computed)
        self._tiers.discard(stored)
        return 0

    def _replace(
        self, sequence: Sequence, device: DeviceTier, stored: Stored, state: SavedState
    ) -> int:
        prefix = self._prefix
        if not device.load(sequence.id, stored.entry.end, state):
            self._tiers.discard(stored)
            return 0
        if prefix.checkpoint and (partial := self._reads.pop()[1].result()):
            self.checkpoints = [Checkpoint(prefix.usable, partial)]
        return device.go_back(sequence.id, prefix.shared, next(iter(self.checkpoints), None))

    def _read_ahead(self) -> None:
        n_bytes = sum(stored.row.n_bytes for stored, _ in self._reads)
        most = _AHEAD_BYTES if self._in_parts else math.inf
        while self._unread and n_bytes < most and len(self._reads) < _AHEAD_BLOCKS:
            stored = self._unread.popleft()
            self._reads.append((stored, self._tiers.read(stored)))
            n_bytes += stored.row.n_bytes
