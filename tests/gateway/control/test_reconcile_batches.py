"""A batch gets only the memory that live requests do not use."""

from dataclasses import replace

import pytest

from gateway.control.launcher.reconcile import Actions, Replica, ReplicaState
from tests.gateway.control.test_reconcile import NOW, actions, model


def with_batch(snapshot):
    return replace(snapshot, traffic=replace(snapshot.traffic, has_batch=True))


def test_a_batch_loads_its_model_in_free_room_beside_a_busy_one():
    busy = model("busy", on="A", tasks=1)
    assert actions(busy, with_batch(model("wanted"))) == Actions(start={"wanted": [1]})


@pytest.mark.parametrize(
    ("other", "is_evicted"),
    [
        (model("other", on="A", used=NOW - 301), True),
        (model("other", on="A", used=NOW - 299), False),
        (model("other", on="A", tasks=1), False),
        (model("other", on="A", used=1, pinned=True), False),
        (with_batch(model("other", on="A", used=1)), False),
    ],
)
def test_a_batch_evicts_only_a_model_that_nobody_has_used_for_five_minutes(other, is_evicted):
    wanted = Actions(stop={"other": [0]}) if is_evicted else Actions()
    assert actions(other, with_batch(model("wanted")), most=1) == wanted


@pytest.mark.parametrize("state", [ReplicaState.STARTING, ReplicaState.SERVING])
def test_a_live_request_takes_the_room_of_a_batchs_model_at_once(state):
    working = replace(with_batch(model("working")), replicas={0: Replica(state, NOW)})
    assert actions(working, model("live", waited=0), most=1).stop == {"working": [0]}


def test_a_model_does_not_sleep_while_a_batch_has_lines_for_it():
    idle = model("idle", on="A", idle_seconds=1)
    assert (actions(idle).sleep, actions(with_batch(idle))) == ({"idle"}, Actions())
