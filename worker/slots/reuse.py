"""Compute a prefix once: a new task starts from the best cache that its worker holds or makes."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from protocol.tokens import common_prefix
from worker.engine.cache import KvCache
from worker.slots.pace import TILE
from worker.slots.parking import Parking
from worker.slots.shelf import Shelf
from worker.slots.slot import Cached, Checkpoint, Phase, Slot

WORTH_A_COPY = 32  # tokens; fewer are computed again
_COPY_SECONDS = 0.05  # once a step has copied for this long, further tasks wait for the next
_TEMPLATE_TAIL = 8  # a chat's next prompt may differ from this one in its last few tokens
# After a long context, a whole tile takes less time than this part of one.
_MOST_OF_A_TILE, _LONG_CONTEXT = 48, 384


class Offer(NamedTuple):
    usable: int  # tokens that need no computing
    shared: int  # tokens that match; more, where the cache cannot go back that far
    cached: Cached


class Reuse:
    def __init__(
        self, slots: Sequence[Slot], cache: KvCache, shelf: Shelf, n_checkpoints: int, on_cpu: bool
    ) -> None:
        self._fills_tiles = on_cpu and cache.rewinds
        self._slots, self._cache, self._shelf = slots, cache, shelf
        self._parking = Parking(cache, shelf)
        cache.on_full = self._parking.shelve_oldest
        self._n_checkpoints = 0 if cache.rewinds else n_checkpoints

    def held(self) -> tuple[int, ...]:
        """The tasks whose tokens are still at hand."""
        in_slots = [slot.cached for slot in self._slots if slot.cached.tokens]
        return tuple(cached.task for cached in (*in_slots, *self._parking.sequences, *self._shelf))

    def place(self, waiting: Sequence[tuple[Slot, bool]]) -> list[Slot]:
        """Start the slots that can start now. Each comes with whether it may reuse a cache."""
        deadline = time.monotonic() + _COPY_SECONDS
        return [
            slot for slot, may in waiting if time.monotonic() < deadline and self._place(slot, may)
        ]

    def checkpoint(self, slot: Slot) -> None:
        """Call after each prefill chunk."""
        if slot.position in slot.marks:
            slot.marks.remove(slot.position)
            checkpoints = slot.cached.checkpoints
            checkpoints.append(
                Checkpoint(slot.position, self._cache.save(slot.sequence, partial=True))
            )
            if len(checkpoints) > self._n_checkpoints:
                # The first is most likely the end of a system prompt that others share.
                del checkpoints[1 if len(checkpoints) > 2 else 0]

    def make_room(self) -> bool:
        """Move the oldest cache that no task is using out of the shared cache, if there is one."""
        if self._parking.shelve_oldest():
            return True
        unused = [slot for slot in self._slots if slot.position and not slot.running]
        if unused:
            self.evict(min(unused, key=lambda slot: slot.cached.task))
        return bool(unused)

    def evict(self, slot: Slot) -> None:
        if self._worth_keeping(slot.cached, 0):
            self._forget_beginnings(slot.cached)
            self._shelf.put(slot.cached, self._cache.save(slot.sequence))
        self.erase(slot)

    def erase(self, slot: Slot) -> None:
        self._cache.clear(slot.sequence)
        slot.cached = Cached()

    def _place(self, slot: Slot, may_reuse: bool) -> bool:
        # The last prompt token is always decoded again: its logits are not kept in the cache.
        prompt = slot.pending[:-1].tobytes() if may_reuse else b""
        own = self._offer(slot.cached, slot, prompt)
        homes = {other.cached: other.sequence for other in self._slots if other is not slot}
        homes |= self._parking.sequences
        offers = [self._offer(cached, slot, prompt) for cached in (*homes, *self._shelf)]
        best = max(offers, key=lambda offer: offer.usable, default=own)
        best = best if best.usable >= own.usable + WORTH_A_COPY else own
        if self._follows(slot, prompt, best.usable):
            return False

        best = self._fetch(slot, own, best, homes.get(best.cached))
        nearly_a_tile = _MOST_OF_A_TILE <= len(slot.pending) - best.shared < TILE
        if self._fills_tiles and nearly_a_tile and best.shared >= _LONG_CONTEXT:
            best = best._replace(shared=len(slot.pending) - TILE)
        n = self._go_back(slot, best)
        checkpoints = [c for c in best.cached.checkpoints if c.position <= n]
        slot.cached = Cached(slot.task, slot.key, slot.pending[:n], checkpoints)
        if self._n_checkpoints and may_reuse:
            fork = max(offer.shared for offer in (own, *offers))
            marks = (fork if fork >= n + WORTH_A_COPY else 0, len(slot.pending) - _TEMPLATE_TAIL)
            slot.marks = {mark for mark in marks if mark > n}
        del slot.pending[:n]
        slot.phase = Phase.PREFILL
        return True

    def _fetch(self, slot: Slot, own: Offer, best: Offer, home: int | None) -> Offer:
        """Keep what the slot holds, and put the best offer in its place. Returns what it got."""
        state = self._shelf.take(best.cached) if best is not own and home is None else None
        if parked := best.cached in self._parking.sequences:
            self._parking.renew(best.cached)
        if self._worth_keeping(slot.cached, own.shared):
            self._forget_beginnings(slot.cached)
            self._parking.put(slot.cached, slot.sequence)
        # It may be another conversation, with the same start.
        still_wanted = self._worth_keeping(best.cached, best.shared)
        if home is not None:
            self._cache.copy(home, slot.sequence)
            if parked and not still_wanted:
                self._parking.drop(best.cached)
        elif state is not None:
            loaded = self._cache.load(slot.sequence, state)
            if still_wanted or not loaded:
                self._shelf.put(best.cached, state)
            return best if loaded else Offer(0, 0, best.cached)
        return best

    def _offer(self, cached: Cached, slot: Slot, prompt: bytes) -> Offer:
        sound = cached.tokens[: cached.cut_at].tobytes() if cached.key == slot.key else b""
        shared = common_prefix(sound, prompt)
        if self._cache.rewinds or shared == len(cached.tokens):
            return Offer(shared, shared, cached)
        reached = [c.position for c in cached.checkpoints if c.position <= shared]
        return Offer(max(reached, default=0), shared, cached)

    def _follows(self, slot: Slot, prompt: bytes, usable: int) -> bool:
        """Whether another slot is about to compute much of this prompt."""
        if not (self._cache.rewinds or self._n_checkpoints):
            return False
        for leader in self._slots:
            if leader.phase is Phase.PREFILL and leader.key == slot.key:
                shared = common_prefix((leader.cached.tokens + leader.pending).tobytes(), prompt)
                if shared > leader.position and shared >= usable + WORTH_A_COPY:
                    if self._n_checkpoints:
                        leader.marks.add(shared)
                    return True
        return False

    def _go_back(self, slot: Slot, offer: Offer) -> int:
        """Cut the slot's sequence, which holds the offer's tokens. Returns how many are left."""
        if offer.shared and self._cache.truncate(slot.sequence, offer.shared):
            return offer.shared
        for checkpoint in offer.cached.checkpoints:
            if checkpoint.position == offer.usable and self._cache.rewind(
                slot.sequence, *checkpoint
            ):
                return offer.usable
        self._cache.clear(slot.sequence)
        return 0

    def _worth_keeping(self, cached: Cached, n_staying: int) -> bool:
        n_sound = len(cached.tokens) if cached.cut_at is None else cached.cut_at
        return bool(self._shelf.capacity) and n_sound - n_staying >= WORTH_A_COPY

    def _forget_beginnings(self, cached: Cached) -> None:
        """What is about to be kept makes any kept beginning of it useless."""
        packed = cached.tokens[: cached.cut_at].tobytes()
        for other in (*self._parking.sequences, *self._shelf):
            if other.key == cached.key and packed.startswith(other.tokens.tobytes()):
                if other in self._parking.sequences:
                    self._parking.drop(other)
                else:
                    self._shelf.take(other)
