"""One listed model over time: its files, its replicas, its failures, and what it was told."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Coroutine, Iterator, Sequence
from dataclasses import replace
from typing import Any

from gateway.control.launcher.listed import ListedModel
from gateway.control.launcher.processes import ModelProcesses
from gateway.control.launcher.reconcile import ModelState, Replica, ReplicaState
from protocol.launch.facts import LaunchError
from protocol.presence import ModelStatus, Traffic

log = logging.getLogger("slotpool")

_FIRST_DELAY, _LONGEST_DELAY = 1.0, 30.0
_STEADY_SECONDS, _PEAK_SECONDS = 2.0, 5.0


class Deployment:
    def __init__(self, listed: ListedModel, ids: Iterator[int], *, fixed: bool) -> None:
        """A fixed model has its memory for good, and starts with the server."""
        self.listed, self.name, self.fixed = listed, listed.settings.name, fixed
        self.processes: ModelProcesses | None = None  # once it is measured
        self.measured = listed  # as it was listed then
        self.places: Sequence[dict[str, int]] = ()
        self.replicas: dict[int, Replica] = {}
        self.traffic = Traffic()
        self.operation: asyncio.Task[None] | None = None  # measuring or rolling
        self.failure = ""
        self.ordered_at: float | None = None  # to load, by other means than a request
        self.leaves_by: float | None = None
        self.stale = self.removed = self.draining = self.asleep = self.late = False
        self.has_loaded = False
        self._retry_at, self._delay = 0.0, _FIRST_DELAY
        self._fresh_ids, self._ids = ids, list[int]()
        self._loads: dict[int, asyncio.Task[None]] = {}  # by place
        self._samples: deque[tuple[float, int]] = deque()
        if self.stays or listed.residency.at_start:
            self.order_load()

    @property
    def stays(self) -> bool:
        return self.fixed or self.listed.residency.pinned

    @property
    def is_elastic(self) -> bool:
        """Whether it runs on any one of its places, and not only on all."""
        return not self.fixed and self.measured.settings.workers <= 1

    @property
    def is_wanted(self) -> bool:
        return self.ordered_at is not None or self.traffic.waiting_since is not None

    @property
    def backs_off(self) -> bool:
        return time.monotonic() < self._retry_at

    @property
    def takes_new_files(self) -> bool:
        """A fixed model keeps those that were accepted, and so does one with paused replies.

        It cannot keep one that was overwritten.
        """
        if not (self.is_wanted and self.processes):
            return False
        keeps = (self.fixed or self.traffic.n_requests) and not self.failure
        return self.processes.has_overwritten_files if keeps else self.processes.has_other_files

    @property
    def presence(self) -> ModelStatus:
        if self.places_in(ReplicaState.SERVING) and not self.draining:
            return ModelStatus.LOADED
        if self.asleep:
            return ModelStatus.SLEEPING
        if self.replicas and not self.places_in(ReplicaState.STARTING) and self.ordered_at is None:
            return ModelStatus.DRAINING
        if self.failure and self.backs_off:
            return ModelStatus.FAILED
        if self.fixed and not self.has_loaded:
            return ModelStatus.LATE if self.late or self.failure else ModelStatus.STARTING
        loads = self.replicas or self.ordered_at is not None or (self.operation and self.is_wanted)
        return ModelStatus.LOADING if loads else ModelStatus.UNLOADED

    def places_in(self, state: ReplicaState) -> list[int]:
        return [place for place, replica in self.replicas.items() if replica.state is state]

    def ids(self) -> Iterator[int]:
        """The same at each measuring, so that its workers keep their counters."""
        yield from list(self._ids)
        for id in self._fresh_ids:
            self._ids.append(id)
            yield id

    def observe(self, traffic: Traffic, now: float) -> None:
        self.traffic, samples = traffic, self._samples
        samples.append((now, traffic.n_tasks))
        while samples[0][0] < now - _PEAK_SECONDS:
            samples.popleft()

    def state(self, now: float) -> ModelState:
        assert self.processes
        residency, traffic = self.listed.residency, self.traffic
        times = [] if self.backs_off else [self.ordered_at, traffic.waiting_since]
        since = min((each for each in times if each is not None), default=None)
        recent = [n for at, n in self._samples if at >= now - _STEADY_SECONDS]
        return ModelState(
            self.name,
            self.places,
            self.processes.n_slots,
            elastic=self.is_elastic,
            spreads=not self.measured.settings.workers,
            pinned=residency.pinned,
            idle_seconds=residency.idle_seconds if residency.idle_seconds > 0 else math.inf,
            replicas=dict(self.replicas),
            traffic=replace(traffic, waiting_since=since),
            n_steady=0 if self.backs_off else min(recent),
            n_peak=max(n for _, n in self._samples),
            draining=self.draining,
            leaves_by=self.leaves_by,
        )

    def relist(self, listed: ListedModel) -> None:
        before, self.listed, came_back, self.removed = self.listed, listed, self.removed, False
        self.reset_back_off()
        if not self.processes and not listed.runs_like(before):
            self.stale, self.failure = True, ""  # what is being measured is out of date
        if self.stays and (came_back or listed.residency.pinned):
            self.order_load()

    def order_load(self) -> None:
        self.asleep = False
        self.reset_back_off()
        if self.ordered_at is None and (self.draining or not self.places_in(ReplicaState.SERVING)):
            self.ordered_at = time.monotonic()

    def order_unload(self, seconds: float) -> None:
        """Its requests have so long to end."""
        self.ordered_at, self.asleep, self.draining = None, False, True
        self.leaves_by = self.leaves_by or time.monotonic() + seconds

    def reset_back_off(self) -> None:
        self._retry_at, self._delay = 0.0, _FIRST_DELAY

    def fail(self, cause: str) -> None:
        self.failure, self.asleep = cause, False
        self.ordered_at = time.monotonic() if self.stays and self.leaves_by is None else None
        self._back_off()

    def forget(self) -> None:
        """Its files and measurements."""
        if self.processes:
            self.processes.release()
        self.processes, self.places, self.stale = None, (), False

    def start(self, places: Sequence[int]) -> set[asyncio.Task[None]]:
        """Its first workers load as one, and later ones each by itself."""
        if self.replicas:
            self._loads |= {place: asyncio.create_task(self._grow(place)) for place in places}
        else:
            self._loads |= dict.fromkeys(places, asyncio.create_task(self._load(places)))
        self._set(places, ReplicaState.STARTING)
        self.asleep = False
        return {self._loads[place] for place in places}

    def stop(self, places: Sequence[int]) -> Coroutine[Any, Any, None]:
        """A load is cancelled here and now, as one that ended next would mark them as serving."""
        self._set(places, ReplicaState.STOPPING)
        loads = {self._loads.pop(place) for place in places}
        for load in loads:
            load.cancel()
        return self._unload(places, loads)

    async def _load(self, places: Sequence[int]) -> None:
        assert self.processes
        started = time.monotonic()
        try:
            await self.processes.start(places)
        except LaunchError as error:
            await self._vacate(places)
            self.fail(str(error))
            return
        self._set(places, ReplicaState.SERVING)
        self.failure, self.ordered_at, self.has_loaded, self.late = "", None, True, False
        self.reset_back_off()
        if not self.fixed:
            where = self.processes.label(places)
            log.info("loaded %s on %s in %.1f s", self.name, where, time.monotonic() - started)

    async def _grow(self, place: int) -> None:
        assert self.processes
        where = self.processes.label([place])
        if failure := await self.processes.add(place):
            log.warning("%s cannot spread to %s: %s", self.name, where, failure)
            self._back_off()
            await self._vacate([place])
        else:
            log.info("%s has spread to %s", self.name, where)
            self._set([place], ReplicaState.SERVING)

    async def _unload(self, places: Sequence[int], loads: set[asyncio.Task[None]]) -> None:
        assert self.processes
        where = self.processes.label(places)
        await asyncio.wait(loads)
        await self._vacate(places)
        log.info("%s has left %s", self.name, where)

    async def _vacate(self, places: Sequence[int]) -> None:
        assert self.processes
        await self.processes.retire(places)
        if self.replicas.keys() <= {*places}:
            await self.processes.stop()  # the tokenizer
        for place in places:
            self.replicas.pop(place, None)

    def _set(self, places: Sequence[int], state: ReplicaState) -> None:
        now = time.monotonic()
        for place in places:
            has_loaded = state is ReplicaState.SERVING
            load_seconds = now - self.replicas[place].since if has_loaded else 0.0
            self.replicas[place] = Replica(state, now, load_seconds)

    def _back_off(self) -> None:
        self._retry_at = time.monotonic() + self._delay
        self._delay = min(2 * self._delay, _LONGEST_DELAY)
