"""Turn a projector's settings into libmtmd's parameters, and measure it without loading it."""

import ctypes
from collections.abc import Iterator
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_void_p
from typing import NamedTuple

from llama_cpp import mtmd_cpp as mtmd

from protocol.launch.spec import WorkerSpec
from worker.engine import devices, native
from worker.engine.context import FLASH_ATTENTION
from worker.engine.native import Pointer
from worker.engine.std_map import StdMap

_USAGE = "_Z21mtmd_get_memory_usagePKc19mtmd_context_params"  # C++ only


class ProjectorUsage(NamedTuple):
    """What a projector would need if it were loaded."""

    n_bytes: dict[str, int]  # weights and buffers, by device; the host has no name
    most_cells: int  # that an image takes, where that depends on its size
    non_causal: bool


class _Usage(ctypes.Structure):
    _fields_ = (("by_device", StdMap), ("most_cells", c_int), ("non_causal", c_bool))


class _Entry(ctypes.Structure):
    _fields_ = (("device", c_void_p), ("n_bytes", c_size_t))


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
    """Measure a projector. One that cannot be loaded has no bytes. Each call leaks a little."""
    measure = mtmd._libmtmd[_USAGE]
    measure.restype = _Usage
    measure.argtypes = (c_char_p, mtmd.mtmd_context_params)
    found = measure(source.encode(), params)
    entries: Iterator[_Entry] = found.by_device.entries(_Entry)
    n_bytes = {devices.gpu_name(entry.device): entry.n_bytes for entry in entries}
    return ProjectorUsage(n_bytes, found.most_cells, found.non_causal)
