"""The devices that ggml sees. Asking initialises CUDA, so only children do."""

import ctypes
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_void_p
from typing import NamedTuple

from worker.engine import native
from worker.engine.native import EngineError, Pointer, ggml

_GPU_TYPES = (1, 2)  # ggml_backend_dev_type: with memory of its own, and integrated


class _Properties(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("description", c_char_p),
        ("free", c_size_t),
        ("total", c_size_t),
        ("type", c_int),
        ("pci_id", c_char_p),
        ("capabilities", c_bool * 64),
    )


class Device(NamedTuple):
    name: str
    description: str
    pci_id: str
    free: int
    total: int


def _handles() -> list[Pointer]:
    native.start()
    get = ggml("backend_dev_get", c_void_p, c_size_t)
    return [get(index) for index in range(ggml("backend_dev_count", c_size_t)())]


def has_cuda_backend() -> bool:
    native.start()
    return bool(ggml("backend_reg_by_name", c_void_p, c_char_p)(b"CUDA"))


def list_gpus() -> list[Device]:
    gpus = []
    for handle in _handles():
        found = _Properties()
        ggml("backend_dev_get_props", None, c_void_p, c_void_p)(handle, ctypes.byref(found))
        if found.type in _GPU_TYPES:
            texts = (found.name, found.description, found.pci_id)
            name, description, pci_id = ((text or b"").decode() for text in texts)
            gpus.append(Device(name, description, pci_id, found.free, found.total))
    return gpus


def memory(names: Sequence[str]) -> tuple[int, int]:
    """Free and total bytes of these devices."""
    gpus = [gpu for gpu in list_gpus() if gpu.name in names] if names else []
    return sum(gpu.free for gpu in gpus), sum(gpu.total for gpu in gpus)


def device_named(name: str) -> Pointer:
    handle = ggml("backend_dev_by_name", c_void_p, c_char_p)(name.encode())
    if not handle:
        raise EngineError(f"the device {name} is not available to this worker")
    return handle


def buffer_type_named(name: str) -> Pointer:
    types = map(ggml("backend_dev_buffer_type", c_void_p, c_void_p), _handles())
    by_name = {ggml("backend_buft_name", c_char_p, c_void_p)(kind).decode(): kind for kind in types}
    if name not in by_name:
        raise EngineError(f"--override-tensor names {name}; choose from {', '.join(by_name)}")
    return by_name[name]
