"""Which workers start and stop now, from each model's traffic and its measured bytes.

It remembers nothing: a request that leaves takes its claim with it.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from gateway.config.policy import HostPolicy
from protocol.launch.layout import HOST
from protocol.presence import Traffic

_LINGER = 1.0  # seconds for a client to send its next request, before its model counts as idle
_OPEN_PART = 2 / 3  # of a model's last turn; for the rest it only finishes what it has
_SHORTEST_TURN = 0.1  # of the wait
_LOADS_A_TURN = 4  # a turn is at least so many times as long as the load before it,
_LONGEST_EARNED = 60.0  # up to these seconds, so that the others do not wait out the queue's limit
_CROWDED = 0.5  # of its slots in use, a model spreads to GPUs that nobody uses
_ADVANTAGE = 1.25  # by which a model must be shorter of slots, to take another's GPU
_SETTLED, _LONG_IDLE = 5.0, 10.0  # seconds: a replica's least life; an idle model's


class ReplicaState(Enum):
    STARTING = auto()
    SERVING = auto()
    STOPPING = auto()


class Replica(NamedTuple):
    state: ReplicaState
    since: float
    load_seconds: float = 0.0  # that it took to begin serving


@dataclass(frozen=True, eq=False)
class ModelState:
    """A model that has been measured."""

    name: str
    places: Sequence[Mapping[str, int]]  # where a worker may run, as its bytes on each device
    n_slots: int = 1  # of a worker
    elastic: bool = True  # if not, it takes all its places or none
    pinned: bool = False
    idle_seconds: float = math.inf
    replicas: Mapping[int, Replica] = field(default_factory=dict)  # by place
    traffic: Traffic = field(default_factory=Traffic)
    n_steady: int = 0  # tasks that it has had throughout the last seconds,
    n_peak: int = 0  # and at most
    draining: bool = False
    unload_deadline: float | None = None  # if it was told to
    spreads: bool = True  # whether its load may get it more replicas


@dataclass
class Actions:
    """By the models' names. The numbers are those of their places."""

    start: dict[str, list[int]] = field(default_factory=dict)
    stop: dict[str, list[int]] = field(default_factory=dict)
    drain: set[str] = field(default_factory=set)  # they take no new requests
    sleep: set[str] = field(default_factory=set)
    unplaceable: set[str] = field(default_factory=set)  # pinned models leave them no room


_Spot = tuple[ModelState, int]


def reconcile(
    models: Sequence[ModelState], free_bytes: Mapping[str, int], policy: HostPolicy, now: float
) -> Actions:
    reconciler = _Reconciler(models, free_bytes, policy, now)
    for model in models:
        reconciler.retire(model)
    absent = (t for t in models if not reconciler.spots_of(t) and t.unload_deadline is None)
    waiting = sorted((t for t in absent if t.traffic.waiting_since is not None), key=_since)
    for n, model in enumerate(waiting):
        reconciler.place(model, [_since(each) for each in waiting[n:]])
    if not waiting:
        for model in sorted(models, key=reconciler.pressure, reverse=True):
            while reconciler.spread(model):
                pass
    return reconciler.actions


class _Reconciler:
    """`_held` is what has memory now, and `_kept` what will have it once all actions are made."""

    def __init__(
        self,
        models: Sequence[ModelState],
        free_bytes: Mapping[str, int],
        policy: HostPolicy,
        now: float,
    ) -> None:
        self._rooms, self._policy, self._now = free_bytes, policy, now
        self._held = [(model, place) for model in models for place in model.replicas]
        self._kept = [spot for spot in self._held if _state(spot) is not ReplicaState.STOPPING]
        self.actions = Actions()

    def spots_of(self, model: ModelState) -> list[_Spot]:
        return _of(model, self._kept)

    def pressure(self, model: ModelState) -> float:
        return model.n_steady / max(len(self.spots_of(model)) * model.n_slots, 1)

    def retire(self, model: ModelState) -> None:
        """If it was told to leave, or has been idle for long enough."""
        spots, busy = self.spots_of(model), model.traffic.n_requests
        if model.unload_deadline is not None:
            self.actions.drain.add(model.name)
            if not busy or self._now >= model.unload_deadline:
                self._stop(spots)
        elif _serving(spots) and self._idle(model) >= model.idle_seconds:
            self.actions.sleep.add(model.name)
            self._stop(spots)

    def place(self, model: ModelState, queue: Sequence[float]) -> None:
        """`queue` says since when it has waited, and then each model behind it."""
        spots = [(model, place) for place in range(len(model.places))]
        options = [[spot] for spot in spots] if model.elastic else [spots]
        found = [
            (wanted, victims)
            for wanted in options
            if (victims := self._victims(wanted, self._may_evict)) is not None
        ]
        if not found:
            if all(map(_runs, self._kept)):  # so it is not that another has claimed the room
                self.actions.unplaceable.add(model.name)
            return
        wanted, victims = min(found, key=lambda option: self._harm(*option))
        leavers = {owner for owner, _ in victims if len(_of(owner, victims)) == self._n(owner)}
        turns = {owner: self._turn_used(owner, queue) for owner in leavers}
        if min(turns.values(), default=1) >= _OPEN_PART:
            self.actions.drain.update(owner.name for owner in leavers)
        if min(turns.values(), default=1) >= 1:
            self._stop(victims)
        self._claim(wanted, victims)

    def spread(self, model: ModelState) -> bool:
        """Give it one more replica, on GPUs that are idle or that another model needs less."""
        own, pressure = self.spots_of(model), self.pressure(model)
        may_grow = model.spreads and _serving(own) and model.name not in self.actions.drain
        if pressure <= _CROWDED or not may_grow:
            return False

        def yields(spots: Sequence[_Spot], kept: Sequence[_Spot]) -> bool:
            owner = spots[0][0]
            if owner is model or _serving(spots) != spots or not self._may_evict(spots, kept):
                return False
            if not (n_left := len(_of(owner, kept)) - len(spots)):
                return pressure > 1 and self._policy.autoload and self._idle(owner) >= _LONG_IDLE
            settled = self._now - owner.replicas[spots[0][1]].since >= _SETTLED
            theirs = owner.n_peak / (n_left * owner.n_slots)
            return settled and (not theirs or pressure > max(1, theirs * _ADVANTAGE))

        free = [(model, n) for n in range(len(model.places)) if (model, n) not in own]
        found = [
            ([spot], victims)
            for spot in free
            if (victims := self._victims([spot], yields, alone=True)) is not None
        ]
        if found:
            wanted, victims = min(found, key=lambda option: self._harm(*option))
            self._stop(victims)
            self._claim(wanted, victims)
        return bool(found)

    def _victims(
        self,
        wanted: Sequence[_Spot],
        may_take: Callable[[Sequence[_Spot], Sequence[_Spot]], bool],
        *,
        alone: bool = False,
    ) -> list[_Spot] | None:
        """The cheapest that make room. If `alone`, no busy model may stay on the same GPUs."""
        kept = list(self._kept)
        while True:
            short, crowd = self._short([*kept, *wanted]), self._too_many([*kept, *wanted])
            blockers = [s for s in kept if crowd or short & _devices(wanted) & _devices([s])]
            blockers = blockers or (self._rivals(wanted, kept) if alone else [])
            if not (blockers or short & _devices(wanted)):
                return [spot for spot in self._kept if spot not in kept]
            units = [
                [spot] if _is_spare(spot, kept) and not crowd else _of(spot[0], kept)
                for spot in blockers
            ]
            if not (units := [unit for unit in units if may_take(unit, kept)]):
                return None
            cheapest = min(units, key=lambda unit: self._cost(unit, kept))
            kept = [spot for spot in kept if spot not in cheapest]

    def _may_evict(self, spots: Sequence[_Spot], kept: Sequence[_Spot]) -> bool:
        """What was claimed a moment ago, for a model that has waited longer, stays."""
        owner = spots[0][0]
        return all(map(_runs, spots)) and not (owner.pinned and _of(owner, kept) == spots)

    def _cost(self, spots: Sequence[_Spot], kept: Sequence[_Spot]) -> tuple[int, float]:
        """A spare replica; then the model that is idle, or has had its turn, for longest."""
        owner = spots[0][0]
        if len(spots) < len(_of(owner, kept)):
            return 0, owner.n_peak / owner.n_slots
        if not _serving(spots):
            return 3, 0.0
        if owner.draining or not owner.traffic.n_requests:
            return 1, owner.traffic.used_at
        return 2, _loaded_at(owner)

    def _harm(self, wanted: Sequence[_Spot], victims: Sequence[_Spot]) -> tuple[object, ...]:
        owners = dict.fromkeys(owner for owner, _ in victims)
        costs = [self._cost(_of(owner, victims), self._kept) for owner in owners]
        staying = [spot for spot in self._kept if spot not in victims]
        evictions = sorted((cost for cost in costs if cost[0]), reverse=True)
        return evictions, len(self._rivals(wanted, staying)), costs, not self._has_room(wanted)

    def _turn_used(self, owner: ModelState, queue: Sequence[float]) -> float:
        """How much of its last turn is over. It is counted from when the model was ready.

        A turn is so short that nobody waits too long, unless the time would then go to loading.
        """
        if not _serving(self.spots_of(owner)):
            return 0.0
        traffic, wait, loaded_at = owner.traffic, self._policy.max_wait, _loaded_at(owner)
        paused = traffic.used_at > queue[0] and self._idle(owner) < _LINGER and not owner.draining
        if not (traffic.n_requests or paused):
            return 1.0
        start = max(loaded_at, queue[0])
        length = min((since + wait - start) / n for n, since in enumerate(queue, 1))
        load_seconds = max(replica.load_seconds for replica in owner.replicas.values())
        earned = min(_LOADS_A_TURN * load_seconds, _LONGEST_EARNED) - (start - loaded_at)
        return (self._now - start) / max(length, earned, wait * _SHORTEST_TURN)

    def _idle(self, model: ModelState) -> float:
        traffic = model.traffic
        if traffic.n_requests or traffic.waiting_since is not None:
            return 0.0
        return self._now - max(traffic.used_at, _loaded_at(model))

    def _rivals(self, wanted: Sequence[_Spot], kept: Sequence[_Spot]) -> list[_Spot]:
        gpus = _devices(wanted) - {HOST}
        return [spot for spot in kept if spot[0].n_peak and gpus & _devices([spot])]

    def _n(self, model: ModelState) -> int:
        return len(self.spots_of(model))

    def _short(self, spots: Iterable[_Spot]) -> set[str]:
        taken = Counter[str]()
        for model, place in spots:
            taken.update(model.places[place])
        return {device for device, n in taken.items() if n > self._rooms[device]}

    def _too_many(self, spots: Iterable[_Spot]) -> bool:
        return 0 < self._policy.max_models < len({model for model, _ in spots})

    def _has_room(self, wanted: Sequence[_Spot]) -> bool:
        """Now, while those that are leaving still hold their memory."""
        together, own = [*self._held, *wanted], _of(wanted[0][0], self._held)
        if own and (wanted[0] in own or not _serving(own)):
            return False
        return not (self._short(together) & _devices(wanted) or self._too_many(together))

    def _stop(self, spots: Sequence[_Spot]) -> None:
        for spot in spots:
            self.actions.stop.setdefault(spot[0].name, []).append(spot[1])
            self._kept.remove(spot)

    def _claim(self, wanted: Sequence[_Spot], victims: Sequence[_Spot]) -> None:
        self._kept = [*(spot for spot in self._kept if spot not in victims), *wanted]
        if self._has_room(wanted):
            self._held += wanted
            self.actions.start.setdefault(wanted[0][0].name, []).extend(n for _, n in wanted)


def _since(model: ModelState) -> float:
    return model.traffic.waiting_since or 0.0


def _state(spot: _Spot) -> ReplicaState | None:
    """None for one that is only claimed."""
    replica = spot[0].replicas.get(spot[1])
    return replica.state if replica else None


def _runs(spot: _Spot) -> bool:
    return _state(spot) in (ReplicaState.STARTING, ReplicaState.SERVING)


def _of(model: ModelState, spots: Iterable[_Spot]) -> list[_Spot]:
    return [spot for spot in spots if spot[0] is model]


def _serving(spots: Iterable[_Spot]) -> list[_Spot]:
    return [spot for spot in spots if _state(spot) is ReplicaState.SERVING]


def _is_spare(spot: _Spot, kept: Sequence[_Spot]) -> bool:
    return spot[0].elastic and any(other != spot for other in _serving(_of(spot[0], kept)))


def _devices(spots: Iterable[_Spot]) -> set[str]:
    return {device for model, place in spots for device in model.places[place]}


def _loaded_at(model: ModelState) -> float:
    times = (each.since for each in model.replicas.values() if each.state is ReplicaState.SERVING)
    return min(times, default=math.inf)
