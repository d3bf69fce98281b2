"""Place tensors on another device than their layer, for `--override-tensor` and offloading."""

import ctypes
import re
from typing import Any

from protocol.launch.model import ModelSettings
from protocol.launch.spec import EXPERTS, Placement
from worker.engine import devices
from worker.engine.native import c_array

_DENSE = r"\.ffn_(up|down|gate)\."


class _Override(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


def tensor_overrides(settings: ModelSettings, placement: Placement) -> Any:
    """Return llama.cpp's array of patterns, in which the first match counts, or None if empty."""
    gpus = placement.devices
    # A user's name is that of one of this worker's GPUs, or else its number counts among them.
    names = {re.sub(r"\d+$", str(index), gpu): gpu for index, gpu in enumerate(gpus)}
    names |= dict(zip(placement.label.split(","), gpus, strict=False))
    pairs = [(pattern, names.get(name, name)) for pattern, name in settings.tensor_overrides]
    pairs += [(rf"blk\.{layer}{EXPERTS}", "CPU") for layer in range(settings.n_cpu_moe)]
    pairs += [(rf"blk\.{layer}{_DENSE}", "CPU") for layer in range(settings.n_cpu_ffn)]
    if settings.cpu_moe:
        pairs.append((EXPERTS, "CPU"))
    for index, gpu in enumerate(gpus):
        if moved := [re.escape(matrix) for matrix, to in placement.offload.moved if to == index]:
            pairs.append((rf"^({'|'.join(moved)})\.", gpu))
    if placement.offload.experts_on_cpu:
        pairs.append((EXPERTS, "CPU"))
    entries = [(pattern.encode(), devices.buffer_type_named(name, gpus)) for pattern, name in pairs]
    return c_array(_Override, [*entries, (None, None)]) if entries else None
