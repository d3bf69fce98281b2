"""The Llama architecture, which Mistral shares."""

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
    head: int


def describe_llama(
    source: Source,
    config: Config,
    open_weights: Callable[[Source], CheckpointWeights] = CheckpointWeights,
) -> Model:
    config.require("hidden_act", "silu", "swish")
    sizes = _read_sizes(config)
    n_ctx = config.count("max_position_embeddings")
    rope, rope_tensors = describe_rope(config, sizes.head)
    generation = read_config(source, "generation_config.json", optional=True)
    metadata: Metadata = {
        "llama.vocab_size": sizes.n_vocab,
        # llama.cpp's Llama has no sliding window, so it is faithful only within the first one.
        "llama.context_length": min(n_ctx, config.count("sliding_window", n_ctx)),
        "llama.block_count": sizes.n_layer,
        "llama.embedding_length": sizes.n_embd,
        "llama.feed_forward_length": sizes.n_ff,
        "llama.attention.head_count": sizes.n_head,
        "llama.attention.head_count_kv": sizes.n_head_kv,
        "llama.attention.key_length": sizes.head,
        "llama.attention.value_length": sizes.head,
        "llama.attention.layer_norm_rms_epsilon": config.number("rms_norm_eps", 1e-6),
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
    weights.finish(unused=r"rotary_emb\.inv_freq$|^lm_head\.weight$")
    return Model("llama", metadata, tensors, weights.lossless_type)


def _read_sizes(config: Config) -> _Sizes:
    n_embd, n_head = config.count("hidden_size"), config.count("num_attention_heads")
    sizes = _Sizes(
        n_vocab=config.count("vocab_size"),
        n_layer=config.count("num_hidden_layers"),
        n_embd=n_embd,
        n_ff=config.count("intermediate_size"),
        n_head=n_head,
        n_head_kv=config.count("num_key_value_heads", n_head),
        head=config.count("head_dim", n_embd // n_head),
    )
    if n_head % sizes.n_head_kv:
        raise config.refuse("num_key_value_heads", f"a divisor of the {n_head} attention heads")
    if sizes.head % 2:
        raise config.refuse("head_dim", "heads of an even size")
    return sizes


def _layer_tensors(
    weights: CheckpointWeights, config: Config, sizes: _Sizes, layer: int
) -> Iterator[tuple[str, Tensor]]:
    n_embd, n_ff = sizes.n_embd, sizes.n_ff
    n_query, n_kv = sizes.n_head * sizes.head, sizes.n_head_kv * sizes.head
    attention_bias, mlp_bias = config.get("attention_bias", False), config.get("mlp_bias", False)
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
    for ours, theirs, shape, biased in modules:
        shapes = {"weight": shape, "bias": shape[:1]} if biased else {"weight": shape}
        for kind, kind_shape in shapes.items():
            tensor = weights.take(f"model.layers.{layer}.{theirs}.{kind}", *kind_shape)
            if ours in ("attn_q", "attn_k"):
                tensor = _interleaved(tensor, sizes.head)
            yield f"blk.{layer}.{ours}.{kind}", tensor


def _interleaved(tensor: Tensor, head: int) -> Tensor:
    """Reorder rows: transformers rotates a head's i with i + head/2, llama.cpp 2i with 2i + 1."""

    def blocks() -> Iterator[Floats]:
        order = np.arange(head).reshape(2, -1).T.ravel()
        for rows in tensor.load().reshape(tensor.shape[0] // head, head, -1):
            yield rows[order]

    return Tensor(tensor.shape, blocks)
