"""The door of a model that comes and goes. Requests wait here, and all go in when it is loaded."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from gateway.pool.errors import Overloaded, PoolError, Unavailable
from gateway.pool.stats import Durations
from protocol.presence import ModelStatus, Traffic

# A request that comes before the first load is told so at once, as in llama-server.
_OPEN = (ModelStatus.STARTING, ModelStatus.LATE, ModelStatus.LOADED)
_COMING = (ModelStatus.STARTING, ModelStatus.LATE, ModelStatus.LOADING)


@dataclass(eq=False, slots=True)
class ModelLease:
    since: float
    settled: asyncio.Event = field(default_factory=asyncio.Event)  # it is inside, or has an error
    error: PoolError | None = None


class LoadQueue:
    def __init__(self, name: str, clock: Callable[[], float]) -> None:
        self._name, self._clock = name, clock
        self.presence = ModelStatus.STARTING  # for good, if only other hosts bring the model
        self.failure = ""  # of the last load, until one succeeds
        self.n_loads, self.load_seconds = 0, 0.0
        self.wait_time = Durations()  # of the requests that waited for a load
        self.on_change: Callable[[], object] = lambda: None
        self._inside: set[ModelLease] = set()
        self._waiting: dict[ModelLease, None] = {}  # oldest first
        self._used_at = self._changed_at = 0.0
        self._coming_since = clock()

    @property
    def is_open(self) -> bool:
        return self.presence in _OPEN

    @property
    def n_waiting(self) -> int:
        return len(self._waiting)

    @contextmanager
    def visit(self, max_waiting: int) -> Iterator[ModelLease]:
        if len(self._waiting) > max_waiting:
            raise Overloaded(f"the queue is full, at its limit of {max_waiting} requests")
        self._waiting[visit := ModelLease(self._clock())] = None
        self._settle()
        try:
            if self._waiting:
                self.on_change()
            yield visit
        finally:
            self._waiting.pop(visit, None)
            if visit in self._inside:
                self._inside.remove(visit)
                self._used_at = self._clock()
            if not (self._inside or self.is_open):
                self.on_change()

    def change(self, presence: ModelStatus, failure: str) -> None:
        self._time_load(presence)
        here = (ModelStatus.LOADED, ModelStatus.DRAINING)
        if (presence in here) != (self.presence in here):
            self._changed_at = self._clock()
            if presence in here:
                self.n_loads += 1
                self._used_at = self._changed_at
        self.presence, self.failure = presence, failure
        self._settle()

    def traffic(self, n_tasks: int) -> Traffic:
        """Requests that were inside when the model left are paused, and wait for it too."""
        times = [visit.since for visit in self._waiting]
        if self._inside and self.presence not in (*_OPEN, ModelStatus.DRAINING):
            times.append(self._changed_at)
        return Traffic(len(self._inside), n_tasks, self._used_at, min(times, default=None))

    def turn_away(self, error: PoolError, before: float = float("inf")) -> int:
        """Those that have waited since before a time. Returns their number."""
        late = [visit for visit in self._waiting if visit.since < before]
        for visit in late:
            del self._waiting[visit]
            visit.error = error
            visit.settled.set()
        return len(late)

    def expire(self, timeout: float) -> int:
        error = Unavailable(f"{self._name} did not load within the queue's limit of {timeout:g} s")
        return self.turn_away(error, self._clock() - timeout)

    def _time_load(self, presence: ModelStatus) -> None:
        now = self._clock()
        if self.presence not in _COMING:
            self._coming_since = now
        if presence is ModelStatus.LOADED:
            self.load_seconds += now - self._coming_since
            for visit in self._waiting:
                self.wait_time.observe(now - visit.since)

    def _settle(self) -> None:
        if self.presence is ModelStatus.FAILED:
            self.turn_away(failed_to_load(self._name, self.failure))
        elif self.is_open:
            for visit in self._waiting:
                self._inside.add(visit)
                visit.settled.set()
            self._waiting.clear()


def failed_to_load(name: str, cause: str) -> PoolError:
    return PoolError(f"model name={name} failed to load: {cause}")
