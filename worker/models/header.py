"""Reads a model's architecture, sizes and fingerprint from its GGUF files, without loading it."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from protocol.launch.header import Header
from worker.models.errors import ModelError, reading
from worker.models.gguf_file import Part, read_parts

SAMPLE_BYTES = 4096
MAX_LAYERS = 4096
# llama.cpp treats these as non-causal whether or not the file says so.
ENCODERS = ("t5encoder", "gemma-embedding")
# Architectures that cannot run alone: they read another model's hidden states or cache.
_DEPENDENT_ARCHITECTURES = re.compile(r"eagle|dflash|dspark|lilicorr|assistant")
_RECURRENT = re.compile(r"\.(ssm_|shortconv|time_mix)")  # Matches the names of tensors.


def read_header(path: Path) -> Header:
    """Describe the model at `path`, after checking that all its parts are there and complete."""
    parts = read_parts(path)
    metadata = parts[0].metadata
    architecture = metadata.get("general.architecture")
    if not isinstance(architecture, str):
        raise ModelError(f"{path} is a GGUF file but not a model: it names no architecture")

    def read_count(key: str) -> int:
        """Return an integer of the architecture: the largest if each layer has one, 0 if none."""
        name = f"{architecture}.{key}"
        value = metadata.get(name, ())
        values = value if isinstance(value, tuple) else (value,)
        if not all(isinstance(item, int) and item >= 0 for item in values):
            raise ModelError(f"{path} is damaged: {name} is {value!r}, not a count")
        return int(max(values, default=0))

    n_layer = read_count("block_count")
    if n_layer > MAX_LAYERS:
        raise ModelError(f"{path} is damaged: it claims {n_layer:,} layers; download it again")
    tokens = metadata.get("tokenizer.ggml.tokens")
    sizes = {
        name: len(extent)
        for part in parts
        for name, extent in zip(part.tensor_names, part.tensors, strict=True)
    }
    matrices = Counter[str]()
    for name, size in sizes.items():
        if stem := re.match(r"blk\.\d+\.\w+(?=\.)", name):
            matrices[stem[0]] += size
    needs_other_model = bool(_DEPENDENT_ARCHITECTURES.search(architecture))
    return Header(
        architecture=architecture,
        n_ctx_train=read_count("context_length"),
        n_layer=n_layer,
        n_embd=read_count("embedding_length"),
        n_vocab=len(tokens) if isinstance(tokens, range) else read_count("vocab_size"),
        causal=bool(metadata.get(f"{architecture}.attention.causal", architecture not in ENCODERS)),
        weights_bytes=sum(sizes.values()),
        fingerprint=fingerprint(parts),
        matrices=tuple(matrices.items()),
        long_rope=any("rope_factors_long" in name for name in sizes),
        classifies=any(name.startswith("cls.") for name in sizes),
        vocabulary=parts[0].vocabulary_digest,
        pooling=read_count("pooling_type"),
        has_head=not needs_other_model and any(".nextn.eh_proj" in name for name in sizes),
        runs_alone=not needs_other_model and any(name.startswith("blk.0.") for name in sizes),
        recurrent=any(map(_RECURRENT.search, sizes)),
        window=read_count("attention.sliding_window"),
        # BERT's classifiers all have a layer before them. Other architectures' need not.
        lacks_pooler=architecture == "bert"
        and "cls.output.weight" in sizes
        and "cls.weight" not in sizes,
    )


def fingerprint(parts: Sequence[Part]) -> str:
    """Hash each part's header, and the start, middle and end of every tensor."""
    digest = hashlib.sha256()
    for part in parts:
        with reading(part.path), part.path.open("rb") as file:
            digest.update(file.read(part.header_bytes))
            for tensor in part.tensors:
                size = min(len(tensor), SAMPLE_BYTES)
                last_offset = len(tensor) - size
                for offset in (0, last_offset // 2, last_offset):
                    digest.update(os.pread(file.fileno(), size, tensor.start + offset))
    return digest.hexdigest()
