"""What a GGUF file says of its model, without loading it."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

from worker.models.container import Part, read_parts
from worker.models.errors import ModelError, reading

SAMPLE_BYTES = 4096
MAX_LAYERS = 4096
# llama.cpp treats these as non-causal whether or not the file says so.
ENCODERS = ("t5encoder", "gemma-embedding")
# One layer in so many attends to everything. llama.cpp knows these; their files need not say.
WINDOW_PERIODS = {"gemma2": 2, "gemma3": 6, "gemma3n": 5, "gpt-oss": 2, "cohere2": 4, "olmo2": 4}


@dataclass(frozen=True)
class Header:
    """A figure that the file lacks, as a LoRA adapter lacks most, is 0."""

    architecture: str
    n_ctx_train: int
    n_layer: int
    n_embd: int
    n_head: int
    n_ff: int
    n_vocab: int
    causal: bool
    weights_bytes: int
    k_elements: int  # In the KV cache, for one token, over all layers.
    v_elements: int
    fingerprint: str
    n_window: int = 0  # Of its sliding-window layers.
    windowed_share: float = 0.0  # Their part of the cache's elements.
    expert_bytes: int = 0
    classifies: bool = False  # Whether it has a head that gives a score.
    pooling: int = 0
    vocabulary: str = ""  # A digest.
    long_rope: bool = False  # Whether its rotations depend on the size of a sequence's cache.


def read_header(path: Path) -> Header:
    """Describe the model at `path`, after checking that all its parts are there and whole."""
    parts = read_parts(path)
    metadata = parts[0].metadata
    architecture = metadata.get("general.architecture")
    if not isinstance(architecture, str):
        raise ModelError(f"{path} is a GGUF file but not a model: it names no architecture")
    figures = _Figures(path, architecture, metadata)
    if (n_layer := figures.get("block_count")) > MAX_LAYERS:
        raise ModelError(f"{path} is damaged: it claims {n_layer:,} layers; download it again")
    causal = bool(metadata.get(f"{architecture}.attention.causal", architecture not in ENCODERS))
    k_elements, v_elements = _cache_elements(figures) if causal else (0, 0)
    tokens = metadata.get("tokenizer.ggml.tokens")
    sizes = {n: len(t) for part in parts for n, t in zip(part.names, part.tensors, strict=True)}
    experts_width = figures.get("expert_feed_forward_length") * figures.get("expert_used_count")
    return Header(
        architecture=architecture,
        n_ctx_train=figures.get("context_length"),
        n_layer=n_layer,
        n_embd=figures.get("embedding_length"),
        n_head=figures.get("attention.head_count"),
        n_ff=figures.get("feed_forward_length") or experts_width,
        n_vocab=len(tokens) if isinstance(tokens, range) else figures.get("vocab_size"),
        causal=causal,
        weights_bytes=sum(len(tensor) for part in parts for tensor in part.tensors),
        k_elements=k_elements,
        v_elements=v_elements,
        fingerprint=_fingerprint(parts),
        n_window=figures.get("attention.sliding_window"),
        long_rope=any("rope_factors_long" in name for name in sizes),
        windowed_share=_windowed_share(figures) if causal else 0.0,
        expert_bytes=sum(size for name, size in sizes.items() if "_exps." in name),
        classifies=any(name.startswith("cls.") for name in sizes),
        vocabulary=parts[0].vocabulary,
        pooling=figures.get("pooling_type"),
    )


@dataclass(frozen=True)
class _Figures:
    """The architecture's own keys. Each holds one integer, or one for each layer."""

    path: Path
    architecture: str
    metadata: dict[str, Any]

    def all(self, key: str) -> tuple[int, ...]:
        name = f"{self.architecture}.{key}"
        value = self.metadata.get(name, ())
        values = value if isinstance(value, tuple) else (value,)
        if not all(isinstance(item, int) and item >= 0 for item in values):
            raise ModelError(f"{self.path} is damaged: {name} is {value!r}, not a count")
        return values

    def get(self, key: str) -> int:
        return max(self.all(key), default=0)

    def at(self, layer: int, key: str, default: int) -> int:
        values = self.all(key)
        return values[min(layer, len(values) - 1)] if values else default


def _cache_elements(figures: _Figures) -> tuple[int, int]:
    # The last layers may be a draft head, or may read the cache of earlier layers.
    uncached = figures.get("nextn_predict_layers") + figures.get("attention.shared_kv_layers")
    # Some hybrids attend in every nth layer and are recurrent between.
    interval = figures.get("full_attention_interval") or 1
    layers = range(interval - 1, figures.get("block_count") - uncached, interval)
    keys = sum(_layer_elements(figures, layer, "attention.key_length") for layer in layers)
    values = sum(_layer_elements(figures, layer, "attention.value_length") for layer in layers)
    # Latent attention (MLA) caches one compressed vector, which serves as both.
    return keys, 0 if figures.get("attention.key_length_mla") else values


def _windowed_share(figures: _Figures) -> float:
    if not figures.get("attention.sliding_window"):
        return 0.0
    pattern, layers = (
        figures.all("attention.sliding_window_pattern"),
        range(figures.get("block_count")),
    )
    if len(pattern) <= 1:
        period = (pattern[0] if pattern else WINDOW_PERIODS.get(figures.architecture)) or 1
        pattern = tuple(layer % period < period - 1 for layer in layers)
    sizes = [_layer_elements(figures, layer, "attention.key_length") for layer in layers]
    return sum(compress(sizes, pattern)) / (sum(sizes) or 1)


def _layer_elements(figures: _Figures, layer: int, length_key: str) -> int:
    n_head = figures.at(layer, "attention.head_count", 0)
    if not n_head:
        return 0
    length = figures.get(length_key) or figures.get("embedding_length") // n_head
    windowed = figures.all("attention.sliding_window_pattern")
    if len(windowed) > max(layer, 1) and windowed[layer]:
        length = figures.get(f"{length_key}_swa") or length
    return figures.at(layer, "attention.head_count_kv", n_head) * length


def _fingerprint(parts: Sequence[Part]) -> str:
    """A digest of each part's header, and of the start, middle and end of every tensor."""
    digest = hashlib.sha256()
    for part in parts:
        with reading(part.path), part.path.open("rb") as file:
            digest.update(file.read(part.header_bytes))
            for tensor in part.tensors:
                size = min(len(tensor), SAMPLE_BYTES)
                slack = len(tensor) - size
                for offset in (0, slack // 2, slack):
                    digest.update(os.pread(file.fileno(), size, tensor.start + offset))
    return digest.hexdigest()
