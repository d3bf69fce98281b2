"""The bytes that a worker would take on each device, asked of llama.cpp without allocating them."""

import ctypes
from collections.abc import Iterator
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_void_p
from typing import Any, NamedTuple

import llama_cpp

from worker.engine.capabilities import capabilities_of, picks_on_device
from worker.engine.context import create_context
from worker.engine.native import Pointer, ggml
from worker.engine.weights import Weights
from worker.settings.spec import Spec

_BREAKDOWN = "_Z26llama_get_memory_breakdownPK13llama_context"  # C++ only: it returns a std::map
_CPU_DEVICES = (0, 3)  # ggml_backend_dev_type: the CPU, and what accelerates it


class Buffer(NamedTuple):
    device: str  # empty for the host
    plain: bool  # whether weights lie in it as in the file, and so can be mapped
    weights: int
    cache: int
    compute: int


class _Node(ctypes.Structure):
    """Of libstdc++'s map."""

    _fields_ = (
        ("color", c_int),
        ("parent", c_void_p),
        ("children", c_void_p * 2),
        ("buffer_type", c_void_p),
        ("sizes", c_size_t * 3),
    )


class _Map(ctypes.Structure):
    _fields_ = (("before", c_size_t * 2), ("root", c_void_p), ("after", c_size_t * 3))


def buffers_of(context: Pointer) -> list[Buffer]:
    """Each call leaks a few small nodes, so only a short-lived process makes it."""
    breakdown = llama_cpp.llama_cpp._lib[_BREAKDOWN]
    breakdown.restype, breakdown.argtypes = _Map, (c_void_p,)

    def walk(address: int | None) -> Iterator[Buffer]:
        if address:
            node = _Node.from_address(address)
            plain = ggml("backend_buft_is_host", c_bool, c_void_p)(node.buffer_type)
            yield Buffer("" if plain else _device_of(node.buffer_type), plain, *node.sizes)
            for child in node.children:
                yield from walk(child)

    return list(walk(breakdown(context).root))


def _device_of(buffer_type: Pointer) -> str:
    device = ggml("backend_buft_get_device", c_void_p, c_void_p)(buffer_type)
    if not device or ggml("backend_dev_type", c_int, c_void_p)(device) in _CPU_DEVICES:
        return ""
    return str(ggml("backend_dev_name", c_char_p, c_void_p)(device).decode())


class Meter:
    """It keeps the last hollow weights of each file, as other sizes need only a new context."""

    def __init__(self) -> None:
        self._loaded: dict[tuple[str, bool], tuple[Any, Weights]] = {}

    def measure(self, spec: Spec) -> list[Buffer]:
        """Those of the model, and of the draft model if it will be used."""
        buffers, rewinds = self._measure(spec, drafts=False)
        settings = spec.settings
        if spec.draft_path and settings.speculation and settings.generates and rewinds:
            buffers += self._measure(spec.of_draft(), drafts=True)[0]
        return buffers

    def _measure(self, spec: Spec, *, drafts: bool) -> tuple[list[Buffer], bool]:
        weights, serves = self._weights(spec, drafts), spec.settings.generates and not drafts
        can = capabilities_of(spec, weights, picks=serves and picks_on_device(spec), keeps=serves)
        context = create_context(weights, spec, can)
        try:
            return buffers_of(context), can.rewinds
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
