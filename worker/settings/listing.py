"""The models that a router offers: the downloads, a folder's, the presets and a config's tables."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from worker.models import downloads
from worker.models.downloads import Download
from worker.models.names import gguf_models
from worker.settings.command import SOURCES, Command, names_a_model
from worker.settings.flags import Given, SettingsError, build, values_for
from worker.settings.model import ModelSettings
from worker.settings.preset_file import EVERY_MODEL, read_presets
from worker.settings.router import ListedBy, Provenance, Residency, RouterSettings

_ALIASES = ModelSettings, "aliases"
_DRAFT, _DRAFT_REPO = (ModelSettings, "draft_model"), (ModelSettings, "draft_hf_repo")


def is_router(command: Command, *, takes_workers: bool) -> bool:
    """As in llama-server, not with -m or -hf. Unlike there, a bare command is a mistake."""
    if names_a_model(command.shared):
        return False
    has_cache = bool(os.environ.get("LLAMA_CACHE")) and not (command.models or takes_workers)
    return has_cache or bool(values_for(RouterSettings, command.shared))


def listed_models(command: Command) -> list[Given]:
    """A later source replaces an earlier one's model of the same name, but a preset adds to it."""
    settings = build(RouterSettings, command.shared)
    cached = downloads.listed() if downloads.is_given() or not command.models else []
    found = {each.name: _of_download(each) for each in cached}
    found |= dict(_in_folder(Path(settings.folder))) if settings.folder else {}
    on_disk = dict(found)
    presets = (
        read_presets(settings.preset, command.flags, command.shared_only) if settings.preset else {}
    )
    common = presets.pop(EVERY_MODEL).given if EVERY_MODEL in presets else {}
    common = {key: value for key, value in common.items() if key not in SOURCES}
    for name, (given, place) in presets.items():
        base = {} if names_a_model(given) else found.get(name, {})
        found[name] = base | given | {(Provenance, "source"): ListedBy.PRESET}
        if not names_a_model(found[name]):
            fault = f"[{name}] needs the key model or hf-repo ({place})"
            found[name][Provenance, "fault"] = fault
    models = {
        name: command.shared | common | own | command.typed | _named(name, own)
        for name, own in found.items()
    }
    for name, given in models.items():
        if given.get(_DRAFT_REPO) and given.get(_DRAFT) == on_disk.get(name, {}).get(_DRAFT):
            given.pop(_DRAFT, None)  # it would be read as a file of that repository
    models |= {build(ModelSettings, given).name: dict(given) for given in command.models}
    _check_names(models, {name: section.place for name, section in presets.items()})
    _link_downloads(models, cached)
    n_kept = sum(each.pinned or bool(each.at_start) for each in _residencies(models))
    if 0 < settings.most < n_kept:
        raise SettingsError(
            f"{n_kept} models have pin or load-on-startup, and --models-max is {settings.most}"
        )
    return list(models.values())


def _residencies(models: dict[str, Given]) -> list[Residency]:
    return [build(Residency, given) for given in models.values()]


def _named(name: str, own: Given) -> Given:
    return {_ALIASES: tuple(dict.fromkeys((name, *own.get(_ALIASES, ()))))}


def _of_download(download: Download) -> Given:
    given = _of_files(download.snapshot, download.file, download.files, ListedBy.CACHE)
    return given | {(Provenance, "sidecars"): download.sidecars}


def _of_files(folder: Path, model: str, beside: Sequence[str], source: ListedBy) -> Given:
    """With the projector and the draft head, if they are among the files beside it."""
    files = {
        "model": model,
        "projector": downloads.sidecar_of(beside, model, "mmproj"),
        "draft_model": downloads.sidecar_of(beside, model, "mtp"),
    }
    given: Given = {(ModelSettings, key): str(folder / file) for key, file in files.items() if file}
    return given | {(Provenance, "source"): source}


def _in_folder(folder: Path) -> Iterator[tuple[str, Given]]:
    """A file is a model, and so is a subfolder."""
    try:
        names = _names_in(folder)
    except OSError as error:
        raise SettingsError(f"--models-dir {folder}: {error.strerror}") from None
    for file in gguf_models(names):
        name = re.sub(r"(-00001-of-\d{5})?\.gguf$", "", file)
        yield name, _of_files(folder, file, (), ListedBy.FOLDER)
    for name in names:
        try:
            files = _names_in(own := folder / name)
        except OSError:  # a file, or lost+found
            continue
        if models := sorted(gguf_models(files), key=lambda file: "-00001-of-" not in file):
            yield name, _of_files(own, models[0], files, ListedBy.FOLDER)
        elif any(file.endswith(".safetensors") for file in files):
            yield name, _of_files(folder, name, (), ListedBy.FOLDER)


def _names_in(folder: Path) -> list[str]:
    """Hidden files are those that rsync is still writing, or that macOS leaves."""
    names = sorted(os.listdir(folder))  # noqa: PTH208
    return [name for name in names if name.isprintable() and not name.startswith(".")]


def _check_names(models: dict[str, Given], places: dict[str, str]) -> None:
    owners: dict[str, str] = {}
    for name, given in models.items():
        for alias in (name, *given.get(_ALIASES, ())):
            if (other := owners.setdefault(alias, name)) != name:
                place = places.get(name) or places.get(other) or "--config"
                raise SettingsError(
                    f"alias: {other} and {name} are both called {alias!r} ({place})"
                )


def _link_downloads(models: dict[str, Given], cached: Sequence[Download]) -> None:
    """Of the models that name a repository, tell their sidecars, and hide what they ask to."""
    for given in models.values():
        settings = build(ModelSettings, given)
        main = downloads.meant_by(settings.hf_repo, settings.hf_file, cached)
        draft = downloads.meant_by(settings.draft_hf_repo, "", cached)
        if main:
            given[Provenance, "sidecars"] = main.sidecars
        for used in filter(None, (main, draft) if build(Residency, given).hides_cached else ()):
            if build(Provenance, models[used.name]).source is ListedBy.CACHE:
                models[used.name][Provenance, "hidden"] = True
