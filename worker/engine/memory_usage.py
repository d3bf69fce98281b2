"""Ask llama.cpp what memory a worker would take on each device, without allocating it."""

import ctypes
from ctypes import c_bool, c_size_t, c_void_p
from typing import Any, NamedTuple

import llama_cpp

from protocol.drafts import DraftSource
from protocol.launch.spec import WorkerSpec
from worker.engine.capabilities import capabilities_of, head_capabilities
from worker.engine.context import create_context, with_granted_rollback
from worker.engine.devices import gpu_name
from worker.engine.interface import Capabilities
from worker.engine.native import Pointer, ggml
from worker.engine.projector_usage import measure_projector, projector_params
from worker.engine.std_map import StdMap
from worker.engine.weights import Weights

_BREAKDOWN = "_Z26llama_get_memory_breakdownPK13llama_context"  # C++ only: it returns a std::map


class Buffer(NamedTuple):
    """The memory that a worker takes in one ggml buffer type."""

    device: str  # empty for the host
    plain: bool  # whether weights lie in it as in the file, and so can be mapped
    weights: int  # bytes, like the next two
    cache: int
    compute: int


class _Entry(ctypes.Structure):
    _fields_ = (("buffer_type", c_void_p), ("sizes", c_size_t * 3))


def _buffers_of(context: Pointer) -> list[Buffer]:
    """Return a context's buffers. Each call leaks a little, so only short-lived probes call it."""
    breakdown = llama_cpp.llama_cpp._lib[_BREAKDOWN]
    breakdown.restype = StdMap
    breakdown.argtypes = (c_void_p,)
    buffers = []
    for entry in breakdown(context).entries(_Entry):
        plain = ggml("backend_buft_is_host", c_bool, c_void_p)(entry.buffer_type)
        device = ggml("backend_buft_get_device", c_void_p, c_void_p)(entry.buffer_type)
        buffers.append(Buffer("" if plain else gpu_name(device), plain, *entry.sizes))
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
