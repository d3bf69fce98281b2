"""One listed model over time: its state, its replicas and its failures."""

import asyncio
import logging
import math
import time
from collections.abc import Coroutine, Iterator, Sequence
from dataclasses import replace
from typing import Any

from gateway.config.policy import ModelPolicy
from gateway.control.launcher.backoff import Backoff
from gateway.control.launcher.listed import ListedModel
from gateway.control.launcher.load_window import LoadWindow
from gateway.control.launcher.processes import ModelProcesses
from gateway.control.launcher.reconcile import ModelSnapshot, Replica, ReplicaState
from gateway.control.launcher.states import DeploymentState, Event, next_state
from protocol.launch.facts import LaunchError
from protocol.model_status import ModelStatus, Traffic

log = logging.getLogger("slotpool")

_FIRST_RETRY_SECONDS = 1.0
_ASLEEP = (DeploymentState.SLEEPING, DeploymentState.OUTDATED_ASLEEP)
_OUTDATED = (DeploymentState.OUTDATED, DeploymentState.OUTDATED_ASLEEP, DeploymentState.REMOVED)


class Deployment:
    """One model on this host. It starts and stops the replicas that `reconcile` chooses.

    A replica is a worker at one of the model's places.
    """

    def __init__(self, listed: ListedModel, worker_ids: Iterator[int]) -> None:
        self.name = listed.settings.name
        self.listed = listed
        self.state = DeploymentState.ACTIVE
        self.failure = ""  # why the last measuring or load failed
        self.has_loaded = False  # at any time
        self.load_ordered_at: float | None = None  # by other means than a request
        self.unload_deadline: float | None = None  # for its requests, once it is told to unload
        self.operation: asyncio.Task[None] | None = None  # measuring, or a rolling reload

        # Measuring sets these three.
        self.processes: ModelProcesses | None = None
        self.measured = listed  # as it was listed then
        self.places: Sequence[dict[str, int]] = ()  # the bytes of each, by device

        self.replicas: dict[int, Replica] = {}  # by place
        self.traffic = Traffic()
        self._load_tasks: dict[int, asyncio.Task[None]] = {}  # by place
        self._last_stop_at = -math.inf  # of a replica
        self._load_window = LoadWindow()
        self._backoff = Backoff(_FIRST_RETRY_SECONDS)
        # What a model that starts with the server shows, until it has first loaded.
        self._startup_status = ModelStatus.STARTING if self.policy.starts_with_server else None
        self._unused_ids = worker_ids
        self._ids: list[int] = []
        if self.policy.load_at_start:
            self.order_load()

    @property
    def policy(self) -> ModelPolicy:
        return self.listed.policy

    @property
    def is_elastic(self) -> bool:
        """Whether it can run on any one of its places, and not only on all."""
        return not self.policy.starts_all_replicas and self.measured.settings.workers <= 1

    @property
    def is_serving(self) -> bool:
        return any(each.state is ReplicaState.SERVING for each in self.replicas.values())

    @property
    def is_starting(self) -> bool:
        return any(each.state is ReplicaState.STARTING for each in self.replicas.values())

    @property
    def is_draining(self) -> bool:
        """Whether it takes no new requests."""
        return self.state is DeploymentState.EVICTING or self.unload_deadline is not None

    @property
    def is_wanted(self) -> bool:
        """Whether an order, a request or a batch waits for it to load."""
        return self._is_awaited or (self.traffic.has_batch and not self.replicas)

    @property
    def _is_awaited(self) -> bool:
        return self.load_ordered_at is not None or self.traffic.waiting_since is not None

    @property
    def is_outdated(self) -> bool:
        """Whether its measurements are dropped once its processes have ended."""
        return self.state in _OUTDATED

    @property
    def is_removed(self) -> bool:
        return self.state is DeploymentState.REMOVED

    @property
    def is_backing_off(self) -> bool:
        return self._backoff.is_waiting(time.monotonic())

    @property
    def delays_startup(self) -> bool:
        """Whether the server's start still waits for it."""
        is_late = self._startup_status is ModelStatus.LATE
        return self._is_awaited and not self.failure and not is_late

    @property
    def needs_new_files(self) -> bool:
        """Whether it must fetch its files again before it loads.

        A model with paused replies keeps the files that were accepted, and so does one that takes
        new files by a rolling reload. None can keep a file that was overwritten.
        """
        if not (self.is_wanted and self.processes):
            return False
        if (self.policy.rolling_reload or self.traffic.n_requests) and not self.failure:
            return self.processes.has_overwritten_files
        return self.processes.has_other_files

    @property
    def status(self) -> ModelStatus:
        """What its queue is told, and clients see."""
        is_ordered = self.load_ordered_at is not None
        if self.is_serving and not self.is_draining:
            return ModelStatus.LOADED
        if self.state in _ASLEEP:
            return ModelStatus.SLEEPING
        if self.replicas and not self.is_starting and not is_ordered:
            return ModelStatus.DRAINING
        if self.failure and self.is_backing_off:
            return ModelStatus.FAILED
        if self._startup_status is not None:
            return ModelStatus.LATE if self.failure else self._startup_status
        if self.replicas or is_ordered or (self.operation and self.is_wanted):
            return ModelStatus.LOADING
        return ModelStatus.UNLOADED

    def must_finish_replies(self, now: float) -> bool:
        """Return whether it is leaving, but has replies that may still end in their time.

        If another model takes its room meanwhile, it loads again for them.
        """
        if self.state not in (DeploymentState.UNLOADING, DeploymentState.REMOVED):
            return False
        has_time = self.unload_deadline is not None and now < self.unload_deadline
        return has_time and self.traffic.n_requests > 0 and not self.failure

    def worker_ids(self) -> Iterator[int]:
        """Yield the same ids at each measuring, so that its workers keep their counters."""
        yield from list(self._ids)
        for id in self._unused_ids:
            self._ids.append(id)
            yield id

    def record_traffic(self, traffic: Traffic, now: float) -> None:
        self.traffic = traffic
        self._load_window.add_sample(traffic.n_tasks, now)

    def snapshot(self) -> ModelSnapshot:
        """Return what `reconcile` is to know. While it backs off, it asks for no workers."""
        assert self.processes
        waiting_since = None
        n_steady = 0
        has_batch = False
        if not self.is_backing_off:
            has_batch = self.traffic.has_batch
            times = (self.load_ordered_at, self.traffic.waiting_since)
            waiting_since = min((each for each in times if each is not None), default=None)
            n_steady = self._load_window.steady
        if waiting_since is not None and self.unload_deadline is not None:
            # A load would serve only its paused replies, so older requests give it no lead.
            waiting_since = max(waiting_since, self._last_stop_at)
        return ModelSnapshot(
            self.name,
            self.places,
            self.processes.n_slots,
            elastic=self.is_elastic,
            spreads=not self.measured.settings.workers,
            pinned=self.policy.pinned,
            idle_seconds=self.policy.idle_seconds,
            replicas=dict(self.replicas),
            traffic=replace(self.traffic, waiting_since=waiting_since, has_batch=has_batch),
            n_steady=n_steady,
            n_peak=self._load_window.peak,
            draining=self.is_draining,
            unload_deadline=self.unload_deadline,
        )

    def handle(self, event: Event) -> None:
        """Change its state as the table in `states.py` says."""
        self.state = next_state(self.state, event)

    def order_load(self) -> None:
        """Have it load without a request, and without waiting out a back-off."""
        self.handle(Event.WAKE)
        self._backoff.reset()
        if self.load_ordered_at is None and (self.is_draining or not self.is_serving):
            self.load_ordered_at = time.monotonic()

    def retry_load(self) -> None:
        """Have it load without a request, once its back-off has passed."""
        if self.load_ordered_at is None and self.unload_deadline is None:
            self.load_ordered_at = time.monotonic()

    def order_unload(self, cause: Event, drain_seconds: float) -> None:
        """Have it unload once its requests have ended, or have had `drain_seconds`."""
        self.handle(cause)
        self.load_ordered_at = None
        if self.unload_deadline is None:
            self.unload_deadline = time.monotonic() + drain_seconds

    def relist(self, listed: ListedModel) -> None:
        """Take its entry from a new configuration. Running workers stay as they are."""
        previous = self.listed
        was_removed = self.is_removed
        self.listed = listed
        self.handle(Event.RELIST)
        self._backoff.reset()
        if not self.processes and not listed.runs_like(previous):
            self.handle(Event.OUTDATE)  # a measuring of the old settings may be under way
            self.failure = ""
        never_sleeps = self.policy.idle_seconds == math.inf
        if self.policy.pinned and (was_removed or never_sleeps):
            self.order_load()

    def mark_late(self) -> None:
        """Let the server be ready without it."""
        if self._startup_status is not None:
            self._startup_status = ModelStatus.LATE

    def fail(self, cause: str) -> None:
        """Record a failure, and back off. A pinned model then tries again by itself."""
        now = time.monotonic()
        self.failure = cause
        self.handle(Event.WAKE)
        tries_again = self.policy.pinned and self.unload_deadline is None
        self.load_ordered_at = now if tries_again else None
        self._backoff.record_failure(now)

    def drop_measurements(self) -> None:
        """Close its files, and forget its places."""
        if self.processes:
            self.processes.close_files()
        self.processes = None
        self.places = ()

    def start_replicas(self, places: Sequence[int]) -> set[asyncio.Task[None]]:
        """Begin to load, and return the tasks. The first replicas share one, and fail together."""
        if self.replicas:
            tasks = {place: asyncio.create_task(self._load_another(place)) for place in places}
        else:
            tasks = dict.fromkeys(places, asyncio.create_task(self._load_first(places)))
        self._load_tasks |= tasks
        self._set_replicas(places, ReplicaState.STARTING)
        self.handle(Event.WAKE)
        return set(tasks.values())

    def stop_replicas(
        self, places: Sequence[int], eviction: str | None
    ) -> Coroutine[Any, Any, None]:
        """Mark the replicas as stopping, and return the coroutine that ends them.

        `eviction` says which other model they give way to, if they do.
        Their loads are cancelled at once, as one that ended next would mark them as serving.
        """
        assert self.processes
        reason = eviction or self.state.value
        log.info("unloading %s from %s: %s", self.name, self.processes.label(places), reason)
        self._set_replicas(places, ReplicaState.STOPPING)
        load_tasks = {self._load_tasks.pop(place) for place in places}
        for task in load_tasks:
            task.cancel()
        return self._unload(places, load_tasks)

    async def _load_first(self, places: Sequence[int]) -> None:
        assert self.processes
        started = time.monotonic()
        where = self.processes.label(places)
        log.info("loading %s on %s", self.name, where)
        try:
            await self.processes.start(places)
        except LaunchError as error:
            await self._end_processes(places)
            self.fail(str(error))
            return
        self._set_replicas(places, ReplicaState.SERVING)
        self.failure = ""
        if self.unload_deadline is None:  # or else the order is for after the unloading
            self.load_ordered_at = None
        self.has_loaded = True
        self._startup_status = None
        self._backoff.reset()
        log.info("loaded %s on %s in %.1f s", self.name, where, time.monotonic() - started)

    async def _load_another(self, place: int) -> None:
        assert self.processes
        where = self.processes.label([place])
        try:
            await self.processes.add_worker(place)
        except LaunchError as error:
            log.warning("%s cannot spread to %s: %s", self.name, where, error)
            self._backoff.record_failure(time.monotonic())
            await self._end_processes([place])
        else:
            log.info("%s has spread to %s", self.name, where)
            self._set_replicas([place], ReplicaState.SERVING)

    async def _unload(self, places: Sequence[int], load_tasks: set[asyncio.Task[None]]) -> None:
        assert self.processes
        where = self.processes.label(places)
        await asyncio.wait(load_tasks)
        await self._end_processes(places)
        log.info("%s has left %s", self.name, where)

    async def _end_processes(self, places: Sequence[int]) -> None:
        """End these replicas' workers, and the tokenizer if no other is left."""
        assert self.processes
        await self.processes.retire_workers(places)
        if self.replicas.keys() <= set(places):
            await self.processes.stop()
        for place in places:
            self.replicas.pop(place, None)
        self._last_stop_at = time.monotonic()

    def _set_replicas(self, places: Sequence[int], state: ReplicaState) -> None:
        now = time.monotonic()
        for place in places:
            if state is ReplicaState.SERVING:
                self.replicas[place] = Replica(state, now, now - self.replicas[place].since)
            else:
                self.replicas[place] = Replica(state, now)
