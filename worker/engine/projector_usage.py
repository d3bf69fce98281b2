"""Turn a projector's settings into libmtmd's parameters, and measure it without loading it."""

import ctypes
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_void_p
from typing import NamedTuple

from protocol.launch.spec import WorkerSpec
from worker.engine import devices, native
from worker.engine.context import FLASH_ATTENTION
from worker.engine.library import declare, mtmd
from worker.engine.native import Pointer

_OnDevice = ctypes.CFUNCTYPE(None, c_void_p, c_size_t)
_report_memory = declare(
    "slotpool_projector_memory",
    None,
    c_char_p,
    mtmd.mtmd_context_params,
    _OnDevice,
    c_void_p,
    c_void_p,
)


class ProjectorUsage(NamedTuple):
    """What a projector would need if it were loaded."""

    n_bytes: dict[str, int]  # weights and buffers, by device; the host has no name
    most_cells: int  # that an image takes, where that depends on its size
    non_causal: bool


def projector_params(spec: WorkerSpec, *, encodes: bool = True) -> Pointer:
    settings = spec.settings
    device = spec.placement.projector_device
    native.start()
    mtmd.mtmd_helper_log_set(native.log_callback, None)
    params = mtmd.mtmd_context_params_default()
    params.use_gpu = bool(device)
    params.device = devices.device_named(device) if device else None
    n_threads = settings.threads_batch if settings.threads_batch > 0 else spec.placement.threads
    params.n_threads = n_threads if encodes else 1
    params.warmup = encodes
    params.print_timings = False
    params.flash_attn_type = FLASH_ATTENTION[settings.flash_attention]
    params.image_min_tokens = settings.image_min_tokens or -1
    params.image_max_tokens = settings.image_max_tokens or -1
    params.batch_max_tokens = settings.media_batch_tokens
    return params


def measure_projector(source: str, params: Pointer) -> ProjectorUsage:
    """Measure a projector. One that cannot be loaded has no bytes."""
    n_bytes = {}
    most_cells = c_int()
    non_causal = c_bool()

    def record(device: Pointer, size: int) -> None:
        n_bytes[devices.gpu_name(device)] = size

    results = ctypes.byref(most_cells), ctypes.byref(non_causal)
    _report_memory(source.encode(), params, _OnDevice(record), *results)
    return ProjectorUsage(n_bytes, most_cells.value, non_causal.value)
