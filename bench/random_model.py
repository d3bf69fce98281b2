"""A model with one small layer of random weights, and a vocabulary of any size."""

from contextlib import closing
from pathlib import Path

import numpy as np
from gguf import GGUFWriter, TokenType
from gguf.vocab import bytes_to_unicode

from worker.models.convert.writer import Metadata, add_metadata

_WIDTH = 64
_LOGIT_SPREAD = 3.0  # leaves the default samplers some tens of tokens to choose from
_MATRICES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")


def made_up_vocabulary(n_vocab: int) -> Metadata:
    """Return the GGUF keys of a vocabulary with an end token, the bytes, and numbered words."""
    tokens = ["<|endoftext|>", *bytes_to_unicode().values(), "Ġt"]
    tokens += [f"Ġw{number}" for number in range(n_vocab - len(tokens))]
    types = [int(TokenType.CONTROL)] + [int(TokenType.NORMAL)] * (n_vocab - 1)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": types,
        "tokenizer.ggml.merges": ["Ġ t"],
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 0,
    }


def write_random_model(path: Path, n_vocab: int) -> Path:
    rng = np.random.default_rng(0)

    def matrix(n_rows: int, gain: float) -> np.ndarray:
        return rng.normal(0, gain / np.sqrt(_WIDTH), (n_rows, _WIDTH)).astype(np.float32)

    norms = ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm")
    tensors = {name: np.ones(_WIDTH, np.float32) for name in norms}
    tensors |= {f"blk.0.{name}": matrix(_WIDTH, 1.0) for name in _MATRICES}
    tensors |= {"token_embd": matrix(n_vocab, 4.0), "output": matrix(n_vocab, _LOGIT_SPREAD)}
    tensors["output"][0] = 0  # so that no text ends
    with closing(GGUFWriter(path, "llama")) as writer:
        add_metadata(
            writer,
            {
                "llama.context_length": 8192,
                "llama.block_count": 1,
                "llama.embedding_length": _WIDTH,
                "llama.feed_forward_length": _WIDTH,
                "llama.attention.head_count": 1,
                "llama.attention.layer_norm_rms_epsilon": 1e-5,
            }
            | made_up_vocabulary(n_vocab),
        )
        for name, tensor in tensors.items():
            writer.add_tensor(f"{name}.weight", tensor)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    return path
