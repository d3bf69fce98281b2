"""The models that a router offers: the downloads, a folder's, the presets and a config's tables."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gateway.config.command import SOURCES, Command, names_a_model
from gateway.config.flags import Given, SettingsError, build, values_for
from gateway.config.preset_file import EVERY_MODEL, Presets, Section, canonical_name, read_presets
from gateway.config.router import ListedBy, Provenance, Residency, RouterSettings
from protocol.launch.model import ModelSettings
from worker.models import downloads
from worker.models.downloads import Download
from worker.models.folders import FoundModel, Scan, scan_folder

_ALIASES = ModelSettings, "aliases"
_DRAFT, _DRAFT_REPO = (ModelSettings, "draft_model"), (ModelSettings, "draft_hf_repo")


class Listing(NamedTuple):
    models: list[Given]
    passed_over: list[str]  # for the log, each with its reason


def is_router(command: Command, *, takes_workers: bool) -> bool:
    """As in llama-server, not with -m or -hf. Unlike there, a bare command is a mistake."""
    if names_a_model(command.shared):
        return False
    has_cache = bool(os.environ.get("LLAMA_CACHE")) and not (command.models or takes_workers)
    return has_cache or bool(values_for(RouterSettings, command.shared))


def listed_models(command: Command) -> Listing:
    """A later source replaces an earlier one's model of the same name, but a preset adds to it."""
    settings = build(RouterSettings, command.shared)
    cached = downloads.listed() if downloads.is_given() or not command.models else []
    scan = _scanned(settings.folder)
    presets = Presets({}, [])
    if settings.preset:
        presets = read_presets(settings.preset, command.flags, command.shared_only)
    passed_over = scan.passed_over + presets.passed_over

    found = {each.name: _of_download(each) for each in cached}
    in_folder = {name: _of_files(each, ListedBy.FOLDER) for name, each in scan.models.items()}
    passed_over += _replaced(found, in_folder, "--models-dir")
    found |= in_folder
    on_disk = dict(found)
    other_names = {name: each.alias for name, each in scan.models.items() if each.alias}

    sections = dict(presets.sections)
    common = sections.pop(EVERY_MODEL).given if EVERY_MODEL in sections else {}
    common = {key: value for key, value in common.items() if key not in SOURCES}
    with_files = {name: each.given for name, each in sections.items() if names_a_model(each.given)}
    passed_over += _replaced(found, with_files, "--models-preset")
    other_names |= _add_presets(found, sections)

    models = {
        name: command.shared | common | own | command.typed | _named(name, own)
        for name, own in found.items()
    }
    for name, given in models.items():
        if given.get(_DRAFT_REPO) and given.get(_DRAFT) == on_disk.get(name, {}).get(_DRAFT):
            given.pop(_DRAFT, None)  # it would be read as a file of that repository
    tables = {build(ModelSettings, given).name: dict(given) for given in command.models}
    passed_over += _replaced(models, tables, "--config")
    models |= tables

    _check_names(models, {name: section.place for name, section in sections.items()})
    _add_free_aliases(models, other_names)
    _link_downloads(models, cached)
    _check_kept(models, settings.most)
    return Listing(list(models.values()), passed_over)


def _scanned(folder: str) -> Scan:
    try:
        return scan_folder(Path(folder)) if folder else Scan()
    except OSError as error:
        raise SettingsError(f"--models-dir {folder}: {error.strerror}") from None


def _replaced(earlier: dict[str, Given], later: dict[str, Given], source: str) -> list[str]:
    """Say which files lose their names to a later source, for the log."""
    key = ModelSettings, "model"
    return [
        f"{earlier[name][key]} is passed over: {source} has another model called {name}"
        for name in later
        if earlier.get(name, {}).get(key) not in (None, later[name].get(key))
    ]


def _add_presets(found: dict[str, Given], sections: dict[str, Section]) -> dict[str, str]:
    """Add each section under its own name. Returns the names that llama-server would give them."""
    on_disk = dict(found)
    canonical = {name: canonical_name(name) for name in sections}
    n_sharing = Counter(canonical.values())
    for name, (given, place) in sections.items():
        base = {} if names_a_model(given) else on_disk.get(name, on_disk.get(canonical[name], {}))
        if canonical[name] != name and n_sharing[canonical[name]] == 1:
            found.pop(canonical[name], None)  # the preset answers to that name too
        found[name] = base | given | {(Provenance, "source"): ListedBy.PRESET}
        if not names_a_model(found[name]):
            fault = f"[{name}] needs the key model or hf-repo ({place})"
            found[name][Provenance, "fault"] = fault
    return {name: other for name, other in canonical.items() if n_sharing[other] == 1}


def _add_free_aliases(models: dict[str, Given], wanted: dict[str, str]) -> None:
    taken = {alias for name, given in models.items() for alias in (name, *given.get(_ALIASES, ()))}
    for name, alias in wanted.items():
        if name in models and alias not in taken:
            models[name][_ALIASES] += (alias,)
            taken.add(alias)


def _check_kept(models: dict[str, Given], most: int) -> None:
    kept = set()  # models with the same settings share a load
    for given in models.values():
        residency = build(Residency, given)
        if residency.pinned or residency.at_start:
            kept.add(replace(build(ModelSettings, given), aliases=()))
    if 0 < most < len(kept):
        raise SettingsError(
            f"{len(kept)} models have pin or load-on-startup, and --models-max is {most}"
        )


def _named(name: str, own: Given) -> Given:
    return {_ALIASES: tuple(dict.fromkeys((name, *own.get(_ALIASES, ()))))}


def _of_download(download: Download) -> Given:
    files = FoundModel(download.path, download.sidecar("mmproj"), download.sidecar("mtp"))
    return _of_files(files, ListedBy.CACHE) | {
        (Provenance, "sidecars"): download.sidecars,
        (Provenance, "is_removable"): download.is_ours(download.file),
    }


def _of_files(found: FoundModel, source: ListedBy) -> Given:
    files = {"model": found.path, "projector": found.projector, "draft_model": found.draft}
    given: Given = {(ModelSettings, key): str(path) for key, path in files.items() if path}
    return given | {(Provenance, "source"): source}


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
            if build(Provenance, models.get(used.name, {})).source is ListedBy.CACHE:
                models[used.name][Provenance, "hidden"] = True
