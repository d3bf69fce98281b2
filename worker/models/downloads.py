"""The folder of downloads, as a list of models. Nothing outside it is ever deleted."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from worker.models.errors import ModelError, reason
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
    repo: str
    snapshot: Path
    file: str  # its first part
    files: tuple[str, ...]  # all that the snapshot holds

    @property
    def name(self) -> str:
        return name_of(self.repo, self.file)

    @property
    def sidecars(self) -> tuple[str, ...]:
        return tuple(kind for kind in SIDECARS if sidecar_of(self.files, self.file, kind))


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
    own = (f for f in files if f.endswith(".gguf") and f"{kind}-" in PurePosixPath(f).name)
    return next(own, None)


def files_to_fetch(
    spec: RepoSpec, files: Sequence[str], kinds: Sequence[str]
) -> tuple[list[str], list[str]]:
    """The parts of a repository's model, and its sidecars of these kinds."""
    models = gguf_models(files)
    if (model := spec.file or choose_gguf(files, spec.quant)) not in models or not model:
        raise ModelError(f"it has {', '.join(models) or 'no GGUF model'}")
    sidecars = (sidecar_of(files, model, kind) for kind in kinds)
    return part_names(model), [file for file in sidecars if file]


def listed() -> list[Download]:
    """The whole GGUF models, each from the latest snapshot that has it."""
    latest: dict[str, Download] = {}
    for download in _all():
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
    """A model, or only one of its sidecars. Files that another model uses stay."""
    repo, everything = parse_spec(name).repo, _all()
    for download in (each for each in everything if each.name == name):
        kinds = [sidecar] if sidecar else SIDECARS
        doomed = {sidecar_of(download.files, download.file, kind) for kind in kinds}
        if not sidecar:
            others = (d for d in everything if d.snapshot == download.snapshot and d.name != name)
            doomed -= {sidecar_of(d.files, d.file, kind) for d in others for kind in kinds}
            doomed |= {*part_names(download.file)}
        _remove(_folder_of(repo), [download.snapshot / file for file in doomed if file])


def delete_unfinished(repo: str) -> None:
    _remove(folder := _folder_of(repo), folder.glob("blobs/*.incomplete"))


def _remove(folder: Path, paths: Iterable[Path]) -> None:
    """Each path, and the blob that it links to unless another links to that too."""
    inside = downloads_folder().resolve()
    try:
        for path in paths:
            if not path.parent.resolve().is_relative_to(inside):
                raise ModelError(f"{path} lies outside {inside}, behind a link, and is not deleted")
            blob = path.resolve()
            path.unlink(missing_ok=True)
            used = {each.resolve() for each in folder.glob("snapshots/**/*")}
            if blob.parent == inside / folder.name / "blobs" and blob not in used:
                blob.unlink(missing_ok=True)
    except OSError as error:
        raise ModelError(f"cannot delete from {folder}: {reason(error)}") from None


def _folder_of(repo: str) -> Path:
    return downloads_folder() / f"models--{repo.replace('/', '--')}"


def _all() -> list[Download]:
    found: list[tuple[float, Download]] = []
    for snapshot in downloads_folder().glob("models--*--*/snapshots/*"):
        repo = "/".join(snapshot.parts[-3].split("--", 2)[1:])
        with suppress(OSError):
            paths = (path for path in snapshot.rglob("*.gguf") if path.is_file())
            names = (path.relative_to(snapshot).as_posix() for path in paths)
            files, made = tuple(sorted(filter(str.isprintable, names))), snapshot.stat().st_mtime
            found += [(made, Download(repo, snapshot, file, files)) for file in gguf_models(files)]
    return [download for _, download in sorted(found, key=lambda pair: -pair[0])]
