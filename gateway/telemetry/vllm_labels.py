"""The labels of vLLM's two info metrics, from which llm-d's endpoint picker reads their data."""

from collections.abc import Iterable, Sequence, Set

from gateway.pool.model import ModelPool
from gateway.pool.request import Job
from gateway.telemetry.series import TierView
from protocol.model import Purpose
from protocol.results import Tier
from protocol.tasks import Completion, Embedding, Rerank

CACHE_LABELS = ["block_size", "num_gpu_blocks"]
ADAPTER_LABELS = ["max_lora", "running_lora_adapters", "waiting_lora_adapters"]
# The picker takes a smaller block for one of this size, and so would overrate the cache.
_BLOCK_TOKENS = 64


def describe_cache(models: Sequence[ModelPool]) -> list[str]:
    """Return the values of `CACHE_LABELS` for these models together.

    The picker remembers this many blocks of the prompts that it has sent here. So they count the
    largest tier, and not only the device. The tiers do not add up, as they hold copies.
    """
    caching = [m for m in models if m.info and m.info.purpose is Purpose.COMPLETION]
    loaded = [model for model in caching if any(worker.tiers for worker in model.workers)]
    on_device = sum(w.info.n_ctx_total for m in loaded for w in m.workers.connected if w.info)
    # The models share the host and disk tiers, so each is counted with an equal part of them.
    offloaded = sum(map(_count_offloadable_tokens, loaded)) // len(loaded) if loaded else 0
    return [str(_BLOCK_TOKENS), str(max(on_device, offloaded) // _BLOCK_TOKENS)]


def _count_offloadable_tokens(model: ModelPool) -> int:
    """Return how many of a model's tokens fit in the larger of the host and disk tiers."""
    token_bytes = max((w.costs.token_bytes for w in model.workers.connected if w.costs), default=0)
    if not token_bytes:  # a recurrent state has no size for each token
        return 0
    tiers = TierView(model, Tier.HOST), TierView(model, Tier.DISK)
    return max(sum(use.capacity for use in tier.uses) for tier in tiers) // token_bytes


def describe_adapters(models: Sequence[ModelPool], shown: Set[str]) -> list[str] | None:
    """Return the values of `ADAPTER_LABELS`, or None if no model has an adapter of a `shown` name.

    `max_lora` is how many can run without taking turns, which is one on each worker.
    """
    bases = [m for m in models if m.info and any(a.name in shown for a in m.info.adapters)]
    if not bases:
        return None
    running: set[str] = set()
    waiting: set[str] = set()
    for model in bases:
        jobs = (slot.live_job for _, slot in model.workers.slots)
        running |= _adapters_of(model, filter(None, jobs))
        waiting |= _adapters_of(model, (request.jobs[0] for request in model.queued_requests))
    waiting -= running  # the picker adds the two lists' lengths
    n_workers = sum(len(model.workers.ready) for model in bases)
    return [str(n_workers), ",".join(sorted(running & shown)), ",".join(sorted(waiting & shown))]


def _adapters_of(model: ModelPool, jobs: Iterable[Job]) -> set[str]:
    """Return the names of the adapters that these jobs select."""
    assert model.info
    tasks = (job.task for job in jobs)
    selections = {t.scales for t in tasks if isinstance(t, Completion | Embedding | Rerank)}
    return {
        adapter.name
        for scales in selections
        for adapter, scale in zip(model.info.adapters, scales, strict=False)
        if scale
    }
