"""The disk tier: a store under --cache-dir, which any number of servers may share.

    kv-1/index      SQLite, with the tables in store_index.py
    kv-1/<place>    one state as llama.cpp saved it; the name is 16 hexadecimal digits

The number is the format's version, so releases with different formats keep out of each other's way.
Nothing is synced: what a power cut tears fails its checksum.
"""

import logging
import os
import sqlite3
from contextlib import closing
from pathlib import Path

from protocol.launch.spec import DiskTier
from worker.buffers import take_buffer
from worker.kv.store import FAULTS, Store, lock_folder
from worker.kv.store_index import is_busy

log = logging.getLogger("slotpool")

VERSION = 1
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


class Files:
    """The disk tier's `Blobs`: a file for each entry, named after its place."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def write(self, place: int, state: memoryview) -> None:
        with open(self.path(place), "wb", opener=_open_private) as file:
            file.write(state)

    def read(self, place: int, n_bytes: int) -> memoryview:
        with self.path(place).open("rb") as file:
            state = take_buffer(n_bytes)
            if file.readinto(state) < n_bytes:
                raise OSError(f"{file.name} is cut short")
        return state

    def checksummed_part(self, state: memoryview) -> memoryview:
        return state

    def free(self, place: int, n_bytes: int) -> None:
        self.path(place).unlink(missing_ok=True)

    def overhead(self, log_bytes: int) -> int:
        folder = self._folder
        n_bytes = _size(folder) + _size(folder / "index") + _size(folder / "index-shm")
        return n_bytes + max(_size(folder / "index-wal"), log_bytes)

    def path(self, place: int) -> Path:
        return self._folder / f"{place:016x}"


def disk_store(tier: DiskTier) -> Store:
    """Open a disk tier that `disk_tier` has prepared."""
    folder = Path(tier.folder)
    query = ""
    if not tier.writable:  # SQLite cannot make a log there, and must be told to need none
        query = "?mode=ro" if (folder / "index-wal").exists() else "?immutable=1"
    return Store((folder / "index").as_uri() + query, Files(folder), tier.capacity)


def disk_tier(cache_dir: Path, capacity: int) -> DiskTier:
    """Create the tier's folder, or tidy the one that is there. The launcher calls this.

    A folder that cannot be written is still read.
    """
    folder = cache_dir.absolute() / f"kv-{VERSION}"
    tier = DiskTier(str(folder), capacity)
    try:
        cache_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        folder.chmod(0o700)
        with lock_folder(folder):  # servers that start together take turns
            _prepare_or_reset(tier)
    except FAULTS as error:
        if not is_busy(error):  # a busy index is in use, and only goes untidied
            log.warning("%s", warning_for_write_error(f"--cache-dir {cache_dir}", error))
            return DiskTier(tier.folder, capacity, writable=False)
    return tier


def warning_for_write_error(place: str, error: Exception) -> str:
    reason = getattr(error, "strerror", None) or error
    return f"cannot write to {place}: {reason}. Nothing more is stored there"


def _prepare_or_reset(tier: DiskTier) -> None:
    """Prepare the tier, and start it empty if its index is damaged."""
    try:
        _prepare(tier)
    except (sqlite3.DatabaseError, TypeError, ValueError) as error:
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT)
        if code & 0xFF not in _DAMAGE:  # the low byte is SQLite's primary code
            raise
        log.warning("the index in %s is damaged (%s); starting it again", tier.folder, error)
        for path in Path(tier.folder).glob("index*"):
            path.unlink()
        _prepare(tier)


def _prepare(tier: DiskTier) -> None:
    """Create and check the index, delete the files that it lacks, and keep to the capacity."""
    folder = Path(tier.folder)
    index = folder / "index"
    if not index.exists():
        index.touch(0o600)  # SQLite gives its other files the same mode
    with closing(disk_store(tier)) as store:
        store.index.create()
        store.index.check_integrity()
        # A row is made before its file, so another server's latest file is no stray.
        files = set(folder.glob("[0-9a-f]" * 16))
        indexed = set(map(Files(folder).path, store.index.places()))
        for stray in files - indexed:
            stray.unlink(missing_ok=True)
        store.trim()


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
