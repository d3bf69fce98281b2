"""A deployment's states, its back-off and its window of load."""

from functools import reduce

import pytest

from gateway.control.launcher.backoff import Backoff
from gateway.control.launcher.load_window import LoadWindow
from gateway.control.launcher.states import DeploymentState, Event, next_state


@pytest.mark.parametrize(
    ("events", "wanted"),
    [
        ("EVICT KEEP", "ACTIVE"),
        ("EVICT UNLOAD KEEP", "UNLOADING"),
        ("UNLOAD WAKE", "UNLOADING"),
        ("OUTDATE UNLOAD WAKE", "OUTDATED"),
        ("SLEEP STOPPED", "SLEEPING"),
        ("SLEEP OUTDATE STOPPED", "SLEEPING"),
        ("SLEEP OUTDATE WAKE STOPPED", "ACTIVE"),
        ("SLEEP UNLOAD STOPPED", "ACTIVE"),
        ("REMOVE WAKE OUTDATE STOPPED", "REMOVED"),
        ("REMOVE RELIST", "OUTDATED"),
    ],
)
def test_events_lead_to_a_state(events, wanted):
    events = [Event[name] for name in events.split()]
    assert reduce(next_state, events, DeploymentState.ACTIVE) is DeploymentState[wanted]


def test_a_model_can_be_removed_in_any_state():
    assert {next_state(state, Event.REMOVE) for state in DeploymentState} == {
        DeploymentState.REMOVED
    }


def test_the_delay_doubles_up_to_30_seconds_and_a_reset_ends_it():
    backoff = Backoff(4)
    assert [backoff.record_failure(100) for _ in range(5)] == [4, 8, 16, 30, 30]
    assert (backoff.is_waiting(129), backoff.is_waiting(130)) == (True, False)
    backoff.reset()
    assert (backoff.is_waiting(100), backoff.record_failure(100)) == (False, 4)


def test_the_steady_load_is_of_2_seconds_and_the_peak_of_5():
    window = LoadWindow()
    for second, n_tasks in enumerate([99, 20, 1, 1, 5, 7, 6]):
        window.add_sample(n_tasks, second)
    assert (window.steady, window.peak) == (5, 20)
