"""A sparse file with a real model's shape and no weights: for a simulated GPU."""

import math
import os
from contextlib import closing
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUFWriter

from bench.random_model import made_up_vocabulary
from bench.shapes import ModelShape
from worker.models.convert.writer import add_metadata


def write_hollow_model(path: Path, shape: ModelShape) -> Path:
    """Write a GGUF header for this shape, leave the tensors as a hole, and return the path."""
    n_bytes = 0
    with closing(GGUFWriter(path, shape.architecture)) as writer:
        add_metadata(writer, made_up_vocabulary(shape.n_vocab) | shape.metadata)
        for name, (dimensions, kind) in shape.tensors.items():
            block, block_bytes = GGML_QUANT_SIZES[kind]
            size = math.prod(dimensions) // block * block_bytes
            writer.add_tensor_info(name, dimensions, np.dtype("f4"), size, raw_dtype=kind)
            n_bytes += writer.ggml_pad(size, writer.data_alignment)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    os.truncate(path, writer.ggml_pad(path.stat().st_size, writer.data_alignment) + n_bytes)
    return path
