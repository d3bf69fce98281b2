"""The folder of downloads, as a list of models. Nothing outside it is ever deleted."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from worker.models import hub_cache
from worker.models.errors import ModelError
from worker.models.kinds import companion_kind, first_parts
from worker.models.names import (
    RepoSpec,
    choose_gguf,
    choose_projector,
    gguf_models,
    parse_spec,
    part_names,
)

SIDECARS = ("mmproj", "mtp", "dflash", "eagle3", "dspark")
_VARIABLES = ("LLAMA_CACHE", "HF_HUB_CACHE", "HF_HOME")
_TAG = re.compile(r"(\w+?)(?:-\d{5}-of-\d{5})?\.gguf$", re.ASCII)


@dataclass(frozen=True, slots=True)
class Download:
    name: str
    repo: str
    snapshot: Path
    file: str  # its first part
    files: tuple[str, ...]  # all that the snapshot holds
    companions: tuple[str, ...]  # those of them that are no models

    @property
    def path(self) -> Path:
        return self.snapshot / self.file

    @property
    def sidecars(self) -> tuple[str, ...]:
        return tuple(kind for kind in SIDECARS if self.sidecar(kind))

    def sidecar(self, kind: str) -> Path | None:
        file = sidecar_of(self.companions, self.file, kind)
        return self.snapshot / file if file else None

    def is_ours(self, file: str) -> bool:
        return hub_cache.is_ours(self.snapshot.parent.parent, self.snapshot.name, file)


class NotOurs(ModelError):
    """Another program has downloaded it."""


def downloads_folder() -> Path:
    """llama-server lays its cache out as the hub's client does, so the two share files."""
    from huggingface_hub import constants

    folder = os.environ.get("LLAMA_CACHE") or constants.HF_HUB_CACHE
    return Path(os.path.expanduser(folder)).absolute()  # noqa: PTH111 (pathlib raises on ~nobody)


def is_given() -> bool:
    """Whether the operator has named the folder. The default one belongs to other programs too."""
    return any(map(os.environ.get, _VARIABLES))


def name_of(repo: str, file: str) -> str:
    tag = _TAG.search(file)
    return f"{repo}:{tag[1].upper()}" if tag else repo


def sidecar_of(files: Sequence[str], model: str, kind: str) -> str | None:
    if kind == "mmproj":
        return choose_projector(files, model)
    named = re.compile(rf"(^|[-._]){kind}[-._]", re.IGNORECASE)
    own = (f for f in files if f.endswith(".gguf") and named.search(PurePosixPath(f).name))
    return next(own, None)


def files_to_fetch(
    spec: RepoSpec, files: Sequence[str], kinds: Sequence[str]
) -> tuple[list[str], list[str]]:
    """The parts of a repository's model, and its sidecars of these kinds."""
    models = gguf_models(files)
    if (model := spec.file or choose_gguf(files, spec.quant)) not in models or not model:
        raise ModelError(f"it has {', '.join(models) or 'no GGUF model'}")
    companions = [file for file in first_parts(files) if file not in models]
    sidecars = (sidecar_of(companions, model, kind) for kind in kinds)
    return part_names(model), [file for file in sidecars if file]


def listed(folder: Path | None = None) -> list[Download]:
    """The whole GGUF models, each from the latest snapshot that has it."""
    latest: dict[str, Download] = {}
    for download in _all(folder or downloads_folder()):
        if {*part_names(download.file)} <= {*download.files}:
            latest.setdefault(download.name, download)
    return sorted(latest.values(), key=lambda download: download.name)


def meant_by(repo: str, file: str, cached: Sequence[Download]) -> Download | None:
    """The download that this value of -hf leads to."""
    with suppress(ModelError):
        spec = parse_spec(repo, file)
        own = {each.file: each for each in cached if each.repo == spec.repo}
        return own.get(spec.file or choose_gguf(list(own), spec.quant) or "")
    return None


def delete(name: str, sidecar: str = "") -> None:
    """Delete a model, or only one of its sidecars.

    Files that another model uses stay, and so do those that another program has downloaded.
    """
    everything = _all(downloads_folder())
    doomed = {
        each: _files_to_delete(each, sidecar, everything)
        for each in everything
        if each.name == name
    }
    ours = {each: list(filter(each.is_ours, files)) for each, files in doomed.items()}
    if any(doomed.values()) and not any(ours.values()):
        raise NotOurs(f"this server did not download {name}; `hf cache rm` deletes such files")
    for download, files in ours.items():
        hub_cache.delete_files(folder_of(download.repo), download.snapshot.name, files)


def folder_of(repo: str) -> Path:
    return downloads_folder() / f"models--{repo.replace('/', '--')}"


def _files_to_delete(download: Download, sidecar: str, everything: Sequence[Download]) -> set[str]:
    def sidecars(own: Download, kinds: Sequence[str]) -> set[str]:
        return {file for kind in kinds if (file := sidecar_of(own.companions, own.file, kind))}

    if sidecar:
        return sidecars(download, [sidecar])
    parts = set(part_names(download.file))
    if not download.is_ours(download.file):  # its sidecars stay with it
        return parts
    others = [d for d in everything if d.snapshot == download.snapshot and d.name != download.name]
    used = set().union(*(sidecars(other, SIDECARS) for other in others))
    return parts | (sidecars(download, SIDECARS) - used)


def _all(folder: Path) -> list[Download]:
    """Return the models of every snapshot, the latest snapshot first."""
    found: list[tuple[float, Download]] = []
    for snapshot in folder.glob("models--*--*/snapshots/*"):
        with suppress(OSError):
            made = snapshot.stat().st_mtime
            found += [(made, download) for download in _in_snapshot(snapshot)]
    return [download for _, download in sorted(found, key=lambda pair: -pair[0])]


def _in_snapshot(snapshot: Path) -> list[Download]:
    repo = "/".join(snapshot.parts[-3].split("--", 2)[1:])
    paths = (path for path in snapshot.rglob("*.gguf") if path.is_file())
    names = (path.relative_to(snapshot).as_posix() for path in paths)
    files = tuple(sorted(filter(str.isprintable, names)))
    companions = tuple(file for file in first_parts(files) if companion_kind(snapshot / file))

    by_name: dict[str, Download] = {}
    for file in first_parts(files):
        if file not in companions:
            download = Download(name_of(repo, file), repo, snapshot, file, files, companions)
            if download.name in by_name:  # another file's name ends in the same quant
                download = replace(download, name=f"{repo}:{file.removesuffix('.gguf')}")
            by_name[download.name] = download
    return list(by_name.values())
