"""Answer placement's questions with llama.cpp. Only a probe imports this."""

from collections.abc import Sequence
from dataclasses import astuple, replace

from protocol.launch.facts import Gpu, LaunchError
from protocol.launch.layout import Demand, Footprint, Layout
from protocol.launch.model import LoadMode, SplitMode, Switch
from protocol.launch.spec import GatewayAddress, HeldFile, Spec
from protocol.launch.visibility import isolated, name_among
from protocol.messages import Status
from worker.engine.memory import Buffer, Meter
from worker.engine.native import EngineError

_MOST_CELLS = 2**22  # even a hollow cache keeps a record of each cell


class Measurer:
    """A `Measure` that remembers its answers, which hold for any GPUs of the same kind."""

    def __init__(self, shown: Sequence[Gpu], held: tuple[HeldFile, ...] = ()) -> None:
        self._shown, self._held = shown, held
        self._meter = Meter()
        self._answers: dict[object, tuple[Footprint, ...]] = {}

    def __call__(self, demand: Demand, layout: Layout) -> tuple[Footprint, ...]:
        gpus, settings = layout.all_gpus, demand.settings
        kinds = [
            (gpu.name if settings.tensor_overrides else gpu.description, gpu.backend, gpu.kv_rows)
            for gpu in gpus
        ]
        roles = len(layout.gpus), *map(gpus.index, layout.draft_gpus + layout.projector_gpus)
        question = settings, demand.files.path, *kinds, roles, layout.sizes, layout.offload
        if question not in self._answers:
            self._answers[question] = self._ask(demand, layout)
        return self._answers[question]

    def _ask(self, demand: Demand, layout: Layout) -> tuple[Footprint, ...]:
        settings, files, sizes = demand.settings, demand.files, layout.sizes
        splits_tensors = settings.split_mode is SplitMode.TENSOR and layout.gpus
        if splits_tensors and settings.flash_attention is Switch.OFF:
            raise LaunchError("--split-mode tensor needs flash attention; leave out -fa off")
        scale = -(-sizes.n_ctx_total // _MOST_CELLS)
        sizes = replace(sizes, n_ctx_total=sizes.n_ctx_total // scale)
        placement = isolated(layout.gpus, layout.draft_gpus, self._shown, layout.projector_gpus)
        spec = Spec(
            *(Status("", 0, "", ""), GatewayAddress(""), files.path, settings, sizes),
            replace(placement, offload=layout.offload),
            files.draft_path,
            held=self._held,
            projector_path=files.projector_path,
            draft_files=files.for_drafts,
        )
        try:
            if splits_tensors:  # its buffers name no device, so it is measured as layers
                self._meter.check_loads(spec)
                spec = replace(spec, settings=replace(settings, split_mode=SplitMode.LAYER))
            buffers = self._meter.measure(spec)
        except EngineError as error:
            raise LaunchError(str(error)) from None
        maps = settings.loading in (LoadMode.AUTO, LoadMode.MMAP) and not layout.offload.pinned
        usage = [
            _summed([buffer for buffer in buffers if buffer.device == name], scale, maps)
            for name in (*(name_among(gpu, self._shown) for gpu in layout.all_gpus), "")
        ]
        # An adapter's tensors lie beside those that they change, and cannot be loaded hollow.
        adapters = sum(header.weights_bytes for header in files.adapters)
        share = adapters / sum(used.weights for used in usage)
        return tuple(replace(used, weights=round(used.weights * (1 + share))) for used in usage)


def _summed(buffers: Sequence[Buffer], scale: int, maps: bool) -> Footprint:
    parts = [
        astuple(
            Footprint(b.weights, b.cache * scale, b.compute * scale, b.weights * b.plain * maps)
        )
        for b in buffers
    ]
    return Footprint(*map(sum, zip(*parts, strict=True)))
