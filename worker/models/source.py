"""One interface to a model's files, whether they are in a local folder or on the hub."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from worker.models.errors import reading

SAMPLES = 64
SAMPLE_BYTES = 4096


class Source(Protocol):
    """A local folder or a hub repository that holds a model's files."""

    @property
    def name(self) -> str:
        """The folder's path or the repository's name."""

    @property
    def revision(self) -> str:
        """A string that changes whenever the files do."""

    @property
    def files(self) -> Sequence[str]:
        """The files' relative paths, with forward slashes."""

    def fetch(self, file: str) -> Path:
        """Return the local path of one of `files`, after downloading it if need be."""


@dataclass(frozen=True)
class Folder:
    """A `Source` on the local disk."""

    path: Path
    name: str
    revision: str
    files: Sequence[str]

    @property
    def is_local(self) -> bool:
        """Whether it is the user's own folder, and not a snapshot of a repository."""
        return self.name == str(self.path)

    def fetch(self, file: str) -> Path:
        return self.path / file


def has_safetensors(source: Source) -> bool:
    return any(file.endswith(".safetensors") for file in source.files)


def expand_path(text: str) -> Path:
    """Expand `~` and make a path absolute. Links stay, as a split file's parts lie beside them."""
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111 (pathlib raises on ~nobody)


def open_folder(path: Path) -> Folder:
    """List a local checkpoint. Its revision is a digest, cheap enough to take at every start."""
    with reading(path):
        entries = [*path.iterdir(), *path.glob("[!.]*/*")]
        files = sorted(entry.relative_to(path).as_posix() for entry in entries if entry.is_file())
    digest = hashlib.sha256()
    for file in files:
        with reading(path / file):
            if file.endswith((".json", ".jinja")):
                digest.update(os.fsencode(file) + (path / file).read_bytes())
            elif file.endswith(".safetensors"):
                digest.update(os.fsencode(file) + _sample_file(path / file))
    return Folder(path, str(path), digest.hexdigest(), files)


def _sample_file(path: Path) -> bytes:
    # The mtime catches an edit between samples. Samples are for container images that zero it.
    status = path.stat()
    stride = max(status.st_size // SAMPLES, SAMPLE_BYTES)
    with path.open("rb") as file:
        starts = range(0, status.st_size, stride)
        samples = [os.pread(file.fileno(), SAMPLE_BYTES, start) for start in starts]
    return f"{status.st_size} {status.st_mtime_ns}".encode() + b"".join(samples)
