"""A sparse file with an 8B's graph, cache and vocabulary, and no weights: for a simulated GPU."""

import math
import os
from contextlib import closing
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFWriter

from bench.random_model import made_up_vocabulary
from worker.models.convert.writer import add_metadata

N_VOCAB = 128_256
_N_LAYERS, _N_HEADS, _N_KV_HEADS, _HEAD = 32, 32, 8, 128
_WIDTH = 64  # in place of 4,096, so that it loads at once
_LAYER = {  # rows and columns
    "attn_norm": (_WIDTH,),
    "attn_q": (_N_HEADS * _HEAD, _WIDTH),
    "attn_k": (_N_KV_HEADS * _HEAD, _WIDTH),
    "attn_v": (_N_KV_HEADS * _HEAD, _WIDTH),
    "attn_output": (_WIDTH, _N_HEADS * _HEAD),
    "ffn_norm": (_WIDTH,),
    "ffn_gate": (_WIDTH, _WIDTH),
    "ffn_up": (_WIDTH, _WIDTH),
    "ffn_down": (_WIDTH, _WIDTH),
}


def write_hollow_model(path: Path) -> Path:
    shapes = {
        "token_embd": (N_VOCAB, _WIDTH),
        "output": (N_VOCAB, _WIDTH),
        "output_norm": (_WIDTH,),
    }
    shapes |= {f"blk.{n}.{name}": own for n in range(_N_LAYERS) for name, own in _LAYER.items()}
    sizes = {
        "llama.context_length": 131_072,
        "llama.block_count": _N_LAYERS,
        "llama.embedding_length": _WIDTH,
        "llama.feed_forward_length": _WIDTH,
        "llama.attention.head_count": _N_HEADS,
        "llama.attention.head_count_kv": _N_KV_HEADS,
        "llama.attention.key_length": _HEAD,
        "llama.attention.value_length": _HEAD,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
    }
    n_bytes = 0
    with closing(GGUFWriter(path, "llama")) as writer:
        add_metadata(writer, made_up_vocabulary(N_VOCAB) | sizes)
        for name, shape in shapes.items():
            kind = GGMLQuantizationType.Q4_0 if len(shape) > 1 else GGMLQuantizationType.F32
            block, block_bytes = GGML_QUANT_SIZES[kind]
            size = math.prod(shape) // block * block_bytes
            writer.add_tensor_info(f"{name}.weight", shape, np.dtype("f4"), size, raw_dtype=kind)
            n_bytes += writer.ggml_pad(size, writer.data_alignment)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    os.truncate(path, writer.ggml_pad(path.stat().st_size, writer.data_alignment) + n_bytes)
    return path
