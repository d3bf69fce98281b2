"""A model of any shape with random weights, written about as fast as the disk takes them."""

import math
from functools import cache
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, quantize

from bench.hollow_model import write_hollow_model
from bench.shapes import ModelShape

# Matrices are filled from a ring of blocks. Its length is prime, so no two rows start alike.
_N_BLOCKS = 262_139
# Layers add little to a token's embedding, or the logits would be much the same after any token.
_GAINS = {"output": 3.0, "attn_output": 0.125, "ssm_out": 0.125, "ffn_down": 0.125}


def write_filled_model(path: Path, shape: ModelShape) -> Path:
    """Write a GGUF file of this shape with random weights, and return its path."""
    rng = np.random.default_rng(0)

    @cache
    def ring(kind: GGMLQuantizationType, deviation: float) -> np.ndarray:
        block, _ = GGML_QUANT_SIZES[kind]
        return quantize(deviation * rng.standard_normal((_N_BLOCKS, block), np.float32), kind)

    tensors = GGUFReader(write_hollow_model(path, shape)).tensors
    with path.open("r+b") as file:
        for tensor in tensors:
            file.seek(tensor.data_offset)
            role = tensor.name.split(".")[-2]
            if role.endswith("norm"):
                file.write(np.ones(tensor.n_elements, np.float32).data)
                continue
            if tensor.name.endswith("ssm_a"):  # a state decays only if this is negative
                file.write(np.full(tensor.n_elements, -1, np.float32).data)
                continue
            deviation = 1.0
            if role != "token_embd":
                deviation = _GAINS.get(role, 1) / math.sqrt(tensor.shape[0])
            blocks = np.roll(ring(tensor.tensor_type, deviation), rng.integers(_N_BLOCKS), axis=0)
            data = blocks.data.cast("B")
            for done in range(0, tensor.n_bytes, len(data)):
                file.write(data[: tensor.n_bytes - done])
    return path
