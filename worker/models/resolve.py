"""Resolves `-m` or `-hf` to the GGUF file to load.

The hub's client and the converters are imported only when needed, to keep a cached start quick.
"""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from worker.models.cache import build_once, cache_file_name, cache_key, load_resolved, save_resolved
from worker.models.convert.config import read_config
from worker.models.errors import ModelError, UnknownPretokenizerError, reading
from worker.models.gguf_file import read_parts
from worker.models.names import RepoSpec, choose_gguf, gguf_models, parse_spec, part_names
from worker.models.source import Source, expand_path, has_safetensors, open_folder

log = logging.getLogger(__name__)


def resolve(
    *, path: str = "", repo: str = "", file: str = "", token: str = "", offline: bool = False
) -> Path:
    """Return the model's GGUF file, or its first part, downloading and converting if need be."""
    if repo:
        spec = parse_spec(repo, file)
        found = _check_model(_resolve_on_hub(spec, path, token, offline))
        if path and not found.as_posix().endswith(f"/{part_names(path)[0]}"):
            log.warning("%s is not used: the model is %s of %s", path, found.name, spec.repo)
        return found
    if file:
        raise ModelError(f"--hf-file {file} needs a repository: add -hf owner/name")
    if not path:
        raise ModelError("no model given: pass -m with a file or folder, or -hf owner/name")
    with reading(path):
        return _check_model(_resolve_on_disk(path))


def _resolve_on_disk(text: str) -> Path:
    path = expand_path(text)
    if path.is_dir():
        return _resolve_in_folder(path, "")
    if path.suffix == ".safetensors" and path.exists():
        raise ModelError(f"{path} holds only weights: give its folder, {path.parent}")
    if path.exists() or len(part_names(path.name)) > 1:
        return path
    folder, _, quant = text.rpartition(":")
    if folder and expand_path(folder).is_dir():
        return _resolve_in_folder(expand_path(folder), quant.upper())
    if re.fullmatch(r"\w[\w.-]*/[\w.:-]+", text) and path.suffix != ".gguf":
        raise ModelError(f"{path} does not exist; for the hub's repository, use -hf {text}")
    raise ModelError(f"{path} does not exist: a model is a GGUF file or a safetensors folder")


def _resolve_in_folder(path: Path, quant: str) -> Path:
    folder = open_folder(path)
    if not has_safetensors(folder) and (models := gguf_models(folder.files)):
        raise ModelError(f"{path} is a folder: name a file in it, such as {path / models[0]}")
    return _convert_once(folder, quant)


def _resolve_on_hub(spec: RepoSpec, model_flag: str, token: str, offline: bool) -> Path:
    """Resolve on the hub, or else in its cache. -m counts only if the repository has that file."""
    key = cache_key(replace(spec, file=spec.file or model_flag))
    if offline:
        if path := load_resolved(key) or _resolve_in_snapshots(spec, model_flag):
            return path
        raise ModelError(
            f"{spec} {spec.file}".strip() + " is not cached: start once without --offline"
        )

    from worker.models.hub import HubError, cached_snapshots, open_repository

    try:
        has_copy = load_resolved(key) or _is_downloaded(cached_snapshots(spec), spec)
        repository = open_repository(spec, token, retries=not has_copy)
        path = _resolve_in_source(repository, spec, model_flag)
        repository.write_ref()
    except HubError as error:
        if not (path := load_resolved(key) or _resolve_in_snapshots(spec, model_flag)):
            raise
        log.warning("using the cached %s; %s", path.name, error)
    save_resolved(key, path)
    return path


def _is_downloaded(snapshots: Sequence[Source], spec: RepoSpec) -> bool:
    """Whether a snapshot seems to have the model, as a GGUF file or as weights to convert."""
    if spec.file:
        return any(spec.file in each.files for each in snapshots)
    return any(choose_gguf(each.files, spec.quant) or has_safetensors(each) for each in snapshots)


def _resolve_in_snapshots(spec: RepoSpec, model_flag: str) -> Path | None:
    from worker.models.hub import cached_snapshots

    for snapshot in cached_snapshots(spec):
        with suppress(ModelError):  # A snapshot holds only the files that someone asked for.
            return _resolve_in_source(snapshot, spec, model_flag)
    return None


def _resolve_in_source(source: Source, spec: RepoSpec, model_flag: str) -> Path:
    if spec.file:
        return _fetch_gguf(source, spec.file)
    if model_flag and model_flag in source.files:
        return _fetch_gguf(source, model_flag)
    if file := choose_gguf(source.files, spec.quant):
        return _fetch_gguf(source, file)
    ggufs = [file for file in source.files if file.endswith(".gguf")]
    if has_safetensors(source) or not ggufs:
        return _convert_once(source, spec.quant)
    if gguf_models(ggufs):
        raise ModelError(f"{source.name} has no {spec.quant} file; {_describe_choices(source)}")
    raise ModelError(
        f"the GGUF files of {source.name} are named like projectors, importance matrices or draft"
        f" heads; if one is a model, choose it with --hf-file: {', '.join(ggufs)}"
    )


def _fetch_gguf(source: Source, file: str) -> Path:
    if file not in source.files and file not in gguf_models(source.files):
        raise ModelError(f"{source.name} has no file {file}; {_describe_choices(source)}")
    if not file.lower().endswith(".gguf"):
        raise ModelError(f"{file} in {source.name} is not a GGUF file; {_describe_choices(source)}")
    parts = part_names(file)
    if missing := [part for part in parts if part not in source.files]:
        raise ModelError(f"{source.name} lacks the part {missing[0]}: choose another quant")
    paths = [source.fetch(part) for part in parts]
    return paths[0]


def _describe_choices(source: Source) -> str:
    if models := gguf_models(source.files):
        return f"it has {', '.join(models)}"
    return "name the repository alone to convert its safetensors weights"


def _convert_once(source: Source, quant: str) -> Path:
    """Convert with the built-in converter if it can, and else with llama.cpp's."""
    from worker.models.convert import convert as built_in

    model_type = read_config(source, "config.json", optional=True).get("model_type", "")
    if built_in.is_built_in(source):
        # In Q8_0, BERT's embeddings of short texts fall below a cosine of 0.999 to the original's.
        chosen = quant or ("F16" if model_type == "bert" else "Q8_0")
        name = _file_name(source, chosen, source.revision)
        with suppress(UnknownPretokenizerError):
            return build_once(name, partial(built_in.convert, source, chosen))

    from worker.models.upstream import convert as upstream

    chosen = quant or ("F16" if "bert" in model_type else "Q8_0")  # such as xlm-roberta
    name = _file_name(source, chosen, *upstream.key_inputs(source))
    return build_once(name, partial(upstream.convert, source, chosen))


def _file_name(source: Source, quant: str, *inputs: str) -> str:
    return cache_file_name(f"{Path(source.name).name[:100]}-{quant[:16]}", *inputs, quant)


def _check_model(path: Path) -> Path:
    """Return the first part of `path`. Raise ModelError unless it is a complete model."""
    parts = read_parts(path)
    metadata = parts[0].metadata
    kind = metadata.get("general.type")
    if kind == "adapter":
        raise ModelError(f"{path} is a LoRA adapter: pass it to --lora, beside its base model")
    if kind in ("mmproj", "imatrix") or metadata.get("general.architecture") == "clip":
        raise ModelError(f"{path} is a projector or importance matrix: give the model it is for")
    if not any(part.tensors for part in parts):
        raise ModelError(f"{path} holds no weights: give a whole model")
    return parts[0].path
