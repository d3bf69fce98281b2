"""Waiting, loading or computing, for a conversation whose cache any worker of a host can load."""

from dataclasses import replace

from gateway.pool.stats import Miss
from gateway.pool.worker import Origin
from protocol.costs import Costs
from protocol.messages import Feature, State, Step, TierUse
from protocol.results import Final, Preempted, Progress, StopType, Tier
from tests.gateway.pool.scripted import ScriptedPool, model_info

HISTORY = [1] * 1000
HOME, NOWHERE = 0, None
COSTS = Costs(((1, 0.01), (100, 1.0)), copy_byte=1e-9, token_bytes=1000)  # 10 s for HISTORY


def pool_with_history(n_workers=2):
    scripted = ScriptedPool(n_workers, n_slots=1)
    for worker in scripted.workers:
        scripted.pool.join(worker.member, worker, model_info(n_slots=1), tuple(Feature), COSTS)
    [job] = scripted.submit(HISTORY, pin=HOME).jobs
    scripted.submit([2], pin=HOME)
    del scripted.workers[HOME].tasks[id := job.task_id]
    tell(scripted, Final(id, StopType.LIMIT, "", False, 0), stored=((id, 1000),))
    return scripted, id


def tell(scripted, *results, worker=HOME, **output):
    scripted.pool.receive(scripted.workers[worker].member, Step(results, **output))


def test_it_waits_for_its_worker_only_until_its_cache_is_published():
    scripted, id = pool_with_history()
    [job] = scripted.submit([*HISTORY, 9]).jobs
    assert job.worker_id == NOWHERE
    tell(scripted, published=(id,))
    assert job.worker_id == 1


def test_where_reading_is_slow_it_waits_as_long_as_that_would_take():
    scripted, id = pool_with_history()
    scripted.workers[1].member.tiers = (TierUse(Tier.DISK, 0, 1, byte_seconds=3e-6),)
    tell(scripted, published=(id,))
    [job] = scripted.submit([*HISTORY, 9]).jobs
    places = []
    for seconds in 2.5, 1:
        scripted.now += seconds
        scripted.pool.tick(seconds)
        places.append(job.worker_id)
    assert places == [NOWHERE, 1]


def test_it_waits_for_a_draining_worker_to_publish():
    scripted, id = pool_with_history()
    home = scripted.workers[HOME].member
    scripted.pool.update(home, replace(home.status, state=State.DRAINING))
    [job] = scripted.submit([*HISTORY, 9]).jobs
    assert job.worker_id == NOWHERE
    tell(scripted, published=(id,))
    assert job.worker_id == 1


def test_a_preempted_task_moves_once_its_cache_can_follow():
    scripted = ScriptedPool(2, n_slots=2)
    for worker in scripted.workers:
        scripted.pool.join(worker.member, worker, model_info(), tuple(Feature), COSTS)
    scripted.submit([2], pin=0)
    [job] = scripted.submit(HISTORY, pin=1).jobs
    del scripted.workers[HOME].tasks[id := job.task_id]
    tell(scripted, Preempted(id), stored=((id, 1000),))
    assert not job.has_slot
    tell(scripted, published=(id,), evicted=(id,))
    assert (job.has_slot, job.worker_id) == (True, 1)


def test_it_goes_to_the_host_that_has_it():
    scripted, id = pool_with_history(4)
    for worker in scripted.workers[1:3]:
        worker.member.origin = Origin("m", "another launcher")
    tell(scripted, published=(id,), evicted=(id,))
    assert scripted.submit([*HISTORY, 9]).jobs[0].worker_id == 3


def test_a_prompt_that_was_served_and_is_computed_again_counts_as_evicted():
    scripted, id = pool_with_history()
    tell(scripted, evicted=(id,))
    [job] = scripted.submit([*HISTORY, 9]).jobs
    tell(scripted, Progress(job.task_id, 256, 1001, 1.0, Tier.HOST), worker=1)
    assert (job.cache.miss, job.cache.tier) == (Miss.EVICTED, Tier.HOST)
