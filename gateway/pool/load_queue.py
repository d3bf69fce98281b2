"""The queue in which requests wait for their model to be loaded. All go on together when it is."""

import asyncio
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from gateway.pool.errors import Overloaded, PoolError, Unavailable
from gateway.pool.stats import Durations
from protocol.model_status import ModelStatus, Traffic

# A request that comes before the server's first load does not wait. As in llama-server, it is
# told at once that the model is loading.
_OPEN = (ModelStatus.STARTING, ModelStatus.LATE, ModelStatus.LOADED)
_LOADING = (ModelStatus.STARTING, ModelStatus.LATE, ModelStatus.LOADING)
_IN_MEMORY = (ModelStatus.LOADED, ModelStatus.DRAINING)


@dataclass(slots=True)
class LoadWait:
    """A time for which a request's model was not loaded."""

    start: float
    end: float | None = None


@dataclass(eq=False, slots=True)
class ModelLease:
    """One request's claim on a model. The launcher counts these, to decide what stays loaded."""

    since: float
    answered: asyncio.Event = field(default_factory=asyncio.Event)  # set when granted or refused
    error: PoolError | None = None  # why it was refused
    waits: list[LoadWait] = field(default_factory=list)  # an unload may add one after it is granted

    def begin_wait(self, now: float) -> None:
        if not self.waits or self.waits[-1].end is not None:
            self.waits.append(LoadWait(now))

    def end_wait(self, now: float) -> None:
        if self.waits and self.waits[-1].end is None:
            self.waits[-1].end = now


class LoadQueue:
    """Grants leases while a model is loaded, and holds them back while it is not."""

    def __init__(self, name: str, clock: Callable[[], float]) -> None:
        self.status = ModelStatus.STARTING  # it stays so, if only other hosts bring the model
        self.failure = ""  # why the last load failed, until one succeeds
        self.n_loads = 0
        self.load_seconds = 0.0
        self.wait_time = Durations()  # of the requests that waited for a load
        self.on_change: Callable[[], object] = lambda: None  # called when the launcher should look
        self._name = name
        self._clock = clock
        self._granted: set[ModelLease] = set()
        self._waiting: dict[ModelLease, None] = {}  # oldest first
        self._for_batches: set[ModelLease] = set()  # granted or not
        self._used_at = 0.0  # by a live request
        self._unloaded_at = 0.0
        self._load_started_at = clock()

    @property
    def is_open(self) -> bool:
        """Whether a lease is granted at once."""
        return self.status in _OPEN

    @property
    def n_waiting(self) -> int:
        return len(self._waiting)

    @contextmanager
    def lease(self, max_waiting: int) -> Iterator[ModelLease]:
        """Ask for a lease, which lasts until the block ends. Wait for its event before any use."""
        if len(self._waiting) > max_waiting:
            raise Overloaded(f"the queue is full, at its limit of {max_waiting} requests")
        lease = ModelLease(self._clock())
        self._waiting[lease] = None
        self._answer_waiting()
        try:
            if self._waiting:
                lease.begin_wait(lease.since)
                self.on_change()
            yield lease
        finally:
            self._waiting.pop(lease, None)
            if lease in self._granted:
                self._granted.remove(lease)
                self._used_at = self._clock()
            if not self._granted and not self.is_open:
                self.on_change()

    @contextmanager
    def lease_for_batch(self) -> Iterator[ModelLease]:
        """Ask for a lease that waits for any time, and keeps no memory from live requests."""
        lease = ModelLease(self._clock())
        self._for_batches.add(lease)
        if self.is_open:
            lease.answered.set()
        else:
            lease.begin_wait(lease.since)
        try:
            yield lease
        finally:
            self._for_batches.remove(lease)

    def set_status(self, status: ModelStatus, failure: str) -> None:
        now = self._clock()
        if self.status not in _LOADING:
            self._load_started_at = now
        if status is ModelStatus.LOADED:
            self.load_seconds += now - self._load_started_at
            for lease in self._waiting:
                self.wait_time.observe(now - lease.since)
        if status in _IN_MEMORY and self.status not in _IN_MEMORY:
            self.n_loads += 1
            if self._waiting or not self._for_batches:
                self._used_at = now
        elif status not in _IN_MEMORY and self.status in _IN_MEMORY:
            self._unloaded_at = now
        self.status = status
        self.failure = failure
        self._answer_waiting()
        for lease in self._granted | self._for_batches:
            if self.is_open:
                lease.end_wait(now)
            elif status is not ModelStatus.DRAINING:
                lease.begin_wait(now)
        if self.is_open:
            for lease in self._for_batches:
                lease.answered.set()

    def traffic(self, n_tasks: int) -> Traffic:
        """Return the demand. Requests that were paused by an unload count as waiting since then."""
        waiting_since = [lease.since for lease in self._waiting]
        if self._granted and self.status not in (*_OPEN, ModelStatus.DRAINING):
            waiting_since.append(self._unloaded_at)
        first_since = min(waiting_since, default=None)
        has_batch = bool(self._for_batches)
        return Traffic(len(self._granted), n_tasks, self._used_at, first_since, has_batch)

    def refuse_waiting(self, error: PoolError, before: float = math.inf) -> int:
        """Refuse the leases that were asked for before a time, and return their number."""
        refused = [lease for lease in self._waiting if lease.since < before]
        for lease in refused:
            del self._waiting[lease]
            lease.error = error
            lease.answered.set()
        return len(refused)

    def expire(self, timeout: float) -> int:
        """Refuse the leases that have waited too long, and return their number."""
        error = Unavailable(f"{self._name} did not load within the queue's limit of {timeout:g} s")
        return self.refuse_waiting(error, self._clock() - timeout)

    def _answer_waiting(self) -> None:
        if self.status is ModelStatus.FAILED:
            self.refuse_waiting(load_error(self._name, self.failure))
        elif self.is_open:
            for lease in self._waiting:
                self._granted.add(lease)
                lease.answered.set()
            self._waiting.clear()


def load_error(name: str, cause: str) -> PoolError:
    return PoolError(f"model name={name} failed to load: {cause}")
