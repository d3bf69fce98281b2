"""What a GGUF file says of its model, without loading it."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from protocol.launch.header import Header
from worker.models.container import Part, read_parts
from worker.models.errors import ModelError, reading

SAMPLE_BYTES = 4096
MAX_LAYERS = 4096
# llama.cpp treats these as non-causal whether or not the file says so.
ENCODERS = ("t5encoder", "gemma-embedding")
# These read another model's hidden states or cache.
_ATTACHMENTS = re.compile(r"eagle|dflash|dspark|lilicorr|assistant")
_RECURRENT = re.compile(r"\.(ssm_|shortconv|time_mix)")  # in the names of tensors


def read_header(path: Path) -> Header:
    """Describe the model at `path`, after checking that all its parts are there and whole."""
    parts = read_parts(path)
    metadata = parts[0].metadata
    architecture = metadata.get("general.architecture")
    if not isinstance(architecture, str):
        raise ModelError(f"{path} is a GGUF file but not a model: it names no architecture")

    def figure(key: str) -> int:
        """One of the architecture's own keys, which holds an integer, or one for each layer."""
        value = metadata.get(name := f"{architecture}.{key}", ())
        values = value if isinstance(value, tuple) else (value,)
        if not all(isinstance(item, int) and item >= 0 for item in values):
            raise ModelError(f"{path} is damaged: {name} is {value!r}, not a count")
        return int(max(values, default=0))

    if (n_layer := figure("block_count")) > MAX_LAYERS:
        raise ModelError(f"{path} is damaged: it claims {n_layer:,} layers; download it again")
    tokens = metadata.get("tokenizer.ggml.tokens")
    sizes = {n: len(t) for part in parts for n, t in zip(part.names, part.tensors, strict=True)}
    matrices = Counter[str]()
    for name, size in sizes.items():
        if stem := re.match(r"blk\.\d+\.\w+(?=\.)", name):
            matrices[stem[0]] += size
    attached = bool(_ATTACHMENTS.search(architecture))
    return Header(
        architecture=architecture,
        n_ctx_train=figure("context_length"),
        n_layer=n_layer,
        n_embd=figure("embedding_length"),
        n_vocab=len(tokens) if isinstance(tokens, range) else figure("vocab_size"),
        causal=bool(metadata.get(f"{architecture}.attention.causal", architecture not in ENCODERS)),
        weights_bytes=sum(sizes.values()),
        fingerprint=fingerprint(parts),
        matrices=tuple(matrices.items()),
        long_rope=any("rope_factors_long" in name for name in sizes),
        classifies=any(name.startswith("cls.") for name in sizes),
        vocabulary=parts[0].vocabulary,
        pooling=figure("pooling_type"),
        has_head=not attached and any(".nextn.eh_proj" in name for name in sizes),
        runs_alone=not attached and any(name.startswith("blk.0.") for name in sizes),
        recurrent=any(map(_RECURRENT.search, sizes)),
        window=figure("attention.sliding_window"),
        # BERT's classifiers all have a layer before them. Other architectures' need not.
        lacks_pooler=architecture == "bert"
        and "cls.output.weight" in sizes
        and "cls.weight" not in sizes,
    )


def fingerprint(parts: Sequence[Part]) -> str:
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
