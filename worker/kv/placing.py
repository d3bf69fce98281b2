"""Put a new sequence in its slot, with the cache that matching.py has found for it."""

import time

from protocol.costs import Costs
from protocol.media import prefix_of_whole_spans
from protocol.results import Tier
from worker.engine.interface import Capabilities
from worker.kv.checkpoints import Checkpoints, plan_checkpoints
from worker.kv.device import DeviceTier
from worker.kv.eviction import Evictor
from worker.kv.loading import Load
from worker.kv.matching import Match, Matches
from worker.kv.names import BLOCK, MIN_TOKENS
from worker.kv.offloading import Offloader
from worker.kv.shared import SharedTiers
from worker.scheduling.sequence import Phase, Sequence

_LOAD_SECONDS = 0.02  # for which loads may hold up a step
_TILES_OF_CONTEXT = 6  # after so many, a whole tile takes less time than three quarters of one


class Placer:
    """Takes sequences from WAITING to PREFILL.

    In between, a sequence is LOADING: it waits for entries from the shared tiers, or for room.
    """

    def __init__(
        self,
        device: DeviceTier,
        tiers: SharedTiers,
        checkpoints: Checkpoints,
        evictor: Evictor,
        offloader: Offloader,
        costs: Costs,
        capabilities: Capabilities,
    ) -> None:
        self._device = device
        self._tiers = tiers
        self._checkpoints = checkpoints
        self._evictor = evictor
        self._offloader = offloader
        self._costs = costs
        self._capabilities = capabilities
        self._loading: dict[Sequence, Load | None] = {}  # None if it only waits for room

    @property
    def is_busy(self) -> bool:
        """Whether `advance` has more to do."""
        return bool(self._loading)

    def fits(self, sequence: Sequence, match: Match) -> bool:
        """Whether the cells suffice for the running sequences and this one, begun from `match`."""
        running = self._device.running
        if sum(len(s.tokens) for s in (*running, sequence)) <= self._capabilities.n_cells:
            return True
        held = {s.id: s.n_computed for s in running}
        n_coming = sum(s.n_pending for s in running) + len(sequence.tokens)
        if match.source and self._capabilities.shares_cells:
            held.setdefault(match.source.id, match.usable)
            n_coming -= match.usable
        return self._device.cells.held_by(held) + n_coming <= self._capabilities.n_cells

    def blocks_copy(self, source: Sequence) -> bool:
        """Whether an idle cache leaves no room for a copy of itself."""
        if self._capabilities.shares_cells or source.phase is not Phase.CACHED:
            return False
        n_running = sum(len(s.tokens) for s in self._device.running)
        return n_running + 2 * source.n_computed > self._capabilities.n_cells

    def place(self, sequence: Sequence, found: Matches) -> None:
        """Give a sequence its slot and its match on the device, and begin to load the rest."""
        sequence.n_prompt = len(sequence.tokens)
        sequence.changed_at = found.fork if found.changed else None
        sequence.wanted = found.continues_a_conversation
        sequence.fork = found.fork if found.fork >= found.usable + MIN_TOKENS else 0
        match = found.on_device
        load = None
        if found.stored:
            # The load begins first, or the slot's old cache could push its entries out of a tier.
            load = Load(sequence, found.stored, self._tiers, self._device)
            if not found.stored.in_blocks:
                match = Match()  # a whole state replaces all that the slot has
        self._checkpoints.set(sequence, self._checkpoints.of(match.source) if match.source else [])
        self._evictor.free_slot(sequence.slot, found)
        self._device.add(sequence)
        if match is found.in_slot:
            sequence.n_computed = self._device.go_back(sequence.id, match.shared, match.checkpoint)
        else:
            self._device.clear(sequence.id)
            sequence.n_computed = self._copy_on_device(match, sequence)
        sequence.phase = Phase.LOADING
        self._checkpoints.keep_until(sequence, sequence.n_computed)
        sequence.tier = Tier.DEVICE if sequence.n_computed else None
        if not load and self._evictor.make_room_for_prompts():
            self._begin_prefill(sequence)
        else:
            self._loading[sequence] = load

    def advance(self) -> None:
        """Make room, copy in the entries that have been read, and start what is complete."""
        if not self._evictor.make_room_for_prompts():
            return
        deadline = time.monotonic() + _LOAD_SECONDS
        for sequence, load in list(self._loading.items()):
            while load and load.is_ready and time.monotonic() < deadline:
                load.advance(self._evictor.reserve)
            if load and not load.is_over:
                continue
            del self._loading[sequence]
            self._checkpoints.keep_until(sequence, sequence.n_computed)
            if load and load.partial_state and sequence.n_computed == load.target_length:
                self._checkpoints.take(sequence, load.partial_state)
            self._begin_prefill(sequence)

    def cancel(self, sequence: Sequence) -> None:
        """Stop loading a sequence, if it is loading."""
        if load := self._loading.pop(sequence, None):
            load.cancel()
            self._checkpoints.keep_until(sequence, sequence.n_computed)

    def _copy_on_device(self, match: Match, sequence: Sequence) -> int:
        """Copy another sequence's prefix into an empty slot. Return the tokens gained."""
        device = self._device
        source = match.source
        if not source:
            return 0
        source.last_used_by = sequence.task
        if not self._capabilities.unified:
            # llama.cpp would put its own copy off until the next decode, after saves and loads.
            n_cells = device.cells.lengths[source.id]
            if not device.load(sequence.id, n_cells, device.memory.save(source.id)):
                return 0
            return device.go_back(sequence.id, match.shared, match.checkpoint)
        needs_cells = not self._capabilities.shares_cells
        if needs_cells and not self._evictor.reserve(source.n_computed, spared=source):
            return 0
        state = None
        if match.checkpoint:
            state = match.checkpoint.read(device.memory)
        elif self._capabilities.copies_partial_state:
            state = device.memory.save(source.id, partial=True)
        n = match.usable
        device.share(source.id, sequence.id, n)
        if state is not None and not device.rewind(sequence.id, n, state):
            n = 0
        if device.is_in_spare(source) and source.n_reusable - n < MIN_TOKENS:
            self._evictor.drop(source)  # the new sequence is that conversation's next turn
        return n

    def _begin_prefill(self, sequence: Sequence) -> None:
        """Hand the scheduler a sequence that has all that it will get from caches."""
        n = sequence.n_computed
        n_again = 0 if sequence.spans else self._n_to_fill_a_tile(len(sequence.tokens), n)
        n_kept = prefix_of_whole_spans(sequence.tokens, n - n_again)
        if n_kept < n:
            n = self._device.go_back(sequence.id, n_kept, None)
        self._checkpoints.keep_until(sequence, n)
        sequence.n_computed = sequence.n_cached = n
        sequence.phase = Phase.PREFILL
        sequence.cache_ready_at = time.monotonic()
        if self._checkpoints.are_enabled and sequence.reuses:
            sequence.checkpoints_due |= plan_checkpoints(sequence, self._capabilities)
            if n and n == sequence.fork:  # its window still had the cells to go back to the fork
                self._checkpoints.take(sequence)
        sequence.checkpoints_due = {mark for mark in sequence.checkpoints_due if mark > n}
        sequence.write_at = n + BLOCK
        if n >= MIN_TOKENS:
            self._offloader.add_savings(self._costs.prefill_seconds(0, n), sequence.tier)

    def _n_to_fill_a_tile(self, n_tokens: int, n_cached: int) -> int:
        """Return how many cached tokens to compute again, so that the prompt fills its one tile."""
        tile = self._capabilities.tile
        n_left = n_tokens - n_cached
        is_long = self._capabilities.rewinds and n_cached >= _TILES_OF_CONTEXT * tile
        return tile - n_left if is_long and 0.75 * tile <= n_left < tile else 0
