"""From `-m` or `-hf` to the GGUF file to load.

The hub's client and the converter are imported only when needed, to keep a cached start quick.
"""

import logging
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from worker.models.cache import build_once, cache_key, recall, remember
from worker.models.container import read_parts
from worker.models.convert.config import read_config
from worker.models.errors import ModelError, reading
from worker.models.names import RepoSpec, choose_gguf, gguf_models, parse_spec, part_names
from worker.models.source import Source, open_folder

log = logging.getLogger(__name__)


def resolve(
    *, path: str = "", repo: str = "", file: str = "", token: str = "", offline: bool = False
) -> Path:
    """The model's GGUF file (the first, if it is split), downloaded and converted if need be."""
    if repo:
        spec = parse_spec(repo, file)
        found = _checked(_from_hub(spec, path, token, offline))
        if path and not found.as_posix().endswith(f"/{part_names(path)[0]}"):
            log.warning("%s is not used: the model is %s of %s", path, found.name, spec.repo)
        return found
    if file:
        raise ModelError(f"--hf-file {file} needs a repository: add -hf owner/name")
    if not path:
        raise ModelError("no model given: pass -m with a file or folder, or -hf owner/name")
    with reading(path):
        return _checked(_from_disk(path))


def _from_disk(text: str) -> Path:
    path = _expanded(text)
    if path.is_dir():
        return _from_folder(path, "")
    if path.suffix == ".safetensors" and path.exists():
        raise ModelError(f"{path} holds only weights: give its folder, as in -m {path.parent}")
    if path.exists() or len(part_names(path.name)) > 1:
        return path
    folder, _, quant = text.rpartition(":")
    if folder and _expanded(folder).is_dir():
        return _from_folder(_expanded(folder), quant.upper())
    if re.fullmatch(r"\w[\w.-]*/[\w.:-]+", text) and path.suffix != ".gguf":
        raise ModelError(f"{path} does not exist; for the hub's repository, use -hf {text}")
    raise ModelError(f"{path} does not exist: -m takes a GGUF file or a safetensors folder")


def _expanded(text: str) -> Path:
    # Links are not followed: the other parts of a split file lie beside the link.
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111 (pathlib raises on ~nobody)


def _from_folder(path: Path, quant: str) -> Path:
    folder = open_folder(path)
    if not _has_safetensors(folder) and (models := gguf_models(folder.files)):
        raise ModelError(f"{path} is a folder: name a file in it, as in -m {path / models[0]}")
    return _converted(folder, quant)


def _from_hub(spec: RepoSpec, beside: str, token: str, offline: bool) -> Path:
    """`beside` is the value of -m, which counts only if the repository has such a file."""
    key = cache_key(replace(spec, file=spec.file or beside))
    if offline:
        if path := recall(key) or _from_snapshots(spec, beside):
            return path
        raise ModelError(
            f"{spec} {spec.file}".strip() + " is not cached: start once without --offline"
        )

    from worker.models.hub import HubError, cached_snapshots, open_repository

    try:
        has_copy = recall(key) or _has_downloaded(cached_snapshots(spec), spec)
        repository = open_repository(spec, token, retries=not has_copy)
        path = _from_repository(repository, spec, beside)
        repository.write_ref()
    except HubError as error:
        if not (path := recall(key) or _from_snapshots(spec, beside)):
            raise
        log.warning("using the cached %s; %s", path.name, error)
    remember(key, path)
    return path


def _has_downloaded(snapshots: Sequence[Source], spec: RepoSpec) -> bool:
    """Whether a snapshot seems to have the model, as a GGUF file or as weights to convert."""
    if spec.file:
        return any(spec.file in each.files for each in snapshots)
    return any(choose_gguf(each.files, spec.quant) or _has_safetensors(each) for each in snapshots)


def _from_snapshots(spec: RepoSpec, beside: str) -> Path | None:
    from worker.models.hub import cached_snapshots

    for snapshot in cached_snapshots(spec):
        with suppress(ModelError):  # A snapshot holds only the files that someone asked for.
            return _from_repository(snapshot, spec, beside)
    return None


def _from_repository(source: Source, spec: RepoSpec, beside: str) -> Path:
    named = spec.file or (beside if beside in source.files else "")
    if file := named or choose_gguf(source.files, spec.quant):
        return _downloaded(source, file)
    ggufs = [file for file in source.files if file.endswith(".gguf")]
    if _has_safetensors(source) or not ggufs:
        return _converted(source, spec.quant)
    if gguf_models(ggufs):
        raise ModelError(f"{source.name} has no {spec.quant} file; {_offer(source)}")
    raise ModelError(
        f"the GGUF files of {source.name} are named like projectors, importance matrices or draft"
        f" heads; if one is a model, choose it with --hf-file: {', '.join(ggufs)}"
    )


def _downloaded(source: Source, file: str) -> Path:
    if file not in source.files and file not in gguf_models(source.files):
        raise ModelError(f"{source.name} has no file {file}; {_offer(source)}")
    if not file.lower().endswith(".gguf"):
        raise ModelError(f"{file} in {source.name} is not a GGUF file; {_offer(source)}")
    parts = part_names(file)
    if missing := [part for part in parts if part not in source.files]:
        raise ModelError(f"{source.name} lacks the part {missing[0]}: choose another quant")
    first, *_ = [source.fetch(part) for part in parts]
    return first


def _offer(source: Source) -> str:
    if models := gguf_models(source.files):
        return f"it has {', '.join(models)}"
    return "name the repository alone to convert its safetensors weights"


def _has_safetensors(source: Source) -> bool:
    return any(file.endswith(".safetensors") for file in source.files)


def _default_quant(source: Source) -> str:
    config = read_config(source, "config.json", optional=True)
    # In Q8_0, BERT's embeddings of short texts fall below a cosine of 0.999 to the checkpoint's.
    return "F16" if config.get("model_type", "") == "bert" else "Q8_0"


def _converted(source: Source, quant: str) -> Path:
    quant = quant or _default_quant(source)

    def build(target: Path) -> None:
        from worker.models.convert.convert import convert

        convert(source, quant, target)

    stem = re.sub(r"[^\w.-]", "_", f"{Path(source.name).name[:100]}-{quant[:16]}", flags=re.ASCII)
    return build_once(f"{stem}-{cache_key(source.revision, quant)}.gguf", build)


def _checked(path: Path) -> Path:
    """The first part of `path`, provided that it is a whole model and not a model's companion."""
    parts = read_parts(path)
    metadata = parts[0].metadata
    kind = metadata.get("general.type")
    if kind == "adapter":
        raise ModelError(f"{path} is a LoRA adapter: pass it to --lora, and its base model to -m")
    if kind in ("mmproj", "imatrix") or metadata.get("general.architecture") == "clip":
        raise ModelError(f"{path} is a projector or importance matrix: give the model it is for")
    if not any(part.tensors for part in parts):
        raise ModelError(f"{path} holds no weights: give a whole model")
    return parts[0].path
