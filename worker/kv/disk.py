"""The disk tier: a store under --cache-dir, which any number of servers may share.

    kv-1/index      SQLite, with the tables in store.py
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
from worker.buffers import recycled
from worker.kv.store import FAULTS, Store, is_busy, locked

log = logging.getLogger("slotpool")

VERSION = 1
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


class Files:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def write(self, place: int, state: memoryview) -> None:
        with open(self.path(place), "wb", opener=_privately) as file:
            file.write(state)

    def read(self, place: int, n_bytes: int) -> memoryview:
        with self.path(place).open("rb") as file:
            if file.readinto(state := recycled(n_bytes)) < n_bytes:
                raise OSError(f"{file.name} is cut short")
        return state

    def checked(self, state: memoryview) -> memoryview:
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
    folder, query = Path(tier.folder), ""
    if not tier.writable:  # SQLite cannot make a log there, and must be told to need none
        query = "?mode=ro" if (folder / "index-wal").exists() else "?immutable=1"
    return Store((folder / "index").as_uri() + query, Files(folder), tier.capacity)


def disk_tier(cache_dir: Path, capacity: int) -> DiskTier:
    """Make its folder, or tidy the one that is there. One that cannot be written is still read."""
    tier = DiskTier(str(folder := cache_dir.absolute() / f"kv-{VERSION}"), capacity)
    try:
        cache_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        folder.chmod(0o700)
        with locked(folder):  # servers that start together take turns
            _mend(tier)
    except FAULTS as error:
        if not is_busy(error):  # or else it is in use, and only goes untidied
            log.warning("%s", cannot_write(f"--cache-dir {cache_dir}", error))
            return DiskTier(tier.folder, capacity, writable=False)
    return tier


def cannot_write(place: str, error: Exception) -> str:
    reason = getattr(error, "strerror", None) or error
    return f"cannot write to {place}: {reason}. Nothing more is stored there"


def _mend(tier: DiskTier) -> None:
    try:
        _prepare(tier)
    except (sqlite3.DatabaseError, TypeError, ValueError) as error:
        if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF not in _DAMAGE:
            raise
        log.warning("the index in %s is damaged (%s); starting it again", tier.folder, error)
        for path in Path(tier.folder).glob("index*"):
            path.unlink()
        _prepare(tier)


def _prepare(tier: DiskTier) -> None:
    folder = Path(tier.folder)
    if not (index := folder / "index").exists():
        index.touch(0o600)  # SQLite gives its other files the same mode
    with closing(disk_store(tier)) as store:
        store.create()
        store.check_integrity()
        # A row is made before its file, so another server's latest file is no stray.
        files = {*folder.glob("[0-9a-f]" * 16)}
        for stray in files - {*map(Files(folder).path, store.places())}:
            stray.unlink(missing_ok=True)
        store.trim()


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def _privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
