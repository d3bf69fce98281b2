"""Keep the running slots on consecutive sequence ids.

With a cache for each sequence, every gap in the ids costs a further pass over the weights. Slots
that finish at different times leave just such gaps.
"""

from collections.abc import Mapping

from protocol.costs import Costs
from worker.kv.device import DeviceTier


def gap_to_close(running: set[int], lengths: Mapping[int, int]) -> tuple[int, int] | None:
    """Return the ids to swap: a running one apart from most others, and an idle one among them."""
    if not running or max(running) - min(running) < len(running):
        return None
    starts = range(len(lengths) - len(running) + 1)
    windows = (set(range(start, start + len(running))) for start in starts)
    fullest = max(windows, key=lambda window: len(running & window))
    outlier = min(running - fullest, key=lengths.__getitem__)
    gap = min(fullest - running, key=lengths.__getitem__)
    return outlier, gap


class Packer:
    """Closes the gaps between running sequence ids, when that pays."""

    def __init__(self, device: DeviceTier, costs: Costs) -> None:
        self._device = device
        self._costs = costs
        self._lost_seconds = 0.0  # to the current gaps

    def pack(self) -> None:
        """Close a gap once it has cost as much as the move, since it may close by itself."""
        device = self._device
        running = {s.id for s in device.running}
        lengths = {id: device.cells.lengths[id] for id in device.slot_ids}
        pair = gap_to_close(running, lengths)
        if not pair:
            self._lost_seconds = 0.0
            return
        self._lost_seconds += self._costs.step(1) / 2  # at least every other step is one too many
        n_bytes = sum(map(device.memory.size, pair))
        if self._lost_seconds >= 2 * self._costs.copy_seconds(n_bytes, len(pair)):
            device.swap_ids(*pair)
            self._lost_seconds = 0.0
