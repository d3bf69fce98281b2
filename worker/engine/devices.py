"""The devices that ggml sees. Asking initializes CUDA, so only child processes do."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import NamedTuple

from worker.engine import native
from worker.engine.native import EngineError, Pointer, ggml

_CPU, _DISCRETE, _INTEGRATED, _ACCELERATOR = range(4)  # ggml_backend_dev_type
_F32, _F16, _I32 = 0, 1, 26  # ggml_type


class _DeviceProperties(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("description", c_char_p),
        ("free", c_size_t),
        ("total", c_size_t),
        ("type", c_int),
        ("pci_id", c_char_p),
        ("capabilities", c_bool * 64),
    )


class _ContextParameters(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


class Device(NamedTuple):
    """A GPU, as ggml describes it."""

    name: str
    description: str
    pci_id: str
    free: int  # bytes
    backend: str
    integrated: bool
    kv_rows: bool  # whether its flash attention can read one sequence's cells through a list


def _handles() -> list[Pointer]:
    native.start()
    get = ggml("backend_dev_get", c_void_p, c_size_t)
    return [get(index) for index in range(ggml("backend_dev_count", c_size_t)())]


def backends() -> list[str]:
    """Return the back ends that were built and have started, with or without a device."""
    native.start()
    get = ggml("backend_reg_get", c_void_p, c_size_t)
    return [_backend_name(get(index)) for index in range(ggml("backend_reg_count", c_size_t)())]


def _backend_name(backend: Pointer) -> str:
    return str(ggml("backend_reg_name", c_char_p, c_void_p)(backend).decode())


def gpu_name(device: Pointer) -> str:
    """Return a GPU's name, or an empty string for the CPU and its accelerators."""
    if not device or ggml("backend_dev_type", c_int, c_void_p)(device) in (_CPU, _ACCELERATOR):
        return ""
    return str(ggml("backend_dev_name", c_char_p, c_void_p)(device).decode())


def list_gpus() -> list[Device]:
    gpus = []
    for handle in _handles():
        found = _DeviceProperties()
        ggml("backend_dev_get_props", None, c_void_p, c_void_p)(handle, ctypes.byref(found))
        if found.type in (_DISCRETE, _INTEGRATED):
            texts = (found.name, found.description, found.pci_id)
            name, description, pci_id = ((text or b"").decode() for text in texts)
            backend = _backend_name(ggml("backend_dev_backend_reg", c_void_p, c_void_p)(handle))
            integrated = found.type == _INTEGRATED
            kv_rows = _has_kv_rows(handle)
            gpus.append(Device(name, description, pci_id, found.free, backend, integrated, kv_rows))
    return gpus


@contextmanager
def scratch_context() -> Iterator[Pointer]:
    """Open a ggml context for a few tensors that have a shape and no data."""
    context = ggml("init", c_void_p, _ContextParameters)(_ContextParameters(2**14, None, True))
    try:
        yield context
    finally:
        ggml("free", None, c_void_p)(context)


def _has_kv_rows(device: Pointer) -> bool:
    tensor = ggml("new_tensor_4d", c_void_p, c_void_p, c_int, *[c_int64] * 4)
    attend = ggml("flash_attn_ext_rows", c_void_p, *[c_void_p] * 6, *[c_float] * 3)
    supports = ggml("backend_dev_supports_op", c_bool, c_void_p, c_void_p)
    with scratch_context() as context:
        query = tensor(context, _F32, 128, 1, 8, 2)
        cells = tensor(context, _F16, 128, 512, 2, 1)
        mask = tensor(context, _F16, 256, 1, 1, 2)
        rows = tensor(context, _I32, 256, 2, 1, 1)
        return bool(supports(device, attend(context, query, cells, cells, mask, rows, 1, 0, 0)))


def free_and_total_bytes(names: Sequence[str]) -> tuple[int, int]:
    sizes = [(c_size_t(), c_size_t()) for _ in names]
    ask = ggml("backend_dev_memory", None, c_void_p, c_void_p, c_void_p)
    for name, (free, total) in zip(names, sizes, strict=True):
        ask(device_named(name), ctypes.byref(free), ctypes.byref(total))
    return sum(free.value for free, _ in sizes), sum(total.value for _, total in sizes)


def device_named(name: str) -> Pointer:
    handle = ggml("backend_dev_by_name", c_void_p, c_char_p)(name.encode())
    if not handle:
        raise EngineError(f"the device {name} is not available to this worker")
    return handle


def buffer_type_named(name: str, gpus: Sequence[str]) -> Pointer:
    """Find a buffer type among those of these GPUs and of the devices that are no GPU."""
    kind_of = ggml("backend_dev_type", c_int, c_void_p)
    others = [handle for handle in _handles() if kind_of(handle) not in (_DISCRETE, _INTEGRATED)]
    handles = [*map(device_named, gpus), *others]
    types = map(ggml("backend_dev_buffer_type", c_void_p, c_void_p), handles)
    by_name = {ggml("backend_buft_name", c_char_p, c_void_p)(kind).decode(): kind for kind in types}
    if name not in by_name:
        raise EngineError(f"--override-tensor names {name}; choose from {', '.join(by_name)}")
    return by_name[name]
