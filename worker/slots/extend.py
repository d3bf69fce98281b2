"""Turn a step's logits into a slot's next tokens: sampled, confirmed from a draft, or forced."""

from dataclasses import replace

from protocol.results import StopType
from worker.engine.cache import KvCache
from worker.engine.candidates import Logits
from worker.slots.generation import Generation
from worker.slots.slot import Slot


def extend(
    slot: Slot, generation: Generation, cache: KvCache, draft: list[int], rows: Logits
) -> None:
    """There is one row more than the draft has tokens, and the draft is in the cache."""
    if generation.task.params.n_predict == 0:
        generation.end(StopType.LIMIT)
        return
    n_accepted, sampler = 0, generation.sampler
    while True:
        token, scored = sampler.sample(rows[n_accepted])
        generation.take(token, scored)
        slot.pending.append(token)
        forced = [] if generation.ended else sampler.forced()
        if generation.ended or forced or draft[n_accepted : n_accepted + 1] != [token]:
            break
        slot.consume(1)
        n_accepted += 1
    generation.n_drafted += len(draft)
    generation.n_accepted += n_accepted
    if n_accepted < len(draft):
        cache.truncate(slot.sequence, slot.position)
    for token in forced[: generation.room]:
        if not generation.ended:
            generation.take(token)
            slot.pending.append(token)


def shift_if_full(slot: Slot, generation: Generation, cache: KvCache) -> None:
    """Call just before a decode, which is when llama.cpp carries a cut out."""
    if not (span := generation.shift()):
        return
    start, n = span
    context = slot.cached.tokens + slot.pending
    del context[start : start + n]
    if start + n <= slot.position and cache.cut(slot.sequence, start, n):
        n_cached, cut_at = slot.position - n, start
    else:
        cache.clear(slot.sequence)  # and compute it all again
        n_cached, cut_at = 0, None
    slot.cached = replace(slot.cached, tokens=context[:n_cached], checkpoints=[], cut_at=cut_at)
    slot.pending = context[n_cached:]
