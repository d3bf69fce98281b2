"""Ask llama.cpp what memory a worker would take on each device, without allocating it."""

import ctypes
from ctypes import c_bool, c_size_t, c_void_p
from typing import Any, NamedTuple

from protocol.drafts import DraftSource
from protocol.launch.spec import WorkerSpec
from worker.engine.capabilities import capabilities_of, head_capabilities
from worker.engine.context import create_context, with_granted_rollback
from worker.engine.devices import gpu_name
from worker.engine.interface import Capabilities
from worker.engine.library import declare, llama_cpp
from worker.engine.native import Pointer
from worker.engine.projector_usage import measure_projector, projector_params
from worker.engine.weights import Weights

_OnBuffer = ctypes.CFUNCTYPE(None, c_void_p, c_size_t, c_size_t, c_size_t)
_report_memory = declare("slotpool_context_memory", None, c_void_p, _OnBuffer)
_is_host = declare("ggml_backend_buft_is_host", c_bool, c_void_p)
_device_of = declare("ggml_backend_buft_get_device", c_void_p, c_void_p)


class Buffer(NamedTuple):
    """The memory that a worker takes in one ggml buffer type."""

    device: str  # empty for the host
    plain: bool  # whether weights lie in it as in the file, and so can be mapped
    weights: int  # bytes, like the next two
    cache: int
    compute: int


def _buffers_of(context: Pointer) -> list[Buffer]:
    reported: list[tuple[Pointer, int, int, int]] = []
    _report_memory(context, _OnBuffer(lambda *entry: reported.append(entry)))
    buffers = []
    for buffer_type, weights, cache, compute in reported:
        plain = _is_host(buffer_type)
        device = "" if plain else gpu_name(_device_of(buffer_type))
        buffers.append(Buffer(device, plain, weights, cache, compute))
    return buffers


class MemoryMeter:
    """Measures specs. It keeps each file's last weights, as other sizes need only a new context."""

    def __init__(self) -> None:
        self._loaded: dict[tuple[str, bool], tuple[Any, Weights]] = {}
        self._projectors: dict[object, list[Buffer]] = {}
        self._checked: set[str] = set()

    def measure(self, spec: WorkerSpec) -> list[Buffer]:
        """Return the buffers of the model, of what drafts for it, and of its projector."""
        buffers = self._measure_model(spec, drafts=False)
        return buffers + self._measure_projector(spec) if spec.projector_path else buffers

    def check_loads(self, spec: WorkerSpec) -> None:
        """Raise EngineError if llama.cpp refuses the model with this way of splitting it."""
        if spec.path not in self._checked:
            _load_unallocated(spec).close()
            self._checked.add(spec.path)

    def _measure_projector(self, spec: WorkerSpec) -> list[Buffer]:
        """Count the projector's weights as compute buffers, since they cannot move as layers do."""
        key = spec.projector_path, spec.settings, spec.placement.projector_device
        if key not in self._projectors:
            usage = measure_projector(spec.parts(spec.projector_path)[0], projector_params(spec))
            self._projectors[key] = [
                Buffer(device, False, 0, 0, n) for device, n in usage.n_bytes.items()
            ]
        return self._projectors[key]

    def _measure_model(self, spec: WorkerSpec, *, drafts: bool) -> list[Buffer]:
        weights = self._load_weights(spec, drafts)
        serves = spec.settings.generates and not drafts
        capabilities = capabilities_of(spec, weights, serves=serves)
        context = create_context(weights, spec, capabilities)
        try:
            buffers = _buffers_of(context)
            if serves and with_granted_rollback(capabilities, context).speculates:
                if DraftSource.MODEL in spec.draft_sources:
                    buffers += self._measure_model(spec.draft_spec(), drafts=True)
                if DraftSource.MTP in spec.draft_sources:
                    buffers += self._measure_head(spec, context, capabilities)
            return buffers
        finally:
            llama_cpp.llama_free(context)

    def _measure_head(
        self, spec: WorkerSpec, model: Pointer, capabilities: Capabilities
    ) -> list[Buffer]:
        separate_file = spec.draft_files.draft_has_head
        if separate_file:
            spec = spec.draft_spec()
        weights = self._load_weights(spec, separate_file)
        context = create_context(weights, spec, head_capabilities(capabilities), model)
        try:
            buffers = _buffers_of(context)
        finally:
            llama_cpp.llama_free(context)
        if separate_file:
            return buffers
        return [buffer._replace(weights=0) for buffer in buffers]  # counted with the model

    def _load_weights(self, spec: WorkerSpec, drafts: bool) -> Weights:
        key = spec.path, drafts
        wanted = spec.settings, spec.placement
        if key in self._loaded:
            loaded_as, weights = self._loaded[key]
            if loaded_as == wanted:
                return weights
            del self._loaded[key]
            weights.close()
        weights = _load_unallocated(spec)
        self._loaded[key] = wanted, weights
        return weights


def _load_unallocated(spec: WorkerSpec) -> Weights:
    overrides = spec.settings.metadata_overrides
    return Weights(spec.path, spec.parts(spec.path), overrides, spec, no_alloc=True)
