"""The one owner of a worker's KV memory: match a prompt, reserve cells, commit a plan, release."""

from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple

from protocol.costs import Costs
from worker.engine.interface import Capabilities, Memory, SavedState
from worker.engine.plan import Chunk
from worker.kv.device import DeviceTier
from worker.kv.host import HostTier
from worker.kv.matching import SHORTEST, Match, Matcher, Matches
from worker.kv.offloading import Offloader
from worker.kv.packing import Packer
from worker.scheduling.sequence import Phase, Sequence

_TEMPLATE_TAIL = 8  # a chat's next prompt may differ from this one in its last few tokens
_TILES_OF_CONTEXT = 6  # after so many, a whole tile takes less time than three quarters of one


class KvBudget(NamedTuple):
    host_bytes: int  # for saved states and all checkpoints
    keeps: bool = True  # whether a cache may outlive its slot
    n_checkpoints: int = 8  # of one sequence


class Outcome(Enum):
    PLACED = auto()
    LATER = auto()  # another sequence is about to compute much of its prompt
    NO_ROOM = auto()  # beside the running ones


class KvManager:
    def __init__(self, memory: Memory, can: Capabilities, costs: Costs, budget: KvBudget) -> None:
        self._can, self._keeps = can, budget.keeps
        self._n_checkpoints = 0 if can.rewinds else budget.n_checkpoints
        self._device = DeviceTier(memory, can)
        self._host = HostTier(budget.host_bytes, self._note_evicted)
        self._matcher = Matcher(self._device, self._host, costs, can)
        self._offloader = Offloader(self._device, self._host, costs, can, self._n_checkpoints)
        self._packer = Packer(self._device, costs)
        self._stored: dict[int, int] = {}
        self._evicted: dict[int, None] = {}

    @property
    def n_free(self) -> int:
        return self._device.cells.free

    @property
    def slots(self) -> list[Sequence | None]:
        return self._device.slots

    def take_changes(self) -> tuple[tuple[tuple[int, int], ...], tuple[int, ...]]:
        """Since the last call: released tasks with their cached tokens, and evicted tasks."""
        changes = tuple(self._stored.items()), tuple(self._evicted)
        self._stored, self._evicted = {}, {}
        return changes

    def match(self, sequence: Sequence) -> Outcome:
        """Start a waiting sequence in its slot, from the best cache that any tier has."""
        found = self._matcher.match(sequence)
        if found.leader and (self._can.rewinds or self._n_checkpoints):
            leader, n_shared = found.leader
            leader.marks |= {n_shared} if self._n_checkpoints else set()
            return Outcome.LATER
        if not self._fits(sequence, found.near):
            return Outcome.NO_ROOM
        if (copied := found.near.source) and found.near is not found.own and self._crowds(copied):
            self._evict(copied)  # it may come back from the host
            return self.match(sequence)
        source = (found.far or found.near).source
        inherited = self._host.checkpoints(source) if source else []
        self._host.set_checkpoints(sequence, inherited)
        n = self._fetch(sequence, found)
        if n_back := self._short_of_a_tile(len(sequence.tokens), n):
            self._device.truncate(sequence.id, n := n - n_back)
        kept = [each for each in self._host.checkpoints(sequence) if each.end <= n]
        self._host.set_checkpoints(sequence, kept)
        if self._n_checkpoints and sequence.reuses:
            fork = found.fork if found.fork >= n + SHORTEST else 0
            sequence.marks = {m for m in (fork, len(sequence.tokens) - _TEMPLATE_TAIL) if m > n}
        sequence.n_computed, sequence.phase = n, Phase.PREFILL
        return Outcome.PLACED

    def reserve(self, n_cells: int, *spared: Sequence | None) -> bool:
        """Evict the caches that no task uses, least recently used first, until so many are free."""
        while self._device.cells.free < n_cells:
            if not (victim := self._least_recently_used(self._device.index, spared)):
                return False
            self._evict(victim)
        return True

    def commit(self, sequence: Sequence, chunk: Chunk) -> None:
        """The chunk has been launched. Whatever reads its cells from now on will wait for them."""
        self._device.cells.grow(chunk.sequence, len(chunk.tokens) + chunk.n_padding)
        sequence.n_computed = min(chunk.position + len(chunk.tokens), len(sequence.tokens))
        if sequence.marks and sequence.n_computed in sequence.marks:
            sequence.marks.remove(sequence.n_computed)
            self._offloader.checkpoint(sequence)

    def trim(self, sequence: Sequence) -> None:
        """Free the cells of padding, and of a draft's rejected part."""
        if not self._device.truncate(sequence.id, sequence.n_computed):
            self._device.clear(
                sequence.id
            )  # only a failed task can leave such a cache a token over
            self._host.drop(sequence)
            sequence.n_computed = 0

    def release(self, sequence: Sequence) -> None:
        """Its task is over, however it ended. What it computed stays for others."""
        placed, sequence.phase = sequence.phase is not Phase.WAITING, Phase.CACHED
        if not placed:
            return
        self.trim(sequence)
        del sequence.tokens[sequence.n_computed :]
        sequence.marks, sequence.draft = set(), None
        self._device.index.put(sequence)
        self._stored[sequence.task] = sequence.n_reusable

    def shift(self, sequence: Sequence, start: int, n: int) -> None:
        """Drop n tokens from its middle. Call just before a decode, which carries that out."""
        device, id, length = self._device, sequence.id, sequence.n_computed
        movable = self._can.rewinds and start + n <= length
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
        self._host.drop(sequence)
        device.index.put(sequence)

    def pack(self) -> None:
        if not self._can.unified:
            self._packer.pack()

    def save(self, slot: int) -> SavedState:
        return self._device.memory.save(self._device.slot_ids[slot])

    def restore(self, sequence: Sequence, state: SavedState) -> bool:
        """Put a saved sequence in its empty slot. False if that cannot be done."""
        id, n = self._device.slot_ids[sequence.slot], len(sequence.tokens)
        if not (self.reserve(n) and self._device.load(id, n, state)):
            return False
        sequence.n_computed, sequence.phase = n, Phase.CACHED
        self._device.seat(sequence)
        return True

    def erase(self, slot: int) -> None:
        if sequence := self.slots[slot]:
            self._device.clear(self._forget(sequence))

    def check_integrity(self) -> None:
        """Compare the books with each other, and with llama.cpp's cache."""
        if faults := [*self._device.faults(), *self._host.faults([*self._device.index])]:
            raise AssertionError("; ".join(faults))

    def _fits(self, sequence: Sequence, near: Match) -> bool:
        running = self._device.running
        if sum(len(s.tokens) for s in (*running, sequence)) <= self._can.n_cells:
            return True
        held, n_shared = {s.id: s.n_computed for s in running}, 0
        if near.source and self._can.shares_cells:
            held.setdefault(near.source.id, n_shared := near.usable)
        n_coming = sum(s.n_pending for s in running) + len(sequence.tokens) - n_shared
        return self._device.cells.held_by(held) + n_coming <= self._can.n_cells

    def _crowds(self, source: Sequence) -> bool:
        """Whether an idle cache leaves no room for a copy of itself."""
        if self._can.shares_cells or source.phase is not Phase.CACHED:
            return False
        n_running = sum(len(s.tokens) for s in self._device.running)
        return n_running + 2 * source.n_computed > self._can.n_cells

    def _fetch(self, sequence: Sequence, found: Matches) -> int:
        """Keep what the slot holds, and put the best match there. Returns the tokens gained."""
        device, (own, near, far) = self._device, found[:3]
        id, blocks = device.slot_ids[sequence.slot], []
        if far and far.source:
            blocks = self._host.blocks(far.source)  # the slot's old cache may push them out
            self._host.renew(far.source)
            near = near if self._can.scratch is not None else Match()
        if resident := self.slots[sequence.slot]:
            self._displace(resident, own.shared, near.source)
        device.seat(sequence)
        if near is not own:
            device.clear(id)
        n = self._go_back(id, own) if near is own else self._copy(near, sequence)
        if not far or not far.source:
            return n
        if self._can.scratch is None:
            [whole] = blocks
            device.clear(id)
            loaded = self.reserve(whole.end) and device.load(id, whole.end, whole.state)
            return self._go_back(id, far) if loaded else 0
        for block, end in zip(blocks, [*(b.start for b in blocks[1:]), far.usable], strict=True):
            if block.start <= n < (end := min(end, far.usable)):
                room = self.reserve(block.end - block.start)
                n = end if room and device.load_part(id, end, block.state) else n
        return n

    def _copy(self, match: Match, sequence: Sequence) -> int:
        """From elsewhere on the device, into an empty slot."""
        device, can, source, id = self._device, self._can, match.source, sequence.id
        if not source:
            return 0
        source.last_user = sequence.task
        if not can.unified:
            # llama.cpp would put its own copy off until the next decode, after saves and loads.
            n_cells = device.cells.lengths[source.id]
            loaded = device.load(id, n_cells, device.memory.save(source.id))
            return self._go_back(id, match) if loaded else 0
        if not (can.shares_cells or self.reserve(source.n_computed, source)):
            return 0
        partial = match.checkpoint.state if match.checkpoint else None
        if can.window and partial is None:  # a window's shared cells would never be used again
            partial = device.memory.save(source.id, partial=True)
        device.share(source.id, id, match.usable)
        n = match.usable if partial is None or device.rewind(id, match.usable, partial) else 0
        if source.id >= can.n_slots and source.n_reusable - n < SHORTEST:
            device.clear(self._forget(source))  # this is that conversation's next turn
        return n

    def _go_back(self, id: int, match: Match) -> int:
        """Cut a sequence that holds all of the match's source. Returns how many tokens are left."""
        if match.shared and self._device.truncate(id, match.shared):
            return match.shared
        if match.checkpoint and self._device.rewind(id, match.usable, match.checkpoint.state):
            return match.usable
        self._device.clear(id)
        return 0

    def _short_of_a_tile(self, n_tokens: int, n_cached: int) -> int:
        """How many cached tokens are better computed again, to fill the prompt's one tile."""
        tile, n_left = self._can.tile, n_tokens - n_cached
        long = self._can.rewinds and n_cached >= _TILES_OF_CONTEXT * tile
        return tile - n_left if long and 3 * tile <= 4 * n_left < 4 * tile else 0

    def _displace(self, resident: Sequence, n_staying: int, spared: Sequence | None) -> None:
        """It leaves the slot, where its cells stay for the newcomer to cut back."""
        device = self._device
        if not self._is_worth_keeping(resident, n_staying):
            self._forget(resident)
            return
        in_spares = (s for s in device.index if s.id >= self._can.n_slots)
        if not device.spare_ids and (victim := self._least_recently_used(in_spares, [spared])):
            self._evict(victim)
        if device.spare_ids:
            device.move_to_spare(resident)
        else:
            self._offload(resident)

    def _evict(self, victim: Sequence) -> None:
        keep = self._is_worth_keeping(victim, 0)
        self._device.clear(self._offload(victim) if keep else self._forget(victim))

    def _is_worth_keeping(self, sequence: Sequence, n_staying: int) -> bool:
        """Not if another sequence on the device has nearly all of it."""
        if self._can.rewinds:
            nearest = self._device.index.nearest(sequence.key, sequence.tokens.tobytes())
            covers = (min(n, other.n_reusable) for n, other in nearest if other is not sequence)
            n_staying = max(n_staying, next(covers, 0))
        return self._keeps and sequence.n_reusable - n_staying >= SHORTEST

    def _least_recently_used(
        self, among: Iterable[Sequence], spared: Iterable[Sequence | None]
    ) -> Sequence | None:
        idle = (s for s in among if s.phase is Phase.CACHED and s not in spared)
        return min(idle, key=lambda s: max(s.task, s.last_user), default=None)

    def _offload(self, sequence: Sequence) -> int:
        """This and `_forget` return the id that it had, whose cells are still there."""
        stored = self._offloader.store(sequence)
        return self._device.unseat(sequence) if stored else self._forget(sequence)

    def _forget(self, sequence: Sequence) -> int:
        self._host.drop(sequence)
        self._note_evicted(sequence)
        return self._device.unseat(sequence)

    def _note_evicted(self, sequence: Sequence) -> None:
        self._evicted[sequence.task] = None
