"""Slots, context and batch sizes that fit the model and the memory, estimated from metadata."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from worker.launcher.facts import LaunchError, ModelFiles
from worker.models.header import Header
from worker.settings.model import CacheType, ModelSettings, Switch
from worker.settings.spec import ALWAYS_SEPARATE, Sizes
from worker.settings.values import AUTO

log = logging.getLogger("slotpool")

MIB = 2**20
GPU_MARGIN = 1024 * MIB  # for the driver's context, and for what the estimate misses
_PAGE = 256  # llama.cpp rounds a cache up to this many tokens
_SMALLEST_FIT = 4096  # tokens; rather than go below, move layers off the GPU
_GENERATING_SLOTS, _ENCODING_SLOTS = 4, 128
_BITS = {
    CacheType.F32: 32,
    CacheType.F16: 16,
    CacheType.BF16: 16,
    CacheType.F8_E4M3: 8,
    CacheType.Q8_0: 8.5,
    CacheType.Q5_1: 6,
    CacheType.Q5_0: 5.5,
    CacheType.Q4_1: 5,
    CacheType.Q4_0: 4.5,
    CacheType.IQ4_NL: 4.5,
}


def fit(
    settings: ModelSettings,
    files: ModelFiles,
    rooms: Sequence[int],
    on_gpu: bool,
    kv_rows: bool = True,
) -> Sizes:
    """One size for all workers. `rooms` holds the free bytes of each.

    A GPU that has less than half the room of the best is taken as occupied, and does not shrink
    the context of the others. Its worker fails, and tries again later.
    """
    header = files.header
    full = _sizes(settings, header, settings.n_ctx)
    sizes = _shrinking(settings, header, full)
    smallest = _smallest(sizes)

    def need(size: Sizes) -> int:
        return footprint(settings, files, size, on_gpu)

    def largest(most: float) -> Sizes | None:
        """A unified cache needs larger buffers. For those, our own choice may shrink a step."""
        fitting = [size for size in sizes if need(size) <= most][:2]
        if kv_rows and _may_share_a_cache(settings, header, on_gpu):
            fitting[:0] = [replace(size, unified=True) for size in fitting]
        return next((size for size in fitting if need(size) <= most), None)

    if on_gpu:
        usable = [room for room in rooms if room >= max(need(smallest), max(rooms) // 2)]
        if usable and (chosen := largest(min(usable))):
            return _noted(chosen, full)
        return _noted(
            _partly_offloaded(settings, header, smallest, need(smallest), max(rooms)), full
        )
    # Mapped weights are shared between workers, and can be paged in from the file.
    weights = header.weights_bytes
    comfortable = max(min(rooms) - weights // len(rooms), 0) * 0.8
    if chosen := largest(comfortable + weights):
        return _noted(chosen, full)
    chosen = next((s for s in (smallest, sizes[-1]) if need(s) - weights <= min(rooms)), None)
    if not chosen:
        raise LaunchError(
            f"too little memory: a context of {sizes[-1].n_ctx_total} tokens needs about"
            f" {(need(sizes[-1]) - weights) // MIB} MiB a worker beside the weights, and"
            f" {min(rooms) // MIB} MiB are free; lower -c or --workers, or use -ctk q8_0 -ctv q8_0"
        )
    log.warning("memory is tight: the weights may be read from disk again and again")
    return _noted(chosen, full)


def least_footprint(settings: ModelSettings, files: ModelFiles, on_gpu: bool) -> int:
    """What a model that loads later must be left."""
    sizes = _shrinking(settings, files.header, _sizes(settings, files.header, settings.n_ctx))
    return footprint(settings, files, _smallest(sizes), on_gpu) + GPU_MARGIN * on_gpu


def footprint(settings: ModelSettings, files: ModelFiles, sizes: Sizes, on_gpu: bool) -> int:
    """Bytes that one worker needs on its device: weights, KV cache and the buffers of a step."""
    total = 0.0
    for header in filter(None, (files.header, files.draft_header)):
        weights, cache = float(header.weights_bytes), _cache_bytes(settings, header, sizes)
        if on_gpu:
            n_layer = max(header.n_layer, 1)
            experts_on_cpu = 1 if settings.cpu_moe else min(settings.n_cpu_moe / n_layer, 1)
            offloaded = min(sizes.n_gpu_layers / n_layer, 1) if sizes.n_gpu_layers >= 0 else 1
            weights = (weights - experts_on_cpu * header.expert_bytes) * offloaded
            cache *= offloaded * settings.kv_offload
        n_cells = sizes.n_ctx_total if sizes.unified else sizes.n_ctx
        attended = n_cells if header.causal else sizes.n_ubatch
        heads = header.n_head if settings.flash_attention is Switch.OFF else 1
        step = 4 * sizes.n_ubatch * (8 * header.n_embd + 3 * header.n_ff + heads * attended)
        total += weights + cache + step
    return int(total)


def _cache_bytes(settings: ModelSettings, header: Header, sizes: Sizes) -> float:
    bits = header.k_elements * _BITS[settings.cache_type_k]
    bits += header.v_elements * _BITS[settings.cache_type_v]
    windowed = 0 if settings.swa_full else header.windowed_share
    in_windows = min((header.n_window + sizes.n_ubatch + _PAGE) * sizes.n_slots, sizes.n_ctx_total)
    return (windowed * in_windows + (1 - windowed) * sizes.n_ctx_total) * bits / 8


def _smallest(sizes: list[Sizes]) -> Sizes:
    return next((size for size in reversed(sizes) if size.n_ctx >= _SMALLEST_FIT), sizes[0])


def _sizes(settings: ModelSettings, header: Header, n_ctx: int) -> Sizes:
    """As in llama-server: -c is divided among the slots, unless they share it."""
    generates = settings.generates
    automatic = settings.n_slots < 1
    n_slots = (
        settings.n_slots if not automatic else _GENERATING_SLOTS if generates else _ENCODING_SLOTS
    )
    unified = automatic or not generates if settings.kv_unified is None else settings.kv_unified
    n_streams = 1 if unified else n_slots
    each = -(-(n_ctx // n_streams or (1 if n_ctx else _longest(settings, header))) // _PAGE) * _PAGE
    if generates:
        n_batch, n_ubatch = settings.n_batch or 2048, settings.n_ubatch or 512
    else:  # an input must fit one physical batch
        n_batch = n_ubatch = settings.n_ubatch or settings.n_batch or each
    n_batch = max(n_batch, n_slots if generates or not automatic else 1)
    return Sizes(
        n_slots=min(n_slots, n_batch),
        n_ctx=each,
        n_ctx_total=each * n_streams,
        unified=unified,
        n_batch=n_batch,
        n_ubatch=min(n_ubatch, n_batch),
        n_gpu_layers=max(settings.n_gpu_layers, -1),
    )


def _may_share_a_cache(settings: ModelSettings, header: Header, on_gpu: bool) -> bool:
    """One cache for all slots is the quicker, even where each may use only its part."""
    ruled_out = settings.kv_unified is False or settings.flash_attention is Switch.OFF
    # There CUDA converts all used cells of any other type to F16, in every layer and step.
    converted = on_gpu and {settings.cache_type_k, settings.cache_type_v} != {CacheType.F16}
    unfit = header.long_rope or header.architecture.startswith(ALWAYS_SEPARATE)
    return not (ruled_out or converted or unfit)


def _longest(settings: ModelSettings, header: Header) -> int:
    overrides = dict(settings.metadata_overrides)
    trained = overrides.get(f"{header.architecture}.context_length", header.n_ctx_train)
    return trained if isinstance(trained, int) and trained > 0 else _SMALLEST_FIT


def _shrinking(settings: ModelSettings, header: Header, full: Sizes) -> list[Sizes]:
    """The sizes to try, largest first. A context that the user chose is the only one."""
    sizes, n_streams = [full], full.n_ctx_total // full.n_ctx
    while not settings.n_ctx and (n_ctx := sizes[-1].n_ctx * 7 // 8 // _PAGE * _PAGE):
        n_ctx = _SMALLEST_FIT if n_ctx < _SMALLEST_FIT < sizes[-1].n_ctx else n_ctx
        sizes.append(_sizes(settings, header, n_ctx * n_streams))
    return sizes


def _noted(sizes: Sizes, full: Sizes) -> Sizes:
    if sizes.n_ctx != full.n_ctx:
        log.warning(
            "memory allows %d tokens of context a slot, of the model's %d; -c sets it",
            sizes.n_ctx,
            full.n_ctx,
        )
    return sizes


def _partly_offloaded(
    settings: ModelSettings, header: Header, sizes: Sizes, need: int, room: int
) -> Sizes:
    if settings.n_gpu_layers != AUTO or settings.tensor_overrides:
        return sizes  # the estimate does not cover this; loading will tell
    n_layers = header.n_layer * max(room, 0) // need
    shortage = f"a worker needs about {need // MIB} MiB, and has {max(room, 0) // MIB} to spare"
    if not n_layers:
        raise LaunchError(
            f"too little GPU memory: {shortage}; free some, or pass -ngl 0 for the CPU"
        )
    log.warning(
        "%s: %d of its %d layers run on the CPU. --gpus-per-worker splits it over more GPUs.",
        *(shortage, header.n_layer - n_layers, header.n_layer),
    )
    return replace(sizes, n_gpu_layers=n_layers)
