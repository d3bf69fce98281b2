"""Callers share a pool by the tokens computed for them."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from itertools import count

import pytest

from gateway.pool.errors import Overloaded
from gateway.pool.shares import Tenant
from protocol.messages import State, Step
from protocol.results import Progress
from protocol.tokens import unpack
from tests.gateway.pool.scripted import ScriptedPool
from tests.gateway.pool.test_routing import prompt, worker_of

HEAVY, LIGHT = Tenant("heavy"), Tenant("light")


def run(scripted, clients, n_steps):
    """Each client, a name and a function for its fields, keeps one request open. Counts tokens."""
    tokens, open = Counter(), {}
    for _ in range(n_steps):
        for n, (name, fields) in enumerate(clients):
            if n not in open:
                open[n] = scripted.submit(**fields())
            request = open[n]
            tokens[name] += sum(len(output.text) for output in request.take())
            if request.finished:
                scripted.leave(open.pop(n))
        for worker in scripted.workers:
            worker.step()
        scripted.pool.tick(0)
    return tokens


def clients(name, n, tenant, n_predict=50):
    return [
        (name, lambda: {"tenant": tenant() if callable(tenant) else tenant, "n_predict": n_predict})
    ] * n


def test_a_caller_alone_gets_the_whole_pool():
    scripted = ScriptedPool(2)
    requests = [scripted.submit(tenant=Tenant("a", weight=0.1)) for _ in range(6)]
    assert [request.n_running for request in requests] == [1, 1, 1, 1, 0, 0]


@pytest.mark.parametrize(
    ("heavy", "light"), [(HEAVY, LIGHT), (Tenant("one", "heavy"), Tenant("one", "light"))]
)
def test_a_newcomer_takes_a_slot_and_the_reply_that_lost_it_is_whole(heavy, light):
    scripted = ScriptedPool(1, n_slots=4)
    flood = [scripted.submit(tenant=heavy, n_predict=500) for _ in range(24)]
    scripted.workers[0].step()
    request = scripted.submit(tenant=light)
    scripted.workers[0].step()
    assert (request.n_running, [each.n_running for each in flood[:5]]) == (1, [1, 1, 1, 0, 0])
    for _ in range(3):
        scripted.workers[0].step()
    assert (request.n_finished, [each.n_running for each in flood[:5]]) == (1, [1, 1, 1, 1, 0])
    scripted.finish()
    assert [unpack(output.tokens) for output in flood[3].take()] == [list(range(500))]
    assert scripted.pool.stats.handovers == 1


@pytest.mark.parametrize("n_slots", [1, 3, 4])
@pytest.mark.parametrize("lengths", [(50, 50), (20, 300), (10**6, 10**6)])
def test_busy_keys_get_tokens_by_their_weights(n_slots, lengths):
    scripted = ScriptedPool(1, n_slots=n_slots)
    one = clients("one", 6, Tenant("one"), lengths[0])
    three = clients("three", 6, Tenant("three", weight=3), lengths[1])
    tokens = run(scripted, one + three, 24_000 // n_slots)
    assert tokens["three"] / tokens["one"] == pytest.approx(3, rel=0.2 if n_slots == 1 else 0.1)
    assert tokens.total() > 0.97 * 24_000


def test_rotating_the_user_gains_a_key_nothing():
    scripted, users = ScriptedPool(1, n_slots=4), count()
    rotating = clients("rotating", 20, lambda: Tenant("rotating", str(next(users))))
    tokens = run(scripted, rotating + clients("plain", 5, Tenant("plain")), 2000)
    assert tokens["rotating"] / tokens["plain"] == pytest.approx(1, rel=0.05)


def test_time_spent_idle_or_uncontended_earns_nothing():
    scripted = ScriptedPool(1, n_slots=4)
    scripted.submit(tenant=LIGHT, n_predict=10**6)
    heavy = clients("heavy", 8, HEAVY)
    run(scripted, heavy, 2000)
    tokens = run(scripted, heavy + clients("light", 8, LIGHT), 1000)
    assert tokens["light"] < 1.2 * tokens["heavy"]


def test_computed_prompt_tokens_count_and_cached_ones_do_not():
    scripted = ScriptedPool(1, n_slots=2)
    cold, warm = (scripted.submit(prompt(1), tenant=tenant) for tenant in (HEAVY, LIGHT))
    later = [scripted.submit(tenant=tenant) for tenant in (HEAVY, LIGHT)]
    cached = {cold.jobs[0].task_id: 0, warm.jobs[0].task_id: 399}
    progress = tuple(Progress(id, n_cached=n, n_done=400, seconds=0.1) for id, n in cached.items())
    scripted.pool.receive(scripted.workers[0].member, Step(progress))
    scripted.leave(cold)
    scripted.workers[0].step()
    assert [request.n_running for request in later] == [0, 1]


def test_a_higher_priority_takes_every_slot_that_it_needs():
    scripted = ScriptedPool(1, n_slots=2)
    low = [scripted.submit(tenant=HEAVY, n_predict=50) for _ in range(2)]
    high = [scripted.submit(tenant=Tenant("urgent", priority=1), n_predict=9) for _ in range(3)]
    for _ in range(3):
        scripted.workers[0].step()
    assert [request.n_running for request in low + high] == [0, 0, 1, 1, 0]


def test_a_pinned_task_keeps_its_slot():
    scripted = ScriptedPool(1, n_slots=2)
    for slot in range(2):
        scripted.submit(tenant=HEAVY, pin=slot)
    scripted.submit(tenant=Tenant("urgent", priority=1))
    assert not scripted.workers[0].cancelled


def test_a_freed_slot_goes_to_another_key_whose_cache_is_there():
    scripted = ScriptedPool(2, n_slots=1)
    first = scripted.submit(prompt(1), n_predict=1, tenant=Tenant("a"))
    scripted.submit(prompt(2), tenant=Tenant("b"))
    elsewhere = scripted.submit(prompt(2, 500), tenant=Tenant("c"))
    here = scripted.submit(prompt(1, 500), tenant=Tenant("d"))
    scripted.workers[worker_of(first)].step()
    assert (worker_of(here), worker_of(elsewhere)) == (worker_of(first), None)


@pytest.mark.parametrize(
    ("heavy", "light"), [(HEAVY, LIGHT), (Tenant("one", "heavy"), Tenant("one", "light"))]
)
def test_a_full_queue_refuses_the_heaviest_callers_newest_request(heavy, light):
    scripted = ScriptedPool(1, max_queue=3, n_slots=1)
    flood = [scripted.submit(tenant=heavy) for _ in range(4)]
    with pytest.raises(Overloaded):
        scripted.submit(tenant=heavy)
    request = scripted.submit(tenant=light)
    assert [bool(each.error) for each in (*flood, request)] == [False, False, False, True, False]
    with pytest.raises(Overloaded, match="limit of 3"):
        flood[3].take()


def test_requests_count_while_they_are_prepared():
    pool = ScriptedPool(1, max_queue=2, n_slots=1).pool
    with ExitStack() as preparing:
        tickets = [preparing.enter_context(pool.admit(HEAVY)) for _ in range(3)]
        with pytest.raises(Overloaded), pool.admit(HEAVY):
            pass
        preparing.enter_context(pool.admit(LIGHT))
        assert [ticket.refused for ticket in tickets] == [False, False, True]
        with pytest.raises(Overloaded), pool.submit(tickets[2], []):
            pass
    with pool.admit(HEAVY) as ticket:
        assert not ticket.refused


def report(scripted, n_cached, n_done):
    [worker] = scripted.workers
    progress = (Progress(id, n_cached=n_cached, n_done=n_done, seconds=1) for id in worker.tasks)
    scripted.pool.receive(worker.member, Step(tuple(progress)))
    scripted.pool.tick(0)


def test_a_prompt_pauses_once_and_its_own_work_is_not_called_cached():
    scripted = ScriptedPool(1, n_slots=1)
    [worker], long = scripted.workers, scripted.submit([1] * 6000, tenant=HEAVY, n_predict=9)
    scripted.submit(tenant=LIGHT, n_predict=1)
    report(scripted, 0, 2048)
    worker.step()
    worker.step()
    assert (long.n_running, scripted.pool.stats.handovers) == (1, 1)
    scripted.submit(tenant=Tenant("urgent", priority=1))
    report(scripted, 2048, 6000)
    worker.step()
    assert (worker.cancelled, long.n_running, long.jobs[0].cache.n_cached) == (set(), 1, 0)


def test_an_old_lead_is_forgotten_though_a_lower_priority_always_waits():
    scripted = ScriptedPool(1, n_slots=1)
    scripted.submit(tenant=Tenant("batch", priority=-1), n_tasks=500, n_predict=10**6)
    both = clients("heavy", 2, HEAVY) + clients("light", 2, LIGHT)
    for n_steps in (6000, 500):
        before = set(scripted.open)
        tokens = run(scripted, both, n_steps)
        for request in set(scripted.open) - before:
            scripted.leave(request)
        assert tokens["heavy"] == pytest.approx(tokens["light"], rel=0.3)


def test_a_paused_reply_ends_on_its_worker_before_other_weights_come():
    scripted = ScriptedPool(1, n_slots=1)
    [worker], paused = scripted.workers, scripted.submit(tenant=HEAVY, n_predict=9)
    worker.step()
    scripted.submit(tenant=Tenant("urgent", priority=1))
    worker.step()
    late = scripted.submit(tenant=HEAVY)
    scripted.pool.update(worker.member, replace(worker.member.status, state=State.DRAINING))
    scripted.finish()
    assert (paused.n_finished, late.has_started) == (1, False)


def test_begun_batches_that_fill_the_queue_leave_another_key_one_place():
    scripted = ScriptedPool(1, max_queue=3, n_slots=1)
    for _ in range(3):
        scripted.submit(tenant=HEAVY, n_tasks=50, n_predict=1)
    for _ in range(4):
        scripted.workers[0].step()
    assert not scripted.submit(tenant=LIGHT).error
    for tenant in (HEAVY, LIGHT):
        with pytest.raises(Overloaded):
            scripted.submit(tenant=tenant)
