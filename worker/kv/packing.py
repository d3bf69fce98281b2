"""Keep the running slots on consecutive sequence ids.

With a cache for each sequence, every gap in the ids costs a further pass over the weights. Slots
that finish at different times leave just such gaps.
"""

from collections.abc import Mapping

from protocol.costs import Costs
from worker.kv.device import DeviceTier


def gap_to_close(running: set[int], lengths: Mapping[int, int]) -> tuple[int, int] | None:
    """A running id that lies apart from most others, and an idle one that lies among them."""
    if not running or max(running) - min(running) < len(running):
        return None
    starts = range(len(lengths) - len(running) + 1)
    windows = ({*range(start, start + len(running))} for start in starts)
    fullest = max(windows, key=lambda window: len(running & window))
    return min(running - fullest, key=lengths.__getitem__), min(
        fullest - running, key=lengths.__getitem__
    )


class Packer:
    def __init__(self, device: DeviceTier, costs: Costs) -> None:
        self._device, self._costs = device, costs
        self._lost = 0.0  # seconds, to the gaps that there are now

    def pack(self) -> None:
        """A gap may close by itself, so it is closed only once it has cost as much as the move."""
        device = self._device
        running = {s.id for s in device.running}
        lengths = {id: device.cells.lengths[id] for id in device.slot_ids}
        if not (pair := gap_to_close(running, lengths)):
            self._lost = 0.0
            return
        self._lost += self._costs.step(1) / 2  # at least every other step is one too many
        if self._lost >= 2 * self._costs.copying(sum(map(device.memory.size, pair)), len(pair)):
            device.swap(*map(device.slot_ids.index, pair))
            self._lost = 0.0
