import pytest

from gateway.pool.errors import PoolError, Unavailable
from gateway.pool.tracker import MAX_CRASHES
from protocol.messages import Step
from protocol.results import Cancelled, Preempted
from tests.gateway.pool.scripted import ScriptedPool


def prompt(token, n=400):
    return [token] * n


def worker_of(request):
    return request.jobs[0].worker_id


def test_requests_go_to_the_least_loaded_worker_and_the_rest_wait():
    scripted = ScriptedPool(3)
    requests = [scripted.submit([n]) for n in range(7)]
    assert (
        sorted(map(worker_of, requests[:3])) == sorted(map(worker_of, requests[3:6])) == [0, 1, 2]
    )
    assert (worker_of(requests[6]), scripted.pool.n_queued_requests) == (None, 1)


def test_a_prompt_goes_to_the_worker_that_holds_the_most_of_it():
    scripted = ScriptedPool(4)
    homes = [worker_of(scripted.submit(prompt(0, 40) + prompt(n))) for n in (1, 2, 3, 4)]
    scripted.finish()
    for n in (3, 1, 4, 2):
        assert worker_of(scripted.submit(prompt(0, 40) + prompt(n) + [9])) == homes[n - 1]
    assert sorted(homes) == [0, 1, 2, 3]


def test_a_burst_follows_its_first_request_until_the_load_outweighs_the_prefix():
    scripted = ScriptedPool(2, n_slots=8)
    workers = [worker_of(scripted.submit([*prompt(1, 300), n])) for n in range(4)]
    assert workers == [workers[0]] * 3 + [1 - workers[0]]


@pytest.mark.parametrize("other", [{"salt": "other"}, {"scales": (1.0,)}])
def test_a_cache_under_another_salt_or_adapter_does_not_attract(other):
    scripted = ScriptedPool(2)
    assert worker_of(scripted.submit(prompt(1))) != worker_of(scripted.submit(prompt(1), **other))


def test_what_a_worker_has_dropped_no_longer_attracts():
    scripted = ScriptedPool(2)
    home = worker_of(scripted.submit(prompt(1)))
    scripted.finish()
    scripted.workers[home].evict_all()
    scripted.submit([5], pin=2 * home)
    assert worker_of(scripted.submit(prompt(1))) != home


def test_a_freed_slot_goes_to_a_waiting_request_whose_cache_is_there():
    scripted = ScriptedPool(2, n_slots=1)
    first, _ = scripted.submit(prompt(1), n_predict=1), scripted.submit(prompt(2))
    elsewhere, here = scripted.submit(prompt(2, 500)), scripted.submit(prompt(1, 500))
    scripted.workers[worker_of(first)].step()
    assert (worker_of(here), worker_of(elsewhere)) == (worker_of(first), None)


def test_a_pinned_request_waits_without_blocking_the_queue():
    scripted = ScriptedPool(1)
    _, pinned, free = scripted.submit(pin=0), scripted.submit(pin=0), scripted.submit()
    assert (pinned.n_running, free.n_running) == (0, 1)
    scripted.finish()
    assert pinned.jobs[0].slot_id == 0


def test_a_large_batch_is_admitted_and_takes_turns_with_a_chat():
    scripted = ScriptedPool(1, max_queue=2)
    batch, chat = scripted.submit(n_tasks=2000, n_predict=1), scripted.submit()
    scripted.workers[0].step()
    assert (chat.n_running, len(batch.waiting)) == (1, 1997)


def test_a_poisonous_request_is_given_up_and_its_batch_mates_finish():
    scripted = ScriptedPool(1, n_slots=4)
    [worker] = scripted.workers
    innocent, poison, other = scripted.submit(), scripted.submit([13]), scripted.submit()
    deaths = 0
    while worker.tasks:
        if poison.n_running:
            deaths += 1
            worker.die()
            worker.join()
        else:
            worker.step()
    assert (deaths, innocent.n_finished, other.n_finished) == (MAX_CRASHES, 1, 1)
    with pytest.raises(PoolError, match=f"died {MAX_CRASHES} times"):
        poison.take()


def test_a_long_stream_that_makes_headway_outlives_any_number_of_deaths():
    scripted = ScriptedPool(1)
    [worker], request = scripted.workers, scripted.submit(n_predict=200)
    for place in range(199):
        worker.step()
        if place % 20 == 0:
            worker.die()
            worker.join()
    scripted.finish()
    assert [len(output.text) for output in request.take()] == [200]


def test_a_preempted_stream_does_not_time_out_while_its_worker_is_up():
    scripted = ScriptedPool(1)
    [worker], _, young = scripted.workers, scripted.submit(), scripted.submit()
    worker.end(Preempted(young.jobs[0].task_id))
    scripted.now += 1000
    scripted.pool.tick(1000)
    scripted.finish()
    assert [output.text for output in young.take()] == ["xxx"]


def test_a_stream_never_moves_to_other_weights():
    scripted = ScriptedPool(2)
    request = scripted.submit(pin=0)
    old, new = scripted.workers
    old.step()
    new.die(expected=True)
    new.join(fingerprint="two")
    old.die()
    assert not new.tasks
    old.join(fingerprint="two")
    request.take()
    with pytest.raises(Unavailable, match="replaced"):
        request.take()


@pytest.mark.parametrize(
    ("end", "changes", "follows"),
    [
        (Cancelled, {"stored": 400}, True),
        (Preempted, {"stored": 400}, True),
        (Cancelled, {"stored": 3}, False),
        (Cancelled, {"stored": 400, "evicted": True}, False),
    ],
)
def test_a_prompt_goes_back_to_what_an_unfinished_task_left(end, changes, follows):
    scripted = ScriptedPool(2)
    home, other = scripted.workers
    scripted.leave(scripted.submit(prompt(1), pin=0))
    scripted.submit([2], pin=1)
    id = min(home.tasks)
    del home.tasks[id]
    evicted = (id,) if changes.get("evicted") else ()
    scripted.pool.receive(
        home.member, Step((end(id),), stored=((id, changes["stored"]),), evicted=evicted)
    )
    scripted.finish()
    scripted.submit([3], pin=0)
    assert worker_of(scripted.submit(prompt(1))) == (home if follows else other).member.index


def test_long_prompts_are_spread_by_their_tokens_and_a_conversation_stays_with_its_cache():
    scripted = ScriptedPool(2, n_slots=8)
    home = scripted.submit(prompt(1, 8000), n_predict=1)
    scripted.finish()
    requests = [scripted.submit(prompt(2 + n, size)) for n, size in enumerate([40_000, 9, 9, 9000])]
    assert [worker_of(each) == worker_of(requests[0]) for each in requests] == [1, 0, 0, 0]
    assert worker_of(scripted.submit(prompt(1, 8100))) == worker_of(home)
