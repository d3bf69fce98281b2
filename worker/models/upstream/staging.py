"""Lays out the folder that the converter reads: a checkpoint's data files, and none of its code."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from worker.models.convert.config import read_config
from worker.models.convert.weights import INDEX_FILE, read_shard, shard_names
from worker.models.errors import reading
from worker.models.source import Folder, Source

# Numbered folders are sentence-transformers modules. Others hold copies in other formats.
_FOLDER = r"(\d+_\w+/|additional_chat_templates/)?"
_SMALL_FILE = re.compile(
    _FOLDER + r"(README\.md|[^/]*(vocab|merges)[^/]*\.txt|[^/]+\.(json|jinja|model|tiktoken))"
)
# Weights beside the model's own, such as a head. Mistral's "consolidated" is a second copy.
_EXTRA_WEIGHTS = re.compile(r"(\d+_\w+/|(?!model|consolidated))[^/]+\.safetensors")


def stage_small_files(source: Source, folder: Path) -> None:
    """Put the configs, the tokenizer and the chat templates in `folder`."""
    for file in _small_files(source):
        if file.endswith("config.json"):
            values = _without_custom_classes(read_config(source, file).values)
            _place(folder, file).write_text(json.dumps(values))
        else:
            _place(folder, file).symlink_to(source.fetch(file))


def stage_weights(source: Source, folder: Path) -> None:
    """Download and check the weights, and link to them from `folder`."""
    for file in sorted({*shard_names(source), *filter(_EXTRA_WEIGHTS.fullmatch, source.files)}):
        path = source.fetch(file)
        read_shard(path)
        _place(folder, file).symlink_to(path)
    if INDEX_FILE in source.files:
        (folder / INDEX_FILE).symlink_to(source.fetch(INDEX_FILE))


def digest_small_files(source: Source) -> str:
    """Hash what a local folder's revision leaves out, such as tokenizer.model."""
    digest = hashlib.sha256()
    if isinstance(source, Folder) and source.is_local:
        for file in _small_files(source):
            if not file.endswith((".json", ".jinja")):
                with reading(source.path / file):
                    digest.update((source.path / file).read_bytes())
    return digest.hexdigest()


def _small_files(source: Source) -> list[str]:
    files = filter(_SMALL_FILE.fullmatch, source.files)
    return [file for file in files if not file.endswith(".index.json")]


def _place(folder: Path, file: str) -> Path:
    path = folder / file
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _without_custom_classes(config: dict[str, Any]) -> dict[str, Any]:
    """Drop the repository's config and tokenizer classes, so that transformers uses its own.

    The model's classes stay. The converter loads none, but tells some models by their names.
    """
    kept = {key: value for key, value in config.items() if key != "auto_map"}
    classes = config.get("auto_map")
    if isinstance(classes, dict):
        kept["auto_map"] = {key: classes[key] for key in classes if key.startswith("AutoModel")}
    return kept
