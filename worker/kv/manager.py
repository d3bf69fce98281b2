"""The one owner of a worker's KV memory: match a prompt, reserve cells, commit a plan, release."""

import time
from collections.abc import Callable, Iterable
from concurrent import futures
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

from protocol.costs import Costs
from protocol.media import whole_spans
from protocol.messages import TierUse
from protocol.results import Tier
from protocol.tasks import CachedConversation
from worker.engine.interface import Capabilities, Memory, SavedState
from worker.engine.plan import Chunk
from worker.kv.checkpoints import Checkpoints, marks_of
from worker.kv.device import DeviceTier
from worker.kv.erasing import belongs_to
from worker.kv.loading import Load
from worker.kv.matching import Match, Matcher, Matches
from worker.kv.names import BLOCK, SHORTEST, TEMPLATE_TAIL
from worker.kv.offloading import Offloader
from worker.kv.packing import Packer
from worker.kv.stored import StoredSequences
from worker.kv.writing import Writer
from worker.scheduling.sequence import Phase, Sequence

_LOAD_SECONDS = 0.02  # for which loads may hold up a step
_TILES_OF_CONTEXT = 6  # after so many, a whole tile takes less time than three quarters of one


class KvBudget(NamedTuple):
    checkpoint_bytes: int
    keeps: bool = True  # whether a cache may stay on the device when it loses its slot
    n_checkpoints: int = 8  # of one sequence


class CacheChanges(NamedTuple):
    """As a `Step` has them."""

    stored: dict[int, int]
    evicted: dict[int, None]
    published: list[int]


class Outcome(Enum):
    PLACED = auto()
    LATER = auto()  # another sequence is about to compute or store its prompt, or to leave its slot
    NO_ROOM = auto()  # beside the running ones


class KvManager:
    def __init__(
        self,
        memory: Memory,
        capabilities: Capabilities,
        costs: Costs,
        budget: KvBudget,
        stored: StoredSequences,
    ) -> None:
        self._capabilities, self._costs, self._keeps = capabilities, costs, budget.keeps
        self._device, self._stored, self._tiers = (
            DeviceTier(memory, capabilities),
            stored,
            stored.tiers,
        )
        n_checkpoints = 0 if capabilities.rewinds else budget.n_checkpoints
        self._checkpoints = Checkpoints(
            memory,
            capabilities,
            costs,
            budget.checkpoint_bytes,
            n_checkpoints,
            self._tiers.set_aside,
        )
        self._matcher = Matcher(self._device, stored, self._checkpoints, costs, capabilities)
        writer = Writer(self._device, stored, self._checkpoints, costs, capabilities)
        self._offloader = Offloader(self._device, stored, writer, costs)
        self._packer = Packer(self._device, costs)
        self._starting: dict[Sequence, Load | None] = {}  # those that wait for room, or load
        self._changes = CacheChanges({}, {}, [])

    @property
    def n_free(self) -> int:
        return self._device.cells.free

    @property
    def slots(self) -> list[Sequence | None]:
        return self._device.slots

    @property
    def is_busy(self) -> bool:
        """Whether `transfer` has more to do."""
        return bool(self._starting) or self._offloader.is_busy

    @property
    def has_news(self) -> bool:
        return bool(self._changes.published)

    def use(self) -> tuple[TierUse, ...]:
        cells, each = self._device.cells, self._costs.token_bytes
        device = TierUse(Tier.DEVICE, (cells.capacity - cells.free) * each, cells.capacity * each)
        return device, *self._tiers.use()

    def take_changes(self) -> CacheChanges:
        """Since the last call."""
        changes, self._changes = self._changes, CacheChanges({}, {}, [])
        return changes

    def match(self, sequence: Sequence) -> Outcome:
        """Start a waiting sequence in its slot, from the best cache that any tier has."""
        found, marks = self._matcher.match(sequence), bool(self._checkpoints.n_each)
        if found.leader and (self._capabilities.rewinds or marks):
            leader, n_shared = found.leader
            leader.marks |= {n_shared} if marks else set()
            return Outcome.LATER
        n_found = (found.far or found.near).usable
        if sequence.reuses and self._offloader.is_writing(sequence, n_found + SHORTEST):
            return Outcome.LATER
        if not self._fits(sequence, found.near):
            return Outcome.NO_ROOM
        if (copied := found.near.source) and found.near is not found.own and self._crowds(copied):
            self._evict(copied)  # it may come back from the host
            return self.match(sequence)
        leaving = self._pushed_out(sequence.slot, found)
        if leaving and not self._offloader.write_out(leaving):
            return Outcome.LATER
        sequence.n_prompt, sequence.changed_at = len(sequence.tokens), found.fork * found.changed
        sequence.wanted = _continues(found)
        sequence.fork = found.fork if found.fork >= n_found + SHORTEST else 0
        load = None
        if found.far:  # before the slot's old cache can push it out
            load = Load(sequence, found.far, self._tiers, self._device)
        near = Match() if found.far and not found.far.in_blocks else found.near
        self._checkpoints.set(sequence, self._checkpoints.of(near.source) if near.source else [])
        sequence.n_computed, sequence.phase = self._seat(sequence, found, near), Phase.LOADING
        self._checkpoints.keep_until(sequence, sequence.n_computed)
        sequence.tier = Tier.DEVICE if sequence.n_computed else None
        if not load and self._make_room():
            self._begin(sequence)
        else:
            self._starting[sequence] = load
        return Outcome.PLACED

    def transfer(self, *, idle: bool) -> None:
        """Make room, load what has been read, or write behind, for as long as a step may wait."""
        if not self._starting:
            self._offloader.write_behind(idle=idle)
        elif self._make_room():
            self._advance_loads()
        for sequence in self._offloader.published():
            self._changes.published.append(sequence.task)
            if sequence.id < 0:
                self._changes.evicted[sequence.task] = None

    def hurry(self) -> None:
        """This worker will be replaced, so all that it holds is wanted elsewhere."""
        self._offloader.hurries = True

    def flush(self, meanwhile: Callable[[], None]) -> None:
        """Return once the shared tiers have every released sequence."""
        self._offloader.note_outdated()
        while self._offloader.is_busy:
            self.transfer(idle=True)
            futures.wait(self._tiers.drained(), _LOAD_SECONDS)
            meanwhile()
        last = self._tiers.drained()
        while futures.wait(last, _LOAD_SECONDS).not_done:
            meanwhile()

    def reserve(self, n_cells: int, *spared: Sequence | None) -> bool:
        """Evict the caches that no task uses, least recently used first, until so many are free."""
        while self._device.cells.free < n_cells:
            if not (victim := self._least_recently_used(self._device.index, spared)):
                return False
            self._evict(victim)
        return True

    def commit(self, sequence: Sequence, chunk: Chunk) -> None:
        """The chunk has been launched. Whatever reads its cells from now on will wait for them."""
        self._offloader.begin_step()
        self._device.cells.grow(chunk.sequence, len(chunk.tokens) + chunk.n_padding)
        sequence.n_computed = min(chunk.position + len(chunk.tokens), len(sequence.tokens))
        sequence.has_guessed = chunk.position < sequence.n_computed < chunk.position + chunk.width
        if sequence.marks and sequence.n_computed in sequence.marks:
            sequence.marks.remove(sequence.n_computed)
            self._checkpoints.take(sequence)
            if self._stored.in_blocks:
                sequence.write_at = 0  # its blocks are of use up to here
        if sequence.n_computed >= sequence.write_at:
            self._offloader.note(sequence)

    def trim(self, sequence: Sequence) -> None:
        """Free the cells of padding, and of a draft's rejected part."""
        cut = self._device.take_back if sequence.has_guessed else self._device.truncate
        sequence.has_guessed = False
        if not cut(sequence.id, sequence.n_computed):
            # Only a failed task can leave such a cache a token over.
            self._device.clear(sequence.id)
            self._checkpoints.set(sequence, [])
            sequence.n_computed = 0

    def release(self, sequence: Sequence) -> None:
        """Its task is over, however it ended. What it computed stays for others."""
        placed, sequence.phase = sequence.phase is not Phase.WAITING, Phase.CACHED
        if not placed:
            return
        if load := self._starting.pop(sequence, None):
            load.cancel()
            self._checkpoints.keep_until(sequence, sequence.n_computed)
        if self._capabilities.rewinds:
            sequence.n_computed = whole_spans(sequence.tokens, sequence.n_computed)
        self.trim(sequence)
        del sequence.tokens[sequence.n_computed :]
        sequence.marks, sequence.draft, sequence.spans = set(), None, {}
        self._device.index.put(sequence)
        self._checkpoints.note_end(sequence)
        self._changes.stored[sequence.task] = sequence.n_reusable
        self._offloader.note(sequence)

    def shift(self, sequence: Sequence, start: int, n: int) -> None:
        """Drop n tokens from its middle. Call just before a decode, which carries that out."""
        device, id, length = self._device, sequence.id, sequence.n_computed
        movable = self._capabilities.rewinds and start + n <= length
        # Moving a cell moves it for every sequence that shares it, so take cells of its own first.
        if movable and device.cells.shared_until(id) > start:
            state = device.memory.save(id)
            device.clear(id)
            movable = self.reserve(length) and device.load(id, length, state)
        del sequence.tokens[start : start + n]
        if movable and device.memory.cut(id, start, n):
            device.cells.truncate(id, start)
            device.cells.grow(id, length - n - start)
            sequence.n_computed, sequence.cut_at = length - n, start
        else:
            device.clear(id)  # and compute it all again
            sequence.n_computed, sequence.cut_at = 0, None
        self._checkpoints.set(sequence, [])
        self._offloader.forget(sequence)
        device.index.put(sequence)

    def pack(self) -> None:
        if not self._capabilities.unified:
            self._packer.pack()

    def save(self, slot: int) -> SavedState:
        return self._device.memory.save(self._device.slot_ids[slot])

    def restore(self, sequence: Sequence, state: SavedState) -> bool:
        """Put a saved sequence in its empty slot. False if that cannot be done."""
        id, n = self._device.slot_ids[sequence.slot], len(sequence.tokens)
        if not (self.reserve(n) and self._device.load(id, n, state)):
            return False
        sequence.n_computed, sequence.n_prompt, sequence.phase = n, n, Phase.CACHED
        self._device.seat(sequence)
        return True

    def vacate(self, slot: int) -> None:
        if sequence := self.slots[slot]:
            self._device.clear(self._forget(sequence))

    def erase(self, only: tuple[CachedConversation, ...]) -> Callable[[], None]:
        """Erase these conversations from the device, or with none all that is not running.

        Returns a call that erases them from the shared tiers, for another thread to make.
        """
        for sequence in [s for s in self._device.index if s.phase is Phase.CACHED]:
            has_slot = sequence in self.slots
            if not only or any(belongs_to(sequence, each, has_slot=has_slot) for each in only):
                self._device.clear(self._forget(sequence))
        branches = [branch for each in only for branch in self._stored.branches(each)]
        return partial(self._tiers.erase, branches if only else None)

    def check_integrity(self) -> None:
        """Compare the books with each other, and with llama.cpp's cache."""
        if faults := [*self._device.faults(), *self._checkpoints.faults(self._device.index)]:
            raise AssertionError("; ".join(faults))

    def _fits(self, sequence: Sequence, near: Match) -> bool:
        running = self._device.running
        if sum(len(s.tokens) for s in (*running, sequence)) <= self._capabilities.n_cells:
            return True
        held, n_shared = {s.id: s.n_computed for s in running}, 0
        if near.source and self._capabilities.shares_cells:
            held.setdefault(near.source.id, n_shared := near.usable)
        n_coming = sum(s.n_pending for s in running) + len(sequence.tokens) - n_shared
        return self._device.cells.held_by(held) + n_coming <= self._capabilities.n_cells

    def _crowds(self, source: Sequence) -> bool:
        """Whether an idle cache leaves no room for a copy of itself."""
        if self._capabilities.shares_cells or source.phase is not Phase.CACHED:
            return False
        n_running = sum(len(s.tokens) for s in self._device.running)
        return n_running + 2 * source.n_computed > self._capabilities.n_cells

    def _make_room(self) -> bool:
        """Evict the idle caches that running prompts would push out. False while one is written.

        Where attention converts every cell in use, all idle caches go.
        """
        device = self._device
        n_coming = sum(len(s.tokens) - device.cells.lengths[s.id] for s in device.running)
        evicts_all = self._capabilities.converts_cache and self._keeps
        while evicts_all or device.cells.free < n_coming:
            victim = self._least_recently_used(device.index, ())
            if not victim:
                break
            victim.wanted |= evicts_all  # it would have stayed, so it is copied at any price
            if self._is_worth_keeping(victim, 0) and not self._offloader.write_out(victim):
                return False
            self._evict(victim)
        return True

    def _advance_loads(self) -> None:
        deadline = time.monotonic() + _LOAD_SECONDS
        for sequence, load in [*self._starting.items()]:
            while load and load.is_ready and time.monotonic() < deadline:
                load.advance(self.reserve)
            if load and not load.is_over:
                continue
            del self._starting[sequence]
            self._checkpoints.keep_until(sequence, sequence.n_computed)
            if load and load.partial_state and sequence.n_computed == load.position:
                self._checkpoints.take(sequence, load.partial_state)
            self._begin(sequence)

    def _seat(self, sequence: Sequence, found: Matches, near: Match) -> int:
        """Keep what the slot holds, and put the match there. Returns the tokens gained."""
        device, id, own = self._device, self._device.slot_ids[sequence.slot], found.own
        if resident := self.slots[sequence.slot]:
            self._displace(resident, found)
        device.seat(sequence)
        if near is own:
            return device.go_back(id, own.shared, own.checkpoint)
        device.clear(id)
        return self._copy(near, sequence)

    def _begin(self, sequence: Sequence) -> None:
        """It has all that it will get from caches."""
        n = sequence.n_computed
        n_back = 0 if sequence.spans else self._short_of_a_tile(len(sequence.tokens), n)
        if (n_kept := whole_spans(sequence.tokens, n - n_back)) < n:
            n = self._device.go_back(sequence.id, n_kept, None)
        self._checkpoints.keep_until(sequence, n)
        sequence.n_computed, sequence.n_cached, sequence.phase = n, n, Phase.PREFILL
        if self._checkpoints.n_each and sequence.reuses:
            sequence.marks |= marks_of(sequence, self._capabilities)
            if n == sequence.fork > 0:  # its window still had the cells to go back to there
                self._checkpoints.take(sequence)
        sequence.marks = {mark for mark in sequence.marks if mark > n}
        sequence.write_at = n + BLOCK
        if n >= SHORTEST:
            self._offloader.earn(self._costs.computing(0, n), sequence.tier)

    def _copy(self, match: Match, sequence: Sequence) -> int:
        """From elsewhere on the device, into an empty slot."""
        device, capabilities, source, id = (
            self._device,
            self._capabilities,
            match.source,
            sequence.id,
        )
        if not source:
            return 0
        source.last_user = sequence.task
        if not capabilities.unified:
            # llama.cpp would put its own copy off until the next decode, after saves and loads.
            n_cells = device.cells.lengths[source.id]
            loaded = device.load(id, n_cells, device.memory.save(source.id))
            return device.go_back(id, match.shared, match.checkpoint) if loaded else 0
        if not (capabilities.shares_cells or self.reserve(source.n_computed, source)):
            return 0
        state = match.checkpoint.read(device.memory) if match.checkpoint else None
        if capabilities.copies_partial_state and state is None:
            state = device.memory.save(source.id, partial=True)
        device.share(source.id, id, match.usable)
        n = match.usable if state is None or device.rewind(id, match.usable, state) else 0
        if source.id >= capabilities.n_slots and source.n_reusable - n < SHORTEST:
            device.clear(self._forget(source))  # this is that conversation's next turn
        return n

    def _short_of_a_tile(self, n_tokens: int, n_cached: int) -> int:
        """How many cached tokens are better computed again, to fill the prompt's one tile."""
        tile, n_left = self._capabilities.tile, n_tokens - n_cached
        long = self._capabilities.rewinds and n_cached >= _TILES_OF_CONTEXT * tile
        return tile - n_left if long and 3 * tile <= 4 * n_left < 4 * tile else 0

    def _pushed_out(self, slot: int, found: Matches) -> Sequence | None:
        """Return the cache that must be written out before this slot has room for a newcomer."""
        resident = self.slots[slot]
        if not (resident and self._outlives_its_slot(resident, found.own)):
            return None
        if self._device.spare_ids and self._keeps:
            return None
        victim = self._oldest_spare(found.near.source)
        if not victim:
            return resident
        return victim if self._is_worth_keeping(victim, 0) else None

    def _displace(self, resident: Sequence, found: Matches) -> None:
        """It leaves the slot, where its cells stay for the newcomer to cut back."""
        device = self._device
        if not self._outlives_its_slot(resident, found.own):
            self._forget(resident)
            return
        if not device.spare_ids and (victim := self._oldest_spare(found.near.source)):
            self._evict(victim)
        if device.spare_ids and self._keeps:
            device.move_to_spare(resident)
        else:
            self._offload(resident)

    def _outlives_its_slot(self, resident: Sequence, own: Match) -> bool:
        """An old reply is not worth a further checkpoint, if its next turn has left it out."""
        goes_on = own.usable >= max(resident.n_prompt - TEMPLATE_TAIL, SHORTEST)
        if goes_on and not self._capabilities.rewinds:
            return False
        return self._is_worth_keeping(resident, own.shared)

    def _oldest_spare(self, spared: Sequence | None) -> Sequence | None:
        in_spares = (s for s in self._device.index if s.id >= self._capabilities.n_slots)
        return self._least_recently_used(in_spares, [spared])

    def _evict(self, victim: Sequence) -> None:
        keep = self._is_worth_keeping(victim, 0)
        self._device.clear(self._offload(victim) if keep else self._forget(victim))

    def _is_worth_keeping(self, sequence: Sequence, n_staying: int) -> bool:
        """Not if another sequence on the device has nearly all of it."""
        if self._capabilities.rewinds:
            nearest = self._device.index.nearest(sequence.key, sequence.tokens.tobytes())
            covers = (min(n, other.n_reusable) for n, other in nearest if other is not sequence)
            n_staying = max(n_staying, next(covers, 0))
        return sequence.n_reusable - n_staying >= SHORTEST

    def _least_recently_used(
        self, among: Iterable[Sequence], spared: Iterable[Sequence | None]
    ) -> Sequence | None:
        idle = (s for s in among if s.phase is Phase.CACHED and s not in spared)
        return min(idle, key=lambda s: max(s.task, s.last_user), default=None)

    def _offload(self, sequence: Sequence) -> int:
        """This and `_forget` return the id that it had, whose cells are still there."""
        self._offloader.evict(sequence)
        return self._forget(sequence)

    def _forget(self, sequence: Sequence) -> int:
        """While it is on its way to the host, the gateway goes on looking for it here."""
        self._checkpoints.set(sequence, [])
        self._offloader.forget(sequence)
        if not self._offloader.is_publishing(sequence):
            self._changes.evicted[sequence.task] = None
        return self._device.unseat(sequence)


def _continues(found: Matches) -> bool:
    """Whether it goes on from all of another's prompt, or needs what was stored."""
    source = found.near.source
    n_asked = max(source.n_prompt - TEMPLATE_TAIL, SHORTEST) if source else 0
    return bool(found.far) or 0 < n_asked <= found.near.shared
