"""One shared tier: entries that several processes share, with an index and their bytes beside it.

The host tier is one store, and the disk tier another. A row is made before its bytes are written,
and shown to readers after. Bytes are never changed and a place is never used again, so a reader
needs no transaction: what is torn, or evicted before the reader gets there, is a miss.
"""

import fcntl
import os
import sqlite3
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from mmap import PAGESIZE
from pathlib import Path
from typing import Protocol

from worker.kv.names import Entry, checkpoint_of
from worker.kv.store_index import Row, StoreIndex

# What a store may raise. A damaged index may also hold values of the wrong type or size.
FAULTS = (OSError, sqlite3.Error, TypeError, ValueError, OverflowError, MemoryError)
_EMPTY_LOG_TRIES = 3  # each waits for the log's readers as long as for a transaction
_LATEST_CHECKPOINTS = 3  # that a turn takes over from the one before, beside the first


class Blobs(Protocol):
    """Where a store keeps its entries' bytes. Each kind of tier implements this.

    A *place* is a byte offset and a multiple of the page size. An unused page follows each entry.
    """

    def write(self, place: int, state: memoryview) -> None: ...

    def read(self, place: int, n_bytes: int) -> memoryview:
        """Return bytes that stay unchanged while the view lives. Raise OSError if some are gone."""

    def checksummed_part(self, state: memoryview) -> memoryview:
        """Return the part of a state that its checksum must cover."""

    def free(self, place: int, n_bytes: int) -> None:
        """Free an entry's bytes, which may be gone already."""

    def overhead(self, log_bytes: int) -> int:
        """Return the index's bytes that count against the capacity, with a log at least so long."""


class Store:
    """Adds, reads and evicts entries. Any thread may use it, and its methods raise FAULTS."""

    def __init__(self, index_uri: str, blobs: Blobs, capacity: int) -> None:
        self.index = StoreIndex(index_uri, capacity)
        self.capacity = capacity
        self._blobs = blobs

    @property
    def used(self) -> int:
        """The bytes that count against the capacity."""
        return self.index.n_bytes() + self._blobs.overhead(0)

    def close(self) -> None:
        """Close the calling thread's connection to the index."""
        self.index.close()

    def read(self, row: Row) -> memoryview | None:
        """Return an entry's bytes, or None if they are gone or damaged."""
        try:
            state = self._blobs.read(row.place, row.n_bytes)
        except OSError:
            return None
        return state if self._checksum(row.entry, state) == row.checksum else None

    def put(
        self,
        entry: Entry,
        state: memoryview,
        label: str,
        seconds_saved: float,
        *,
        needs_parent: bool,
    ) -> None:
        """Store an entry, unless it is there already, does not fit, or lacks a needed parent."""
        with self.index.transaction():
            if needs_parent and entry.start and not self.index.get(entry.parent):
                return
            if known := self.index.get(entry.name):
                if known.checksum is not None:
                    # A checkpoint belongs to the latest state that can go back to it.
                    self.index.set_parent(known, entry.parent)
                    return
                self._remove(known)  # its writer was killed, or will find it gone
            if len(state) > self.capacity or not self._make_room(len(state), spared=entry.parent):
                return
            row = self.index.insert(entry, len(state), label, seconds_saved)
        is_stored = False
        try:
            self._blobs.write(row.place, state)
            is_stored = self._publish(row, self._checksum(entry, state))
        finally:
            if not is_stored:
                self._blobs.free(row.place, row.n_bytes)

    def set_aside(self, n_bytes: int) -> None:
        """Count bytes of this process's own memory against the capacity, while it lives."""
        with self.index.transaction():
            self.index.set_aside(os.getpid(), n_bytes)
            self._make_room(0)

    def trim(self) -> None:
        """Evict down to the capacity, which may be lower than when the entries were written."""
        was_over = self.used > self.capacity
        with self.index.transaction():
            self._make_room(0)
        if was_over:
            self.index.vacuum()  # or the index would keep its size, and crowd states out
            self.index.empty_log()

    def discard(self, row: Row) -> None:
        with self.index.transaction():
            self._remove(row)

    def erase(self, rows: Sequence[Row]) -> None:
        """Remove entries, and leave none of their tokens in the index or its log."""
        # Freeing a large tier takes longer than other processes wait for a transaction.
        for row in rows:
            self._blobs.free(row.place, row.n_bytes)
        with self.index.transaction():
            for row in rows:
                self._remove(row)
        for _ in range(_EMPTY_LOG_TRIES):
            if self.index.empty_log():
                return
        raise OSError("another process is reading its index, whose log still has the tokens")

    def _publish(self, row: Row, checksum: int) -> bool:
        """Show a written entry to readers. Return False if it was evicted meanwhile."""
        with self.index.transaction():
            if not self.index.set_checksum(row, checksum):
                return False
            if not row.entry.is_checkpoint:
                self._drop_earlier_turns(row.entry)
        return True

    def _make_room(self, n_bytes: int, spared: bytes = b"") -> bool:
        """Evict childless entries, the least worth first. Return whether so many bytes are free."""
        self.index.forget_dead_workers()
        # The log outgrows its limit by a transaction, and further while it is being read.
        overhead = self._blobs.overhead(3 * self.index.log_bytes)
        if overhead:  # each file is rounded up to whole pages too
            overhead += (self.index.n_entries() + 1) * PAGESIZE
        while self.index.n_bytes() + overhead + n_bytes > self.capacity:
            victim = self.index.lowest_leaf(spared)
            if not victim:
                return False
            self._remove(victim)
            overhead = max(overhead - PAGESIZE, 0)
        return True

    def _drop_earlier_turns(self, new: Entry) -> None:
        """Drop the ends of a conversation's earlier turns, and keep their useful checkpoints."""
        for row in self.index.nearest(new):
            old = row.entry
            is_earlier = new.n_prompt > old.n_prompt and old.is_earlier_turn_of(new.tokens)
            if old.name == new.name or not (is_earlier or new.tokens.startswith(old.tokens)):
                continue
            if self.index.is_continued(old):
                continue
            valid = [
                each
                for each in self.index.checkpoints(old)
                if checkpoint_of(new, each.entry.start).name == each.entry.name
            ]
            for each in valid[:1] + valid[-_LATEST_CHECKPOINTS:]:
                self.index.set_parent(each, new.name)
            self._remove_tree(row)

    def _remove_tree(self, root: Row) -> None:
        rows = [root]
        while rows:
            row = rows.pop()
            self._remove(row)
            rows += self.index.children(row.entry.name)

    def _remove(self, row: Row) -> None:
        self.index.delete(row)
        self._blobs.free(row.place, row.n_bytes)

    def _checksum(self, entry: Entry, state: memoryview) -> int:
        """Return a CRC that covers the name too, so one entry's bytes never pass for another's."""
        return zlib.crc32(self._blobs.checksummed_part(state), zlib.crc32(entry.name))


@contextmanager
def lock_folder(folder: Path, flags: int = 0) -> Iterator[None]:
    """Hold an exclusive lock on a store's folder. `flags` are added to flock's."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        yield
    finally:
        os.close(descriptor)
