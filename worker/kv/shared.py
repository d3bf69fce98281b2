"""One worker's access to the shared tiers: it looks entries up on the loop, and copies on threads.

No fault of a store reaches the caller: it is a miss, or the end of writing there.
"""

import hashlib
import logging
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple, TypeVar

import numpy as np

from protocol.launch.spec import WorkerSpec
from protocol.messages import TierUse
from protocol.results import Tier
from worker.buffers import take_buffer
from worker.engine.interface import SavedState
from worker.kv.disk import disk_store, warning_for_write_error
from worker.kv.erasing import Branches, rows_of_branches, rows_of_model, rows_of_old_spans
from worker.kv.host import Arena, host_store
from worker.kv.labels import Labels, adopt_entries
from worker.kv.names import Entry, checkpoint_of, root_of
from worker.kv.store import FAULTS, Store
from worker.kv.store_index import Row, StoreIndex, is_busy

log = logging.getLogger(__name__)

T = TypeVar("T")

_READERS = 4  # threads
_BACKLOG_BYTES = 2**27  # with more queued for a tier, nothing is written behind
_MAX_BACKLOG_BYTES = 2**31  # with more queued for a tier, even evictions pass over it
_TIMED_BYTES = 2**20  # a smaller read or write says nothing of a tier's speed


class OpenTier:
    """A store, with this worker's queue of writes to it and its measured speed."""

    def __init__(self, kind: Tier, store: Store, name: str, *, writable: bool = True) -> None:
        self.kind = kind
        self.store = store
        self.name = name  # for messages
        self.writable = writable
        self.writer = ThreadPoolExecutor(1)
        self.queued: dict[bytes, int] = {}  # bytes to write, by entry name
        self.read_timings: deque[float] = deque(maxlen=9)  # seconds a byte, of the latest reads
        self.write_byte_seconds = 0.0  # CPU seconds a byte, of the latest write

    @property
    def read_byte_seconds(self) -> float:
        return median(self.read_timings or [0.0])

    @property
    def backlog(self) -> int:
        return sum(self.queued.copy().values())

    @property
    def is_overloaded(self) -> bool:
        """Whether its queue is full. No tier counts that RAM, so a small tier's queue is short."""
        limit = min(max(self.store.capacity // 4, _BACKLOG_BYTES), _MAX_BACKLOG_BYTES)
        return self.backlog > limit

    def look_up(self, query: Callable[[StoreIndex], Iterable[T]]) -> Iterable[T]:
        """Run a query on the calling thread. A fault is a miss."""
        try:
            return query(self.store.index)
        except FAULTS as error:
            log.debug("a look-up in the cache failed: %s", error)
            return ()


class StoredEntry(NamedTuple):
    """An entry that a look-up has found, and the tier that has it."""

    tier: OpenTier
    row: Row

    @property
    def entry(self) -> Entry:
        return self.row.entry


class Write(NamedTuple):
    """An entry to store, with its bytes."""

    entry: Entry
    state: SavedState
    seconds_saved: float  # by a hit, against computing it


class SharedTiers:
    """The host and disk tiers as one. It is false if the worker has neither."""

    def __init__(self, spec: WorkerSpec, labels: Labels, check_weights: Callable[[], None]) -> None:
        """`check_weights` raises if a state that has been computed may be of other weights."""
        self.labels = labels
        self.has_adopted = False  # whether the disk has entries of release 0.1 for this worker
        self._spec = spec
        self._check_weights = check_weights
        self._readers = ThreadPoolExecutor(_READERS)
        self._tiers: list[OpenTier] = []  # the quickest first, and the most lasting last
        host = spec.host_tier
        if host and host.capacity and spec.settings.cache_ram != 0:
            tier = OpenTier(Tier.HOST, host_store(host), "the host tier")
            self._tiers.append(tier)
            self._submit(tier, Arena(host.descriptor).free_orphans)
        if disk := spec.disk_tier:
            name = f"--cache-dir {spec.settings.cache_dir}"
            tier = OpenTier(Tier.DISK, disk_store(disk), name, writable=disk.writable)
            self._tiers.append(tier)
            self.has_adopted = self._adopt_old_entries(tier, disk.folder)

    def __bool__(self) -> bool:
        return bool(self._tiers)

    @property
    def capacity(self) -> int:
        """The bytes of the largest writable tier."""
        return max((tier.store.capacity for tier in self._writable), default=0)

    @property
    def is_backlogged(self) -> bool:
        """Whether some tier has so much queued that nothing should be written behind."""
        return any(tier.backlog > _BACKLOG_BYTES for tier in self._tiers)

    @property
    def is_overloaded(self) -> bool:
        """Whether every writable tier's queue is full."""
        return bool(self._writable) and all(tier.is_overloaded for tier in self._writable)

    @property
    def write_byte_seconds(self) -> float:
        """The CPU time of writing one byte to all tiers, divided among the machine's cores."""
        return sum(tier.write_byte_seconds for tier in self._writable) / (os.cpu_count() or 1)

    def usage(self) -> list[TierUse]:
        """Return the size and speed of each tier whose index can be read."""
        uses = []
        for tier in self._tiers:
            try:
                used = tier.store.used
            except FAULTS as error:
                log.debug("a look-up in the cache failed: %s", error)
                continue
            capacity = tier.store.capacity
            uses.append(TierUse(tier.kind, used, capacity, tier.writable, tier.read_byte_seconds))
        return uses

    def find(self, entries: Sequence[Entry]) -> dict[bytes, StoredEntry]:
        """Return those that are stored, by name, each from the quickest tier that has it."""
        return {
            row.entry.name: StoredEntry(tier, row)
            for tier in reversed(self._tiers)
            for row in tier.look_up(lambda index: index.find(entries))
            if self.labels.may_read(row)
        }

    def nearest(self, entry: Entry) -> list[StoredEntry]:
        """Return each tier's entries with the same parent and the most alike tokens."""
        return [
            StoredEntry(tier, row)
            for tier in self._tiers
            for row in tier.look_up(lambda index: index.nearest(entry))
            if self.labels.may_read(row)
        ]

    def checkpoints(self, state: StoredEntry) -> list[StoredEntry]:
        """Return the checkpoints of a whole state, by position."""

        def query(index: StoreIndex) -> list[Row]:
            rows = filter(self.labels.may_read, index.checkpoints(state.entry))
            return [row for row in rows if row.entry == checkpoint_of(state.entry, row.entry.start)]

        return [StoredEntry(state.tier, row) for row in state.tier.look_up(query)]

    def checkpoint_positions(self, blocks: Sequence[Entry]) -> set[int]:
        """Return the positions in these blocks at which some tier may have a checkpoint."""
        return {
            position
            for tier in self._tiers
            for position in tier.look_up(lambda index: index.checkpoint_positions(blocks))
        }

    def missing(self, entries: Sequence[Entry], *, persists: bool) -> list[Entry]:
        """Return those that the most lasting tier neither has nor is about to have."""
        tiers = self._destinations(persists)
        if not tiers:
            return []
        known = set(tiers[-1].queued.copy())
        known.update(row.entry.name for row in tiers[-1].look_up(lambda index: index.find(entries)))
        return [entry for entry in entries if entry.name not in known]

    def reads_within(self, entries: Sequence[StoredEntry], seconds: float) -> bool:
        """Whether reading these is expected to take no longer.

        A tier that is too slow forgets one timing, so that it is tried again in the end.
        """
        total = sum(each.row.n_bytes * each.tier.read_byte_seconds for each in entries)
        if total / min(len(entries), _READERS) <= seconds:
            return True
        for tier in {each.tier for each in entries if each.tier.read_timings}:
            tier.read_timings.popleft()
        return False

    def read(self, stored: StoredEntry) -> Future[SavedState | None]:
        """Read an entry on a thread. The result is None if it is gone or damaged.

        The host tier cannot evict a block or a whole state until the result is let go of.
        """
        return self._readers.submit(self._read, stored)

    def write(self, *writes: Write, persists: bool = True) -> None:
        """Queue entries for each tier that is not overloaded. A tier takes all of them or none."""
        tiers = self._destinations(persists)
        for tier in tiers:
            if not tier.is_overloaded:
                for write in writes:
                    # A quicker tier may hold an entry whose parent only the last tier has.
                    self._queue_write(tier, write, needs_parent=tier is tiers[-1])

    def renew(self, entry: Entry) -> None:
        """Mark an entry as just used, in every tier."""
        for tier in self._writable:
            self._submit(tier, lambda store: store.index.renew(entry))

    def discard(self, stored: StoredEntry) -> None:
        self._submit(stored.tier, lambda store: store.discard(stored.row))

    def set_aside(self, n_bytes: int) -> None:
        """Count the checkpoints in this worker's own RAM against the host tier's capacity."""
        for tier in self._tiers:
            if tier.kind is Tier.HOST:
                self._submit(tier, lambda store: store.set_aside(n_bytes))

    def root_of_spans(self, salt: str) -> bytes:
        """Return the parent of all encoded images and sounds of a salt."""
        return root_of(f"spans {self.labels.fingerprint}", [], salt)

    def erase(self, branches: Sequence[Branches] | None) -> None:
        """Erase some branches, or with None all of the model's entries.

        It waits, so the loop must not call it. Raises OSError.
        """
        known: set[bytes] = set()

        def erase_from(store: Store) -> None:
            if branches is None:
                store.erase(rows_of_model(self.labels, store.index))
            else:
                rows = rows_of_branches(branches, store.index, known)
                store.erase(rows + rows_of_old_spans(self.labels, store.index))

        for tier in reversed(self._tiers):
            # The tier's writer does it, so that what is queued is written first.
            error = tier.writer.submit(erase_from, tier.store).exception()
            if error:
                raise OSError(f"cannot erase from {tier.name}: {error}")

    def when_published(self) -> Future[None]:
        """Return a future that is done once other workers can find all that is queued."""
        if self._writable:
            return self._writable[0].writer.submit(lambda: None)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def when_written(self) -> list[Future[None]]:
        """Return a future for each tier, which is done once it has all that is queued."""
        return [tier.writer.submit(lambda: None) for tier in self._tiers]

    @property
    def _writable(self) -> list[OpenTier]:
        return [tier for tier in self._tiers if tier.writable]

    def _destinations(self, persists: bool) -> list[OpenTier]:
        return [tier for tier in self._writable if persists or tier.kind is not Tier.DISK]

    def _read(self, stored: StoredEntry) -> SavedState | None:
        tier, row = stored
        # A read from RAM waits only for a core, and on a busy machine so does all else.
        clock = time.thread_time if tier.kind is Tier.HOST else time.monotonic
        started = clock()
        with suppress(*FAULTS):
            if state := tier.store.read(row):
                if row.n_bytes >= _TIMED_BYTES:
                    tier.read_timings.append((clock() - started) / row.n_bytes)
                # A checkpoint is kept for long, and must not hold the store's pages meanwhile.
                return _copy_of(state) if row.entry.is_checkpoint else state
        self.discard(stored)
        return None

    def _queue_write(self, tier: OpenTier, write: Write, *, needs_parent: bool) -> None:
        def put(store: Store) -> None:
            entry, state, seconds_saved = write
            self._check_weights()
            started = time.thread_time()
            store.put(entry, state, self.labels.written, seconds_saved, needs_parent=needs_parent)
            if len(state) >= _TIMED_BYTES:
                tier.write_byte_seconds = (time.thread_time() - started) / len(state)

        name = write.entry.name
        tier.queued[name] = len(write.state)
        self._submit(tier, put).add_done_callback(lambda _: tier.queued.pop(name, 0))

    def _adopt_old_entries(self, tier: OpenTier, folder: str) -> bool:
        """Adopt the entries of release 0.1. Return whether the tier has any adopted ones."""
        present = tier.look_up(StoreIndex.labels)
        if self.labels.fingerprint in present:
            self._submit(tier, partial(adopt_entries, folder, self.labels)).result()
            present = tier.look_up(StoreIndex.labels)
        return self.labels.adopted in present

    def _submit(self, tier: OpenTier, change: Callable[[Store], None]) -> Future[None]:
        """Change a store on its writer thread. A fault ends this worker's writing there."""

        def attempt() -> None:
            try:
                if tier.writable:
                    change(tier.store)
            except FAULTS as error:
                if not is_busy(error):
                    if self._is_first_to_fail(tier):
                        log.warning("%s", warning_for_write_error(tier.name, error))
                    tier.writable = False

        return tier.writer.submit(attempt)

    def _is_first_to_fail(self, tier: OpenTier) -> bool:
        """Whether no other worker of this launcher has warned of the tier.

        The first one leaves a mark in the host tier's folder, if there is a host tier.
        """
        try:
            if host := self._spec.host_tier:
                Path(host.folder, hashlib.sha256(os.fsencode(tier.name)).hexdigest()).mkdir()
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True


def _copy_of(state: SavedState) -> SavedState:
    copy = take_buffer(len(state))
    np.copyto(np.frombuffer(copy, np.uint8), np.frombuffer(state, np.uint8))  # without the GIL
    return copy
