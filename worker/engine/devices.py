"""The devices that ggml sees. Asking initializes CUDA, so only child processes do."""

import ctypes
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import NamedTuple

from protocol.launch.engine import EngineError
from worker.engine import native
from worker.engine.library import constant, declare, declare_optional
from worker.engine.native import Pointer

_CPU = constant("GGML_BACKEND_DEVICE_TYPE_CPU")
_DISCRETE = constant("GGML_BACKEND_DEVICE_TYPE_GPU")
_INTEGRATED = constant("GGML_BACKEND_DEVICE_TYPE_IGPU")
_ACCELERATOR = constant("GGML_BACKEND_DEVICE_TYPE_ACCEL")

_backend_at = declare("ggml_backend_reg_get", c_void_p, c_size_t)
_backend_name = declare("ggml_backend_reg_name", c_char_p, c_void_p)
_n_devices = declare("ggml_backend_dev_count", c_size_t)
_device_at = declare("ggml_backend_dev_get", c_void_p, c_size_t)
_device_by_name = declare("ggml_backend_dev_by_name", c_void_p, c_char_p)
_backend_of = declare("ggml_backend_dev_backend_reg", c_void_p, c_void_p)
_type_of = declare("ggml_backend_dev_type", c_int, c_void_p)
_name_of = declare("ggml_backend_dev_name", c_char_p, c_void_p)
_description_of = declare("ggml_backend_dev_description", c_char_p, c_void_p)
_pci_id_of = declare("slotpool_device_pci_id", c_char_p, c_void_p)
_read_memory = declare("ggml_backend_dev_memory", None, c_void_p, c_void_p, c_void_p)
_supports = declare("ggml_backend_dev_supports_op", c_bool, c_void_p, c_void_p)
_buffer_type_of = declare("ggml_backend_dev_buffer_type", c_void_p, c_void_p)
_buffer_type_name = declare("ggml_backend_buft_name", c_char_p, c_void_p)
_scratch_context = declare("slotpool_scratch_context", c_void_p)
_free_context = declare("ggml_free", None, c_void_p)
_new_tensor = declare("ggml_new_tensor_4d", c_void_p, c_void_p, c_int, *[c_int64] * 4)
_attend = declare_optional("ggml_flash_attn_ext_rows", c_void_p, *[c_void_p] * 6, *[c_float] * 3)


class Device(NamedTuple):
    """A GPU, as ggml describes it."""

    name: str
    description: str
    pci_id: str
    free: int  # bytes
    backend: str
    integrated: bool
    kv_rows: bool  # whether its flash attention can read one sequence's cells through a list


def backends() -> list[str]:
    """Return the back ends that were built and have started, with or without a device."""
    native.start()
    return [_backend_name(_backend_at(index)).decode() for index in range(native.n_backends())]


def gpu_name(device: Pointer) -> str:
    """Return a GPU's name, or an empty string for the CPU and its accelerators."""
    if not device or _type_of(device) in (_CPU, _ACCELERATOR):
        return ""
    return str(_name_of(device).decode())


def list_gpus() -> list[Device]:
    return [
        Device(
            name=_name_of(handle).decode(),
            description=(_description_of(handle) or b"").decode(),
            pci_id=(_pci_id_of(handle) or b"").decode(),
            free=_free_and_total_of(handle)[0],
            backend=_backend_name(_backend_of(handle)).decode(),
            integrated=_type_of(handle) == _INTEGRATED,
            kv_rows=_has_kv_rows(handle),
        )
        for handle in _handles()
        if _is_gpu(handle)
    ]


def free_and_total_bytes(names: Sequence[str]) -> tuple[int, int]:
    sizes = [_free_and_total_of(device_named(name)) for name in names]
    return sum(free for free, _ in sizes), sum(total for _, total in sizes)


def device_named(name: str) -> Pointer:
    handle = _device_by_name(name.encode())
    if not handle:
        raise EngineError(f"the device {name} is not available to this worker")
    return handle


def buffer_type_named(name: str, gpus: Sequence[str]) -> Pointer:
    """Find a buffer type among those of these GPUs and of the devices that are no GPU."""
    others = [handle for handle in _handles() if not _is_gpu(handle)]
    types = map(_buffer_type_of, [*map(device_named, gpus), *others])
    by_name = {_buffer_type_name(kind).decode(): kind for kind in types}
    if name not in by_name:
        raise EngineError(f"--override-tensor names {name}; choose from {', '.join(by_name)}")
    return by_name[name]


def _handles() -> list[Pointer]:
    native.start()
    return [_device_at(index) for index in range(_n_devices())]


def _is_gpu(device: Pointer) -> bool:
    return _type_of(device) in (_DISCRETE, _INTEGRATED)


def _free_and_total_of(device: Pointer) -> tuple[int, int]:
    free = c_size_t()
    total = c_size_t()
    _read_memory(device, ctypes.byref(free), ctypes.byref(total))
    return free.value, total.value


def _has_kv_rows(device: Pointer) -> bool:
    if _attend is None:
        return False
    context = _scratch_context()
    try:
        query = _new_tensor(context, constant("GGML_TYPE_F32"), 128, 1, 8, 2)
        cells = _new_tensor(context, constant("GGML_TYPE_F16"), 128, 512, 2, 1)
        mask = _new_tensor(context, constant("GGML_TYPE_F16"), 256, 1, 1, 2)
        rows = _new_tensor(context, constant("GGML_TYPE_I32"), 256, 2, 1, 1)
        return bool(_supports(device, _attend(context, query, cells, cells, mask, rows, 1, 0, 0)))
    finally:
        _free_context(context)
