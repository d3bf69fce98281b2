"""The models that a router offers: the downloads, a folder's, the presets and a config's tables."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gateway.config.command import Command, check_adapter_names, names_a_model, without_model
from gateway.config.flags import Given, SettingsError, build, values_for
from gateway.config.preset_file import EVERY_MODEL, Presets, Section, canonical_name, read_presets
from gateway.config.router import ListedBy, Provenance, Residency, RouterSettings
from protocol.launch.model import ModelSettings
from worker.models import downloads
from worker.models.downloads import Download
from worker.models.folders import FoundModel, Scan, scan_folder

_ALIASES = (ModelSettings, "aliases")
_ADAPTERS = (ModelSettings, "named_adapters")
_DRAFT = (ModelSettings, "draft_model")
_DRAFT_REPO = (ModelSettings, "draft_hf_repo")


class Listing(NamedTuple):
    """The flags of each model that was found, and what was left out."""

    models: list[Given]
    passed_over: list[str]  # for the log, each with its reason


def is_router(command: Command, *, takes_workers: bool) -> bool:
    """Return whether the command loads its models on demand.

    As in llama-server, one with -m or -hf does not. Unlike there, a bare command is a mistake.
    """
    if names_a_model(command.shared):
        return False
    has_cache = bool(os.environ.get("LLAMA_CACHE")) and not (command.models or takes_workers)
    return has_cache or bool(values_for(RouterSettings, command.shared))


def list_models(command: Command) -> Listing:
    """Return a router's models from all its sources. Raises SettingsError.

    A later source replaces an earlier one's model of the same name, but a preset adds to it.
    """
    settings = build(RouterSettings, command.shared)
    cached = (
        downloads.list_downloads() if downloads.is_folder_configured() or not command.models else []
    )
    scan = _scan_models_dir(settings.folder)
    presets = Presets({}, [])
    if settings.preset:
        presets = read_presets(settings.preset, command.flags, command.shared_only)
    passed_over = scan.passed_over + presets.passed_over

    found = {each.name: _download_flags(each) for each in cached}
    in_folder = {name: _file_flags(each, ListedBy.FOLDER) for name, each in scan.models.items()}
    passed_over += _describe_replaced(found, in_folder, "--models-dir")
    found |= in_folder
    on_disk = dict(found)
    other_names = {name: each.alias for name, each in scan.models.items() if each.alias}

    sections = dict(presets.sections)
    common = without_model(sections.pop(EVERY_MODEL).given) if EVERY_MODEL in sections else {}
    with_files = {name: each.given for name, each in sections.items() if names_a_model(each.given)}
    passed_over += _describe_replaced(found, with_files, "--models-preset")
    other_names |= _add_presets(found, sections)

    models = {
        name: command.shared | common | given | command.typed | _name_as_first_alias(name, given)
        for name, given in found.items()
    }
    for name, given in models.items():
        if given.get(_DRAFT_REPO) and given.get(_DRAFT) == on_disk.get(name, {}).get(_DRAFT):
            given.pop(_DRAFT, None)  # it would be read as a file of that repository
    tables = {build(ModelSettings, given).name: dict(given) for given in command.models}
    passed_over += _describe_replaced(models, tables, "--config")
    models |= tables

    _check_names(models, {name: section.place for name, section in sections.items()})
    check_adapter_names(models.values())
    _add_free_aliases(models, other_names)
    _link_downloads(models, cached)
    _check_models_at_start(models, settings.max_models)
    return Listing(list(models.values()), passed_over)


def _scan_models_dir(folder: str) -> Scan:
    try:
        return scan_folder(Path(folder)) if folder else Scan()
    except OSError as error:
        raise SettingsError(f"--models-dir {folder}: {error.strerror}") from None


def _describe_replaced(
    earlier: dict[str, Given], later: dict[str, Given], source: str
) -> list[str]:
    """Return a line for the log about each file that loses its name to a later source."""
    key = ModelSettings, "model"
    return [
        f"{earlier[name][key]} is passed over: {source} has another model called {name}"
        for name in later
        if earlier.get(name, {}).get(key) not in (None, later[name].get(key))
    ]


def _add_presets(found: dict[str, Given], sections: dict[str, Section]) -> dict[str, str]:
    """Add each section under its own name, and return the names that llama-server gives them."""
    on_disk = dict(found)
    canonical = {name: canonical_name(name) for name in sections}
    n_sharing = Counter(canonical.values())
    for name, (given, place) in sections.items():
        base: Given = {}
        if not names_a_model(given):
            base = on_disk.get(name, on_disk.get(canonical[name], {}))
        if canonical[name] != name and n_sharing[canonical[name]] == 1:
            found.pop(canonical[name], None)  # the preset answers to that name too
        found[name] = base | given | {(Provenance, "source"): ListedBy.PRESET}
        if not names_a_model(found[name]):
            fault = f"[{name}] needs the key model or hf-repo ({place})"
            found[name][Provenance, "fault"] = fault
    return {name: other for name, other in canonical.items() if n_sharing[other] == 1}


def _add_free_aliases(models: dict[str, Given], wanted: dict[str, str]) -> None:
    """Give each model the alias that is wanted for it, unless that name is taken."""
    taken = {alias for name, given in models.items() for alias in (name, *given.get(_ALIASES, ()))}
    taken |= {adapter.name for given in models.values() for adapter in given.get(_ADAPTERS, ())}
    for name, alias in wanted.items():
        if name in models and alias not in taken:
            models[name][_ALIASES] += (alias,)
            taken.add(alias)


def _check_models_at_start(models: dict[str, Given], max_models: int) -> None:
    """Refuse more models that load at the start than --models-max allows."""
    loads = set()  # models with the same settings share a load
    for given in models.values():
        residency = build(Residency, given)
        if residency.pinned or residency.at_start:
            loads.add(replace(build(ModelSettings, given), aliases=()))
    if 0 < max_models < len(loads):
        raise SettingsError(
            f"{len(loads)} models have pin or load-on-startup, and --models-max is {max_models}"
        )


def _name_as_first_alias(name: str, given: Given) -> Given:
    return {_ALIASES: tuple(dict.fromkeys((name, *given.get(_ALIASES, ()))))}


def _download_flags(download: Download) -> Given:
    files = FoundModel(download.path, download.sidecar("mmproj"), download.sidecar("mtp"))
    return _file_flags(files, ListedBy.CACHE) | {
        (Provenance, "sidecars"): download.sidecars,
        (Provenance, "is_removable"): download.is_ours(download.file),
    }


def _file_flags(found: FoundModel, source: ListedBy) -> Given:
    files = {"model": found.path, "projector": found.projector, "draft_model": found.draft}
    given: Given = {(ModelSettings, key): str(path) for key, path in files.items() if path}
    return given | {(Provenance, "source"): source}


def _check_names(models: dict[str, Given], places: dict[str, str]) -> None:
    """Refuse a name that two models have. `places` says where each preset was written."""
    owners: dict[str, str] = {}
    for name, given in models.items():
        for alias in (name, *given.get(_ALIASES, ())):
            other = owners.setdefault(alias, name)
            if other != name:
                place = places.get(name) or places.get(other) or "--config"
                raise SettingsError(
                    f"alias: {other} and {name} are both called {alias!r} ({place})"
                )


def _link_downloads(models: dict[str, Given], cached: Sequence[Download]) -> None:
    """Give each model with -hf its download's sidecars, and apply its --dedup-cache-models."""
    for given in models.values():
        settings = build(ModelSettings, given)
        main = downloads.find_download(settings.hf_repo, settings.hf_file, cached)
        draft = downloads.find_download(settings.draft_hf_repo, "", cached)
        if main:
            given[Provenance, "sidecars"] = main.sidecars
        if not build(Residency, given).hides_cached:
            continue
        for used in filter(None, (main, draft)):
            if build(Provenance, models.get(used.name, {})).source is ListedBy.CACHE:
                models[used.name][Provenance, "hidden"] = True
