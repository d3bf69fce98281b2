"""From the device to the host tier, where the way there and back costs less than computing."""

from itertools import pairwise

from protocol.costs import Costs
from worker.engine.interface import Capabilities
from worker.kv.device import DeviceTier
from worker.kv.host import HostTier, Snapshot
from worker.kv.matching import SHORTEST
from worker.scheduling.sequence import Sequence

_BLOCK = 256  # tokens; a load copies at most this many that the device has already


class Offloader:
    def __init__(
        self,
        device: DeviceTier,
        host: HostTier,
        costs: Costs,
        can: Capabilities,
        n_checkpoints: int,
    ) -> None:
        self._device, self._host, self._costs, self._can = device, host, costs, can
        self._n_checkpoints = n_checkpoints

    def store(self, sequence: Sequence) -> bool:
        """Where the cache can be saved in parts, those that the host has are not copied again."""
        host, device, n = self._host, self._device, sequence.n_reusable
        in_parts = self._can.scratch is not None
        tokens = sequence.tokens[:n].tobytes()
        n_known, nearest = next(host.index.nearest(sequence.key, tokens), (0, None))
        if n == n_known and self._can.rewinds:
            return False
        start = n_known if in_parts else 0
        known = [block for block in host.blocks(nearest) if block.start < start] if nearest else []
        edges = [start, *range((start // _BLOCK + 1) * _BLOCK, n, _BLOCK), n]
        n_copies = len(edges) - 1 if in_parts else 1
        n_bytes = device.memory.size(sequence.id)
        if in_parts:  # each part has a header, for which one token more is ample
            n_bytes = n_bytes * (n - start + 2 * n_copies) // sequence.n_computed
        if not self._costs.worth_copying(2 * n_bytes, 2 * n_copies, start, n):
            return False
        host.set_blocks(sequence, known)
        if nearest and nearest.n_reusable - n_known < SHORTEST:
            host.drop(nearest)  # an earlier turn of this conversation
        if not host.reserve(sequence, n_bytes):
            return False
        if in_parts:
            new = [
                Snapshot(*span, device.save_part(sequence.id, *span)) for span in pairwise(edges)
            ]
        else:
            new = [Snapshot(0, sequence.n_computed, device.memory.save(sequence.id))]
        host.set_blocks(sequence, known + new)
        return host.reserve(sequence, 0)

    def checkpoint(self, sequence: Sequence) -> None:
        host, memory, n = self._host, self._device.memory, sequence.n_computed
        kept = host.checkpoints(sequence).copy()
        n_bytes = memory.size(sequence.id, partial=True)
        if not self._costs.worth_copying(2 * n_bytes, 2, kept[-1].end if kept else 0, n):
            return
        # The first is most likely the end of a system prompt that others share.
        while kept and (
            len(kept) >= self._n_checkpoints or n_bytes * (len(kept) + 1) > host.capacity
        ):
            del kept[min(1, len(kept) - 1)]
        host.set_checkpoints(sequence, kept)
        if host.reserve(sequence, n_bytes):
            new = Snapshot(n, n, memory.save(sequence.id, partial=True))
            host.set_checkpoints(sequence, [*kept, new])
