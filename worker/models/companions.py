"""Tells models from their companions: projectors, draft heads, adapters, importance matrices."""

import re
from pathlib import Path

from worker.models.errors import ModelError
from worker.models.gguf_file import read_parts
from worker.models.header import read_header
from worker.models.names import DRAFT_HEAD_PREFIXES

# A model may have any of these words in its name too, so the file's header decides.
_AMBIGUOUS = re.compile(r"imatrix|mtp|dflash|eagle|dspark|draft|assistant|lora|adapter|proj|vision")


def companion_kind(path: Path) -> str | None:
    """Return the kind of companion that a GGUF file is, in words, or None for a model.

    A damaged file counts as a model, so that loading it reports the damage.
    """
    name = path.name.lower()
    if "mmproj" in name:
        return "a projector"
    if path.name.startswith(DRAFT_HEAD_PREFIXES):
        return "a draft head"
    if not _AMBIGUOUS.search(name):
        return None
    try:
        metadata = read_parts(path)[0].metadata
        if metadata.get("general.type") == "imatrix":
            return "an importance matrix"
        if metadata.get("general.type") == "adapter":
            return "a LoRA adapter"
        if metadata.get("general.architecture") == "clip":
            return "a projector"
        return None if read_header(path).runs_alone else "a draft head"
    except ModelError:
        return "an importance matrix" if Path(name).stem == "imatrix" else None
