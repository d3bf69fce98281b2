"""Tiny GGUF files with seeded random weights, for tests that need a model but not its wits.

Token ids 0 to 255 are the bytes, the merges follow, and the control tokens come last. A control
token's logit is always 0, far below the best, so a greedy reply runs on until a limit stops it.
"""

import shutil
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
from gguf import GGUFReader, GGUFWriter, TokenType
from gguf.vocab import bytes_to_unicode

from worker.models.convert.weights import Floats
from worker.models.convert.writer import Metadata, Value, add_metadata

N_LAYER, N_EMBD, N_FF, N_HEAD, N_HEAD_KV = 2, 64, 128, 2, 1
LOGIT_SPREAD = 4.0
LORA_RANK = 4

MERGES = ["Ġ t", "h e", "Ġt he", "i n", "e r", "Ġ a", "o n", "l l"]
CONTROL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
FILL_IN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]
CHATML = (
    "{% for turn in messages %}"
    "<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>{{ '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)

_N_KV = N_EMBD // N_HEAD * N_HEAD_KV
_MATRICES = {
    "attn_q": (N_EMBD, N_EMBD),
    "attn_k": (_N_KV, N_EMBD),
    "attn_v": (_N_KV, N_EMBD),
    "attn_output": (N_EMBD, N_EMBD),
    "ffn_gate": (N_FF, N_EMBD),
    "ffn_up": (N_FF, N_EMBD),
    "ffn_down": (N_EMBD, N_FF),
}


def tiny_model(
    path: Path,
    *,
    seed: int = 0,
    n_ctx_train: int = 256,
    fill_in: bool = False,
    chat_template: str | None = None,
    metadata: Mapping[str, Value] | None = None,
    architecture: str = "llama",
    tensors_a_part: int = 0,
    markers: Sequence[str] = (),
    only: str = "",
) -> Path:
    """Write a `llama`, hybrid `lfm2`, recurrent `mamba`, windowed `gemma2` or `qwen3` reranker.

    A `qwen2vl` has M-RoPE. So has the hybrid `qwen35`, and an MTP head, of which `only` keeps the
    "head" or the "trunk".
    `chat_template=""` leaves it with no template at all.
    """
    byte_spellings = [spelling for _, spelling in sorted(bytes_to_unicode().items())]
    ordinary = byte_spellings + [merge.replace(" ", "") for merge in MERGES]
    control = CONTROL + (FILL_IN if fill_in else []) + list(markers)
    tokens = ordinary + control
    types = [TokenType.NORMAL] * len(ordinary) + [TokenType.CONTROL] * len(control)
    keys: Metadata = {
        "general.name": "tiny",
        f"{architecture}.context_length": n_ctx_train,
        f"{architecture}.block_count": N_LAYER,
        f"{architecture}.embedding_length": N_EMBD,
        f"{architecture}.feed_forward_length": N_FF,
        f"{architecture}.attention.head_count": N_HEAD,
        f"{architecture}.attention.head_count_kv": N_HEAD_KV,
        f"{architecture}.attention.layer_norm_rms_epsilon": 1e-5,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": list(map(int, types)),
        "tokenizer.ggml.merges": MERGES,
        "tokenizer.ggml.bos_token_id": tokens.index("<|endoftext|>"),
        "tokenizer.ggml.eos_token_id": tokens.index("<|im_end|>"),
        "tokenizer.ggml.add_bos_token": False,
    }
    if template := CHATML if chat_template is None else chat_template:
        keys["tokenizer.chat_template"] = template

    rng = np.random.default_rng(seed)
    norm = np.ones(N_EMBD, np.float32)
    tensors = {"output_norm.weight": norm}
    for layer in range(N_LAYER):
        tensors |= {f"blk.{layer}.{name}.weight": norm for name in ("attn_norm", "ffn_norm")}
        for name, shape in _MATRICES.items():
            # Large queries make attention selective, so that early tokens sway the reply too.
            gain = 3.0 if name == "attn_q" else 1.0
            tensors[f"blk.{layer}.{name}.weight"] = _matrix(rng, shape, gain)
    output = _matrix(rng, (len(ordinary), N_EMBD), LOGIT_SPREAD)
    tensors["output.weight"] = np.pad(output, [(0, len(control)), (0, 0)])
    tensors["token_embd.weight"] = _matrix(rng, (len(tokens), N_EMBD), 4.0)
    if architecture != "llama":
        changes = {
            "lfm2": _make_hybrid,
            "gemma2": _make_sliding,
            "qwen3": _make_reranker,
            "mamba": _make_recurrent,
            "qwen2vl": _make_mrope,
            "qwen35": _make_headed,
        }
        changes[architecture](keys, tensors, rng)
    left_out = {"head": ("blk.0.", "blk.1."), "trunk": (f"blk.{N_LAYER}.",)}.get(only, ())
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(left_out)}
    return _write(path, keys | dict(metadata or {}), tensors, architecture, tensors_a_part)


def _make_hybrid(keys: Metadata, tensors: dict[str, Floats], rng: np.random.Generator) -> None:
    """The first layer becomes a short convolution, whose state cannot be rewound."""
    keys |= {"lfm2.attention.head_count_kv": [0, N_HEAD_KV], "lfm2.shortconv.l_cache": 8}
    tensors["token_embd_norm.weight"] = tensors.pop("output_norm.weight")
    for name in ("q", "k", "v", "output"):
        del tensors[f"blk.0.attn_{name}.weight"]
    shapes = {"conv": (N_EMBD, 8), "in_proj": (3 * N_EMBD, N_EMBD), "out_proj": (N_EMBD, N_EMBD)}
    for name, shape in shapes.items():
        tensors[f"blk.0.shortconv.{name}.weight"] = _matrix(rng, shape, 1.0)
    for name in ("q", "k"):
        tensors[f"blk.1.attn_{name}_norm.weight"] = np.full(N_EMBD // N_HEAD, 1.7, np.float32)


def _make_recurrent(keys: Metadata, tensors: dict[str, Floats], rng: np.random.Generator) -> None:
    inner, state, rank, kernel = 2 * N_EMBD, 16, 4, 4
    sizes = {
        "conv_kernel": kernel,
        "inner_size": inner,
        "state_size": state,
        "time_step_rank": rank,
    }
    keys |= {f"mamba.ssm.{name}": size for name, size in sizes.items()}
    keys |= dict.fromkeys(("mamba.attention.head_count", "mamba.attention.head_count_kv"), 0)
    for name in [name for name in tensors if name.startswith("blk") and "attn_norm" not in name]:
        del tensors[name]
    shapes = {"in": (2 * inner, N_EMBD), "conv1d": (inner, kernel), "x": (rank + 2 * state, inner)}
    shapes |= {"dt": (inner, rank), "out": (N_EMBD, inner)}
    for layer in range(N_LAYER):
        own = {f"{name}.weight": _matrix(rng, shape, 1.0) for name, shape in shapes.items()}
        own |= dict.fromkeys(("conv1d.bias", "dt.bias", "d"), np.full(inner, 0.5, np.float32))
        own["a"] = -abs(_matrix(rng, (inner, state), 1.0))
        tensors |= {f"blk.{layer}.ssm_{name}": tensor for name, tensor in own.items()}


def _make_headed(keys: Metadata, tensors: dict[str, Floats], rng: np.random.Generator) -> None:
    """A gated delta net, attention, and a head. Weak layers let the head often be right."""
    state, n_heads, kernel, size = 16, 2, 4, N_EMBD // N_HEAD
    inner, head, ones = state * n_heads, f"blk.{N_LAYER}", np.ones(N_EMBD, np.float32)
    sizes = {"conv_kernel": kernel, "inner_size": inner, "state_size": state}
    sizes |= {"time_step_rank": n_heads, "group_count": n_heads}
    keys |= {f"qwen35.ssm.{name}": value for name, value in sizes.items()}
    keys |= {"qwen35.block_count": N_LAYER + 1, "qwen35.nextn_predict_layers": 1}
    keys |= {"qwen35.full_attention_interval": 2, "qwen35.rope.dimension_sections": [6, 5, 5, 0]}
    for name in [name for name in tensors if name.startswith("blk")]:
        del tensors[name]
    attention = _MATRICES | {"attn_q": (2 * N_EMBD, N_EMBD)}  # with its gate
    delta = {name: shape for name, shape in _MATRICES.items() if name.startswith("ffn")}
    delta |= {"attn_qkv": (3 * inner, N_EMBD), "attn_gate": (inner, N_EMBD)}
    delta |= {"ssm_conv1d": (3 * inner, kernel), "ssm_out": (N_EMBD, inner)}
    delta |= dict.fromkeys(("ssm_beta", "ssm_alpha"), (n_heads, N_EMBD))
    for layer, shapes in enumerate([delta, attention, attention]):
        gains = {"attn_output": 0.4, "ssm_out": 0.15, "ffn_down": 0.05}
        own = {name: _matrix(rng, shape, gains.get(name, 1.0)) for name, shape in shapes.items()}
        own |= dict.fromkeys(("attn_norm", "post_attention_norm"), ones)
        norms = {"attn_q_norm": 2 * ones[:size], "attn_k_norm": ones[:size]}
        own |= norms if layer else {"ssm_norm": ones[:state]}
        tensors |= {f"blk.{layer}.{name}.weight": tensor for name, tensor in own.items()}
    tensors |= {"blk.0.ssm_dt.bias": -ones[:n_heads], "blk.0.ssm_a": -0.3 * ones[:n_heads]}
    mixing = np.hstack([np.diag(ones), _matrix(rng, (N_EMBD, N_EMBD), 0.15)])
    tensors |= {f"{head}.nextn.eh_proj.weight": mixing}
    tensors |= {f"{head}.nextn.{name}.weight": ones for name in ("enorm", "hnorm")}


def _make_sliding(keys: Metadata, tensors: dict[str, Floats], _: np.random.Generator) -> None:
    keys["gemma2.attention.sliding_window"] = 16
    tensors["token_embd.weight"] = tensors.pop("output.weight") / LOGIT_SPREAD
    for layer in range(N_LAYER):
        # ggml's GELU rounds to 16 bits, which would blur the comparison of a warm and a cold run.
        tensors[f"blk.{layer}.ffn_gate.weight"] *= 0
        for name in ("post_attention_norm", "post_ffw_norm"):
            tensors[f"blk.{layer}.{name}.weight"] = np.full(N_EMBD, 2.0, np.float32)


def _make_mrope(keys: Metadata, *_: object) -> None:
    keys["qwen2vl.rope.dimension_sections"] = [4, 6, 6, 0]


def _make_reranker(keys: Metadata, tensors: dict[str, Floats], rng: np.random.Generator) -> None:
    keys["qwen3.classifier.output_labels"] = ["yes", "no"]
    tensors["cls.output.weight"] = _matrix(rng, (2, N_EMBD), 1.0)
    for name in (f"blk.{layer}.attn_{part}_norm" for layer in range(N_LAYER) for part in "qk"):
        tensors[f"{name}.weight"] = np.ones(N_EMBD // N_HEAD, np.float32)


def tiny_lora(path: Path, *, seed: int) -> Path:
    """Write an adapter for any `tiny_model`, about as strong as the weights that it adapts."""
    rng = np.random.default_rng(seed)
    tensors = {}
    for layer in range(N_LAYER):
        for name in ("attn_v", "attn_output", "ffn_down"):
            rows, columns = _MATRICES[name]
            tensors[f"blk.{layer}.{name}.weight.lora_a"] = _matrix(rng, (LORA_RANK, columns), 1.0)
            tensors[f"blk.{layer}.{name}.weight.lora_b"] = _matrix(rng, (rows, LORA_RANK), 1.0)
    keys: Metadata = {
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": float(LORA_RANK),
    }
    return _write(path, keys, tensors)


def with_rows_swapped(path: Path, copy: Path, first: int, second: int) -> Path:
    """Copy a model, with two tokens' embeddings swapped. Its header's fingerprint stays."""
    shutil.copy(path, copy)
    tensors = GGUFReader(copy, "r+").tensors
    [rows] = [tensor.data for tensor in tensors if tensor.name == "token_embd.weight"]
    rows[[first, second]] = rows[[second, first]]
    rows.flush()
    return copy


def _matrix(rng: np.random.Generator, shape: tuple[int, int], gain: float) -> Floats:
    """Random weights that scale the spread of their input by `gain`."""
    return rng.normal(0, gain / np.sqrt(shape[1]), shape).astype(np.float32)


def _write(
    path: Path,
    metadata: Metadata,
    tensors: Mapping[str, Floats],
    architecture: str = "llama",
    a_part: int = 0,
) -> Path:
    with closing(GGUFWriter(path, architecture, split_max_tensors=a_part)) as writer:
        add_metadata(writer, metadata)
        for name, tensor in tensors.items():
            writer.add_tensor(name, tensor)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    return path
