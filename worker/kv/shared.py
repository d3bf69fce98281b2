"""One worker's way to the host and disk tiers. It looks up on the loop, and copies on threads.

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

from protocol.launch.spec import Spec
from protocol.messages import TierUse
from protocol.results import Tier
from worker.buffers import recycled
from worker.engine.interface import SavedState
from worker.kv.disk import cannot_write, disk_store
from worker.kv.erasing import Branches, rows_of, rows_of_model
from worker.kv.host import Arena, host_store
from worker.kv.labels import Labels, adopt_entries
from worker.kv.names import OLD_SPAN_TOKENS, Entry, checkpoint_of, root_of
from worker.kv.store import FAULTS, Row, Store, is_busy

log = logging.getLogger(__name__)

T = TypeVar("T")

_READERS = 4
_BACKLOG_BYTES = 2**27  # beyond which nothing is written ahead of need,
_MOST_BACKLOG_BYTES = 2**31  # and beyond which a tier is passed over
_TIMED_BYTES = 2**20  # a smaller read says nothing of a tier's speed


class OpenTier:
    """A store, with this worker's queue of writes to it and what it has learnt of it."""

    def __init__(self, kind: Tier, store: Store, label: str, *, writable: bool = True) -> None:
        self.kind, self.store, self.label, self.writable = kind, store, label, writable
        self.writer = ThreadPoolExecutor(1)
        self.queued: dict[bytes, int] = {}  # bytes, by name
        self.byte_seconds: deque[float] = deque(maxlen=9)  # of the latest reads
        self.write_seconds = 0.0  # of CPU time, for each byte of the latest write

    @property
    def backlog(self) -> int:
        return sum(self.queued.copy().values())

    @property
    def is_swamped(self) -> bool:
        """Queued states take RAM that no tier counts, so a small tier gets a short queue."""
        most = min(max(self.store.capacity // 4, _BACKLOG_BYTES), _MOST_BACKLOG_BYTES)
        return self.backlog > most


class Stored(NamedTuple):
    tier: OpenTier
    row: Row

    @property
    def entry(self) -> Entry:
        return self.row.entry


class Write(NamedTuple):
    entry: Entry
    state: SavedState
    seconds: float  # that computing it would take


class SharedTiers:
    def __init__(self, spec: Spec, labels: Labels, check_weights: Callable[[], None]) -> None:
        """`check_weights` raises if a state that has been computed may be of other weights."""
        self._spec, self.labels, self._check_weights = spec, labels, check_weights
        self._tiers: list[OpenTier] = []  # quickest first
        self.has_adopted = False
        """Whether the disk has entries of release 0.1 that this worker may read."""
        if (host := spec.host_tier) and host.capacity and spec.settings.cache_ram != 0:
            self._tiers.append(OpenTier(Tier.HOST, host_store(host), "the host tier"))
            self._change(self._tiers[-1], Arena(host.descriptor).free_orphans)
        if disk := spec.disk_tier:
            label = f"--cache-dir {spec.settings.cache_dir}"
            self._tiers.append(OpenTier(Tier.DISK, disk_store(disk), label, writable=disk.writable))
            self.has_adopted = self._adopt(self._tiers[-1], disk.folder)
        self._readers = ThreadPoolExecutor(_READERS)

    def __bool__(self) -> bool:
        return bool(self._tiers)

    @property
    def capacity(self) -> int:
        """Of the largest that is written."""
        return max((tier.store.capacity for tier in self._written), default=0)

    @property
    def is_backlogged(self) -> bool:
        return any(tier.backlog > _BACKLOG_BYTES for tier in self._tiers)

    @property
    def is_swamped(self) -> bool:
        return bool(self._written) and all(tier.is_swamped for tier in self._written)

    @property
    def write_seconds(self) -> float:
        """For each byte, as a share of the machine's cores."""
        return sum(tier.write_seconds for tier in self._written) / (os.cpu_count() or 1)

    def use(self) -> list[TierUse]:
        return [
            TierUse(s.kind, used, s.store.capacity, s.writable, median(s.byte_seconds or [0.0]))
            for s in self._tiers
            for used in _attempt(lambda store: [store.used], s.store)
        ]

    def find(self, entries: Sequence[Entry]) -> dict[bytes, Stored]:
        """By name, each in the quickest tier that has it."""
        return {
            row.entry.name: Stored(tier, row)
            for tier in reversed(self._tiers)
            for row in _attempt(lambda store: store.find(entries), tier.store)
            if self.labels.may_read(row)
        }

    def nearest(self, entry: Entry) -> list[Stored]:
        return [
            Stored(tier, row)
            for tier in self._tiers
            for row in _attempt(lambda store: store.nearest(entry), tier.store)
            if self.labels.may_read(row)
        ]

    def checkpoints(self, state: Stored) -> list[Stored]:
        def sound(store: Store) -> list[Row]:
            rows = filter(self.labels.may_read, store.checkpoints(whole := state.entry))
            return [row for row in rows if row.entry == checkpoint_of(whole, row.entry.start)]

        return [Stored(state.tier, row) for row in _attempt(sound, state.tier.store)]

    def checkpoint_positions(self, blocks: Sequence[Entry]) -> set[int]:
        return {
            position
            for tier in self._tiers
            for position in _attempt(lambda store: store.checkpoint_positions(blocks), tier.store)
        }

    def lacking(self, entries: Sequence[Entry], *, persists: bool) -> list[Entry]:
        """Those that the most lasting tier neither has nor is about to have."""
        if not (tiers := self._destinations(persists)):
            return []
        tier = tiers[-1]
        known = {*tier.queued.copy()}
        known.update(row.entry.name for row in _attempt(lambda s: s.find(entries), tier.store))
        return [entry for entry in entries if entry.name not in known]

    def reads_within(self, wanted: Sequence[Stored], seconds: float) -> bool:
        """A tier that is too slow forgets one timing, so that it is tried again in the end."""
        each = (s.row.n_bytes * median(s.tier.byte_seconds or [0.0]) for s in wanted)
        if sum(each) / min(len(wanted), _READERS) <= seconds:
            return True
        for tier in {stored.tier for stored in wanted if stored.tier.byte_seconds}:
            tier.byte_seconds.popleft()
        return False

    def read(self, stored: Stored) -> Future[SavedState | None]:
        """None if it has gone or is damaged. Eviction waits until its cells are let go of."""

        def read() -> SavedState | None:
            tier, row = stored
            # In RAM it waits only for a core, and on a busy machine so does all else.
            clock = time.thread_time if tier.kind is Tier.HOST else time.monotonic
            started = clock()
            with suppress(*FAULTS):
                if state := tier.store.read(row):
                    if row.n_bytes >= _TIMED_BYTES:
                        tier.byte_seconds.append((clock() - started) / row.n_bytes)
                    # A checkpoint is kept, and must not hold the store's pages for so long.
                    return state if row.entry.tokens else _copy_of(state)
            self.discard(stored)
            return None

        return self._readers.submit(read)

    def write(self, *writes: Write, persists: bool = True) -> None:
        """Queue entries for each tier that is not swamped. A tier takes all of them or none."""
        tiers = self._destinations(persists)

        def put(tier: OpenTier, write: Write, store: Store) -> None:
            entry, state, seconds = write
            self._check_weights()
            started, lasting = time.thread_time(), tier is tiers[-1]
            # A quicker tier may go on from what the most lasting one has.
            store.put(entry, state, self.labels.own, seconds, rooted=lasting)
            if len(state) >= _TIMED_BYTES:
                tier.write_seconds = (time.thread_time() - started) / len(state)

        def enqueue(tier: OpenTier, write: Write) -> None:
            name = write.entry.name
            tier.queued[name] = len(write.state)
            written = self._change(tier, partial(put, tier, write))
            written.add_done_callback(lambda _: tier.queued.pop(name, 0))

        for tier in tiers:
            for write in () if tier.is_swamped else writes:
                enqueue(tier, write)

    def renew(self, entry: Entry) -> None:
        for tier in self._written:
            self._change(tier, lambda store: store.renew(entry))

    def discard(self, stored: Stored) -> None:
        self._change(stored.tier, lambda store: store.discard(stored.row))

    def set_aside(self, n_bytes: int) -> None:
        """This worker's checkpoints count against the host tier."""
        for tier in self._tiers:
            if tier.kind is Tier.HOST:
                self._change(tier, lambda store: store.set_aside(n_bytes))

    def root_of_spans(self, salt: str) -> bytes:
        """Return the parent of all encoded images and sounds of a salt."""
        return root_of(f"spans {self.labels.fingerprint}", [], salt)

    def erase(self, branches: Sequence[Branches] | None) -> None:
        """Erase some branches, or with None all of the model's entries.

        It waits, so the loop must not call it. Raises OSError.
        """
        known: set[bytes] = set()
        for tier in reversed(self._tiers):
            # On its writer, so that what is queued is written first.
            done = tier.writer.submit(self._erase, tier.store, branches, known)
            if error := done.exception():
                raise OSError(f"cannot erase from {tier.label}: {error}")

    def published(self) -> Future[None]:
        """Done once other workers can find all that was written until now."""
        if self._written:
            return self._written[0].writer.submit(lambda: None)
        (done := Future[None]()).set_result(None)
        return done

    def drained(self) -> list[Future[None]]:
        """All done once every tier has it."""
        return [tier.writer.submit(lambda: None) for tier in self._tiers]

    @property
    def _written(self) -> list[OpenTier]:
        return [tier for tier in self._tiers if tier.writable]

    def _destinations(self, persists: bool) -> list[OpenTier]:
        return [tier for tier in self._written if persists or tier.kind is not Tier.DISK]

    def _erase(self, store: Store, branches: Sequence[Branches] | None, known: set[bytes]) -> None:
        if branches is None:
            store.erase(rows_of_model(self.labels, store))
            return
        # Nothing tells whose the spans of release 0.1 are.
        spans = store.with_tokens(OLD_SPAN_TOKENS) if self.labels.digests.projector else []
        old_spans = [
            row for row in spans if self.labels.is_of_model(row.label) and not row.entry.start
        ]
        store.erase([*rows_of(branches, store, known), *old_spans])

    def _adopt(self, tier: OpenTier, folder: str) -> bool:
        """Return whether the tier has adopted entries."""
        labels = self.labels
        present = _attempt(Store.labels, tier.store)
        if labels.fingerprint not in present:
            return labels.adopted in present
        self._change(tier, lambda store: adopt_entries(store, folder, labels)).result()
        return labels.adopted in _attempt(Store.labels, tier.store)

    def _change(self, tier: OpenTier, change: Callable[[Store], None]) -> Future[None]:
        def attempt() -> None:
            try:
                if tier.writable:
                    change(tier.store)
            except FAULTS as error:
                if not is_busy(error):
                    if self._is_first_to_fail(tier):
                        log.warning("%s", cannot_write(tier.label, error))
                    tier.writable = False

        return tier.writer.submit(attempt)

    def _is_first_to_fail(self, tier: OpenTier) -> bool:
        """Of a launcher's workers. It leaves a mark for the others, if it has a place for one."""
        try:
            if host := self._spec.host_tier:
                Path(host.folder, hashlib.sha256(os.fsencode(tier.label)).hexdigest()).mkdir()
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True


def _copy_of(state: SavedState) -> SavedState:
    copy = recycled(len(state))
    np.copyto(np.frombuffer(copy, np.uint8), np.frombuffer(state, np.uint8))  # without the GIL
    return copy


def _attempt(ask: Callable[[Store], Iterable[T]], store: Store) -> Iterable[T]:
    try:
        return ask(store)
    except FAULTS as error:
        log.debug("a look-up in the cache failed: %s", error)
        return ()
