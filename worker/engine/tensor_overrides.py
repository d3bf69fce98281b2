"""Place tensors on another device than their layer, for `--override-tensor` and offloading."""

import re
import weakref
from ctypes import c_char_p, c_size_t, c_void_p

from protocol.launch.model import ModelSettings
from protocol.launch.spec import EXPERTS, Placement
from worker.engine import devices
from worker.engine.library import declare
from worker.engine.native import Pointer, c_array

_DENSE = r"\.ffn_(up|down|gate)\."


_new_array = declare("slotpool_tensor_overrides_new", c_void_p, c_void_p, c_void_p, c_size_t)
_free_array = declare("slotpool_tensor_overrides_free", None, c_void_p)


class TensorOverrides:
    """llama.cpp's array of patterns and buffer types. `pointer` lives as long as this object."""

    def __init__(self, settings: ModelSettings, placement: Placement) -> None:
        pairs = _patterns_and_devices(settings, placement)
        self._patterns = c_array(c_char_p, [pattern.encode() for pattern, _ in pairs])
        types = [devices.buffer_type_named(name, placement.devices) for _, name in pairs]
        self.pointer: Pointer = None
        if pairs:
            self.pointer = _new_array(self._patterns, c_array(c_void_p, types), len(pairs))
            weakref.finalize(self, _free_array, self.pointer)


def _patterns_and_devices(settings: ModelSettings, placement: Placement) -> list[tuple[str, str]]:
    """Return patterns of tensors' names, each with a buffer type's name. The first match counts."""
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
    return pairs
