"""Which GGUF files of a folder are models, and which only accompany one."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from worker.models.container import read_parts
from worker.models.errors import ModelError
from worker.models.header import read_header
from worker.models.names import part_names

_DRAFT_HEADS = ("mtp-", "dflash-", "eagle3-", "dspark-")
# A whole model may have any of these in its name too, so its header decides.
_IN_DOUBT = re.compile(r"imatrix|mtp|dflash|eagle|dspark|draft|assistant|lora|adapter|proj|vision")


def first_parts(files: Iterable[str]) -> list[str]:
    """Return the GGUF files, with each split one by its first part."""
    ggufs = (file for file in files if file.lower().endswith(".gguf"))
    return list(dict.fromkeys(part_names(file)[0] for file in ggufs))


def companion_kind(path: Path) -> str | None:
    """Say what a file is, if it is no model.

    A damaged file counts as a model, so that its load names the fault.
    """
    name = path.name.lower()
    if "mmproj" in name:
        return "a projector"
    if path.name.startswith(_DRAFT_HEADS):
        return "a draft head"
    if not _IN_DOUBT.search(name):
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
        return "an importance matrix" if PurePosixPath(name).stem == "imatrix" else None
