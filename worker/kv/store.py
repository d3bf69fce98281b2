"""Saved states that several processes share: an index in SQLite, and their bytes beside it.

The host tier is one store, and the disk tier another. A row is made before its bytes are written,
and shown to readers after. Bytes are never changed and a place is never used again, so a reader
needs no transaction: what is torn, or evicted before it gets there, is a miss.
"""

import fcntl
import math
import os
import sqlite3
import threading
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from mmap import PAGESIZE
from pathlib import Path
from typing import NamedTuple, Protocol

from worker.kv.names import Entry, checkpoint_of, name_of

# A damaged index may also hold values of the wrong type or size.
FAULTS = (OSError, sqlite3.Error, TypeError, ValueError, OverflowError, MemoryError)
_HALF_LIFE = 120  # seconds of disuse, which halve what an entry is worth
_PATIENCE = 5  # seconds, with another process's transaction
_SCRUB_TRIES = 3  # each waits so long for the readers of the log
_LOG_SHARE = 64  # the index's log is kept to about one such part of the capacity,
_SHORTEST_LOG, _LONGEST_LOG = 2**16, 2**22  # within these bytes
_INDEX_PAGE = 4096
_NEIGHBOURS = 3  # on each side of a prompt, in sorted order
_LATEST_CHECKPOINTS = 3  # that a turn takes over from the one before, beside the first
_SCHEMA = """
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS entries (
    name BLOB NOT NULL UNIQUE, parent BLOB, start INT, n_prompt INT, model TEXT,
    place INT, n_bytes INT, checksum INT, worth REAL, rank REAL, n_children INT, tokens BLOB
);
CREATE INDEX IF NOT EXISTS children ON entries (parent, tokens);
CREATE INDEX IF NOT EXISTS leaves ON entries (rank) WHERE n_children = 0;
CREATE TABLE IF NOT EXISTS totals AS SELECT 0 AS n_bytes, 0 AS next_place;
CREATE TABLE IF NOT EXISTS set_aside (worker INTEGER PRIMARY KEY, n_bytes INT);
CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON entries BEGIN
    UPDATE totals SET n_bytes = n_bytes + new.n_bytes;
    UPDATE entries SET n_children = n_children + 1 WHERE name = new.parent;
END;
CREATE TRIGGER IF NOT EXISTS removed AFTER DELETE ON entries BEGIN
    UPDATE totals SET n_bytes = n_bytes - old.n_bytes;
    UPDATE entries SET n_children = n_children - 1 WHERE name = old.parent;
END;
CREATE TRIGGER IF NOT EXISTS adopted AFTER UPDATE OF parent ON entries BEGIN
    UPDATE entries SET n_children = n_children - 1 WHERE name = old.parent;
    UPDATE entries SET n_children = n_children + 1 WHERE name = new.parent;
END;
COMMIT;
"""
_IS_SOUND = """
SELECT (SELECT * FROM pragma_integrity_check) = 'ok'
    AND n_bytes = (SELECT total(n_bytes) FROM entries)
    AND NOT EXISTS (
        SELECT * FROM entries AS own WHERE (
            typeof(place) = 'integer' AND place BETWEEN 0 AND next_place - n_bytes
            AND n_children = (SELECT count() FROM entries WHERE parent = own.name)
        ) IS NOT TRUE
    )
FROM totals
"""


class Blobs(Protocol):
    """Bytes by their place, which is a multiple of the page size. An unused page follows each."""

    def write(self, place: int, state: memoryview) -> None: ...

    def read(self, place: int, n_bytes: int) -> memoryview:
        """They stay as they are while the view lives. Raises OSError if some are gone."""

    def checked(self, state: memoryview) -> memoryview:
        """The part of it that a checksum must cover."""

    def free(self, place: int, n_bytes: int) -> None: ...

    def overhead(self, log_bytes: int) -> int:
        """The bytes of the index that count against the capacity, with a log at least so long."""


class Row(NamedTuple):
    entry: Entry
    place: int
    n_bytes: int
    checksum: int | None  # once all its bytes are written
    label: str = ""  # of the model that made it; see labels.py


@contextmanager
def locked(folder: Path, flags: int = 0) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        yield
    finally:
        os.close(descriptor)


def is_busy(error: Exception) -> bool:
    """Whether it says only that another process was in the way."""
    return getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY")


class Store:
    """Any thread may use it. Its methods raise FAULTS."""

    def __init__(self, index_uri: str, blobs: Blobs, capacity: int) -> None:
        self._uri, self._blobs, self.capacity = index_uri, blobs, capacity
        self._local = threading.local()
        self._log_bytes = min(max(capacity // _LOG_SHARE, _SHORTEST_LOG), _LONGEST_LOG)

    @property
    def used(self) -> int:
        return self._state_bytes + self._blobs.overhead(0)

    def create(self) -> None:
        self._index.execute("PRAGMA journal_mode = WAL")
        self._index.executescript(_SCHEMA)

    def check_integrity(self) -> None:
        """It reads the whole index."""
        layout = "SELECT name, sql FROM sqlite_schema"
        with closing(sqlite3.connect(":memory:")) as new:
            new.executescript(_SCHEMA)
            if {*self._index.execute(layout)} != {*new.execute(layout)}:
                raise ValueError("it has other tables")
        if self._index.execute(_IS_SOUND).fetchall() != [(1,)]:
            raise ValueError("its tables disagree")

    def close(self) -> None:
        """This thread's connection."""
        if index := vars(self._local).pop("index", None):
            index.close()

    def places(self) -> set[int]:
        return {place for [place] in self._index.execute("SELECT place FROM entries")}

    def find(self, entries: Sequence[Entry]) -> list[Row]:
        """Those that it has."""
        wanted = {entry.name: entry for entry in entries}
        rows = self._index.execute(
            "SELECT name, model, place, n_bytes, checksum FROM entries"
            f" WHERE name IN ({','.join('?' * len(wanted))}) AND checksum NOTNULL",
            [*wanted],
        )
        return [
            Row(wanted[name], int(place), int(n_bytes), int(checksum), str(label))
            for name, label, place, n_bytes, checksum in rows
        ]

    def labels(self) -> list[str]:
        return [str(label) for [label] in self._index.execute("SELECT DISTINCT model FROM entries")]

    def labelled(self, label: str) -> list[Row]:
        """Each comes after its parent."""
        return self._rows("model = ? ORDER BY start", label)

    def children(self, parent: bytes, beginning: bytes = b"") -> list[Row]:
        """Those whose tokens begin with these."""
        if not beginning:
            return self._rows("parent = ?", parent)
        condition = "parent = ? AND substr(tokens, 1, ?) = ?"
        return self._rows(condition, parent, len(beginning), beginning)

    def with_tokens(self, tokens: bytes) -> list[Row]:
        return self._rows("tokens = ?", tokens)

    def nearest(self, entry: Entry) -> list[Row]:
        """Those with its parent whose tokens are most like its own."""
        rows = [
            row
            for side in (">= ? ORDER BY tokens", "< ? ORDER BY tokens DESC")
            for row in self._rows(
                f"parent = ? AND checksum NOTNULL AND tokens {side} LIMIT {_NEIGHBOURS}",
                *(entry.parent, entry.tokens),
            )
        ]
        return [
            row._replace(entry=row.entry._replace(start=entry.start))
            for row in rows
            if row.entry.name == name_of(entry.parent, row.entry.tokens)
        ]

    def checkpoints(self, state: Entry) -> list[Row]:
        return self._rows(
            "parent = ? AND tokens = x'' AND checksum NOTNULL ORDER BY start", state.name
        )

    def checkpoint_positions(self, blocks: Sequence[Entry]) -> list[int]:
        """Of the checkpoints in these blocks, and in other blocks with the same parents."""
        rows = self._index.execute(
            "SELECT DISTINCT own.start FROM entries AS block"
            " CROSS JOIN entries AS own ON own.parent = block.name AND own.tokens = x''"
            f" WHERE block.parent IN ({','.join('?' * len(blocks))})",
            [block.parent for block in blocks],
        )
        return [int(position) for [position] in rows]

    def read(self, row: Row) -> memoryview | None:
        """None if it is gone or damaged."""
        try:
            state = self._blobs.read(row.place, row.n_bytes)
        except OSError:
            return None
        return state if self._checksum(row.entry, state) == row.checksum else None

    def put(
        self, entry: Entry, state: memoryview, label: str, seconds: float, *, rooted: bool
    ) -> None:
        """`seconds` is the time that it saves. If `rooted`, it is of no use without its parent."""
        with self._transaction():
            if rooted and entry.start and not self._rows("name = ?", entry.parent):
                return
            for known in self._rows("name = ?", entry.name):
                if known.checksum is not None:
                    self._adopt(known, entry.parent)
                    return
                self._remove(known)  # its writer was killed, or will find it gone
            if len(state) > self.capacity or not self._evict(len(state), spared=entry.parent):
                return
            row = self._insert(entry, len(state), label, math.log2(seconds / len(state)))
        shown = False
        try:
            self._blobs.write(row.place, state)
            checksum = self._checksum(entry, state)
            with self._transaction() as index:
                show = "UPDATE entries SET checksum = ? WHERE name = ? AND place = ?"
                if found := index.execute(show, (checksum, entry.name, row.place)).rowcount > 0:
                    self._supersede(entry)
            shown = found
        finally:
            if not shown:
                self._blobs.free(row.place, row.n_bytes)

    def renew(self, entry: Entry) -> None:
        """It has been used. Its ancestors stay for as long as it does."""
        self._index.execute(
            "UPDATE entries SET rank = worth + ?1 WHERE name = ?2 OR parent = ?2 AND tokens = x''",
            (time.time() / _HALF_LIFE, entry.name),
        )

    def set_aside(self, n_bytes: int) -> None:
        """So much of the capacity is taken in this process's own memory, while it lives."""
        with self._transaction() as index:
            index.execute("REPLACE INTO set_aside VALUES (?, ?)", (os.getpid(), n_bytes))
            self._evict(0)

    def trim(self) -> None:
        """To a capacity that is lower than it was."""
        is_over = self.used > self.capacity
        with self._transaction():
            self._evict(0)
        if is_over:
            self._index.execute("VACUUM")  # or the index would keep its size, and crowd states out
            self._index.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def unused_ranges(self) -> list[range]:
        """Return the ranges of places that have been given out, and that no entry has now."""
        with self._transaction() as index:
            extents = index.execute("SELECT place, n_bytes FROM entries ORDER BY place").fetchall()
            [next_place] = index.execute("SELECT next_place FROM totals").fetchone()
        ranges, start = [], 0
        for place, n_bytes in [*extents, (next_place, 0)]:
            ranges.append(range(start, place))
            start = place + math.ceil(n_bytes / PAGESIZE) * PAGESIZE
        return ranges

    def relabel(self, rows: Sequence[Row], label: str) -> None:
        """Give them another label, unless another process has already done so."""
        changes = [(label, row.entry.name, row.label) for row in rows]
        with self._transaction() as index:
            index.executemany("UPDATE entries SET model = ? WHERE name = ? AND model = ?", changes)

    def discard(self, row: Row) -> None:
        with self._transaction():
            self._remove(row)

    def erase(self, rows: Sequence[Row]) -> None:
        """Remove them, and leave none of their tokens in the index or its log."""
        # Freeing a large tier takes longer than other processes wait for a transaction.
        for row in rows:
            self._blobs.free(row.place, row.n_bytes)
        with self._transaction():
            for row in rows:
                self._remove(row)
        for _ in range(_SCRUB_TRIES):
            [(is_blocked, _, _)] = self._index.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            if not is_blocked:
                return
        raise OSError("another process is reading its index, whose log still has the tokens")

    @property
    def _state_bytes(self) -> int:
        sums = "SELECT n_bytes + (SELECT total(n_bytes) FROM set_aside) FROM totals"
        return int(self._index.execute(sums).fetchone()[0])

    @property
    def _index(self) -> sqlite3.Connection:
        if not hasattr(self._local, "index"):
            index = sqlite3.connect(self._uri, _PATIENCE, isolation_level=None, uri=True)
            index.executescript("PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON")
            index.execute(f"PRAGMA wal_autocheckpoint = {self._log_bytes // _INDEX_PAGE}")
            index.execute(f"PRAGMA journal_size_limit = {self._log_bytes}")
            self._local.index = index
        connection: sqlite3.Connection = self._local.index
        return connection

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._index as index:
            index.execute("BEGIN IMMEDIATE")
            yield index

    def _rows(self, condition: str, *values: object) -> list[Row]:
        columns = "name, parent, start, tokens, n_prompt, place, n_bytes, checksum, model"
        rows = self._index.execute(f"SELECT {columns} FROM entries WHERE {condition}", values)
        return [Row(Entry(*row[:5]), int(row[5]), int(row[6]), row[7], str(row[8])) for row in rows]

    def _insert(self, entry: Entry, n_bytes: int, label: str, worth: float) -> Row:
        [place] = self._index.execute("SELECT next_place FROM totals").fetchone()
        n_pages = math.ceil(n_bytes / PAGESIZE) + 1
        self._index.execute("UPDATE totals SET next_place = next_place + ?", (n_pages * PAGESIZE,))
        self._index.execute(
            "INSERT INTO entries VALUES (?1, ?, ?, ?, ?, ?, ?, NULL, ?, ?,"
            " (SELECT count() FROM entries WHERE parent = ?1), ?)",
            (
                *(entry.name, entry.parent, entry.start, entry.n_prompt, label, place, n_bytes),
                *(worth, worth + time.time() / _HALF_LIFE, entry.tokens),
            ),
        )
        return Row(entry, place, n_bytes, None)

    def _evict(self, n_bytes: int, spared: bytes = b"") -> bool:
        """Make room. Of the entries that nothing goes on from, the one worth least goes first."""
        for [pid] in self._index.execute("SELECT worker FROM set_aside").fetchall():
            if not Path(f"/proc/{pid}").exists():
                self._index.execute("DELETE FROM set_aside WHERE worker = ?", (pid,))
        # The log outgrows its limit by a transaction, and further while it is being read.
        overhead = self._blobs.overhead(3 * self._log_bytes)
        if overhead:  # each file is rounded up to whole pages too
            [n_entries] = self._index.execute("SELECT count() FROM entries").fetchone()
            overhead += (n_entries + 1) * PAGESIZE
        while self._state_bytes + overhead + n_bytes > self.capacity:
            least = self._rows("n_children = 0 AND name != ? ORDER BY rank LIMIT 1", spared)
            if not least:
                return False
            self._remove(least[0])
            overhead = max(overhead - PAGESIZE, 0)
        return True

    def _supersede(self, entry: Entry) -> None:
        """Drop the ends of its conversation's earlier turns, but for their useful checkpoints."""
        for row in self.nearest(entry) if entry.tokens else ():
            old, checkpoints = row.entry, self.checkpoints(row.entry)
            later = entry.n_prompt > old.n_prompt and old.is_earlier_turn_of(entry.tokens)
            if old.name == entry.name or not (later or entry.tokens.startswith(old.tokens)):
                continue
            if self._is_continued(old):
                continue
            valid = [
                each
                for each in checkpoints
                if checkpoint_of(entry, each.entry.start).name == each.entry.name
            ]
            for each in valid[:1] + valid[-_LATEST_CHECKPOINTS:]:
                self._adopt(each, entry.name)
            self._remove_tree(row)

    def _is_continued(self, entry: Entry) -> bool:
        return bool(self._rows("parent = ? AND tokens != x'' LIMIT 1", entry.name))

    def _adopt(self, row: Row, parent: bytes) -> None:
        """A checkpoint belongs to the latest state that can go back to it."""
        self._index.execute(
            "UPDATE entries SET parent = ?, rank = worth + ? WHERE name = ?",
            (parent, time.time() / _HALF_LIFE, row.entry.name),
        )

    def _remove_tree(self, root: Row) -> None:
        rows = [root]
        while rows:
            self._remove(row := rows.pop())
            rows += self._rows("parent = ?", row.entry.name)

    def _remove(self, row: Row) -> None:
        self._index.execute(
            "DELETE FROM entries WHERE name = ? AND place = ?", (row.entry.name, row.place)
        )
        self._blobs.free(row.place, row.n_bytes)

    def _checksum(self, entry: Entry, state: memoryview) -> int:
        """It covers the name, so that one entry's bytes never pass for another's."""
        return zlib.crc32(self._blobs.checked(state), zlib.crc32(entry.name))
