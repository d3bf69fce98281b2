"""Small Llama checkpoints with random weights, laid out as transformers saves them."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

PROMPT = [(7 * position) % 256 for position in range(100)]
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 272,
    "hidden_size": 64,
    "intermediate_size": 80,  # Not a multiple of Q8_0's block.
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
    "eos_token_id": 257,
}
_STRETCH = {"factor": 4.0, "original_max_position_embeddings": 64}
_BAND = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
VARIANTS: dict[str, dict[str, Any]] = {
    "plain": {},
    "tied": {"tie_word_embeddings": True},
    "biased": {"attention_bias": True, "mlp_bias": True},
    "wide heads": {"head_dim": 32},
    "linear": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "yarn": {"rope_scaling": {"rope_type": "yarn", **_STRETCH}},
    "llama3": {"rope_scaling": {"rope_type": "llama3", **_STRETCH, **_BAND}},
    "rope_parameters": {"rope_parameters": {"rope_type": "default", "rope_theta": 500}},
    "mistral": {
        "architectures": ["MistralForCausalLM"],
        "model_type": "mistral",
        "sliding_window": 128,
    },
}


def write_checkpoint(folder: Path, *, shards: int = 1, **settings: Any) -> Path:
    """Write float16 weights, a byte-level tokenizer, and CONFIG overlaid with `settings`."""
    folder.mkdir(parents=True, exist_ok=True)
    config = CONFIG | settings
    write_json(folder / "config.json", config)
    write_json(folder / "tokenizer.json", _tokenizer())
    tensors = _weights(config)
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
        return folder
    files = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    shard_of = {name: files[index % shards] for index, name in enumerate(tensors)}
    for file in files:
        save_file({k: v for k, v in tensors.items() if shard_of[k] == file}, folder / file)
    write_json(folder / "model.safetensors.index.json", {"weight_map": shard_of})
    return folder


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value))


def edit_json(path: Path, **changes: object) -> None:
    write_json(path, json.loads(path.read_text()) | changes)


def _tokenizer() -> dict[str, Any]:
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    spellings = [*map(chr, visible), *map(chr, range(256, 512 - len(visible))), "ab"]
    control = ["<stop>", "<halt>", "<quit>", "<exit>", "<|eot_id|>"]
    return {
        "added_tokens": [
            {"id": token, "content": text, "special": True}
            for token, text in enumerate(control, len(spellings))
        ],
        "pre_tokenizer": BYTE_LEVEL,
        "model": {
            "type": "BPE",
            "vocab": {text: token for token, text in enumerate(spellings)},
            "merges": [["a", "b"]],
        },
    }


def _weights(config: dict[str, Any]) -> dict[str, Any]:
    # The stored reference depends on these numbers, and only RandomState's stream is frozen.
    random = np.random.RandomState(0)
    n_embd, n_ff = config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim", n_embd // config["num_attention_heads"])
    n_query, n_kv = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    shapes = {"model.embed_tokens": (config["vocab_size"], n_embd), "model.norm": (n_embd,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = shapes["model.embed_tokens"]
    for layer in range(config["num_hidden_layers"]):
        modules = {
            "input_layernorm": (n_embd,),
            "post_attention_layernorm": (n_embd,),
            "self_attn.q_proj": (n_query, n_embd),
            "self_attn.k_proj": (n_kv, n_embd),
            "self_attn.v_proj": (n_kv, n_embd),
            "self_attn.o_proj": (n_embd, n_query),
            "mlp.gate_proj": (n_ff, n_embd),
            "mlp.up_proj": (n_ff, n_embd),
            "mlp.down_proj": (n_embd, n_ff),
        }
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in modules.items()}
    tensors = {}
    for name, shape in shapes.items():
        tensors[f"{name}.weight"] = random.normal(1 if len(shape) == 1 else 0, 0.15, shape)
        if name.endswith("proj") and config.get("mlp_bias" if "mlp" in name else "attention_bias"):
            tensors[f"{name}.bias"] = random.normal(0, 0.5, shape[:1])
    return {name: tensor.astype(np.float16) for name, tensor in tensors.items()}
