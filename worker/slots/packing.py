"""Keep the running slots on consecutive sequence ids.

With a cache for each sequence, llama.cpp splits a batch at every gap in the ids, and each part
reads all the weights again. Slots that finish at different times leave just such gaps.
"""

from collections.abc import Sequence

from worker.engine.cache import KvCache
from worker.slots.slot import Slot

_TOKENS_A_STEP = 256  # moving this much of a cache costs about what a gap costs one step


def gap_to_close(slots: Sequence[Slot]) -> tuple[Slot, Slot] | None:
    """A running slot that lies apart from most others, and an idle one that lies among them."""
    running = {slot.sequence for slot in slots if slot.running}
    if not running or max(running) - min(running) < len(running):
        return None
    windows = (range(start, start + len(running)) for start in range(len(slots) - len(running) + 1))
    fullest = max(windows, key=lambda window: len(running.intersection(window)))
    strays = [slot for slot in slots if slot.running and slot.sequence not in fullest]
    gaps = [slot for slot in slots if not slot.running and slot.sequence in fullest]
    return min(strays, key=lambda slot: slot.position), min(gaps, key=lambda slot: slot.position)


class Packer:
    def __init__(self, slots: Sequence[Slot], cache: KvCache) -> None:
        self._slots, self._cache = slots, cache
        self._steps_with_gaps = 0

    def pack(self) -> None:
        """A gap may close by itself, so it is closed only once it has cost as much as the move."""
        if not (pair := gap_to_close(self._slots)):
            self._steps_with_gaps = 0
            return
        self._steps_with_gaps += 1
        stray, idle = pair
        if self._steps_with_gaps * _TOKENS_A_STEP >= stray.position + idle.position:
            self._cache.swap(stray.sequence, idle.sequence)
            stray.sequence, idle.sequence = idle.sequence, stray.sequence
            self._steps_with_gaps = 0
