"""A conversation whose worker is full, while another has a free slot."""

from dataclasses import replace

import pytest

from protocol.messages import State, Step
from tests.gateway.pool.scripted import ScriptedPool

HISTORY = [1] * 320
HOME, OTHER, NOWHERE = 0, 1, None


def crowded(token_seconds=0.01, blocker=(2,), **admission):
    """HISTORY is cached at home, whose one slot is busy. Computing it would take 3.2 s."""
    scripted = ScriptedPool(2, n_slots=1, **admission)
    scripted.submit(HISTORY, pin=HOME)
    scripted.finish()
    prefill = Step((), n_tokens=320, seconds=320 * token_seconds)
    scripted.pool.receive(scripted.workers[HOME].member, prefill)
    scripted.submit(blocker, pin=HOME)
    return scripted


def after(scripted, seconds, job):
    scripted.now += seconds
    scripted.pool.tick(seconds)
    return job.worker_id


def test_it_takes_its_own_workers_next_slot():
    scripted = crowded()
    [job] = scripted.submit([*HISTORY, 9]).jobs
    assert after(scripted, 1, job) == NOWHERE
    scripted.finish()
    assert job.worker_id == HOME


def test_it_moves_once_it_has_waited_as_long_as_computing_would_take():
    scripted = crowded()
    [job] = scripted.submit([*HISTORY, 9]).jobs
    assert [after(scripted, seconds, job) for seconds in (2, 1.1, 0.2)] == [NOWHERE, NOWHERE, OTHER]


def test_it_moves_well_before_the_queue_would_give_it_up():
    scripted = crowded(token_seconds=1)
    [job] = scripted.submit([*HISTORY, 9]).jobs
    assert [after(scripted, seconds, job) for seconds in (4.9, 0.2)] == [NOWHERE, OTHER]


def test_a_late_timer_moves_it_and_does_not_time_it_out():
    scripted = crowded(token_seconds=1)
    request = scripted.submit([*HISTORY, 9])
    assert (after(scripted, 11, request.jobs[0]), request.error) == (OTHER, None)


@pytest.mark.parametrize("why", [{"max_queue": 0}, {"token_seconds": 1e-4}], ids=str)
def test_it_moves_at_once_if_the_queue_has_no_room_or_computing_is_quick(why):
    assert crowded(**why).submit([*HISTORY, 9]).jobs[0].worker_id == OTHER


def test_it_does_not_hold_up_the_other_tasks_of_its_request():
    assert crowded().submit([*HISTORY, 9], n_tasks=3).jobs[0].worker_id == OTHER


def test_others_may_use_the_free_slot_but_do_not_starve_it():
    scripted = crowded()
    [job] = scripted.submit([*HISTORY, 9]).jobs
    for n in range(4):
        assert job.worker_id == NOWHERE
        assert scripted.submit([10 + n], n_predict=1).jobs[0].worker_id == OTHER
        scripted.workers[OTHER].step()
    assert job.worker_id == OTHER


@pytest.mark.parametrize("prompt", [[*HISTORY, 9], [3] * 320], ids=["shared", "being computed"])
def test_a_prefix_that_others_use_too_is_computed_on_the_free_worker(prompt):
    assert crowded(blocker=prompt).submit([*prompt, 8]).jobs[0].worker_id == OTHER


def test_it_does_not_wait_for_a_worker_that_has_died_or_that_drains_and_has_published():
    draining, dying = crowded(), crowded()
    jobs = [scripted.submit([*HISTORY, 9]).jobs[0] for scripted in (draining, dying)]
    home = draining.workers[HOME].member
    draining.pool.update(home, replace(home.status, state=State.DRAINING))
    assert after(draining, 0.1, jobs[0]) == NOWHERE
    draining.pool.receive(home, Step((), published=tuple(draining.workers[HOME].cached)))
    after(draining, 0.1, jobs[0])
    dying.workers[HOME].die()
    dying.finish()
    assert [job.worker_id for job in jobs] == [OTHER, OTHER]
