"""The errors and warnings for a model that does not fit in memory, or fits at a cost."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from protocol.launch.facts import Gpu
from protocol.launch.layout import HOST, Demand, Layout, Machine, format_mib, label
from protocol.launch.model import CacheType, ModelSettings
from protocol.launch.values import AUTO
from worker.probe.groups import chosen_gpus, wants_gpus
from worker.probe.layers import n_offloaded
from worker.probe.sizes import PAGE, n_parts, trained_context

_GPU_SHORTAGE = "too little GPU memory"
# Places a model with other settings, and returns its first worker if it fits.
TrySettings = Callable[[ModelSettings], Layout | None]


def gpu_shortage(layout: Layout, free: Mapping[str, int]) -> str:
    needs = ", ".join(
        f"{format_mib(layout.usage[name].own)} on {name}, which has {format_mib(max(n, 0))} free"
        for name, n in free.items()
    )
    return f"{_GPU_SHORTAGE}: with {_describe_cache(layout)}, a worker needs {needs}"


def host_shortage(layouts: Sequence[Layout], needed: int, machine: Machine) -> str:
    on_gpus = sum(used.own for layout in layouts for used in layout.measured[:-1])
    beside = f" beside {format_mib(on_gpus)} on the GPUs" if on_gpus else ""
    cache = _describe_cache(layouts[0])
    return (
        f"too little memory: with {cache}, it needs {format_mib(needed)} of RAM{beside},"
        f" and {format_mib(max(machine.free_ram, 0))} are free"
    )


def explain_misfit(demand: Demand, shortage: str, try_settings: TrySettings) -> str:
    """Return the error for a model that does not fit, with the flags that would make it fit."""
    working = " or ".join(_find_remedies(demand.settings, try_settings))
    remedy = f"It fits with {working}" if working else "Take a smaller model or quantization"
    anyway = (
        "--fit off tries to load it as it is"
        if shortage.startswith(_GPU_SHORTAGE)
        else "With --fit off --no-repack, it is read from disk as it runs"
    )
    return f"{demand.settings.name} does not fit; {shortage}. {remedy}. {anyway}."


def _find_remedies(settings: ModelSettings, try_settings: TrySettings) -> Iterator[str]:
    """Yield each change of flags with which the model fits."""
    if shorter := try_settings(replace(settings, n_ctx=0, slot_ctx=0, least_ctx=PAGE)):
        n_ctx = shorter.sizes.n_ctx * n_parts(settings)
        if try_settings(replace(settings, n_ctx=n_ctx)):
            yield f"-c {n_ctx}"
    q8 = CacheType.Q8_0
    changes = {
        "-ctk q8_0 -ctv q8_0": replace(settings, cache_type_k=q8, cache_type_v=q8),
        "-np 1": replace(settings, n_slots=min(settings.n_slots, 1)),
        "--workers 1": replace(settings, workers=min(settings.workers, 1)),
        "--gpus-per-worker 0": replace(settings, gpus_per_worker=0),
        "no --tensor-split": replace(settings, tensor_split=()),
        "no --device": replace(settings, devices=()),
        "-ngl auto": replace(settings, n_gpu_layers=AUTO),
        "-ngl 0": replace(settings, n_gpu_layers=0),
    }
    for flags, changed in changes.items():
        if changed != settings and try_settings(changed):
            yield flags


def list_warnings(
    demands: Sequence[Demand],
    workers: Sequence[Sequence[Layout]],
    gpus: Sequence[Gpu],
    left: Mapping[str, int],
    beyond_margins: Mapping[str, int],
) -> Iterator[str]:
    """Yield the warnings for an arrangement. `left` and `beyond_margins` are free bytes."""
    used = {gpu for layouts in workers for layout in layouts for gpu in layout.all_gpus}
    for demand, layouts in zip(demands, workers, strict=True):
        lines = dict.fromkeys(
            line for layout in layouts for line in _worker_warnings(demand, layout)
        )
        yield from (f"{demand.settings.name}: {line}" for line in lines)
        by_size = sorted(layouts, key=lambda layout: layout.sizes.n_ctx_total)
        smallest, largest = by_size[0], by_size[-1]
        is_far_smaller = largest.sizes.n_ctx_total > 2 * smallest.sizes.n_ctx_total
        if is_far_smaller and _is_context_cut(demand, smallest):
            yield f"{label(smallest.gpus)} limits every worker's context; --gpus can leave it out"
    unplaced = [demand.settings for demand in demands if not demand.groups]
    chosen = dict.fromkeys(gpu for settings in unplaced for gpu in chosen_gpus(settings, gpus))
    yield from (f"{gpu.name} is not usable: {gpu.error}" for gpu in chosen if gpu.error)
    idle = [gpu for gpu in chosen if gpu not in used and not gpu.error]
    if idle and not any(demand.settings.workers for demand in demands):
        yield f"no further worker fits on {label(idle)}; --gpus-per-worker sets a group's size"
    for gpu in gpus:
        if gpu in used and beyond_margins[gpu.name] < 0:
            yield f"the flags leave {format_mib(left[gpu.name])} on {gpu.name}: it may run out"
    if left[HOST] < 0:
        yield "memory is tight: the weights may be read from disk again and again"


def _worker_warnings(demand: Demand, layout: Layout) -> Iterator[str]:
    settings, header, offload = demand.settings, demand.files.header, layout.offload
    trained = trained_context(demand)
    asked = settings.n_ctx // n_parts(settings)
    if 0 < trained < asked:
        yield (
            f"-c gives a slot {asked} tokens, but the model was trained for {trained}, and a slot"
            f" gets no more; --override-kv {header.architecture}.context_length=int:N lifts that"
        )
    if _is_context_cut(demand, layout):
        yield (
            f"memory allows {layout.sizes.n_ctx} tokens of context a slot, of the model's"
            f" {trained}; -c sets it"
        )
    sizes = layout.sizes
    on_gpus = layout.gpus and settings.kv_offload and settings.generates
    if on_gpus and settings.quantizes_cache and sizes.unified and sizes.n_slots > 1:
        yield (
            "its slots share a quantized cache, which the GPU converts whole in every step;"
            " with -np N and no -kvu, each slot has its own, which is quicker"
        )
    if settings.n_gpu_layers != AUTO:
        if wants_gpus(settings) and not layout.gpus:
            yield "--n-gpu-layers is set, but no GPU was found: the model runs on the CPU"
    elif offload.spills:
        n_on_cpu = header.n_layer + 1 - n_offloaded(header, offload)
        experts = "its experts" if n_on_cpu else "some of its experts"
        parts = [experts] if offload.experts_on_cpu else []
        if n_on_cpu:
            parts.append(f"{n_on_cpu} of its {header.n_layer} layers")
        yield f"it does not fit on {label(layout.gpus)}, so {' and '.join(parts)} run on the CPU"


def _is_context_cut(demand: Demand, layout: Layout) -> bool:
    """Whether memory, and no flag, gives a slot less context than the model was trained for."""
    given = demand.settings.n_ctx or demand.settings.slot_ctx or demand.n_ctx
    return layout.sizes.n_ctx < trained_context(demand) and not given


def _describe_cache(layout: Layout) -> str:
    return f"{layout.sizes.n_slots} slot(s) and {layout.sizes.n_ctx_total} tokens"
