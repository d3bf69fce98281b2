"""From `--mmproj`, `--mmproj-url` or the model's own repository to the projector's GGUF file."""

import logging
import os
import re
import shutil
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from protocol.launch.model import ModelSettings
from worker.models.cache import build_once, cache_key, recall, remember
from worker.models.container import read_part, read_parts
from worker.models.convert.config import read_config
from worker.models.errors import ModelError, reason
from worker.models.modalities import modalities_in
from worker.models.names import HUB_ADDRESS, RepoSpec, choose_projector, parse_spec
from worker.models.source import Source, open_folder

log = logging.getLogger(__name__)

_SILENT_SECONDS = 30
_PLACE_BOUND = ("deepseek4v",)  # their images' sizes depend on the text before them


def resolve_projector(settings: ModelSettings, model: Path) -> Path | None:
    """`model` is the file that the same settings led to. As in llama-server, --no-mmproj wins."""
    if not settings.finds_projector:
        return None
    if settings.projector_url:
        return _checked(_from_url(settings.projector_url.strip(), settings))
    if settings.projector:
        return _checked(Path(os.path.expanduser(settings.projector)).absolute())  # noqa: PTH111
    if settings.hf_repo:
        found = _from_hub(parse_spec(settings.hf_repo), model, settings)
    else:
        found = _from_folder(settings.model, model)
    if found and (fault := _fault_in(found)):
        log.warning("only text is read: %s %s", found, fault)
        return None
    return found


def _from_hub(spec: RepoSpec, model: Path, settings: ModelSettings) -> Path | None:
    """A model that is known to have none asks the hub nothing more."""
    key = cache_key("projector", spec, model.name, *model.parts[-3:-1] * model.is_symlink())
    if known := recall(key):
        return None if known == model else known

    from worker.models.hub import HubError, cached_snapshots, open_repository

    if not settings.offline:
        try:
            found = _in_source(open_repository(spec, settings.hf_token), spec, model)
            remember(key, found or model)
            return found
        except HubError as error:
            if spec.file:
                raise
            log.warning("looking for a projector only in the cache; %s", error)
    for snapshot in cached_snapshots(spec):
        with suppress(ModelError):  # A snapshot holds only the files that someone asked for.
            if found := _in_source(snapshot, spec, model):
                return found
    return None


def _in_source(source: Source, spec: RepoSpec, model: Path) -> Path | None:
    if spec.file:
        return source.fetch(spec.file)
    if own := [file for file in source.files if model.as_posix().endswith(f"/{file}")]:
        file = choose_projector(source.files, max(own, key=len))
        return source.fetch(file) if file else None
    return _converted(source)


def _from_folder(text: str, model: Path) -> Path | None:
    """A checkpoint's folder, with or without a quant after it. A GGUF file brings none."""
    names = (os.path.expanduser(name) for name in (text, text.rpartition(":")[0]))  # noqa: PTH111
    path = next((Path(name).absolute() for name in names if name and Path(name).exists()), model)
    return _converted(open_folder(path)) if path.is_dir() else None


def _converted(source: Source) -> Path | None:
    from worker.models.convert.convert import PROJECTORS, architecture_in, convert_projector

    if architecture_in(read_config(source, "config.json", optional=True)) not in PROJECTORS:
        return None
    name = _file_name(Path(source.name).name, source.revision)
    return build_once(name, lambda target: convert_projector(source, target))


def _from_url(url: str, settings: ModelSettings) -> Path:
    def download(target: Path) -> None:
        if settings.offline:
            raise ModelError(f"{url} is not cached: start once without --offline")
        try:
            with urlopen(url, timeout=_SILENT_SECONDS) as response, target.open("wb") as file:
                shutil.copyfileobj(response, file)
            read_part(target)
        except (OSError, ValueError, HTTPException, ModelError) as error:
            raise ModelError(f"cannot download a projector from {url}: {reason(error)}") from error

    if HUB_ADDRESS.match(url) and (spec := parse_spec(url)).file:
        if found := _from_hub(spec, Path(), settings):
            return found
        raise ModelError(f"{url} is not cached: start once without --offline")
    if not re.match("https?://", url, re.IGNORECASE):
        raise ModelError(f"--mmproj-url takes an http or https address; for {url}, use --mmproj")
    return build_once(_file_name(Path(url.partition("?")[0]).stem, url), download)


def _file_name(stem: str, version: str) -> str:
    plain = re.sub(r"[^\w.-]", "_", stem[:100], flags=re.ASCII)
    return f"mmproj-{plain}-{cache_key(version)}.gguf"


def _checked(path: Path) -> Path:
    if fault := _fault_in(path):
        raise ModelError(f"{path} {fault}")
    return path


def _fault_in(path: Path) -> str:
    metadata = (part := read_parts(path)[0]).metadata
    if metadata.get("general.architecture") != "clip":
        return "is not a projector: those usually have mmproj in their names"
    if not modalities_in(part):
        return "reads neither images nor audio"
    kind = metadata.get("clip.projector_type") or metadata.get("clip.vision.projector_type")
    return f"is a {kind} projector, which is not supported" if kind in _PLACE_BOUND else ""
