"""Converts BERT, as a sentence-transformers embedder, a cross-encoder or a classifier."""

from collections.abc import Iterator
from dataclasses import replace

from gguf import PoolingType

from worker.models.convert.config import Config, read_config, read_json
from worker.models.convert.vocabulary import wordpiece_vocabulary
from worker.models.convert.weights import CheckpointWeights, Floats, Tensor
from worker.models.convert.writer import Metadata, Model
from worker.models.errors import ModelError
from worker.models.source import Source

# Older pooling configs have a flag for each mode; newer ones name it.
POOLING_MODES = {
    "mean_tokens": PoolingType.MEAN,
    "mean": PoolingType.MEAN,
    "cls_token": PoolingType.CLS,
    "cls": PoolingType.CLS,
    "lasttoken": PoolingType.LAST,
}


def describe_bert(source: Source, config: Config) -> Model:
    config.require("hidden_act", "gelu", "gelu_new", "gelu_pytorch_tanh")
    config.require("position_embedding_type", "absolute")
    config.require("is_decoder", False)
    n_vocab = config.positive_int("vocab_size")
    n_embd = config.positive_int("hidden_size")
    n_ctx = config.positive_int("max_position_embeddings")
    n_types = config.positive_int("type_vocab_size", 2)
    n_layer = config.positive_int("num_hidden_layers")
    n_ff = config.positive_int("intermediate_size")
    n_head = config.positive_int("num_attention_heads")
    if n_embd % n_head:
        raise config.error("num_attention_heads", f"a divisor of the hidden size, {n_embd}")
    has_head = config.values["architectures"][0] == "BertForSequenceClassification"
    labels = _read_labels(source, config) if has_head else []
    # A reranker adds this to the token ids of a pair's second text. See `_with_second_segment`.
    offset = n_vocab if has_head and n_types > 1 else 0
    metadata: Metadata = {
        "bert.context_length": n_ctx,
        "bert.block_count": n_layer,
        "bert.embedding_length": n_embd,
        "bert.feed_forward_length": n_ff,
        "bert.attention.head_count": n_head,
        "bert.attention.layer_norm_epsilon": config.positive_float("layer_norm_eps", 1e-12),
        "bert.attention.causal": False,
        "bert.pooling_type": int(PoolingType.RANK if has_head else _read_pooling(source)),
        "tokenizer.ggml.token_type_count": n_types,
        **wordpiece_vocabulary(source, n_vocab, n_spare=offset),
    }
    if offset:
        metadata["slotpool.second_segment_offset"] = offset
    if len(labels) > 1:  # llama.cpp takes a head with no labels to have one output
        metadata["bert.classifier.output_labels"] = labels
        if problem_type := config.get("problem_type", ""):
            metadata["slotpool.problem_type"] = problem_type

    weights = CheckpointWeights(source)
    weights.rename(r"^bert\.", "")
    weights.rename(r"\.gamma$", ".weight")
    weights.rename(r"\.beta$", ".bias")
    words = weights.take("embeddings.word_embeddings.weight", n_vocab, n_embd)
    types = weights.take("embeddings.token_type_embeddings.weight", n_types, n_embd)
    positions = weights.take("embeddings.position_embeddings.weight", n_ctx, n_embd)
    tensors = {
        "token_embd.weight": _with_second_segment(words, types) if offset else words,
        "token_types.weight": replace(types, keep_f32=True),
        "position_embd.weight": replace(positions, keep_f32=True),
        **weights.take_module("token_embd_norm", "embeddings.LayerNorm", n_embd),
    }
    for layer in range(n_layer):
        tensors |= _layer_tensors(weights, layer, n_embd, n_ff)
    if has_head:
        # llama.cpp computes cls.output(tanh(cls(x))), which is BERT's pooler, then its classifier.
        head = weights.take_module("cls", "pooler.dense", n_embd, n_embd)
        head |= weights.take_module("cls.output", "classifier", len(labels), n_embd)
        tensors |= {name: replace(tensor, keep_f32=True) for name, tensor in head.items()}
    weights.check_all_taken(unused=r"^(pooler|cls)\.|_ids$")
    return Model("bert", metadata, tensors, weights.lossless_type)


def _read_labels(source: Source, config: Config) -> list[str]:
    """Return the names of the head's outputs, in order."""
    names = config.section("id2label").values
    if not names and _has_two_outputs(source):  # transformers leaves its default labels out
        return ["LABEL_0", "LABEL_1"]
    if len(names) <= 1:
        return ["LABEL_0"]
    labels = [names.get(str(index)) for index in range(len(names))]
    if not all(isinstance(label, str | int) and label != "" for label in labels):
        raise config.error("id2label", f"a name for each label from 0 to {len(names) - 1}")
    return [str(label) for label in labels]


def _has_two_outputs(source: Source) -> bool:
    weights = CheckpointWeights(source)
    try:
        weights.take("classifier.bias", 2)
    except ModelError:
        return False
    return True


def _read_pooling(source: Source) -> PoolingType:
    """Read a sentence-transformers pipeline's pooling. A bare encoder leaves it to --pooling."""
    modules = read_json(source, "modules.json", list) if "modules.json" in source.files else []
    pooling = PoolingType.NONE
    for entry in modules:
        module = Config(f"{source.name}/modules.json", entry if isinstance(entry, dict) else {})
        match module.get("type", "").rpartition(".")[2]:
            case "Pooling":
                pooling = _pooling_mode(
                    read_config(source, f"{module.get('path', '')}/config.json")
                )
            case "Transformer" | "Normalize":
                pass
            case _:
                raise module.error("type", "only Transformer, Pooling and Normalize modules")
    return pooling


def _pooling_mode(config: Config) -> PoolingType:
    prefix = "pooling_mode_"
    flagged = [key for key, on in config.values.items() if on and key.startswith(prefix)]
    mode = config.get("pooling_mode", " and ".join(key.removeprefix(prefix) for key in flagged))
    if mode not in POOLING_MODES:
        raise ModelError(
            f"{config.origin} pools by {mode!r}; mean, CLS and last-token pooling work"
        )
    return POOLING_MODES[mode]


def _with_second_segment(words: Tensor, types: Tensor) -> Tensor:
    """Return the embedding table twice over, the second time for the second text of a pair.

    llama.cpp adds the embedding of token type 0 to every token. Row `id + n_vocab` holds the
    word's embedding plus the step from type 0 to type 1, so that the sum comes out right.
    """

    def blocks() -> Iterator[Floats]:
        first, second = types.load()[:2]
        yield from words.blocks()
        yield from (block + (second - first) for block in words.blocks())

    n_vocab, n_embd = words.shape
    return Tensor((2 * n_vocab, n_embd), blocks)


def _layer_tensors(
    weights: CheckpointWeights, layer: int, n_embd: int, n_ff: int
) -> dict[str, Tensor]:
    modules: list[tuple[str, str, tuple[int, ...]]] = [
        ("attn_q", "attention.self.query", (n_embd, n_embd)),
        ("attn_k", "attention.self.key", (n_embd, n_embd)),
        ("attn_v", "attention.self.value", (n_embd, n_embd)),
        ("attn_output", "attention.output.dense", (n_embd, n_embd)),
        ("attn_output_norm", "attention.output.LayerNorm", (n_embd,)),
        ("ffn_up", "intermediate.dense", (n_ff, n_embd)),
        ("ffn_down", "output.dense", (n_embd, n_ff)),
        ("layer_output_norm", "output.LayerNorm", (n_embd,)),
    ]
    tensors: dict[str, Tensor] = {}
    for gguf_name, hf_name, shape in modules:
        tensors |= weights.take_module(
            f"blk.{layer}.{gguf_name}", f"encoder.layer.{layer}.{hf_name}", *shape
        )
    return tensors
