"""The bytes that a worker would take on each device, asked of llama.cpp without allocating them."""

import ctypes
from ctypes import c_bool, c_size_t, c_void_p
from typing import Any, NamedTuple

import llama_cpp

from protocol.drafts import DraftSource
from protocol.launch.spec import Spec
from worker.engine.capabilities import capabilities_of, head_capabilities, picks_on_device
from worker.engine.context import as_granted, create_context
from worker.engine.devices import gpu_name
from worker.engine.interface import Capabilities
from worker.engine.native import Pointer, ggml
from worker.engine.projector_usage import context_params, usage_of
from worker.engine.std_map import StdMap
from worker.engine.weights import Weights

_BREAKDOWN = "_Z26llama_get_memory_breakdownPK13llama_context"  # C++ only: it returns a std::map


class Buffer(NamedTuple):
    device: str  # empty for the host
    plain: bool  # whether weights lie in it as in the file, and so can be mapped
    weights: int
    cache: int
    compute: int


class _Entry(ctypes.Structure):
    _fields_ = (("buffer_type", c_void_p), ("sizes", c_size_t * 3))


def buffers_of(context: Pointer) -> list[Buffer]:
    """Each call leaks a few small nodes, so only a short-lived process makes it."""
    breakdown = llama_cpp.llama_cpp._lib[_BREAKDOWN]
    breakdown.restype, breakdown.argtypes = StdMap, (c_void_p,)
    buffers = []
    for entry in breakdown(context).entries(_Entry):
        plain = ggml("backend_buft_is_host", c_bool, c_void_p)(entry.buffer_type)
        device = ggml("backend_buft_get_device", c_void_p, c_void_p)(entry.buffer_type)
        buffers.append(Buffer("" if plain else gpu_name(device), plain, *entry.sizes))
    return buffers


class Meter:
    """It keeps the last hollow weights of each file, as other sizes need only a new context."""

    def __init__(self) -> None:
        self._loaded: dict[tuple[str, bool], tuple[Any, Weights]] = {}
        self._projectors: dict[object, list[Buffer]] = {}
        self._checked: set[str] = set()

    def measure(self, spec: Spec) -> list[Buffer]:
        """Those of the model, of what drafts for it, and of its projector."""
        buffers = self._measure(spec, drafts=False)
        return buffers + self._projector(spec) if spec.projector_path else buffers

    def check_loads(self, spec: Spec) -> None:
        """Raise EngineError if llama.cpp refuses the model with this way of splitting it."""
        if spec.path not in self._checked:
            overrides = spec.settings.metadata_overrides
            Weights(spec.path, spec.parts(spec.path), overrides, spec, hollow=True).close()
            self._checked.add(spec.path)

    def _projector(self, spec: Spec) -> list[Buffer]:
        """Its weights count as buffers, since they cannot be moved as layers are."""
        question = spec.projector_path, spec.settings, spec.placement.projector_device
        if question not in self._projectors:
            usage = usage_of(spec.parts(spec.projector_path)[0], context_params(spec))
            self._projectors[question] = [
                Buffer(device, False, 0, 0, n) for device, n in usage.n_bytes.items()
            ]
        return self._projectors[question]

    def _measure(self, spec: Spec, *, drafts: bool) -> list[Buffer]:
        weights, serves = self._weights(spec, drafts), spec.settings.generates and not drafts
        capabilities = capabilities_of(
            spec, weights, picks=serves and picks_on_device(spec), keeps=serves
        )
        context = create_context(weights, spec, capabilities)
        try:
            buffers = buffers_of(context)
            sources = (
                spec.draft_sources
                if serves and as_granted(capabilities, context).speculates
                else ()
            )
            if DraftSource.MODEL in sources:
                buffers += self._measure(spec.of_draft(), drafts=True)
            if DraftSource.MTP in sources:
                buffers += self._head(spec, context, capabilities)
            return buffers
        finally:
            llama_cpp.llama_free(context)

    def _head(self, spec: Spec, model: Pointer, capabilities: Capabilities) -> list[Buffer]:
        apart = spec.draft_files.draft_has_head
        spec = spec.of_draft() if apart else spec
        context = create_context(
            self._weights(spec, apart), spec, head_capabilities(capabilities), model
        )
        try:
            return [own._replace(weights=own.weights * apart) for own in buffers_of(context)]
        finally:
            llama_cpp.llama_free(context)

    def _weights(self, spec: Spec, drafts: bool) -> Weights:
        path, wanted = spec.path, (spec.settings, spec.placement)
        loaded_as, weights = self._loaded.get((path, drafts), (None, None))
        if weights and loaded_as == wanted:
            return weights
        if weights:
            self._loaded.pop((path, drafts))[1].close()
        overrides = spec.settings.metadata_overrides
        weights = Weights(path, spec.parts(path), overrides, spec, hollow=True)
        self._loaded[path, drafts] = wanted, weights
        return weights
