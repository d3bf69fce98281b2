"""Each moment of a request counts in one phase. The pool is scripted, and so is its clock."""

from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from gateway.http.request_log import RequestRecord
from gateway.pool.shares import Tenant
from gateway.telemetry.log_fields import use_fields
from gateway.telemetry.phases import seconds_by_phase, split_time, waiting_seconds
from protocol.messages import Step
from protocol.model_status import ModelStatus
from protocol.results import Preempted, Progress
from tests.gateway.pool.scripted import ScriptedPool


class Scene(ScriptedPool):
    """One worker with one slot, and one request that is watched."""

    def __init__(self):
        super().__init__(1, n_slots=1)
        self.worker = self.workers[0]
        self.record = RequestRecord("id", arrived_at=self.now, received_at=self.now)
        served = SimpleNamespace(name="m")
        self.use = SimpleNamespace(served=served, reply_id="", lease=None, jobs=[])

    def watch(self, **fields):
        self.request = self.submit(**fields)
        self.use.jobs += self.request.jobs

    def prefill(self, seconds, cache_seconds=0):
        self.now += seconds
        reports = [
            Progress(id, 0, 1, seconds, cache_seconds=cache_seconds) for id in self.worker.tasks
        ]
        self.pool.receive(self.worker.member, Step(tuple(reports)))

    def decode(self, seconds):
        self.now += seconds
        self.worker.step()

    def intervals(self):
        self.record.ended_at = self.now
        return split_time(self.record, self.use)

    def phases(self):
        return {phase.label: n for phase, n in seconds_by_phase(self.intervals()).items()}


def test_a_plain_request_has_its_phases_in_order():
    scene = Scene()
    scene.submit(n_predict=1)
    scene.record.received_at += 1
    scene.now += 3
    scene.watch(n_predict=1)
    scene.decode(3)
    scene.prefill(9, cache_seconds=4)
    scene.decode(6)
    scene.now += 7
    names = ["receive", "prepare", "queue", "cache", "prefill", "decode", "send"]
    assert list(scene.phases().items()) == list(zip(names, range(1, 8), strict=True))


def test_a_failover_lasts_from_the_last_token_until_the_reply_has_caught_up():
    scene = Scene()
    scene.watch(n_predict=2)
    scene.prefill(1)
    scene.decode(2)
    scene.now += 60  # the worker hangs
    scene.worker.die()
    scene.now += 10
    scene.worker.join(n_slots=1)
    scene.prefill(5)
    scene.decode(2)
    assert scene.phases() == {"prefill": 1, "decode": 4, "failover": 75}
    assert use_fields(scene.use)["lost_worker"] == "0"
    assert (scene.pool.stats.failovers, scene.pool.stats.pauses) == (1, 0)


def test_a_worker_that_is_stopped_on_purpose_pauses_and_does_not_fail_over():
    scene = Scene()
    scene.watch()
    scene.decode(2)
    scene.worker.die(expected=True)
    scene.now += 17
    assert scene.phases() == {"decode": 2, "paused": 17}
    assert use_fields(scene.use)["paused_by"] == "worker_stopped"
    assert (scene.pool.stats.failovers, scene.pool.stats.pauses) == (0, 1)


def test_a_reply_that_gives_its_slot_to_another_caller_has_waited_meanwhile():
    scene = Scene()
    scene.watch(n_predict=-1, tenant=Tenant("heavy"))
    scene.submit(n_predict=1, tenant=Tenant("light"))
    for _ in range(10_000):
        if not scene.request.n_running:
            break
        scene.decode(0)
        scene.pool.tick(0)
    scene.decode(17)
    assert waiting_seconds(scene.intervals()) == scene.phases()["paused"] == 17
    assert use_fields(scene.use)["paused_by"] == "share"


def test_a_queued_request_whose_model_is_unloaded_waits_for_a_load():
    scene = Scene()
    queue = scene.pool.load_queue
    queue.set_status(ModelStatus.UNLOADED, "")
    with scene.pool.lease() as scene.use.lease:
        scene.now += 5
        queue.set_status(ModelStatus.LOADED, "")
        scene.submit()
        scene.watch()
        scene.now += 1
        queue.set_status(ModelStatus.UNLOADED, "")
        scene.now += 20
    assert scene.phases() == {"load": 25, "queue": 1}


def test_a_request_of_several_jobs_is_not_queued_while_one_of_them_runs():
    scene = Scene()
    scene.watch(n_tasks=3, n_predict=1)
    for _ in range(3):
        scene.prefill(1)
        scene.decode(2)
    assert scene.phases() == {"prefill": 3, "decode": 6}


@given(st.lists(st.sampled_from(["prefill", "decode", "die", "stop", "preempt", "other"])))
def test_the_intervals_cover_the_request_whatever_happens(events):
    scene = Scene()
    scene.watch(n_tasks=2)
    for event in events:
        scene.now += 1
        if event in ("prefill", "decode"):
            getattr(scene, event)(1)
        elif event in ("die", "stop"):
            scene.worker.die(expected=event == "stop")
            scene.now += 1
            scene.worker.join(n_slots=1)
        elif event == "other":
            scene.submit(n_predict=1)
        elif scene.worker.tasks:
            scene.worker.end(Preempted(*scene.worker.tasks))
    scene.now += 1
    scene.leave(scene.request)
    intervals = scene.intervals()
    ends = [scene.record.arrived_at, *(interval.end for interval in intervals)]
    assert [*(interval.start for interval in intervals), scene.now] == ends
