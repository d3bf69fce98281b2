"""Tensors that lie elsewhere than their layer, as llama.cpp's patterns. The first match counts."""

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
    offload, own = placement.offload, placement.devices
    # A user's name is that of one of this worker's GPUs, or else counts among them.
    names = {re.sub(r"\d+$", str(n), device): device for n, device in enumerate(own)}
    names |= dict(zip(placement.label.split(","), own, strict=False))
    pairs = [(pattern, names.get(name, name)) for pattern, name in settings.tensor_overrides]
    pairs += [(rf"blk\.{layer}{EXPERTS}", "CPU") for layer in range(settings.n_cpu_moe)]
    pairs += [(rf"blk\.{layer}{_DENSE}", "CPU") for layer in range(settings.n_cpu_ffn)]
    pairs += [(EXPERTS, "CPU")] * settings.cpu_moe
    for index, device in enumerate(own):
        if moved := [re.escape(matrix) for matrix, gpu in offload.moved if gpu == index]:
            pairs.append((rf"^({'|'.join(moved)})\.", device))
    pairs += [(EXPERTS, "CPU")] * offload.experts_on_cpu
    entries = [(pattern.encode(), devices.buffer_type_named(name, own)) for pattern, name in pairs]
    return c_array(_Override, [*entries, (None, None)]) if entries else None
