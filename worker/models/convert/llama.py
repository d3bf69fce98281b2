"""Converts the Llama architecture, which Mistral shares."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from worker.models.convert.config import Config, read_config
from worker.models.convert.generation import chat_templates, sampling_defaults
from worker.models.convert.rope import describe_rope
from worker.models.convert.vocabulary import decoder_vocabulary
from worker.models.convert.weights import CheckpointWeights, Floats, Tensor
from worker.models.convert.writer import Metadata, Model
from worker.models.source import Source


@dataclass(frozen=True)
class _Sizes:
    n_vocab: int
    n_layer: int
    n_embd: int
    n_ff: int
    n_head: int
    n_head_kv: int
    head_dim: int


def describe_llama(
    source: Source,
    config: Config,
    open_weights: Callable[[Source], CheckpointWeights] = CheckpointWeights,
) -> Model:
    config.require("hidden_act", "silu", "swish")
    sizes = _read_sizes(config)
    n_ctx = config.positive_int("max_position_embeddings")
    rope, rope_tensors = describe_rope(config, sizes.head_dim)
    generation = read_config(source, "generation_config.json", optional=True)
    metadata: Metadata = {
        "llama.vocab_size": sizes.n_vocab,
        # llama.cpp's Llama has no sliding window, so it is faithful only within the first one.
        "llama.context_length": min(n_ctx, config.positive_int("sliding_window", n_ctx)),
        "llama.block_count": sizes.n_layer,
        "llama.embedding_length": sizes.n_embd,
        "llama.feed_forward_length": sizes.n_ff,
        "llama.attention.head_count": sizes.n_head,
        "llama.attention.head_count_kv": sizes.n_head_kv,
        "llama.attention.key_length": sizes.head_dim,
        "llama.attention.value_length": sizes.head_dim,
        "llama.attention.layer_norm_rms_epsilon": config.positive_float("rms_norm_eps", 1e-6),
        **rope,
        **sampling_defaults(generation),
        **chat_templates(source),
        **decoder_vocabulary(source, config, generation),
    }

    weights = open_weights(source)
    table = (sizes.n_vocab, sizes.n_embd)
    tensors = rope_tensors | {
        "token_embd.weight": weights.take("model.embed_tokens.weight", *table)
    }
    for layer in range(sizes.n_layer):
        tensors.update(_layer_tensors(weights, config, sizes, layer))
    tensors["output_norm.weight"] = weights.take("model.norm.weight", sizes.n_embd)
    if not config.get("tie_word_embeddings", False):
        tensors["output.weight"] = weights.take("lm_head.weight", *table)
    weights.check_all_taken(unused=r"rotary_emb\.inv_freq$|^lm_head\.weight$")
    return Model("llama", metadata, tensors, weights.lossless_type)


def _read_sizes(config: Config) -> _Sizes:
    n_embd = config.positive_int("hidden_size")
    n_head = config.positive_int("num_attention_heads")
    sizes = _Sizes(
        n_vocab=config.positive_int("vocab_size"),
        n_layer=config.positive_int("num_hidden_layers"),
        n_embd=n_embd,
        n_ff=config.positive_int("intermediate_size"),
        n_head=n_head,
        n_head_kv=config.positive_int("num_key_value_heads", n_head),
        head_dim=config.positive_int("head_dim", n_embd // n_head),
    )
    if n_head % sizes.n_head_kv:
        raise config.error("num_key_value_heads", f"a divisor of the {n_head} attention heads")
    if sizes.head_dim % 2:
        raise config.error("head_dim", "heads of an even size")
    return sizes


def _layer_tensors(
    weights: CheckpointWeights, config: Config, sizes: _Sizes, layer: int
) -> Iterator[tuple[str, Tensor]]:
    n_embd, n_ff = sizes.n_embd, sizes.n_ff
    n_query = sizes.n_head * sizes.head_dim
    n_kv = sizes.n_head_kv * sizes.head_dim
    attention_bias = config.get("attention_bias", False)
    mlp_bias = config.get("mlp_bias", False)
    modules: list[tuple[str, str, tuple[int, ...], bool]] = [
        ("attn_norm", "input_layernorm", (n_embd,), False),
        ("attn_q", "self_attn.q_proj", (n_query, n_embd), attention_bias),
        ("attn_k", "self_attn.k_proj", (n_kv, n_embd), attention_bias),
        ("attn_v", "self_attn.v_proj", (n_kv, n_embd), attention_bias),
        ("attn_output", "self_attn.o_proj", (n_embd, n_query), attention_bias),
        ("ffn_norm", "post_attention_layernorm", (n_embd,), False),
        ("ffn_gate", "mlp.gate_proj", (n_ff, n_embd), mlp_bias),
        ("ffn_up", "mlp.up_proj", (n_ff, n_embd), mlp_bias),
        ("ffn_down", "mlp.down_proj", (n_embd, n_ff), mlp_bias),
    ]
    for gguf_name, hf_name, shape, has_bias in modules:
        shapes = {"weight": shape, "bias": shape[:1]} if has_bias else {"weight": shape}
        for kind, kind_shape in shapes.items():
            tensor = weights.take(f"model.layers.{layer}.{hf_name}.{kind}", *kind_shape)
            if gguf_name in ("attn_q", "attn_k"):
                tensor = _interleave_rows(tensor, sizes.head_dim)
            yield f"blk.{layer}.{gguf_name}.{kind}", tensor


def _interleave_rows(tensor: Tensor, head_dim: int) -> Tensor:
    """Reorder rows for RoPE: transformers pairs i with i + head_dim/2, llama.cpp 2i with 2i + 1."""

    def blocks() -> Iterator[Floats]:
        order = np.arange(head_dim).reshape(2, -1).T.ravel()
        for rows in tensor.load().reshape(tensor.shape[0] // head_dim, head_dim, -1):
            yield rows[order]

    return Tensor(tensor.shape, blocks)
