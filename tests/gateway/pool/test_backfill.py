"""The lines of batches use only what live requests leave."""

from contextlib import ExitStack
from dataclasses import replace
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.http.caller import Caller
from gateway.http.quota import OverLimit, Quota
from gateway.pool.admission import QueueLimits
from gateway.pool.backfill import QUIET_SECONDS, LiveUse
from gateway.pool.model import ModelPool
from gateway.pool.shares import Tenant
from protocol.costs import Costs
from protocol.messages import Step
from protocol.results import Preempted, Progress
from protocol.tokens import unpack
from tests.gateway.pool.scripted import ScriptedPool, ScriptedWorker

BATCH = Tenant("important", priority=100, is_batch=True)
LOWLY = Tenant("lowly", priority=-100)
# Up to four streams cost a step nearly nothing, as on a GPU.
WIDE = Costs(((1, 0.005), (4, 0.0051), (8, 0.007), (512, 0.05)))


def lines(scripted, n, **fields):
    return [scripted.submit(tenant=BATCH, **{"n_predict": 1000} | fields) for _ in range(n)]


def wide_pool(n_slots=8):
    scripted = ScriptedPool(1, n_slots=n_slots, n_ctx_total=100_000)
    scripted.workers[0].member.costs = WIDE
    return scripted


def step(scripted, seconds=0.0):
    scripted.now += seconds
    for worker in scripted.workers:
        worker.step()
    scripted.pool.tick(seconds)


@pytest.mark.parametrize("n_slots", [1, 4])
def test_lines_give_way_to_any_live_request_and_then_go_on_whole(n_slots):
    scripted = ScriptedPool(1, max_queue=0, n_slots=n_slots)
    batch = lines(scripted, 10, n_predict=20)
    step(scripted)
    assert scripted.pool.n_batch_tasks == n_slots
    live = [scripted.submit(tenant=LOWLY) for _ in range(n_slots)]
    step(scripted)
    assert (scripted.pool.n_running_tasks, scripted.pool.n_batch_tasks) == (n_slots, 0)
    scripted.finish()
    assert [request.n_finished for request in live] == [1] * n_slots
    step(scripted, QUIET_SECONDS)
    scripted.finish()
    assert [unpack(line.take()[0].tokens) for line in batch] == [list(range(20))] * 10


def test_new_lines_start_together_once_an_eighth_of_the_slots_is_free():
    scripted = wide_pool(n_slots=24)
    for n_predict in (1, 2, 3):
        lines(scripted, 1, n_predict=n_predict)
    lines(scripted, 30)
    n_running = []
    for _ in range(3):
        step(scripted, 0.01)
        n_running.append(scripted.pool.n_batch_tasks)
    assert n_running == [23, 22, 24]


def test_lines_are_no_load_and_never_time_out():
    scripted = ScriptedPool(1, max_queue=1)
    batch = lines(scripted, 10)
    step(scripted, 1000)
    pool = scripted.pool
    assert (pool.n_queued_requests, pool.n_running_tasks, pool.traffic.n_tasks) == (0, 0, 0)
    assert [line.error for line in batch] == [None] * 10


def test_live_requests_spread_over_the_workers_as_if_no_batch_ran():
    scripted = ScriptedPool(3, n_slots=4)
    lines(scripted, 20)
    first = scripted.submit(prompt=[7], n_predict=50)
    step(scripted)
    assert scripted.pool.n_batch_tasks == 8  # only one worker was cleared
    others = [scripted.submit(prompt=[n], n_predict=50) for n in (8, 9)]
    step(scripted)
    assert len({each.jobs[0].slot_id // 4 for each in (first, *others)}) == 3


def test_a_request_for_one_slot_gets_it_from_a_line():
    scripted = wide_pool()
    lines(scripted, 2)
    request = scripted.submit(pin=1)
    step(scripted)
    assert request.jobs[0].slot_id == 1


def test_as_many_lines_run_beside_a_live_stream_as_cost_it_nothing():
    scripted = wide_pool()
    lines(scripted, 20)
    scripted.submit(n_predict=1000)
    for _ in range(10):
        step(scripted, 0.1)
    assert (scripted.pool.n_running_tasks, scripted.pool.n_batch_tasks) == (1, 3)


def test_a_long_prompt_is_prefilled_in_slices_beside_a_live_stream():
    scripted = wide_pool()
    [worker] = scripted.workers
    scripted.submit(n_predict=1000)
    step(scripted, 0.1)
    [line] = lines(scripted, 1, prompt=range(5000))
    scripted.pool.receive(worker.member, Step((Progress(line.jobs[0].task_id, 0, 512, 0.05),)))
    step(scripted, 1.5)  # 50 ms are 3% of 1.67 s
    assert line.n_running == 0
    step(scripted, 0.2)
    assert line.n_running == 1


def test_a_live_task_that_lacks_cells_gets_those_of_the_lines():
    scripted = wide_pool()
    lines(scripted, 2)
    step(scripted, 0.1)
    request = scripted.submit(n_predict=50)
    step(scripted, 0.1)
    scripted.workers[0].end(Preempted(request.jobs[0].task_id))
    assert len(scripted.workers[0].cancelled) == 2
    step(scripted)
    assert request.n_running == 1


def test_a_paused_line_whose_weights_have_left_holds_up_no_other():
    scripted = ScriptedPool(2, n_slots=4)
    old, new = scripted.workers
    new.die(expected=True)
    paused = lines(scripted, 4)
    step(scripted)
    new.join(n_slots=4, fingerprint="two")
    old.die(expected=True)
    others = lines(scripted, 4)
    step(scripted)
    assert all("the model was replaced" in str(line.error) for line in paused)
    assert [line.n_running for line in others] == [1] * 4


def test_lines_leave_a_gpu_on_which_another_worker_has_a_live_request():
    scripted = ScriptedPool(4, n_slots=2)
    for n, worker in enumerate(scripted.workers):
        scripted.pool.update(worker.member, replace(worker.member.status, device=f"CUDA{n // 2}"))
    lines(scripted, 8)
    scripted.submit(pin=0, n_predict=50)
    for _ in range(2):
        step(scripted)
    assert [len(worker.tasks) for worker in scripted.workers] == [1, 0, 2, 2]


def test_lines_leave_a_device_on_which_another_model_has_a_live_request():
    live_use = LiveUse()
    models = [ScriptedPool(0), ScriptedPool(0)]
    for scripted in models:
        scripted.pool = ModelPool("m", QueueLimits(9, 9), count(1), lambda: models[0].now, live_use)
        scripted.workers = [ScriptedWorker(scripted.pool)]
        scripted.workers[0].join()
    lines(models[0], 2)
    models[1].submit()
    for _ in range(2):
        step(models[0])
    assert models[0].pool.n_batch_tasks == 0
    models[1].finish()
    step(models[0], QUIET_SECONDS)
    assert models[0].pool.n_batch_tasks == 2


@given(st.lists(st.sampled_from(["line", "live", "pinned", "step", "wait", "die", "leave"])))
def test_every_reply_is_whole_in_any_order_of_events(events):
    scripted = ScriptedPool(2, n_slots=3, n_ctx_total=1000)
    for event in events:
        match event:
            case "line":
                lines(scripted, 3, n_tasks=2, n_predict=5)
            case "live" | "pinned":
                scripted.submit(n_predict=5, pin=1 if event == "pinned" else None)
            case "step" | "wait":
                step(scripted, QUIET_SECONDS / 2 if event == "wait" else 0)
            case "die":
                scripted.workers[0].die(expected=True)
                scripted.workers[0].join(n_slots=3, n_ctx_total=1000)
            case "leave" if scripted.open:
                scripted.leave(next(reversed(scripted.open)))
    scripted.finish()
    assert all(each.n_finished for each in scripted.open if not each.share.is_batch)
    step(scripted, QUIET_SECONDS)
    scripted.finish()
    replies = [unpack(job.generated) for request in scripted.open for job in request.jobs]
    assert replies == [list(range(5))] * len(replies)


class Metered:
    def __init__(self, caller):
        self.caller, self.n_computed = caller, 0


def test_a_keys_lines_obey_its_limits_and_never_get_its_live_requests_refused():
    now = 0.0
    quota = Quota(lambda: now)
    live = Caller("ann", max_requests=1, tokens_per_minute=100)
    batch = replace(live, is_batch=True)
    with ExitStack() as running:
        for request in (line := Metered(batch), Metered(live)):
            quota.admit(request)
            running.callback(quota.release, request)
            line.n_computed = 250
        with pytest.raises(OverLimit, match="1 concurrent"):
            quota.admit(Metered(live))
    now = 60.0
    with pytest.raises(OverLimit, match="100 tokens a minute"):
        quota.admit(Metered(batch))
    now = 91.0
    quota.admit(Metered(batch))
    with pytest.raises(OverLimit, match="1 concurrent"):
        quota.admit(Metered(batch))
