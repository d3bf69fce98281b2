"""Each metric's name and meaning, and where its value is read. docs/metrics.md lists them."""

import time
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from gateway.generation.catalog import ServedModel
from gateway.pool.model import ModelPool
from gateway.pool.stats import Durations, Miss, Rejection
from gateway.pool.worker import Slot, Worker
from gateway.store.usage import Totals
from protocol.drafts import DraftSource
from protocol.messages import State, TierUse
from protocol.model_status import GpuUse
from protocol.results import Tier

T = TypeVar("T")
OUTCOMES = ("ok", "invalid", "refused", "cancelled", "error")
STATUSES = ("unloaded", "loading", "loaded", "sleeping")


class Series(NamedTuple, Generic[T]):
    """One metric. It is a counter if its name ends in _total, and otherwise a gauge."""

    name: str
    help: str
    read: Callable[[T], float]


class SlotView(NamedTuple):
    """What a slot's metrics are read from."""

    model: ModelPool
    worker: Worker
    slot: Slot


class WorkerView(NamedTuple):
    """What a worker's metrics are read from."""

    model: ModelPool
    worker: Worker


class TierView(NamedTuple):
    """What the metrics of one cache tier of a model are read from."""

    model: ModelPool
    tier: Tier

    @property
    def uses(self) -> list[TierUse]:
        """One report for each instance of the tier: a worker's on the device, or else a host's."""
        by_owner = {
            worker if self.tier is Tier.DEVICE else worker.host: use
            for worker in self.model.workers
            for use in worker.tiers
            if use.tier is self.tier
        }
        return [*by_owner.values()]

    @property
    def n_unwritable(self) -> int:
        uses = (use for worker in self.model.workers for use in worker.tiers)
        return sum(use.tier is self.tier and not use.writable for use in uses)


def _busy_seconds(view: SlotView) -> float:
    slot = view.slot
    return slot.stats.busy_seconds + (time.monotonic() - slot.started_at if slot.live_job else 0)


def _state(view: SlotView) -> int:
    return ("idle", "prefill", "generating").index(view.slot.activity) if view.worker.peer else -1


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


def _kv_use(workers: list[Worker], *, only_live: bool = False) -> float:
    """Return the share of the KV cache that running tasks use. Idle caches can be evicted."""
    slots = ((worker, slot) for worker in workers for slot in worker.running.values())
    used = sum(worker.n_cached(slot) for worker, slot in slots if not only_live or slot.live_job)
    return min(_ratio(used, sum(w.info.n_ctx_total for w in workers if w.info)), 1.0)


def _generated_tokens(model: ModelPool) -> int:
    return sum(slot.stats.generated_tokens for _, slot in model.workers.slots)


def _prompt_tokens(model: ModelPool) -> int:
    return sum(slot.stats.prompt_tokens for _, slot in model.workers.slots)


def _steps(model: ModelPool) -> int:
    return sum(worker.stats.steps for worker in model.workers)


OF_SLOTS: list[Series[SlotView]] = [
    Series(
        "slotpool_slot_generated_tokens_total",
        "Tokens generated.",
        lambda v: v.slot.stats.generated_tokens,
    ),
    Series(
        "slotpool_slot_prompt_tokens_total",
        "Prompt tokens computed.",
        lambda v: v.slot.stats.prompt_tokens,
    ),
    Series(
        "slotpool_slot_cached_tokens_total",
        "Prompt tokens found in a cache.",
        lambda v: v.slot.stats.cached_tokens,
    ),
    Series("slotpool_slot_busy_seconds_total", "Time spent on live requests.", _busy_seconds),
    Series("slotpool_slot_state", "-1 down, 0 idle, 1 prefill, 2 generating.", _state),
    Series(
        "slotpool_slot_context_tokens",
        "Tokens in the slot's cache.",
        lambda v: v.worker.n_cached(v.slot),
    ),
    Series(
        "slotpool_slot_context_limit_tokens",
        "Tokens that it has room for.",
        lambda v: v.model.info.n_ctx if v.model.info else 0,
    ),
]

OF_WORKERS: list[Series[WorkerView]] = [
    Series("slotpool_worker_up", "1 if it takes work.", lambda v: v.worker.state is State.READY),
    Series("slotpool_worker_remote", "1 if it is on another host.", lambda v: v.worker.remote),
    Series(
        "slotpool_worker_restarts_total",
        "Times that it died, hung or was cut off.",
        lambda v: v.worker.status.restarts,
    ),
    Series("slotpool_worker_steps_total", "Steps run.", lambda v: v.worker.stats.steps),
    Series(
        "slotpool_worker_step_seconds_total",
        "Time that they took.",
        lambda v: v.worker.stats.step_seconds,
    ),
    Series(
        "slotpool_worker_batch_tokens_total",
        "Tokens in their batches.",
        lambda v: v.worker.stats.step_tokens,
    ),
    Series(
        "slotpool_worker_kv_usage_ratio",
        "Share of the KV cache that tasks use.",
        lambda v: _kv_use([v.worker]),
    ),
    Series(
        "slotpool_worker_kv_free_cells",
        "Cells of the KV cache that neither a task nor a kept conversation holds.",
        lambda v: v.worker.stats.free_cells,
    ),
    Series(
        "slotpool_worker_device_memory_used_bytes",
        "Memory in use on its GPUs; 0 on a CPU.",
        lambda v: v.worker.stats.device_total - v.worker.stats.device_free,
    ),
    Series(
        "slotpool_worker_device_memory_limit_bytes",
        "Memory of its GPUs.",
        lambda v: v.worker.stats.device_total,
    ),
    Series(
        "slotpool_worker_encoded_tokens_total",
        "Tokens of images and sounds that its projector made.",
        lambda v: v.worker.stats.encoded_tokens,
    ),
    Series(
        "slotpool_worker_encode_seconds_total",
        "Time that they took.",
        lambda v: v.worker.stats.encode_seconds,
    ),
]

OF_MODELS: list[Series[ModelPool]] = [
    Series(
        "slotpool_model_loads_total",
        "Times that it was loaded here.",
        lambda m: m.load_queue.n_loads,
    ),
    Series(
        "slotpool_model_load_seconds_total",
        "Time that they took.",
        lambda m: m.load_queue.load_seconds,
    ),
    Series(
        "slotpool_model_replicas",
        "Its workers that take work.",
        lambda m: sum(worker.state is State.READY for worker in m.workers),
    ),
    Series(
        "slotpool_model_failed", "1 if its last load failed.", lambda m: bool(m.load_queue.failure)
    ),
    Series(
        "slotpool_model_waiting_requests",
        "Requests that wait for it to be loaded.",
        lambda m: m.load_queue.n_waiting,
    ),
    Series(
        "slotpool_queue_depth",
        "Requests with a task that waits for a slot.",
        lambda m: m.n_queued_requests,
    ),
    Series("slotpool_batch_tasks", "Tasks of batches' lines in a slot.", lambda m: m.n_batch_tasks),
    Series(
        "slotpool_failovers_total",
        "Tasks resumed after their worker died, hung or was disconnected.",
        lambda m: m.stats.failovers,
    ),
    Series(
        "slotpool_pauses_total",
        "Tasks paused as their worker was stopped, for another model or by a reload.",
        lambda m: m.stats.pauses,
    ),
    Series(
        "slotpool_preemptions_total",
        "Tasks put back by a full KV cache.",
        lambda m: m.stats.preemptions,
    ),
    Series(
        "slotpool_handovers_total",
        "Tasks that gave their slot to a caller under its share.",
        lambda m: m.stats.handovers,
    ),
    Series(
        "slotpool_cache_hits_total",
        "Tasks that found some of their prompt cached.",
        lambda m: m.stats.cache_hits,
    ),
    Series("slotpool_draft_tokens_total", "Tokens drafted.", lambda m: m.stats.drafted_tokens),
    Series(
        "slotpool_draft_accepted_tokens_total",
        "Drafted tokens that were kept.",
        lambda m: m.stats.accepted_tokens,
    ),
    Series(
        "slotpool_media_files_total", "Images and sounds in prompts.", lambda m: m.stats.media_files
    ),
    Series("slotpool_media_bytes_total", "Their bytes.", lambda m: m.stats.media_bytes),
    Series("slotpool_media_tokens_total", "Their tokens.", lambda m: m.stats.media_tokens),
]

OF_STATUSES: list[Series[tuple[ServedModel, str]]] = [
    Series(
        "slotpool_model_status",
        "1 for the status that it has.",
        lambda pair: pair[0].status == pair[1],
    ),
]

OF_REJECTIONS: list[Series[tuple[ModelPool, Rejection]]] = [
    Series(
        "slotpool_media_rejections_total",
        "Images and sounds that were refused.",
        lambda pair: pair[0].stats.media_rejections[pair[1]],
    ),
]

OF_GPU_SHARES: list[Series[int]] = [
    Series("slotpool_gpu_model_bytes", "What the model's workers take of the GPU.", lambda n: n),
]

OF_GPUS: list[Series[GpuUse]] = [
    Series("slotpool_gpu_used_bytes", "What all models take.", lambda g: sum(g.models.values())),
]

OF_NAMED_GPUS: list[Series[GpuUse]] = [
    Series("slotpool_gpu_limit_bytes", "What was free at the start.", lambda g: g.limit),
]

OF_TIERS: list[Series[TierView]] = [
    Series(
        "slotpool_cache_tier_hits_total",
        "Tasks for which it was the slowest tier that gave tokens.",
        lambda v: v.model.stats.tier_hits[v.tier],
    ),
    Series(
        "slotpool_cache_tier_tokens_total",
        "The cached tokens of those tasks.",
        lambda v: v.model.stats.tier_tokens[v.tier],
    ),
    Series("slotpool_cache_tier_used_bytes", "Bytes in it.", lambda v: sum(u.used for u in v.uses)),
    Series(
        "slotpool_cache_tier_limit_bytes",
        "Bytes that it may hold; 0 if it is off.",
        lambda v: sum(use.capacity for use in v.uses),
    ),
    Series(
        "slotpool_cache_tier_unwritable_workers",
        "Workers that have stopped writing to it.",
        lambda v: v.n_unwritable,
    ),
]

OF_MISSES: list[Series[tuple[ModelPool, Miss]]] = [
    Series(
        "slotpool_cache_misses_total",
        "Tasks that computed some of their prompt.",
        lambda pair: pair[0].stats.misses[pair[1]],
    ),
]

OF_DRAFT_SOURCES: list[Series[tuple[ModelPool, DraftSource]]] = [
    Series(
        "slotpool_draft_source_tokens_total",
        "Tokens that it drafted.",
        lambda pair: pair[0].stats.drafted_by_source[pair[1]],
    ),
    Series(
        "slotpool_draft_source_accepted_tokens_total",
        "Those that were kept.",
        lambda pair: pair[0].stats.accepted_by_source[pair[1]],
    ),
]

OF_KEYS: list[Series[Totals]] = [
    Series("slotpool_key_requests_total", "Requests that ended.", lambda t: t.requests),
    Series("slotpool_key_refusals_total", "Those that got a 429 or 503.", lambda t: t.refusals),
    Series(
        "slotpool_key_prompt_tokens_total",
        "Prompt tokens, cached or not.",
        lambda t: t.prompt_tokens,
    ),
    Series(
        "slotpool_key_cached_tokens_total",
        "Prompt tokens found in a cache.",
        lambda t: t.cached_tokens,
    ),
    Series(
        "slotpool_key_generated_tokens_total", "Tokens generated.", lambda t: t.generated_tokens
    ),
    Series(
        "slotpool_key_waiting_seconds_total",
        "Time spent waiting for a load or a slot, paused, or failing over.",
        lambda t: t.waiting_seconds,
    ),
]

OF_BUILDS: list[Series[None]] = [
    Series("slotpool_build_info", "1, with the versions as its labels.", lambda _: 1),
]

OF_RELOADS: list[Series[bool]] = [
    Series("slotpool_reload_failed", "1 if the last reload found an error in the files.", float),
]

HISTOGRAMS: list[tuple[str, str, Callable[[ModelPool], Durations]]] = [
    (
        "slotpool_model_wait_seconds",
        "How long a request waited for it to be loaded, if it had to.",
        lambda m: m.load_queue.wait_time,
    ),
    ("slotpool_queue_seconds", "From admission to a slot.", lambda m: m.stats.queue_time),
    (
        "slotpool_time_to_first_token_seconds",
        "From admission to the first token.",
        lambda m: m.stats.first_token_time,
    ),
    (
        "slotpool_time_between_tokens_seconds",
        "From a token to the next.",
        lambda m: m.stats.between_tokens_time,
    ),
    ("slotpool_request_seconds", "From admission to the end.", lambda m: m.stats.request_time),
]

LLAMA_SERVER: list[Series[ModelPool]] = [
    Series("llamacpp:prompt_tokens_total", "Prompt tokens computed.", _prompt_tokens),
    Series(
        "llamacpp:prompt_tokens_cached_total",
        "Prompt tokens found in a cache.",
        lambda m: sum(slot.stats.cached_tokens for _, slot in m.workers.slots),
    ),
    Series(
        "llamacpp:prompt_seconds_total", "Time spent on prompts.", lambda m: m.stats.prompt_seconds
    ),
    Series(
        "llamacpp:prompt_tokens_seconds",
        "Prompt tokens a second, since the start.",
        lambda m: _ratio(_prompt_tokens(m), m.stats.prompt_seconds),
    ),
    Series("llamacpp:tokens_predicted_total", "Tokens generated.", _generated_tokens),
    Series(
        "llamacpp:tokens_predicted_seconds_total",
        "Time spent generating.",
        lambda m: m.stats.between_tokens_time.sum,
    ),
    Series(
        "llamacpp:predicted_tokens_seconds",
        "Tokens a second of one stream, since the start.",
        lambda m: _ratio(_generated_tokens(m), m.stats.between_tokens_time.sum),
    ),
    Series("llamacpp:requests_processing", "Tasks in a slot.", lambda m: m.n_running_tasks),
    Series(
        "llamacpp:requests_deferred",
        "Requests that wait for a slot.",
        lambda m: m.n_queued_requests,
    ),
    Series(
        "llamacpp:n_tokens_max", "The longest context so far.", lambda m: m.stats.longest_context
    ),
    Series(
        "llamacpp:spec_decode_num_draft_tokens_total",
        "Tokens drafted.",
        lambda m: m.stats.drafted_tokens,
    ),
    Series(
        "llamacpp:spec_decode_num_accepted_tokens_total",
        "Drafted tokens that were kept.",
        lambda m: m.stats.accepted_tokens,
    ),
    Series("llamacpp:spec_decode_num_drafts_total", "Drafts checked.", lambda m: m.stats.drafts),
    Series("llamacpp:n_decode_total", "Steps run.", _steps),
    Series(
        "llamacpp:n_busy_slots_per_decode",
        "Busy slots in the average step.",
        lambda m: _ratio(sum(worker.stats.busy_slots for worker in m.workers), _steps(m)),
    ),
]

# These are read from one model for /metrics, and from all together for /metrics/load.
VLLM: list[Series[Sequence[ModelPool]]] = [
    Series(
        "vllm:num_requests_waiting",
        "Requests that wait for a slot or a load.",
        lambda models: sum(m.n_queued_requests + m.load_queue.n_waiting for m in models),
    ),
    Series(
        "vllm:num_requests_running",
        "Tasks in a slot.",
        lambda models: sum(m.n_running_tasks for m in models),
    ),
    Series(
        "vllm:kv_cache_usage_perc",
        "Share of the KV cache that tasks use, from 0 to 1.",
        lambda models: _kv_use([w for m in models for w in m.workers.connected], only_live=True),
    ),
]

VLLM_CACHE: list[Series[None]] = [
    Series("vllm:cache_config_info", "1, with the cache's size as its labels.", lambda _: 1),
]

VLLM_ADAPTERS: list[Series[None]] = [
    Series("vllm:lora_requests_info", "1, with the adapters in use as its labels.", lambda _: 1),
]
