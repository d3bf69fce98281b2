"""Lists and deletes the GGUF models in the download folder. Nothing outside it is ever deleted."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from worker.models import hub_cache
from worker.models.companions import companion_kind
from worker.models.errors import ModelError
from worker.models.names import (
    RepoSpec,
    choose_gguf,
    choose_sidecar,
    first_parts,
    gguf_models,
    parse_spec,
    part_names,
)
from worker.models.source import expand_path

# The kinds of companion that can be downloaded with a model: its projector and draft heads.
SIDECARS = ("mmproj", "mtp", "dflash", "eagle3", "dspark")
_FOLDER_VARIABLES = ("LLAMA_CACHE", "HF_HUB_CACHE", "HF_HOME")
_QUANT = re.compile(r"(\w+?)(?:-\d{5}-of-\d{5})?\.gguf$", re.ASCII)


@dataclass(frozen=True, slots=True)
class Download:
    """A GGUF model in a snapshot of a repository."""

    name: str
    repo: str
    snapshot: Path
    file: str  # The model's first part.
    files: tuple[str, ...]  # All GGUF files of the snapshot.
    companions: tuple[str, ...]  # Those of them that are not models.

    @property
    def path(self) -> Path:
        return self.snapshot / self.file

    @property
    def sidecars(self) -> tuple[str, ...]:
        """The kinds of sidecar that the model has."""
        return tuple(kind for kind in SIDECARS if self.sidecar(kind))

    def sidecar(self, kind: str) -> Path | None:
        file = choose_sidecar(self.companions, self.file, kind)
        return self.snapshot / file if file else None

    def is_ours(self, file: str) -> bool:
        return hub_cache.is_ours(self.snapshot.parent.parent, self.snapshot.name, file)


class ForeignDownloadError(ModelError):
    """A model is not deleted, because another program downloaded it."""


def downloads_folder() -> Path:
    """Return the download folder. llama-server and the hub's client lay theirs out alike."""
    from huggingface_hub import constants

    return expand_path(os.environ.get("LLAMA_CACHE") or constants.HF_HUB_CACHE)


def repo_cache_folder(repo: str) -> Path:
    return downloads_folder() / f"models--{repo.replace('/', '--')}"


def is_folder_configured() -> bool:
    """Whether the operator has named the folder. The default one belongs to other programs too."""
    return any(map(os.environ.get, _FOLDER_VARIABLES))


def download_name(repo: str, file: str) -> str:
    """Return the name under which a repository's file is listed: `owner/name:QUANT`."""
    quant = _QUANT.search(file)
    return f"{repo}:{quant[1].upper()}" if quant else repo


def files_to_fetch(
    spec: RepoSpec, files: Sequence[str], kinds: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Return the parts of a repository's model, and its sidecars of these kinds."""
    models = gguf_models(files)
    model = spec.file or choose_gguf(files, spec.quant)
    if model is None or model not in models:
        raise ModelError(f"it has {', '.join(models) or 'no GGUF model'}")
    companions = [file for file in first_parts(files) if file not in models]
    return part_names(model), _choose_sidecars(companions, model, kinds)


def list_downloads(folder: Path | None = None) -> list[Download]:
    """List the GGUF models that have all their parts, each from the latest snapshot that does."""
    latest: dict[str, Download] = {}
    for download in _list_all(folder or downloads_folder()):
        if all(part in download.files for part in part_names(download.file)):
            latest.setdefault(download.name, download)
    return sorted(latest.values(), key=lambda download: download.name)


def find_download(repo: str, file: str, cached: Sequence[Download]) -> Download | None:
    """Find the download that these values of -hf and --hf-file resolve to."""
    try:
        spec = parse_spec(repo, file)
    except ModelError:
        return None
    by_file = {each.file: each for each in cached if each.repo == spec.repo}
    chosen = spec.file or choose_gguf(list(by_file), spec.quant)
    return by_file.get(chosen) if chosen else None


def delete(name: str, sidecar: str = "") -> None:
    """Delete a model, or only one of its sidecars.

    Files that another model uses stay, and so do those that another program has downloaded.
    """
    downloads = _list_all(downloads_folder())
    unwanted = {
        each: _files_to_delete(each, sidecar, downloads) for each in downloads if each.name == name
    }
    ours = {each: list(filter(each.is_ours, files)) for each, files in unwanted.items()}
    if any(unwanted.values()) and not any(ours.values()):
        raise ForeignDownloadError(
            f"this server did not download {name}; `hf cache rm` deletes such files"
        )
    for download, files in ours.items():
        hub_cache.delete_files(repo_cache_folder(download.repo), download.snapshot.name, files)


def _files_to_delete(download: Download, sidecar: str, downloads: Sequence[Download]) -> set[str]:
    if sidecar:
        return set(_choose_sidecars(download.companions, download.file, [sidecar]))
    parts = set(part_names(download.file))
    if not download.is_ours(download.file):  # The model will stay, so its sidecars do.
        return parts
    sidecars = set(_choose_sidecars(download.companions, download.file, SIDECARS))
    for other in downloads:
        if other.snapshot == download.snapshot and other.name != download.name:
            sidecars -= set(_choose_sidecars(other.companions, other.file, SIDECARS))
    return parts | sidecars


def _choose_sidecars(companions: Sequence[str], model: str, kinds: Sequence[str]) -> list[str]:
    chosen = (choose_sidecar(companions, model, kind) for kind in kinds)
    return [file for file in chosen if file]


def _list_all(folder: Path) -> list[Download]:
    """List the models of every snapshot, the latest snapshot first."""
    found: list[tuple[float, Download]] = []
    for snapshot in folder.glob("models--*--*/snapshots/*"):
        with suppress(OSError):
            mtime = snapshot.stat().st_mtime
            found += [(mtime, download) for download in _list_snapshot(snapshot)]
    return [download for _, download in sorted(found, key=lambda pair: -pair[0])]


def _list_snapshot(snapshot: Path) -> list[Download]:
    repo = "/".join(snapshot.parts[-3].split("--", 2)[1:])
    paths = (path for path in snapshot.rglob("*.gguf") if path.is_file())
    names = (path.relative_to(snapshot).as_posix() for path in paths)
    files = tuple(sorted(filter(str.isprintable, names)))
    companions = tuple(file for file in first_parts(files) if companion_kind(snapshot / file))

    by_name: dict[str, Download] = {}
    for file in first_parts(files):
        if file not in companions:
            name = download_name(repo, file)
            if name in by_name:  # Another file's name ends in the same quant.
                name = f"{repo}:{file.removesuffix('.gguf')}"
            by_name[name] = Download(name, repo, snapshot, file, files, companions)
    return list(by_name.values())
