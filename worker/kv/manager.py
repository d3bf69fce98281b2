"""The slot loop's one way to KV memory.

For each task the loop calls `match` to start it, `reserve` and `commit` around every step, and
`release` at its end. Between steps it calls `transfer`, which copies caches between the tiers.
"""

from collections.abc import Callable
from concurrent import futures
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

from protocol.costs import Costs
from protocol.media import prefix_of_whole_spans
from protocol.messages import TierUse
from protocol.results import Tier
from protocol.tasks import CachedConversation
from worker.engine.interface import Capabilities, Memory, SavedState
from worker.engine.plan import Chunk
from worker.kv.checkpoints import Checkpoints
from worker.kv.device import DeviceTier
from worker.kv.erasing import belongs_to
from worker.kv.eviction import Evictor
from worker.kv.matching import Matcher
from worker.kv.names import MIN_TOKENS
from worker.kv.offloading import Offloader
from worker.kv.packing import Packer
from worker.kv.placing import Placer
from worker.kv.stored import StoredSequences
from worker.kv.writing import Writer
from worker.scheduling.sequence import Phase, Sequence

_POLL_SECONDS = 0.02  # between the callbacks of a flush


class KvBudget(NamedTuple):
    """The limits that the flags set on a worker's caches."""

    checkpoint_bytes: int  # of RAM
    keeps_idle: bool = True  # whether a cache may stay on the device when it loses its slot
    n_checkpoints: int = 8  # of one sequence


class CacheChanges(NamedTuple):
    """What the next `Step` tells the gateway about caches, by task id."""

    stored: dict[int, int]  # ended tasks, and how many of their tokens stay on the device
    evicted: list[int]  # tasks whose tokens have left the device
    published: list[int]  # ended tasks that any worker of this host can load


class Outcome(Enum):
    """Whether `KvManager.match` has started a sequence."""

    PLACED = auto()
    LATER = auto()  # another sequence is about to compute or store its prompt, or to leave its slot
    NO_ROOM = auto()  # it does not fit beside the running sequences


class KvManager:
    """The one owner of a worker's KV memory. Only the loop's thread calls it."""

    def __init__(
        self,
        memory: Memory,
        capabilities: Capabilities,
        costs: Costs,
        budget: KvBudget,
        stored: StoredSequences,
    ) -> None:
        device = DeviceTier(memory, capabilities)
        checkpoints = Checkpoints(
            memory,
            capabilities,
            costs,
            capacity=budget.checkpoint_bytes,
            max_per_sequence=0 if capabilities.rewinds else budget.n_checkpoints,
            on_resize=stored.tiers.set_aside,
        )
        writer = Writer(device, stored, checkpoints, costs, capabilities)
        # Otherwise the lines of a batch need the shared tiers, to share a prefix or to resume.
        shares_cells = capabilities.unified and capabilities.rewinds and budget.keeps_idle
        offloader = Offloader(device, stored, writer, costs, writes_batches=not shares_cells)
        evictor = Evictor(device, checkpoints, offloader, capabilities, budget.keeps_idle)
        self._capabilities = capabilities
        self._costs = costs
        self._stored = stored
        self._device = device
        self._checkpoints = checkpoints
        self._offloader = offloader
        self._evictor = evictor
        self._matcher = Matcher(device, stored, checkpoints, costs, capabilities)
        self._placer = Placer(
            device, stored.tiers, checkpoints, evictor, offloader, costs, capabilities
        )
        self._packer = Packer(device, costs)
        self._released: dict[int, int] = {}  # for `CacheChanges.stored`
        self._published: list[int] = []

    @property
    def n_free(self) -> int:
        """The number of free cells on the device."""
        return self._device.cells.free

    @property
    def slots(self) -> list[Sequence | None]:
        """The sequence in each slot, running or idle."""
        return self._device.slots

    @property
    def is_busy(self) -> bool:
        """Whether `transfer` has more to do."""
        return self._placer.is_busy or self._offloader.is_busy

    @property
    def has_published(self) -> bool:
        """Whether a sequence has been published since the last `take_changes`."""
        return bool(self._published)

    def use(self) -> tuple[TierUse, ...]:
        """Return the bytes in use and the capacity of each tier."""
        cells = self._device.cells
        cell_bytes = self._costs.token_bytes
        n_used = cells.capacity - cells.free
        device = TierUse(Tier.DEVICE, n_used * cell_bytes, cells.capacity * cell_bytes)
        return device, *self._stored.tiers.usage()

    def take_changes(self) -> CacheChanges:
        """Return what has changed since the last call."""
        changes = CacheChanges(self._released, self._evictor.take_evicted(), self._published)
        self._released = {}
        self._published = []
        return changes

    def match(self, sequence: Sequence) -> Outcome:
        """Start a waiting sequence in its slot, from the best cache that any tier has."""
        found = self._matcher.match(sequence)
        if found.leader and (self._capabilities.rewinds or self._checkpoints.are_enabled):
            n_shared, leader = found.leader
            if self._checkpoints.are_enabled:
                leader.checkpoints_due.add(n_shared)
            return Outcome.LATER
        if sequence.reuses and self._offloader.is_writing(sequence, found.usable + MIN_TOKENS):
            return Outcome.LATER
        if not self._placer.fits(sequence, found.on_device):
            return Outcome.NO_ROOM
        source = found.on_device.source
        if source and found.on_device is not found.in_slot and self._placer.blocks_copy(source):
            self._evictor.evict(source)  # it may come back from the host
            return self.match(sequence)
        if not self._evictor.prepare_slot(sequence.slot, found):
            return Outcome.LATER
        self._placer.place(sequence, found)
        return Outcome.PLACED

    def transfer(self, *, idle: bool) -> None:
        """Make room, load what has been read, or write behind, for as long as a step may wait."""
        if self._placer.is_busy:
            self._placer.advance()
        else:
            self._offloader.write_behind(idle=idle)
        for sequence in self._offloader.take_published():
            self._published.append(sequence.task)
            if sequence.id < 0:
                self._evictor.report_evicted(sequence)

    def hurry(self) -> None:
        """Write every cache out at any cost from here on, as this worker will be replaced."""
        self._offloader.is_draining = True

    def flush(self, meanwhile: Callable[[], None]) -> None:
        """Wait until the shared tiers have every released sequence, calling `meanwhile` often."""
        tiers = self._stored.tiers
        self._offloader.schedule_outdated()
        while self._offloader.is_busy:
            self.transfer(idle=True)
            futures.wait(tiers.when_written(), _POLL_SECONDS)
            meanwhile()
        last_writes = tiers.when_written()
        while futures.wait(last_writes, _POLL_SECONDS).not_done:
            meanwhile()

    def reserve(self, n_cells: int) -> bool:
        """Evict idle caches until so many cells are free. Return False if they are too few."""
        return self._evictor.reserve(n_cells)

    def commit(self, sequence: Sequence, chunk: Chunk) -> None:
        """Count a launched chunk as computed, since whatever reads its cells will wait for it."""
        self._offloader.begin_step()
        self._device.cells.grow(chunk.sequence, len(chunk.tokens) + chunk.n_padding)
        sequence.n_computed = min(chunk.position + len(chunk.tokens), len(sequence.tokens))
        sequence.has_draft_cells = (
            chunk.position < sequence.n_computed < chunk.position + chunk.width
        )
        if sequence.n_computed in sequence.checkpoints_due:
            sequence.checkpoints_due.remove(sequence.n_computed)
            self._checkpoints.take(sequence)
            if self._stored.in_blocks:
                sequence.write_at = 0  # the checkpoint makes the blocks before it usable
        if sequence.n_computed >= sequence.write_at:
            self._offloader.schedule(sequence)

    def trim(self, sequence: Sequence) -> None:
        """Free the cells of padding, and of a draft's rejected part."""
        if sequence.has_draft_cells:
            done = self._device.roll_back(sequence.id, sequence.n_computed)
        else:
            done = self._device.truncate(sequence.id, sequence.n_computed)
        sequence.has_draft_cells = False
        if not done:  # only a failed task leaves a token too many in a cache that cannot rewind
            self._device.clear(sequence.id)
            self._checkpoints.set(sequence, [])
            sequence.n_computed = 0

    def release(self, sequence: Sequence) -> None:
        """Turn a sequence whose task is over, however it ended, into an idle cache."""
        was_placed = sequence.phase is not Phase.WAITING
        sequence.phase = Phase.CACHED
        if not was_placed:
            return
        self._placer.cancel(sequence)
        if self._capabilities.rewinds:
            sequence.n_computed = prefix_of_whole_spans(sequence.tokens, sequence.n_computed)
        self.trim(sequence)
        del sequence.tokens[sequence.n_computed :]
        sequence.checkpoints_due = set()
        sequence.draft = None
        sequence.spans = {}
        self._device.index.put(sequence)
        self._checkpoints.start_aging(sequence)
        self._released[sequence.task] = sequence.n_reusable
        self._offloader.schedule(sequence)

    def shift(self, sequence: Sequence, start: int, n: int) -> None:
        """Drop n tokens from a sequence's middle. Call just before a decode, which applies it."""
        device = self._device
        id = sequence.id
        length = sequence.n_computed
        movable = self._capabilities.rewinds and start + n <= length
        # Moving a cell moves it for every sequence that shares it, so take private cells first.
        if movable and device.cells.shared_until(id) > start:
            state = device.memory.save(id)
            device.clear(id)
            movable = self.reserve(length) and device.load(id, length, state)
        del sequence.tokens[start : start + n]
        if movable and device.memory.cut(id, start, n):
            device.cells.truncate(id, start)
            device.cells.grow(id, length - n - start)
            sequence.n_computed = length - n
            sequence.cut_at = start
        else:  # all of it is computed again
            device.clear(id)
            sequence.n_computed = 0
            sequence.cut_at = None
        self._checkpoints.set(sequence, [])
        self._offloader.cancel(sequence)
        device.index.put(sequence)

    def pack(self) -> None:
        """Move running slots to consecutive sequence ids, where separate caches need that."""
        if not self._capabilities.unified:
            self._packer.pack()

    def save(self, slot: int) -> SavedState:
        """Return a copy of a slot's whole state."""
        return self._device.memory.save(self._device.slot_ids[slot])

    def restore(self, sequence: Sequence, state: SavedState) -> bool:
        """Put a saved sequence in its empty slot. Return False if that cannot be done."""
        id = self._device.slot_ids[sequence.slot]
        n = len(sequence.tokens)
        if not (self.reserve(n) and self._device.load(id, n, state)):
            return False
        sequence.n_computed = sequence.n_prompt = n
        sequence.phase = Phase.CACHED
        self._device.add(sequence)
        return True

    def vacate(self, slot: int) -> None:
        """Drop the cache in a slot, without writing it out."""
        if sequence := self.slots[slot]:
            self._evictor.drop(sequence)

    def erase(self, only: tuple[CachedConversation, ...]) -> Callable[[], None]:
        """Erase these conversations from the device, or every idle cache if none is given.

        Return a call that erases them from the shared tiers, for another thread to make.
        """
        for sequence in [s for s in self._device.index if s.phase is Phase.CACHED]:
            has_slot = sequence in self.slots
            if not only or any(belongs_to(sequence, each, has_slot=has_slot) for each in only):
                self._evictor.drop(sequence)
        branches = [branch for each in only for branch in self._stored.branches(each)]
        return partial(self._stored.tiers.erase, branches if only else None)

    def check_integrity(self) -> None:
        """Raise AssertionError if the bookkeeping disagrees with itself, or with llama.cpp."""
        faults = [*self._device.faults(), *self._checkpoints.faults(self._device.index)]
        if faults:
            raise AssertionError("; ".join(faults))
