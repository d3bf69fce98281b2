"""Measures a worker's memory with llama.cpp, without allocating it. Only a probe imports this."""

import math
from collections.abc import Sequence
from dataclasses import replace

from protocol.launch.engine import EngineError
from protocol.launch.facts import Gpu, LaunchError
from protocol.launch.layout import Demand, Footprint, Layout
from protocol.launch.model import LoadMode, SplitMode, Switch
from protocol.launch.spec import GatewayAddress, HeldFile, WorkerSpec
from protocol.launch.visibility import device_name_in_child, make_placement
from protocol.messages import Status
from worker.engine.memory_usage import Buffer, MemoryMeter

# llama.cpp keeps a record of each cell even when it allocates no cache. So a longer cache is
# measured at a fraction of its length, and the result is scaled up.
_MAX_CELLS = 2**22


class Measurer:
    """A `Measure` that caches its results, which hold for any GPUs of the same kind."""

    def __init__(self, visible_gpus: Sequence[Gpu], held: tuple[HeldFile, ...] = ()) -> None:
        self._visible_gpus = visible_gpus
        self._held = held
        self._meter = MemoryMeter()
        self._results: dict[object, tuple[Footprint, ...]] = {}

    def __call__(self, demand: Demand, layout: Layout) -> tuple[Footprint, ...]:
        gpus, settings = layout.all_gpus, demand.settings
        kinds = [
            (gpu.name if settings.tensor_overrides else gpu.description, gpu.backend, gpu.kv_rows)
            for gpu in gpus
        ]
        roles = len(layout.gpus), *map(gpus.index, layout.draft_gpus + layout.projector_gpus)
        key = settings, demand.files.path, *kinds, roles, layout.sizes, layout.offload
        if key not in self._results:
            self._results[key] = self._measure(demand, layout)
        return self._results[key]

    def _measure(self, demand: Demand, layout: Layout) -> tuple[Footprint, ...]:
        settings, files, sizes = demand.settings, demand.files, layout.sizes
        splits_tensors = settings.split_mode is SplitMode.TENSOR and layout.gpus
        if splits_tensors and settings.flash_attention is Switch.OFF:
            raise LaunchError("--split-mode tensor needs flash attention; leave out -fa off")
        scale = math.ceil(sizes.n_ctx_total / _MAX_CELLS)
        sizes = replace(sizes, n_ctx_total=sizes.n_ctx_total // scale)
        placement = make_placement(
            layout.gpus, layout.draft_gpus, self._visible_gpus, layout.projector_gpus
        )
        spec = WorkerSpec(
            Status("", 0, "", ""),
            GatewayAddress(""),
            files.path,
            settings,
            sizes,
            replace(placement, offload=layout.offload),
            files.draft_path,
            held=self._held,
            projector_path=files.projector_path,
            draft_files=files.for_drafts,
        )
        try:
            if splits_tensors:  # Its buffers name no device, so it is measured as split by layers.
                self._meter.check_loads(spec)
                spec = replace(spec, settings=replace(settings, split_mode=SplitMode.LAYER))
            buffers = self._meter.measure(spec)
        except EngineError as error:
            raise LaunchError(str(error)) from None
        uses_mmap = settings.loading in (LoadMode.AUTO, LoadMode.MMAP) and not layout.offload.pinned
        gpu_names = [device_name_in_child(gpu, self._visible_gpus) for gpu in layout.all_gpus]
        usage = [
            _sum_buffers([buffer for buffer in buffers if buffer.device == name], scale, uses_mmap)
            for name in (*gpu_names, "")  # The host's buffers have an empty name.
        ]
        # Adapters cannot be measured without loading them. Their tensors lie beside those that
        # they change, so their bytes are spread as the weights are.
        adapters = sum(header.weights_bytes for header in files.adapters)
        share = adapters / sum(used.weights for used in usage)
        return tuple(replace(used, weights=round(used.weights * (1 + share))) for used in usage)


def _sum_buffers(buffers: Sequence[Buffer], scale: int, uses_mmap: bool) -> Footprint:
    return Footprint(
        weights=sum(buffer.weights for buffer in buffers),
        cache=scale * sum(buffer.cache for buffer in buffers),
        compute=scale * sum(buffer.compute for buffer in buffers),
        mapped=sum(buffer.weights for buffer in buffers if uses_mmap and buffer.plain),
    )
