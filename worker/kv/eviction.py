"""Choose the idle caches that leave the device. An idle cache is a sequence whose task is over."""

from collections.abc import Iterable

from worker.engine.interface import Capabilities
from worker.kv.checkpoints import Checkpoints
from worker.kv.device import DeviceTier
from worker.kv.matching import Match, Matches, next_turn_prefix
from worker.kv.names import MIN_TOKENS
from worker.kv.offloading import Offloader
from worker.scheduling.sequence import Phase, Sequence


class Evictor:
    """Frees cells and slots. The least recently used cache goes first, to the shared tiers."""

    def __init__(
        self,
        device: DeviceTier,
        checkpoints: Checkpoints,
        offloader: Offloader,
        capabilities: Capabilities,
        keeps_idle: bool,
    ) -> None:
        self._device = device
        self._checkpoints = checkpoints
        self._offloader = offloader
        self._capabilities = capabilities
        self._keeps_idle = keeps_idle
        self._evicted: list[int] = []

    def take_evicted(self) -> list[int]:
        """Return the tasks whose tokens have left the device since the last call."""
        evicted = self._evicted
        self._evicted = []
        return evicted

    def report_evicted(self, sequence: Sequence) -> None:
        if sequence.task not in self._evicted:
            self._evicted.append(sequence.task)

    def reserve(self, n_cells: int, spared: Sequence | None = None) -> bool:
        """Evict idle caches at once until so many cells are free. Return False if too few are."""
        while self._device.cells.free < n_cells:
            victim = _least_recently_used(self._device.index, spared)
            if not victim:
                return False
            self.evict(victim)
        return True

    def make_room_for_prompts(self) -> bool:
        """Evict the idle caches that running prompts would push out, each once it is written.

        Return False while one is being written. Where attention converts every cell in use, all
        idle caches go.
        """
        device = self._device
        n_coming = sum(len(s.tokens) - device.cells.lengths[s.id] for s in device.running)
        evicts_all = self._capabilities.converts_cache and self._keeps_idle
        while evicts_all or device.cells.free < n_coming:
            victim = _least_recently_used(device.index)
            if not victim:
                break
            if evicts_all:
                victim.wanted = True  # it would have stayed, so it is copied at any price
            if self._is_worth_keeping(victim) and not self._offloader.write_out(victim):
                return False
            self.evict(victim)
        return True

    def prepare_slot(self, slot: int, found: Matches) -> bool:
        """Write out the cache that `free_slot` will evict, if any. Return False until it is out."""
        resident = self._device.slots[slot]
        if not (resident and self._outlives_its_slot(resident, found.in_slot)):
            return True
        if self._can_move_to_spare:
            return True
        victim = self._oldest_spare(found.on_device.source)
        if not victim:
            return self._offloader.write_out(resident)
        return not self._is_worth_keeping(victim) or self._offloader.write_out(victim)

    def free_slot(self, slot: int, found: Matches) -> None:
        """Move a slot's idle cache away. Its cells stay, for the new sequence to cut back."""
        resident = self._device.slots[slot]
        if not resident:
            return
        if not self._outlives_its_slot(resident, found.in_slot):
            self._remove(resident)
            return
        if not self._device.free_spare_ids:
            victim = self._oldest_spare(found.on_device.source)
            if victim:
                self.evict(victim)
        if self._can_move_to_spare:
            self._device.move_to_spare(resident)
        else:
            self._offloader.write_out_now(resident)
            self._remove(resident)

    def evict(self, victim: Sequence) -> None:
        """Free an idle cache's cells, after writing it out if it is worth keeping."""
        if self._is_worth_keeping(victim):
            self._offloader.write_out_now(victim)
        self.drop(victim)

    def drop(self, sequence: Sequence) -> None:
        """Free an idle cache's cells, without writing it out."""
        id = sequence.id
        self._remove(sequence)
        self._device.clear(id)

    @property
    def _can_move_to_spare(self) -> bool:
        return self._keeps_idle and bool(self._device.free_spare_ids)

    def _remove(self, sequence: Sequence) -> None:
        """Take a sequence off the device's books, and leave its cells."""
        self._checkpoints.set(sequence, [])
        self._offloader.cancel(sequence)
        # While it is on its way to the host, the gateway goes on looking for it here.
        if not self._offloader.is_publishing(sequence):
            self.report_evicted(sequence)
        self._device.remove(sequence)

    def _oldest_spare(self, spared: Sequence | None) -> Sequence | None:
        return _least_recently_used(filter(self._device.is_in_spare, self._device.index), spared)

    def _outlives_its_slot(self, resident: Sequence, in_slot: Match) -> bool:
        """Whether to keep a slot's idle cache, of which the new sequence takes over `in_slot`."""
        # An old reply is not worth a further checkpoint, if its next turn has left it out.
        if not self._capabilities.rewinds and in_slot.usable >= next_turn_prefix(resident):
            return False
        return self._is_worth_keeping(resident, in_slot.shared)

    def _is_worth_keeping(self, sequence: Sequence, n_staying: int = 0) -> bool:
        """Whether enough of it lies beyond `n_staying`, and in no other sequence on the device."""
        if self._capabilities.rewinds:
            nearest = self._device.index.nearest(sequence.key, sequence.tokens.tobytes())
            n_covered = (min(n, other.n_reusable) for n, other in nearest if other is not sequence)
            n_staying = max(n_staying, next(n_covered, 0))
        return sequence.n_reusable - n_staying >= MIN_TOKENS


def _least_recently_used(
    among: Iterable[Sequence], spared: Sequence | None = None
) -> Sequence | None:
    """Return the idle cache to evict. Those of batches' lines go before any live request's."""
    idle = (s for s in among if s.phase is Phase.CACHED and s is not spared)
    return min(idle, key=lambda s: (not s.is_batch, max(s.task, s.last_used_by)), default=None)
