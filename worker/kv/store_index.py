"""The SQLite index of a store. Its schema is part of the disk tier's format, to the byte.

entries     One row for each entry. `model` is its label, and `place` says where its bytes are.
            `checksum` is NULL until they are all written, and readers pass over such a row.
            `worth` is log2 of the seconds that a byte saves, and `rank` adds the time of last use.
totals      The bytes of all entries, and the next unused place.
set_aside   The bytes that each worker, by its pid, holds in its own memory.
"""

import math
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from mmap import PAGESIZE
from pathlib import Path
from typing import NamedTuple

from worker.kv.names import Entry, name_of

_HALF_LIFE = 120  # seconds of disuse, which halve what an entry is worth
_BUSY_SECONDS = 5  # of waiting for another process's transaction
_LOG_SHARE = 64  # the write-ahead log is kept to about the store's capacity over this
_MIN_LOG_BYTES = 2**16
_MAX_LOG_BYTES = 2**22
_SQLITE_PAGE = 4096
_NEIGHBOURS = 3  # that `nearest` returns from each side of a prompt, in sorted order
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
_IS_CONSISTENT = """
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


class Row(NamedTuple):
    """An entry as one store has it."""

    entry: Entry
    place: int  # of its bytes, in the store's `Blobs`
    n_bytes: int
    checksum: int | None  # None until all its bytes are written
    label: str = ""  # of the model that made it; see labels.py


def is_busy(error: Exception) -> bool:
    """Whether an error says only that another process was in the way."""
    return getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY")


class StoreIndex:
    """All queries of a store's index. Each thread gets a connection of its own."""

    def __init__(self, uri: str, capacity: int) -> None:
        self.log_bytes = min(max(capacity // _LOG_SHARE, _MIN_LOG_BYTES), _MAX_LOG_BYTES)
        self._uri = uri
        self._local = threading.local()

    def create(self) -> None:
        self._db.execute("PRAGMA journal_mode = WAL")
        self._db.executescript(_SCHEMA)

    def check_integrity(self) -> None:
        """Read the whole index, and raise if it is damaged."""
        layout = "SELECT name, sql FROM sqlite_schema"
        with closing(sqlite3.connect(":memory:")) as new:
            new.executescript(_SCHEMA)
            if set(self._db.execute(layout)) != set(new.execute(layout)):
                raise ValueError("it has other tables")
        if self._db.execute(_IS_CONSISTENT).fetchall() != [(1,)]:
            raise ValueError("its tables disagree")

    def close(self) -> None:
        """Close the calling thread's connection."""
        if db := vars(self._local).pop("db", None):
            db.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self._db as db:
            db.execute("BEGIN IMMEDIATE")
            yield

    def vacuum(self) -> None:
        self._db.execute("VACUUM")

    def empty_log(self) -> bool:
        """Empty the write-ahead log. Return False if its readers took too long."""
        [(is_blocked, _, _)] = self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        return not is_blocked

    def n_bytes(self) -> int:
        """Return the bytes of all entries, and of all that workers have set aside."""
        sums = "SELECT n_bytes + (SELECT total(n_bytes) FROM set_aside) FROM totals"
        return int(self._db.execute(sums).fetchone()[0])

    def n_entries(self) -> int:
        return int(self._db.execute("SELECT count() FROM entries").fetchone()[0])

    def places(self) -> set[int]:
        return {place for [place] in self._db.execute("SELECT place FROM entries")}

    def unused_ranges(self) -> list[range]:
        """Return the ranges of places that have been given out, and that no entry has."""
        with self.transaction():
            used = self._db.execute("SELECT place, n_bytes FROM entries ORDER BY place").fetchall()
            [next_place] = self._db.execute("SELECT next_place FROM totals").fetchone()
        ranges = []
        start = 0
        for place, n_bytes in [*used, (next_place, 0)]:
            ranges.append(range(start, place))
            start = place + math.ceil(n_bytes / PAGESIZE) * PAGESIZE
        return ranges

    def labels(self) -> list[str]:
        return [str(label) for [label] in self._db.execute("SELECT DISTINCT model FROM entries")]

    def find(self, entries: Sequence[Entry]) -> list[Row]:
        """Return the rows of those of these entries that can be read."""
        by_name = {entry.name: entry for entry in entries}
        rows = self._db.execute(
            "SELECT name, model, place, n_bytes, checksum FROM entries"
            f" WHERE name IN ({','.join('?' * len(by_name))}) AND checksum NOTNULL",
            list(by_name),
        )
        return [
            Row(by_name[name], int(place), int(n_bytes), int(checksum), str(label))
            for name, label, place, n_bytes, checksum in rows
        ]

    def get(self, name: bytes) -> Row | None:
        """Return an entry's row, even if its bytes are not written yet."""
        return next(iter(self._select("name = ?", name)), None)

    def with_label(self, label: str) -> list[Row]:
        """Return a label's rows, each after its parent."""
        return self._select("model = ? ORDER BY start", label)

    def with_tokens(self, tokens: bytes) -> list[Row]:
        return self._select("tokens = ?", tokens)

    def children(self, parent: bytes, beginning: bytes = b"") -> list[Row]:
        """Return an entry's children whose tokens have this beginning."""
        if not beginning:
            return self._select("parent = ?", parent)
        condition = "parent = ? AND substr(tokens, 1, ?) = ?"
        return self._select(condition, parent, len(beginning), beginning)

    def is_continued(self, entry: Entry) -> bool:
        """Whether an entry has a child that is not a checkpoint."""
        return bool(self._select("parent = ? AND tokens != x'' LIMIT 1", entry.name))

    def nearest(self, entry: Entry) -> list[Row]:
        """Return the readable rows with an entry's parent whose tokens are most like its own."""
        rows = []
        for side in (">= ? ORDER BY tokens", "< ? ORDER BY tokens DESC"):
            condition = f"parent = ? AND checksum NOTNULL AND tokens {side} LIMIT {_NEIGHBOURS}"
            rows += self._select(condition, entry.parent, entry.tokens)
        # The index may be damaged. So check a row's tokens against its name, and ignore its start.
        return [
            row._replace(entry=row.entry._replace(start=entry.start))
            for row in rows
            if row.entry.name == name_of(entry.parent, row.entry.tokens)
        ]

    def checkpoints(self, state: Entry) -> list[Row]:
        """Return the readable checkpoints in a block or a whole state, by position."""
        condition = "parent = ? AND tokens = x'' AND checksum NOTNULL ORDER BY start"
        return self._select(condition, state.name)

    def checkpoint_positions(self, blocks: Sequence[Entry]) -> list[int]:
        """Return the positions of the checkpoints in these blocks, and in their siblings."""
        rows = self._db.execute(
            "SELECT DISTINCT child.start FROM entries AS block"
            " CROSS JOIN entries AS child ON child.parent = block.name AND child.tokens = x''"
            f" WHERE block.parent IN ({','.join('?' * len(blocks))})",
            [block.parent for block in blocks],
        )
        return [int(position) for [position] in rows]

    def lowest_leaf(self, spared: bytes) -> Row | None:
        """Return the childless entry of the lowest rank, other than the one named `spared`."""
        rows = self._select("n_children = 0 AND name != ? ORDER BY rank LIMIT 1", spared)
        return next(iter(rows), None)

    def insert(self, entry: Entry, n_bytes: int, label: str, seconds_saved: float) -> Row:
        """Add a row that is not readable yet, at a new place. Call within a transaction."""
        worth = math.log2(seconds_saved / n_bytes)
        [place] = self._db.execute("SELECT next_place FROM totals").fetchone()
        n_pages = math.ceil(n_bytes / PAGESIZE) + 1
        self._db.execute("UPDATE totals SET next_place = next_place + ?", (n_pages * PAGESIZE,))
        values = dict(entry._asdict(), label=label, place=place, n_bytes=n_bytes, worth=worth)
        self._db.execute(
            "INSERT INTO entries VALUES (:name, :parent, :start, :n_prompt, :label, :place,"
            " :n_bytes, NULL, :worth, :worth + :now,"
            " (SELECT count() FROM entries WHERE parent = :name), :tokens)",
            values | {"now": _now()},
        )
        return Row(entry, place, n_bytes, None)

    def set_checksum(self, row: Row, checksum: int) -> bool:
        """Make a row readable. Return False if it has been removed meanwhile."""
        update = "UPDATE entries SET checksum = ? WHERE name = ? AND place = ?"
        return self._db.execute(update, (checksum, row.entry.name, row.place)).rowcount > 0

    def set_parent(self, row: Row, parent: bytes) -> None:
        """Move a row under a parent, and mark it as just used."""
        update = "UPDATE entries SET parent = ?, rank = worth + ? WHERE name = ?"
        self._db.execute(update, (parent, _now(), row.entry.name))

    def renew(self, entry: Entry) -> None:
        """Mark an entry and its checkpoints as just used. Its ancestors stay as long as it does."""
        self._db.execute(
            "UPDATE entries SET rank = worth + ?1 WHERE name = ?2 OR parent = ?2 AND tokens = x''",
            (_now(), entry.name),
        )

    def relabel(self, rows: Sequence[Row], label: str) -> None:
        """Give rows another label, unless another process has already done so."""
        update = "UPDATE entries SET model = ? WHERE name = ? AND model = ?"
        with self.transaction():
            self._db.executemany(update, [(label, row.entry.name, row.label) for row in rows])

    def delete(self, row: Row) -> None:
        delete = "DELETE FROM entries WHERE name = ? AND place = ?"
        self._db.execute(delete, (row.entry.name, row.place))

    def set_aside(self, pid: int, n_bytes: int) -> None:
        self._db.execute("REPLACE INTO set_aside VALUES (?, ?)", (pid, n_bytes))

    def forget_dead_workers(self) -> None:
        """Stop counting the bytes that processes which have ended had set aside."""
        for [pid] in self._db.execute("SELECT worker FROM set_aside").fetchall():
            if not Path(f"/proc/{pid}").exists():
                self._db.execute("DELETE FROM set_aside WHERE worker = ?", (pid,))

    @property
    def _db(self) -> sqlite3.Connection:
        if not hasattr(self._local, "db"):
            db = sqlite3.connect(self._uri, _BUSY_SECONDS, isolation_level=None, uri=True)
            db.executescript("PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON")
            db.execute("PRAGMA cache_size = -256")  # KiB a connection; the system caches the file
            db.execute(f"PRAGMA wal_autocheckpoint = {self.log_bytes // _SQLITE_PAGE}")
            db.execute(f"PRAGMA journal_size_limit = {self.log_bytes}")
            self._local.db = db
        connection: sqlite3.Connection = self._local.db
        return connection

    def _select(self, condition: str, *values: object) -> list[Row]:
        columns = "name, parent, start, tokens, n_prompt, place, n_bytes, checksum, model"
        rows = self._db.execute(f"SELECT {columns} FROM entries WHERE {condition}", values)
        return [
            Row(Entry(*entry), int(place), int(n_bytes), checksum, str(label))
            for *entry, place, n_bytes, checksum, label in rows
        ]


def _now() -> float:
    """Return the time in half-lives, which is the unit of a rank."""
    return time.time() / _HALF_LIFE
