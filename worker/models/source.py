"""A model's files, wherever they are: in a local folder or in a hub repository."""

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
    @property
    def name(self) -> str:
        """What the user calls it."""

    @property
    def revision(self) -> str:
        """Changes whenever the files do."""

    @property
    def files(self) -> Sequence[str]:
        """Relative paths, with forward slashes."""

    def fetch(self, file: str) -> Path:
        """Where one of `files` lies, after downloading it if need be."""


@dataclass(frozen=True)
class Folder:
    path: Path
    name: str
    revision: str
    files: Sequence[str]

    def fetch(self, file: str) -> Path:
        return self.path / file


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
                digest.update(os.fsencode(file) + _sample(path / file))
    return Folder(path, str(path), digest.hexdigest(), files)


def _sample(path: Path) -> bytes:
    # The time catches an edit between samples; the samples catch an image that zeroes all times.
    status = path.stat()
    stride = max(status.st_size // SAMPLES, SAMPLE_BYTES)
    with path.open("rb") as file:
        starts = range(0, status.st_size, stride)
        samples = [os.pread(file.fileno(), SAMPLE_BYTES, start) for start in starts]
    return f"{status.st_size} {status.st_mtime_ns}".encode() + b"".join(samples)
