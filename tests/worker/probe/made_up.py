"""Models and machines that exist only as figures, for the decisions of placement."""

from dataclasses import replace

from protocol.launch.facts import Gpu, ModelFiles
from protocol.launch.header import Header
from protocol.launch.layout import MIB, Demand, Footprint, Machine
from protocol.launch.model import CacheType, ModelSettings
from worker.probe.arrange import arrange

GIB, N_LAYERS = 2**30, 32


def model(gib=8, experts=False, **traits):
    """With an 8B's cache: 16 GiB for its 131,072 tokens."""
    names = ("attn_q", *(f"ffn_{part}{'_exps' * experts}" for part in ("up", "gate", "down")))
    size = int(gib * GIB) // N_LAYERS // 4
    matrices = tuple((f"blk.{n}.{name}", size) for n in range(N_LAYERS) for name in names)
    header = Header("llama", 131072, N_LAYERS, 4096, 128256, True, int(gib * GIB), "", matrices)
    return ModelFiles("model.gguf", replace(header, **traits))


def cards(*gib, **traits):
    return [
        Gpu(f"CUDA{n}", free=int(own * GIB), selector=str(n), **traits) for n, own in enumerate(gib)
    ]


def measure(demand, layout):
    settings, sizes, offload = demand.settings, layout.sizes, layout.offload
    n_offloaded = offload.n_layers if 0 <= offload.n_layers <= N_LAYERS else N_LAYERS + 1
    shares = offload.shares or (1,)

    def device_of(layer):
        place = (layer - (N_LAYERS + 1 - n_offloaded)) / max(n_offloaded, 1) * sum(shares)
        if place < 0 or not layout.gpus:
            return -1
        return next(n for n in range(len(shares)) if place + 1e-9 < sum(shares[: n + 1]))

    weights, cache = ([0] * (len(layout.all_gpus) + 1) for _ in range(2))
    for name, size in demand.files.header.matrices:
        layer, expert = int(name.split(".")[1]), "exps" in name
        device = -1 if expert and offload.experts_on_cpu else device_of(layer)
        weights[-1 if expert and settings.cpu_moe else dict(offload.moved).get(name, device)] += (
            size
        )
    cell = 4096 if settings.cache_type_k is CacheType.F16 else 2176
    for layer in range(N_LAYERS):
        cache[device_of(layer) if settings.kv_offload else -1] += cell * sizes.n_ctx_total
    for gpu in layout.draft_gpus:
        weights[layout.all_gpus.index(gpu)] += GIB
    mask = 2 * sizes.n_ubatch * (sizes.n_ctx_total if sizes.unified else sizes.n_ctx)
    usage = [Footprint(w, c, 100 * MIB + mask) for w, c in zip(weights, cache, strict=True)]
    busy = {-1 % len(usage), device_of(N_LAYERS)}
    usage = [used if used.weights or n in busy else Footprint() for n, used in enumerate(usage)]
    return (*usage[:-1], replace(usage[-1], mapped=weights[-1]))


def arranged(gpus, *demands, ram=256):
    return arrange(demands, Machine(tuple(gpus), int(ram * GIB)), measure)


def demand(files=None, **flags):
    return Demand(ModelSettings(model="model.gguf", **flags), files or model())


def workers(gpus, /, files=None, ram=256, **flags):
    return arranged(gpus, demand(files, **flags), ram=ram).workers[0]


def labels(layouts):
    return [",".join(gpu.name.removeprefix("CUDA") for gpu in each.gpus) for each in layouts]
