"""Digests of every byte of a model's files. They tell whose cached states are whose.

A header's fingerprint only samples the tensors. A digest takes seconds, so each is computed once,
and is remembered in the cache folder under the file's inode, size and times.
"""

import errno
import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from protocol.launch.spec import Spec
from worker.models.cache import models_folder
from worker.models.errors import reading

VERSION = 1  # of the way in which a file is hashed, and of the notes

_CHUNK_BYTES = 2**24
_MOST_THREADS = 8
_DIGEST_CHARACTERS = 64


class Digests(NamedTuple):
    """The files that a worker's states depend on."""

    weights: str
    adapters: tuple[str, ...]
    projector: str  # empty if there is none
    changed_at: float  # the latest Unix time at which any of them may have changed

    @property
    def combined(self) -> str:
        return _sha256(" ".join([self.weights, *self.adapters, self.projector]).encode())


def digests_of(spec: Spec) -> Digests:
    weights = spec.parts(spec.path)
    adapters = [spec.parts(adapter.path) for adapter in spec.settings.all_adapters]
    projector = spec.parts(spec.projector_path) if spec.projector_path else []
    with reading(spec.path):
        everything = [part for parts in (weights, *adapters, projector) for part in parts]
        return Digests(
            weights=digest_of(weights),
            adapters=tuple(map(digest_of, adapters)),
            projector=digest_of(projector) if projector else "",
            changed_at=max(Path(part).stat().st_ctime for part in everything),
        )


def digest_of(parts: Sequence[str]) -> str:
    """Return the digest of a file, which may be split into several parts. Raises OSError."""
    return _sha256("".join(_remembered_digest(Path(part)) for part in parts).encode())


def _remembered_digest(path: Path) -> str:
    identity = _identity(path)
    note = models_folder() / f"digests-{VERSION}" / identity
    if digest := _read_note(note):
        return digest

    from filelock import FileLock

    with ExitStack() as locked:
        with suppress(OSError):  # with a read-only cache, each start hashes
            note.parent.mkdir(parents=True, exist_ok=True)
            locked.enter_context(FileLock(note.with_suffix(".lock")))
        if digest := _read_note(note):  # another worker had the lock
            return digest
        digest = _hash_file(path)
        if _identity(path) == identity:
            with suppress(OSError):
                note.write_text(digest)
    return digest


def _identity(path: Path) -> str:
    """Name the file's present contents. No program can set st_ctime back."""
    status = path.stat()
    facts = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return "-".join(map(str, facts))


def _read_note(note: Path) -> str | None:
    try:
        digest = note.read_text()
    except (OSError, UnicodeError):
        return None
    return digest if len(digest) == _DIGEST_CHARACTERS else None


def _hash_file(path: Path) -> str:
    """Hash its chunks on several threads, and then their hashes."""
    n_threads = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
    with path.open("rb") as file, ThreadPoolExecutor(n_threads) as threads:
        size = os.fstat(file.fileno()).st_size
        hash_chunk = partial(_hash_chunk, file.fileno(), size)
        return _sha256("".join(threads.map(hash_chunk, range(0, size, _CHUNK_BYTES))).encode())


def _hash_chunk(descriptor: int, size: int, start: int) -> str:
    if start + _CHUNK_BYTES <= size and _is_hole(descriptor, start):
        return _hash_of_zeros()
    return _sha256(os.pread(descriptor, _CHUNK_BYTES, start))


def _is_hole(descriptor: int, start: int) -> bool:
    """Whether a sparse file has no data in this chunk, so that it need not be read."""
    try:
        return os.lseek(descriptor, start, os.SEEK_DATA) >= start + _CHUNK_BYTES
    except OSError as error:
        return error.errno == errno.ENXIO


@cache
def _hash_of_zeros() -> str:
    return _sha256(bytes(_CHUNK_BYTES))


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
