"""SHA-256 digests of a model's files, which tie a stored KV cache to the model that computed it.

A digest covers every byte, where a header's fingerprint only samples the tensors. It takes seconds,
so it is computed once, and recorded in the cache folder under the file's inode, size and times.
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

from protocol.launch.spec import WorkerSpec
from worker.models.cache import models_folder
from worker.models.errors import reading

VERSION = 1  # Raise this when the hashing or the format of the records changes.

_CHUNK_BYTES = 2**24
_MAX_THREADS = 8
_DIGEST_CHARACTERS = 64


class Digests(NamedTuple):
    """The digests of the files that a worker's KV cache depends on."""

    weights: str
    adapters: tuple[str, ...]
    projector: str  # empty if there is none
    changed_at: float  # the latest Unix time at which any of them may have changed

    @property
    def combined(self) -> str:
        return _sha256(" ".join([self.weights, *self.adapters, self.projector]).encode())


def digests_of(spec: WorkerSpec) -> Digests:
    """Return the digests of a worker's weights, LoRA adapters and projector."""
    weights = spec.parts(spec.path)
    adapters = [spec.parts(adapter.path) for adapter in spec.settings.all_adapters]
    projector = spec.parts(spec.projector_path) if spec.projector_path else []
    with reading(spec.path):
        all_parts = [part for parts in (weights, *adapters, projector) for part in parts]
        return Digests(
            weights=digest_of(weights),
            adapters=tuple(map(digest_of, adapters)),
            projector=digest_of(projector) if projector else "",
            changed_at=max(Path(part).stat().st_ctime for part in all_parts),
        )


def digest_of(parts: Sequence[str]) -> str:
    """Return the digest of a file, which may be split into several parts. Raises OSError."""
    return _sha256("".join(_cached_digest(Path(part)) for part in parts).encode())


def _cached_digest(path: Path) -> str:
    identity = _identity(path)
    record = models_folder() / f"digests-{VERSION}" / identity
    if digest := _read_record(record):
        return digest

    from filelock import FileLock

    with ExitStack() as locked:
        with suppress(OSError):  # With a read-only cache, every start hashes the file.
            record.parent.mkdir(parents=True, exist_ok=True)
            locked.enter_context(FileLock(record.with_suffix(".lock")))
        if digest := _read_record(record):  # The lock's last holder may have written it.
            return digest
        digest = _hash_file(path)
        if _identity(path) == identity:
            with suppress(OSError):
                record.write_text(digest)
    return digest


def _identity(path: Path) -> str:
    """Return a key that changes with the file's contents. No program can set st_ctime back."""
    status = path.stat()
    fields = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return "-".join(map(str, fields))


def _read_record(record: Path) -> str | None:
    try:
        digest = record.read_text()
    except (OSError, UnicodeError):
        return None
    return digest if len(digest) == _DIGEST_CHARACTERS else None


def _hash_file(path: Path) -> str:
    """Hash the file's chunks on several threads, and then hash their hashes."""
    n_threads = min(len(os.sched_getaffinity(0)), _MAX_THREADS)
    with path.open("rb") as file, ThreadPoolExecutor(n_threads) as threads:
        size = os.fstat(file.fileno()).st_size
        hash_chunk = partial(_hash_chunk, file.fileno(), size)
        hashes = threads.map(hash_chunk, range(0, size, _CHUNK_BYTES))
        return _sha256("".join(hashes).encode())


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
