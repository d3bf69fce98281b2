"""Turn a step's logits into a slot's next tokens: sampled, confirmed from a draft, or forced."""

from dataclasses import replace

from protocol.results import Score, StopType
from worker.engine.cache import KvCache
from worker.engine.candidates import Logits
from worker.slots.generation import Generation
from worker.slots.slot import Slot


class Extender:
    def __init__(self, cache: KvCache, *, shares_cells: bool) -> None:
        self._cache, self._shares_cells = cache, shares_cells

    def extend(self, slot: Slot, generation: Generation, draft: list[int], rows: Logits) -> None:
        """There is one row more than the draft has tokens, and the draft is in the cache."""
        if generation.task.params.n_predict == 0:
            generation.end(StopType.LIMIT)
            return
        n_accepted, sampler = 0, generation.sampler
        while True:
            token, scored = sampler.sample(rows[n_accepted])
            self._push(slot, generation, token, scored)
            forced = [] if generation.ended else sampler.forced()
            if generation.ended or forced or draft[n_accepted : n_accepted + 1] != [token]:
                break
            slot.consume(1)
            n_accepted += 1
        generation.n_drafted += len(draft)
        generation.n_accepted += n_accepted
        if n_accepted < len(draft):
            self._cache.truncate(slot.sequence, slot.position)
        self._shift_if_full(slot, generation)
        for token in forced:
            if not generation.ended:
                self._push(slot, generation, token)
                self._shift_if_full(slot, generation)

    @staticmethod
    def _push(slot: Slot, generation: Generation, token: int, scored: Score | None = None) -> None:
        generation.take(token, scored)
        slot.pending.append(token)

    def _shift_if_full(self, slot: Slot, generation: Generation) -> None:
        if not (span := generation.shift()):
            return
        start, n = span
        context = slot.cached.tokens + slot.pending
        del context[start : start + n]
        if start + n <= slot.position and self._cache.shifts and self._unshare(slot):
            self._cache.cut(slot.sequence, start, n)
            n_cached = slot.position - n
        else:
            self._cache.clear(slot.sequence)
            n_cached = 0
        slot.cached = replace(slot.cached, tokens=context[:n_cached], checkpoints=[])
        slot.pending = context[n_cached:]

    def _unshare(self, slot: Slot) -> bool:
        """Moving a cell would move it for every sequence that shares it."""
        if not self._cache.rewinds:
            return False
        if not self._shares_cells:
            return True
        state = self._cache.save(slot.sequence)
        self._cache.clear(slot.sequence)
        return self._cache.load(slot.sequence, state)
