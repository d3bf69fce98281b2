"""Finds a model's multimodal projector: from --mmproj, --mmproj-url or the model's repository."""

import logging
import re
import shutil
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from protocol.launch.model import ModelSettings
from worker.models.cache import build_once, cache_file_name, cache_key, load_resolved, save_resolved
from worker.models.convert.config import read_config
from worker.models.errors import ModelError, summarize_error
from worker.models.gguf_file import read_part, read_parts
from worker.models.modalities import modalities_in
from worker.models.names import HUB_ADDRESS, RepoSpec, choose_projector, parse_spec
from worker.models.source import Source, expand_path, open_folder

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 30
_UNSUPPORTED_TYPES = ("deepseek4v",)  # The size of their images depends on the text before them.


def resolve_projector(settings: ModelSettings, model: Path) -> Path | None:
    """Return the projector for `model`, which the same settings resolved to, or None.

    It is downloaded or converted if need be. As in llama-server, --no-mmproj overrides the rest.
    """
    if not settings.finds_projector:
        return None
    if settings.projector_url:
        return _check_projector(_resolve_url(settings.projector_url.strip(), settings))
    if settings.projector:
        return _check_projector(expand_path(settings.projector))
    if settings.hf_repo:
        found = _resolve_on_hub(parse_spec(settings.hf_repo), model, settings)
    else:
        found = _resolve_in_folder(settings.model, model)
    if found and (problem := _find_problem(found)):
        log.warning("only text is read: %s %s", found, problem)
        return None
    return found


def _resolve_on_hub(spec: RepoSpec, model: Path, settings: ModelSettings) -> Path | None:
    """Fetch a projector from the hub or its cache. Once recorded, the hub is not asked again."""
    # A downloaded model is a link in a snapshot, whose folders name the commit.
    folders = model.parts[-3:-1] if model.is_symlink() else ()
    key = cache_key("projector", spec, model.name, *folders)
    if known := load_resolved(key):
        return None if known == model else known  # The model's own path records that it has none.

    from worker.models.hub import HubError, cached_snapshots, open_repository

    if not settings.offline:
        try:
            found = _resolve_in_source(open_repository(spec, settings.hf_token), spec, model)
            save_resolved(key, found or model)
            return found
        except HubError as error:
            if spec.file:
                raise
            log.warning("looking for a projector only in the cache; %s", error)
    for snapshot in cached_snapshots(spec):
        with suppress(ModelError):  # A snapshot holds only the files that someone asked for.
            if found := _resolve_in_source(snapshot, spec, model):
                return found
    return None


def _resolve_in_source(source: Source, spec: RepoSpec, model: Path) -> Path | None:
    if spec.file:
        return source.fetch(spec.file)
    model_files = [file for file in source.files if model.as_posix().endswith(f"/{file}")]
    if not model_files:  # The model was converted.
        return _convert_once(source, model)
    file = choose_projector(source.files, max(model_files, key=len))
    return source.fetch(file) if file else None


def _resolve_in_folder(text: str, model: Path) -> Path | None:
    """Convert the projector of `-m FOLDER[:QUANT]`. Return None if -m names a GGUF file."""
    without_quant = text.rpartition(":")[0]
    for name in (text, without_quant):
        path = expand_path(name)
        if name and path.exists():
            return _convert_once(open_folder(path), model) if path.is_dir() else None
    return None


def _convert_once(source: Source, model: Path) -> Path | None:
    from worker.models.convert.convert import (
        PROJECTORS,
        architecture_in,
        convert_projector,
        is_built_in,
    )

    if not is_built_in(source):
        return _convert_upstream_once(source, model)
    if architecture_in(read_config(source, "config.json", optional=True)) not in PROJECTORS:
        return None
    name = _file_name(Path(source.name).name, source.revision)
    return build_once(name, lambda target: convert_projector(source, target))


def _convert_upstream_once(source: Source, model: Path) -> Path | None:
    """Convert a projector with llama.cpp's converter, or record that it has none to make."""
    from worker.models.upstream import convert as upstream

    if not upstream.may_have_projector(source):
        return None
    name = _file_name(Path(source.name).name, *upstream.key_inputs(source))
    no_projector_key = cache_key("no projector", name)
    if not load_resolved(no_projector_key):
        try:
            return build_once(name, lambda target: upstream.convert_projector(source, target))
        except upstream.UnknownModelError:
            save_resolved(no_projector_key, model)
        except ModelError as error:
            raise ModelError(f"no projector (--no-mmproj serves text alone): {error}") from error
    log.warning("only text is read: llama.cpp's converter makes no projector for %s", source.name)
    return None


def _resolve_url(url: str, settings: ModelSettings) -> Path:
    def download(target: Path) -> None:
        if settings.offline:
            raise ModelError(f"{url} is not cached: start once without --offline")
        try:
            with urlopen(url, timeout=_TIMEOUT_SECONDS) as response, target.open("wb") as file:
                shutil.copyfileobj(response, file)
            read_part(target)
        except (OSError, ValueError, HTTPException, ModelError) as error:
            raise ModelError(
                f"cannot download a projector from {url}: {summarize_error(error)}"
            ) from error

    if HUB_ADDRESS.match(url) and (spec := parse_spec(url)).file:
        if found := _resolve_on_hub(spec, Path(), settings):
            return found
        raise ModelError(f"{url} is not cached: start once without --offline")
    if not re.match("https?://", url, re.IGNORECASE):
        raise ModelError(f"--mmproj-url takes an http or https address; for {url}, use --mmproj")
    return build_once(_file_name(Path(url.partition("?")[0]).stem, url), download)


def _file_name(stem: str, *version: str) -> str:
    return cache_file_name(f"mmproj-{stem[:100]}", *version)


def _check_projector(path: Path) -> Path:
    if problem := _find_problem(path):
        raise ModelError(f"{path} {problem}")
    return path


def _find_problem(path: Path) -> str | None:
    """Say why a file cannot serve as a projector, in words that follow its path."""
    part = read_parts(path)[0]
    metadata = part.metadata
    if metadata.get("general.architecture") != "clip":
        return "is not a projector: those usually have mmproj in their names"
    if not modalities_in(part):
        return "reads neither images nor audio"
    kind = metadata.get("clip.projector_type") or metadata.get("clip.vision.projector_type")
    if kind in _UNSUPPORTED_TYPES:
        return f"is a {kind} projector, which is not supported"
    return None
