"""Converts Idefics3 and SmolVLM: a Llama, and a SigLIP encoder that becomes its projector."""

from dataclasses import replace

from worker.models.convert.config import Config, read_config
from worker.models.convert.llama import describe_llama
from worker.models.convert.weights import CheckpointWeights
from worker.models.convert.writer import Metadata, Model
from worker.models.source import Source


def describe_idefics3(source: Source, config: Config) -> Model:
    text = config.section("text_config")
    text.require("model_type", "llama")
    tied = {"tie_word_embeddings": config.get("tie_word_embeddings", False)}
    return describe_llama(source, replace(text, values=text.values | tied), _open_text_weights)


def _open_text_weights(source: Source) -> CheckpointWeights:
    weights = CheckpointWeights(source)
    weights.keep_only(r"model\.text_model\.|lm_head\.")
    weights.rename(r"^model\.text_model\.", "model.")
    return weights


def describe_idefics3_projector(source: Source, config: Config) -> Model:
    vision = config.section("vision_config")
    processor = read_config(source, "preprocessor_config.json")
    vision.require("hidden_act", "gelu_pytorch_tanh")
    vision.require("num_channels", 3)
    # The defaults are those of transformers.
    n_embd = vision.positive_int("hidden_size", 1152)
    n_ff = vision.positive_int("intermediate_size", 3072)
    size = vision.positive_int("image_size", 224)
    patch = vision.positive_int("patch_size", 32)
    n_layer = vision.positive_int("num_hidden_layers", 12)
    scale = config.positive_int("scale_factor", 2)
    n_text = config.section("text_config").positive_int("hidden_size")
    metadata: Metadata = {
        "clip.projector_type": "idefics3",
        "clip.has_vision_encoder": True,
        "clip.use_gelu": True,
        "clip.vision.projection_dim": n_text,
        "clip.vision.image_size": size,
        "clip.vision.patch_size": patch,
        "clip.vision.embedding_length": n_embd,
        "clip.vision.feed_forward_length": n_ff,
        "clip.vision.block_count": n_layer,
        "clip.vision.attention.head_count": vision.positive_int("num_attention_heads", 16),
        "clip.vision.attention.layer_norm_epsilon": vision.positive_float("layer_norm_eps", 1e-6),
        "clip.vision.projector.scale_factor": scale,
        "clip.vision.preproc_image_size": processor.section("size").positive_int(
            "longest_edge", size
        ),
        "clip.vision.image_mean": _read_rgb(processor, "image_mean"),
        "clip.vision.image_std": _read_rgb(processor, "image_std"),
    }

    weights = CheckpointWeights(source)
    weights.keep_only(r"model\.(vision_model|connector)\.")
    weights.rename(r"^model\.(vision_model|connector)\.", "")
    patches = weights.take("embeddings.patch_embedding.weight", n_embd, 3, patch, patch)
    positions = weights.take("embeddings.position_embedding.weight", (size // patch) ** 2, n_embd)
    tensors = {
        "mm.model.fc.weight": weights.take(
            "modality_projection.proj.weight", n_text, n_embd * scale**2
        ),
        "v.patch_embd.weight": replace(patches, keep_f32=True),
        "v.patch_embd.bias": weights.take("embeddings.patch_embedding.bias", n_embd),
        "v.position_embd.weight": replace(positions, keep_f32=True),
    }
    layer_modules: dict[str, tuple[str, tuple[int, ...]]] = {
        "ln1": ("layer_norm1", (n_embd,)),
        "ln2": ("layer_norm2", (n_embd,)),
        **{f"attn_{n}": (f"self_attn.{n}_proj", (n_embd, n_embd)) for n in ("q", "k", "v", "out")},
        "ffn_up": ("mlp.fc1", (n_ff, n_embd)),
        "ffn_down": ("mlp.fc2", (n_embd, n_ff)),
    }
    for layer in range(n_layer):
        for gguf_name, (hf_name, shape) in layer_modules.items():
            tensors |= weights.take_module(
                f"v.blk.{layer}.{gguf_name}", f"encoder.layers.{layer}.{hf_name}", *shape
            )
    tensors |= weights.take_module("v.post_ln", "post_layernorm", n_embd)
    weights.check_all_taken(unused=r"position_ids$")
    return Model("clip", metadata, tensors, weights.lossless_type)


def _read_rgb(processor: Config, key: str) -> list[float]:
    values = processor.get(key, [0.5] * 3)
    if len(values) != 3 or not all(type(value) in (int, float) for value in values):
        raise processor.error(key, "three numbers")
    return list(map(float, values))
