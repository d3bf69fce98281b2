"""Writes a GGUF file, with only one block of one tensor in memory."""

import math
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType, GGUFWriter, LlamaFileType
from gguf.quants import quantize

from worker.models.convert.weights import Floats, Tensor
from worker.models.errors import ModelError
from worker.models.progress import progress_bar

Value = str | bool | int | float | list[str] | list[int] | list[float]
Metadata = dict[str, Value]

FILE_TYPES = {
    "Q8_0": LlamaFileType.MOSTLY_Q8_0,
    "F16": LlamaFileType.MOSTLY_F16,
    "BF16": LlamaFileType.MOSTLY_BF16,
    "F32": LlamaFileType.ALL_F32,
}
# The largest value of each type. Q8_0 stores a float16 scale, and multiples of it up to 127.
_MAX_VALUES = {GGMLQuantizationType.F16: 65_504, GGMLQuantizationType.Q8_0: 65_504 * 127}


@dataclass(frozen=True)
class Model:
    """The contents of a GGUF file to write, under llama.cpp's names."""

    architecture: str
    metadata: Metadata
    tensors: dict[str, Tensor]
    lossless_type: str  # The smallest of FILE_TYPES that holds the checkpoint's weights exactly.


def add_metadata(writer: GGUFWriter, metadata: Mapping[str, Value]) -> None:
    for key, value in metadata.items():
        # llama.cpp wants counts and ids unsigned, which is not how the gguf package types an int.
        kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)


def write_gguf(model: Model, quant: str, path: Path) -> None:
    """Write `model` with its matrices in `quant`, one of FILE_TYPES."""
    types = {name: _tensor_type(tensor, quant) for name, tensor in model.tensors.items()}
    sizes = {name: _tensor_bytes(tensor, types[name]) for name, tensor in model.tensors.items()}
    with closing(GGUFWriter(path, model.architecture)) as writer:
        add_metadata(writer, model.metadata)
        writer.add_file_type(FILE_TYPES[quant])
        for name, tensor in model.tensors.items():
            writer.add_tensor_info(name, tensor.shape, np.dtype("f4"), sizes[name], types[name])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    # GGUFWriter takes only whole tensors, so the data is appended here.
    with (
        path.open("ab") as file,
        progress_bar(desc=f"Converting to {quant}", total=sum(sizes.values())) as bar,
    ):
        for name, tensor in model.tensors.items():
            writer.write_padding(file, file.tell())
            for block in tensor.blocks():
                bar.update(file.write(_encode(name, block, types[name])))
        writer.write_padding(file, file.tell())


def _encode(name: str, block: Floats, kind: GGMLQuantizationType) -> bytes:
    if kind in _MAX_VALUES and np.abs(block).max() > _MAX_VALUES[kind]:
        raise ModelError(f"the tensor {name} has values too large for {kind.name}: use :BF16")
    # Dead rows hold values near 1e-38, whose Q8_0 scale has no inverse. They come out as zeros.
    with np.errstate(over="ignore", invalid="ignore"):
        return quantize(block, kind).tobytes()


def _tensor_type(tensor: Tensor, quant: str) -> GGMLQuantizationType:
    if tensor.keep_f32 or len(tensor.shape) == 1:
        return GGMLQuantizationType.F32
    wanted = GGMLQuantizationType[quant]
    block_elements, _ = GGML_QUANT_SIZES[wanted]
    return GGMLQuantizationType.F16 if tensor.shape[-1] % block_elements else wanted


def _tensor_bytes(tensor: Tensor, kind: GGMLQuantizationType) -> int:
    block_elements, block_bytes = GGML_QUANT_SIZES[kind]
    return math.prod(tensor.shape) // block_elements * block_bytes
