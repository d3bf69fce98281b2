"""Who gets the GPUs. Cards hold 10 bytes, and a worker has 4 slots."""

from dataclasses import replace

import pytest

from gateway.config.policy import HostPolicy, ModelPolicy
from gateway.config.router import Residency
from gateway.control.launcher.reconcile import (
    Actions,
    ModelSnapshot,
    Replica,
    ReplicaState,
    reconcile,
)
from protocol.model_status import Traffic

NOW, CARDS = 1000.0, "ABCD"


def model(name, size=8, on="", tasks=0, used=900.0, waited=None, cards=CARDS, **more):
    since = None if waited is None else NOW - waited
    return ModelSnapshot(
        name,
        [{card: size} for card in cards],
        4,
        replicas={cards.index(card): Replica(ReplicaState.SERVING, 500.0) for card in on},
        traffic=Traffic(tasks, tasks, NOW if tasks else used, since),
        n_steady=tasks,
        n_peak=tasks,
        **more,
    )


def actions(*models, most=0, autoload=True):
    return reconcile(models, dict.fromkeys(CARDS, 10), HostPolicy(most, 30, autoload), NOW)


def test_small_models_share_a_card_and_a_big_one_takes_several():
    small = model("small", 4, "A", cards="A"), model("new", 4, waited=0, cards="A")
    assert actions(*small) == Actions(start={"new": [0]})
    big = replace(model("big", waited=0), places=[{"A": 8, "B": 8}, {"C": 8, "D": 8}])
    assert actions(model("one", on="A"), big) == Actions(start={"big": [1]})


def test_a_spare_replica_goes_before_an_idle_model_and_the_least_recent_of_those_first():
    old, recent, new = model("old", on="A", used=1), model("recent", on="B"), model("new", waited=0)
    assert actions(old, recent, model("busy", on="CD", tasks=9), new).stop == {"busy": [2]}
    assert actions(recent, old, model("busy", on="C", tasks=1), new, most=3).stop == {"old": [0]}


@pytest.mark.parametrize(
    ("waited", "wanted"),
    [
        (19, Actions()),
        (21, Actions(drain={"busy"})),
        (30, Actions(drain={"busy"}, stop={"busy": [0]})),
    ],
)
def test_a_busy_model_is_drained_and_then_paused(waited, wanted):
    assert actions(model("busy", on="A", tasks=1), model("new", waited=waited), most=1) == wanted


@pytest.mark.parametrize(
    ("served", "wanted"),
    [
        (10, Actions()),
        (30, Actions(drain={"slow"})),
        (36, Actions(drain={"slow"}, stop={"slow": [0]})),
    ],
)
def test_a_turn_begins_when_the_model_is_ready_and_is_long_beside_its_load(served, wanted):
    replica = Replica(ReplicaState.SERVING, NOW - served, load_seconds=9)
    slow = replace(model("slow", tasks=1), replicas={0: replica})
    assert actions(slow, model("new", waited=served + 40), most=1) == wanted


def test_a_client_keeps_its_model_between_two_requests():
    between = model("chat", on="A", used=NOW - 0.1)
    assert actions(between, model("new", waited=5), most=1) == Actions()


def test_memory_is_free_only_once_its_worker_has_ended():
    leaving = replace(model("old", cards="A"), replicas={0: Replica(ReplicaState.STOPPING, NOW)})
    assert actions(leaving, model("new", waited=0, cards="A")) == Actions()


def test_a_pinned_model_neither_gives_way_nor_sleeps():
    policy = ModelPolicy.on_demand(Residency(idle_seconds=1, pinned=True))
    pinned = model("pinned", on="A", pinned=policy.pinned, idle_seconds=policy.idle_seconds)
    assert actions(pinned, model("new", waited=99), most=1) == Actions(unplaceable={"new"})
    unpinned = replace(pinned, pinned=False, idle_seconds=1)
    assert actions(unpinned) == Actions(stop={"pinned": [0]}, sleep={"pinned"})


def test_a_model_given_with_m_never_gives_way_but_may_sleep():
    policy = ModelPolicy.resident(Residency(idle_seconds=200))
    own = model("m", on="A", pinned=policy.pinned, idle_seconds=policy.idle_seconds)
    assert actions(own, model("new", waited=99, cards="A")) == Actions(unplaceable={"new"})
    assert actions(replace(own, traffic=Traffic())) == Actions(stop={"m": [0]}, sleep={"m"})


def test_a_busy_model_spreads_as_far_as_its_load_goes():
    spread = [actions(model("m", on="A", tasks=n)).start.get("m") for n in (2, 3, 40)]
    assert spread == [None, [1], [1, 2, 3]]
    assert actions(model("m", on="A", tasks=40, elastic=False, cards="A")) == Actions()
    assert actions(model("m", on="A", tasks=40, spreads=False)) == Actions()


def test_an_idle_model_leaves_its_last_card_only_if_it_can_come_back():
    idle, busy = model("idle", on="A"), model("busy", on="BCD", tasks=40)
    assert actions(idle, busy).stop == {"idle": [0]}
    assert actions(idle, busy, autoload=False) == Actions()
    assert actions(model("idle", on="A", used=NOW - 3), busy) == Actions()


def test_under_any_steady_loads_the_replicas_settle_and_never_move_back():
    for loads in [(a, b) for a in range(1, 60, 3) for b in range(1, 60, 4)]:
        n, seen = 1, []
        while n not in seen:
            seen.append(n)
            first = model("first", on=CARDS[:n], tasks=loads[0])
            stop = actions(first, model("second", on=CARDS[n:], tasks=loads[1])).stop
            n += len(stop.get("second", ())) - len(stop.get("first", ()))
        assert n == seen[-1], loads
        assert n == 3 or loads[0] < max(9, 3 * loads[1])
