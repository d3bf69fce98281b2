"""Decide which workers start and stop now, from each model's traffic and its measured bytes.

The decision is a pure function, and remembers nothing: once a request has left, no memory is held
for it. docs/router.md gives the rules as users see them.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from functools import partial
from typing import NamedTuple

from gateway.config.policy import HostPolicy
from protocol.launch.layout import HOST
from protocol.model_status import Traffic

# A model's turn is the time for which it may serve on while another waits for its memory.
_OPEN_PART_OF_TURN = 2 / 3  # for the rest it only finishes the requests that it has
_SHORTEST_TURN = 0.1  # of --models-wait
_TURN_TO_LOAD_RATIO = 4  # a turn is at least so many times as long as the load before it
_LONGEST_TURN_FOR_LOAD = 60.0  # seconds, so that the others do not wait out --queue-timeout
_NEXT_REQUEST_SECONDS = 1.0  # for a client to send its next request, before its model is idle

_SPREAD_PRESSURE = 0.5  # above it, a model spreads to GPUs that nobody uses
_PRESSURE_RATIO = 1.25  # by which a model's pressure must be higher, to take another's GPU
_SHORTEST_REPLICA_SECONDS = 5.0  # before a model that spreads may take a replica's GPU
_LONG_IDLE_SECONDS = 10.0  # after which a model that spreads may take a model's last GPU
_IDLE_FOR_BATCH_SECONDS = 300.0  # with no live request, after which a batch may evict a model


class ReplicaState(Enum):
    """The stage of one worker's life. It holds its memory in all three."""

    STARTING = auto()
    SERVING = auto()
    STOPPING = auto()


class Replica(NamedTuple):
    """A worker at one of a model's places."""

    state: ReplicaState
    since: float
    load_seconds: float = 0.0  # that it took to begin serving


@dataclass(frozen=True, eq=False)
class ModelSnapshot:
    """All that `reconcile` knows of one measured model."""

    name: str
    places: Sequence[Mapping[str, int]]  # where a worker may run, as its bytes on each device
    n_slots: int = 1  # of a worker
    elastic: bool = True  # if not, it takes all its places or none
    spreads: bool = True  # whether its load may get it more replicas
    pinned: bool = False  # whether its last replica never gives way
    idle_seconds: float = math.inf  # after which it sleeps
    replicas: Mapping[int, Replica] = field(default_factory=dict)  # by place
    traffic: Traffic = field(default_factory=Traffic)
    n_steady: int = 0  # the fewest tasks of the last seconds
    n_peak: int = 0  # the most tasks of the last seconds
    draining: bool = False
    unload_deadline: float | None = None  # if it was told to unload


@dataclass
class Actions:
    """What the launcher is to do, by the models' names. The numbers are places."""

    start: dict[str, list[int]] = field(default_factory=dict)
    stop: dict[str, list[int]] = field(default_factory=dict)
    drain: set[str] = field(default_factory=set)  # they take no new requests
    sleep: set[str] = field(default_factory=set)
    unplaceable: set[str] = field(default_factory=set)  # pinned models leave them no room
    evictions: dict[str, str] = field(default_factory=dict, compare=False)  # each one's reason


def reconcile(
    models: Sequence[ModelSnapshot], capacity: Mapping[str, int], policy: HostPolicy, now: float
) -> Actions:
    """Unload the models that are due, then load those that wait, or else add replicas."""
    plan = _Plan(models, capacity, policy, now)
    for model in models:
        plan.unload_if_due(model)

    waiting_since = {
        model: model.traffic.waiting_since
        for model in models
        if model.traffic.waiting_since is not None and plan.may_load(model)
    }
    waiting = sorted(waiting_since, key=waiting_since.__getitem__)
    for n, model in enumerate(waiting):
        plan.load(model, [waiting_since[each] for each in waiting[n:]])

    if not waiting:
        for model in sorted(models, key=plan.pressure, reverse=True):
            while plan.add_replica(model):
                pass
        for model in models:
            if model.traffic.has_batch and model.unload_deadline is None:
                plan.load_for_batch(model)
    return plan.actions


class _Worker(NamedTuple):
    """A replica that exists, or that is planned."""

    model: ModelSnapshot
    place: int

    @property
    def state(self) -> ReplicaState | None:
        """None for one that is only planned."""
        replica = self.model.replicas.get(self.place)
        return replica.state if replica else None

    @property
    def is_running(self) -> bool:
        return self.state in (ReplicaState.STARTING, ReplicaState.SERVING)


class _Option(NamedTuple):
    """Workers to start, and those that must stop for them."""

    wanted: list[_Worker]
    victims: list[_Worker]


class _Loss(IntEnum):
    """What an eviction takes away. The lowest goes first."""

    SPARE_REPLICA = auto()
    IDLE_MODEL = auto()
    BUSY_MODEL = auto()
    LOADING_MODEL = auto()


# Whether some workers of one model may be evicted, given all the workers that would stay otherwise.
_MayEvict = Callable[[list[_Worker], list[_Worker]], bool]


class _Plan:
    """The actions so far, and the workers that they lead to."""

    def __init__(
        self,
        models: Sequence[ModelSnapshot],
        capacity: Mapping[str, int],
        policy: HostPolicy,
        now: float,
    ) -> None:
        self._capacity = capacity
        self._policy = policy
        self._now = now
        # The workers that hold memory now, and those that will once all actions are done.
        self._current = [_Worker(model, place) for model in models for place in model.replicas]
        self._planned = [worker for worker in self._current if worker.is_running]
        self.actions = Actions()

    def workers_of(self, model: ModelSnapshot) -> list[_Worker]:
        return _of_model(model, self._planned)

    def pressure(self, model: ModelSnapshot) -> float:
        """Return its steady tasks for each of its slots."""
        return model.n_steady / max(len(self.workers_of(model)) * model.n_slots, 1)

    def unload_if_due(self, model: ModelSnapshot) -> None:
        """Stop a model that was told to unload, or that has been idle for long enough."""
        workers = self.workers_of(model)
        if model.unload_deadline is not None:
            self.actions.drain.add(model.name)
            if not model.traffic.n_requests or self._now >= model.unload_deadline:
                self._stop(workers)
        elif model.traffic.has_batch:
            return
        elif _serving(workers) and self._idle_time(model) >= model.idle_seconds:
            self.actions.sleep.add(model.name)
            self._stop(workers)

    def may_load(self, model: ModelSnapshot) -> bool:
        """Return whether it has no worker. One that is leaving loads only for paused replies."""
        if model.unload_deadline is not None:
            return not model.replicas and model.traffic.n_requests > 0
        return not self.workers_of(model)

    def load(self, model: ModelSnapshot, queue: Sequence[float]) -> None:
        """Find room for a model with no worker, and evict others once their turns are over.

        `queue` says since when it has waited, and then each model behind it.
        """
        option = self._best_option(_first_workers(model), _may_evict_for_load)
        if option is None:
            # A worker that is only planned holds room that may yet become free.
            if all(worker.is_running for worker in self._planned):
                self.actions.unplaceable.add(model.name)
            return
        evicted = [
            owner
            for owner in _models_of(option.victims)
            if len(_of_model(owner, option.victims)) == len(self.workers_of(owner))
        ]
        turn_used = min((self._turn_used(owner, queue) for owner in evicted), default=1)
        if turn_used >= _OPEN_PART_OF_TURN:
            self.actions.drain.update(owner.name for owner in evicted)
        if turn_used >= 1:
            is_at_limit = self._has_too_many_models(self._planned + option.wanted)
            needed = "place within --models-max" if is_at_limit else "memory"
            self._evict(option.victims, f"{model.name} needs its {needed}")
        self._start_when_free(option)

    def load_for_batch(self, model: ModelSnapshot) -> None:
        """Load a model that only a batch waits for, in room that nobody else is using."""
        if self.workers_of(model) or model.name in self.actions.stop:
            return
        option = self._best_option(_first_workers(model), self._may_evict_for_batch)
        if option:
            self._evict(option.victims, f"a batch for {model.name} needs its place")
            self._start_when_free(option)

    def _may_evict_for_batch(self, victims: list[_Worker], staying: list[_Worker]) -> bool:
        traffic = victims[0].model.traffic
        if traffic.has_batch or traffic.n_requests or traffic.waiting_since is not None:
            return False
        is_idle = self._now - traffic.used_at >= _IDLE_FOR_BATCH_SECONDS
        return is_idle and _serving(victims) == victims and _may_evict_for_load(victims, staying)

    def add_replica(self, model: ModelSnapshot) -> bool:
        """Give a busy model a replica on GPUs that others need less. Return whether it got one."""
        workers = self.workers_of(model)
        may_spread = model.spreads and _serving(workers) and model.name not in self.actions.drain
        if not may_spread or self.pressure(model) <= _SPREAD_PRESSURE:
            return False
        possible = [_Worker(model, place) for place in range(len(model.places))]
        choices = [[worker] for worker in possible if worker not in workers]
        may_evict = partial(self._may_evict_for_replica, model)
        option = self._best_option(choices, may_evict, exclusive=True)
        if option is None:
            return False
        self._evict(option.victims, f"{model.name} is busier, and needs another replica")
        self._start_when_free(option)
        return True

    def _may_evict_for_replica(
        self, model: ModelSnapshot, victims: list[_Worker], staying: list[_Worker]
    ) -> bool:
        owner, place = victims[0]
        if owner is model or _serving(victims) != victims:
            return False
        if not _may_evict_for_load(victims, staying):
            return False
        pressure = self.pressure(model)
        n_left = len(_of_model(owner, staying)) - len(victims)
        if n_left == 0:
            is_long_idle = self._idle_time(owner) >= _LONG_IDLE_SECONDS
            return pressure > 1 and is_long_idle and self._policy.autoload
        if self._now - owner.replicas[place].since < _SHORTEST_REPLICA_SECONDS:
            return False
        owner_pressure = owner.n_peak / (n_left * owner.n_slots)
        return owner_pressure == 0 or pressure > max(1, owner_pressure * _PRESSURE_RATIO)

    def _best_option(
        self, choices: Iterable[list[_Worker]], may_evict: _MayEvict, *, exclusive: bool = False
    ) -> _Option | None:
        """Return the choice of workers that harms others least, or None if none finds room."""
        options = []
        for wanted in choices:
            victims = self._find_victims(wanted, may_evict, exclusive)
            if victims is not None:
                options.append(_Option(wanted, victims))
        return min(options, key=self._harm, default=None)

    def _find_victims(
        self, wanted: list[_Worker], may_evict: _MayEvict, exclusive: bool
    ) -> list[_Worker] | None:
        """Return the cheapest workers whose eviction makes room, or None if none would.

        If `exclusive`, no busy model may stay on the same GPUs.
        """
        staying = list(self._planned)
        while True:
            too_many = self._has_too_many_models(staying + wanted)
            full = self._overfull_devices(staying + wanted) & _devices(wanted)
            blockers = [worker for worker in staying if too_many or full & _devices([worker])]
            if exclusive and not blockers:
                blockers = _busy_neighbours(wanted, staying)
            if not (blockers or full):
                return [worker for worker in self._planned if worker not in staying]

            candidates = []
            for worker in blockers:
                goes_alone = _is_spare(worker, staying) and not too_many
                victims = [worker] if goes_alone else _of_model(worker.model, staying)
                if may_evict(victims, staying):
                    candidates.append(victims)
            if not candidates:
                return None
            cheapest = min(candidates, key=partial(_eviction_cost, among=staying))
            staying = [worker for worker in staying if worker not in cheapest]

    def _harm(self, option: _Option) -> tuple[object, ...]:
        """Return a key that ranks options: first by the models that they unload."""
        wanted, victims = option
        costs = [
            _eviction_cost(_of_model(owner, victims), among=self._planned)
            for owner in _models_of(victims)
        ]
        unloads = [cost for cost in costs if cost[0] is not _Loss.SPARE_REPLICA]
        staying = [worker for worker in self._planned if worker not in victims]
        n_neighbours = len(_busy_neighbours(wanted, staying))
        must_wait = not self._can_start_now(wanted)
        return sorted(unloads, reverse=True), n_neighbours, costs, must_wait

    def _turn_used(self, model: ModelSnapshot, queue: Sequence[float]) -> float:
        """Return the part of a model's turn that is over. A turn begins once the model is ready.

        A turn is so short that nobody waits too long, unless the time would then go to loading.
        """
        if not _serving(self.workers_of(model)):
            is_only_for_batch = model.traffic.has_batch and model.traffic.waiting_since is None
            return 1.0 if is_only_for_batch else 0.0
        between_requests = (
            model.traffic.used_at > queue[0]
            and self._idle_time(model) < _NEXT_REQUEST_SECONDS
            and not model.draining
        )
        if not (model.traffic.n_requests or between_requests):
            return 1.0
        max_wait = self._policy.max_wait
        loaded_at = _loaded_at(model)
        start = max(loaded_at, queue[0])
        fair = min((since + max_wait - start) / n for n, since in enumerate(queue, 1))
        load_seconds = max(replica.load_seconds for replica in model.replicas.values())
        for_load = min(_TURN_TO_LOAD_RATIO * load_seconds, _LONGEST_TURN_FOR_LOAD)
        length = max(fair, for_load - (start - loaded_at), max_wait * _SHORTEST_TURN)
        return (self._now - start) / length

    def _idle_time(self, model: ModelSnapshot) -> float:
        traffic = model.traffic
        if traffic.n_requests or traffic.waiting_since is not None:
            return 0.0
        return self._now - max(traffic.used_at, _loaded_at(model))

    def _overfull_devices(self, workers: Iterable[_Worker]) -> set[str]:
        taken = Counter[str]()
        for model, place in workers:
            taken.update(model.places[place])
        return {device for device, n in taken.items() if n > self._capacity[device]}

    def _has_too_many_models(self, workers: Iterable[_Worker]) -> bool:
        return 0 < self._policy.max_models < len(_models_of(workers))

    def _can_start_now(self, wanted: list[_Worker]) -> bool:
        """Return whether they fit while the workers that are stopping still hold their memory."""
        siblings = _of_model(wanted[0].model, self._current)
        if siblings and (wanted[0] in siblings or not _serving(siblings)):
            return False
        together = self._current + wanted
        if self._overfull_devices(together) & _devices(wanted):
            return False
        return not self._has_too_many_models(together)

    def _evict(self, workers: Sequence[_Worker], reason: str) -> None:
        self._stop(workers)
        for worker in workers:
            self.actions.evictions.setdefault(worker.model.name, reason)

    def _stop(self, workers: Sequence[_Worker]) -> None:
        for worker in workers:
            self.actions.stop.setdefault(worker.model.name, []).append(worker.place)
            self._planned.remove(worker)

    def _start_when_free(self, option: _Option) -> None:
        """Keep the room from the models behind, and start the workers if it is free already."""
        wanted, victims = option
        self._planned = [worker for worker in self._planned if worker not in victims] + wanted
        if self._can_start_now(wanted):
            self._current += wanted
            for model, place in wanted:
                self.actions.start.setdefault(model.name, []).append(place)


def _first_workers(model: ModelSnapshot) -> list[list[_Worker]]:
    """Return the sets of workers with which a model that has none may start."""
    workers = [_Worker(model, place) for place in range(len(model.places))]
    return [[worker] for worker in workers] if model.elastic else [workers]


def _may_evict_for_load(victims: list[_Worker], staying: list[_Worker]) -> bool:
    """Spare a pinned model's last workers, and those planned for a model that has waited longer."""
    owner = victims[0].model
    if owner.pinned and _of_model(owner, staying) == victims:
        return False
    return all(worker.is_running for worker in victims)


def _eviction_cost(victims: list[_Worker], among: list[_Worker]) -> tuple[_Loss, float]:
    """Return a key that ranks evictions. Of one kind, the least used or the oldest goes first."""
    owner = victims[0].model
    if len(victims) < len(_of_model(owner, among)):
        return _Loss.SPARE_REPLICA, owner.n_peak / owner.n_slots
    if not _serving(victims):
        return _Loss.LOADING_MODEL, 0.0
    if owner.draining or not owner.traffic.n_requests:
        return _Loss.IDLE_MODEL, owner.traffic.used_at
    return _Loss.BUSY_MODEL, _loaded_at(owner)


def _busy_neighbours(wanted: list[_Worker], staying: list[_Worker]) -> list[_Worker]:
    """Return the workers on the wanted GPUs whose models have had tasks in the last seconds."""
    gpus = _devices(wanted) - {HOST}
    return [worker for worker in staying if worker.model.n_peak and gpus & _devices([worker])]


def _is_spare(worker: _Worker, staying: list[_Worker]) -> bool:
    """Return whether its model would serve on without it."""
    serving = _serving(_of_model(worker.model, staying))
    return worker.model.elastic and any(other != worker for other in serving)


def _of_model(model: ModelSnapshot, workers: Iterable[_Worker]) -> list[_Worker]:
    return [worker for worker in workers if worker.model is model]


def _models_of(workers: Iterable[_Worker]) -> list[ModelSnapshot]:
    return list(dict.fromkeys(worker.model for worker in workers))


def _serving(workers: Iterable[_Worker]) -> list[_Worker]:
    return [worker for worker in workers if worker.state is ReplicaState.SERVING]


def _devices(workers: Iterable[_Worker]) -> set[str]:
    return {device for model, place in workers for device in model.places[place]}


def _loaded_at(model: ModelSnapshot) -> float:
    times = (each.since for each in model.replicas.values() if each.state is ReplicaState.SERVING)
    return min(times, default=math.inf)
