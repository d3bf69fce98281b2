"""Under any order of events, every request ends exactly once, whole, and nothing leaks."""

from collections import Counter, defaultdict

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from gateway.pool.errors import Overloaded, PoolError
from gateway.pool.shares import Tenant
from protocol.messages import Step
from protocol.results import Failure, Partial, Preempted
from protocol.tokens import pack, unpack
from tests.gateway.pool.scripted import ScriptedPool

WORKER = st.integers(0, 2)
TENANTS = [Tenant("a", "1"), Tenant("a", "2"), Tenant("b", weight=3), Tenant("c", priority=1)]


class AnyOrder(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.scripted = ScriptedPool(3, max_queue=4)
        self.pool, self.workers = self.scripted.pool, self.scripted.workers
        self.tokens, self.ends = defaultdict(list), Counter()
        self.n_made = 0
        self.stale = []  # ids of tasks that were lost

    @rule(
        prompt=st.lists(st.integers(0, 1), min_size=1, max_size=20),
        n_tasks=st.integers(1, 7),
        n_predict=st.integers(1, 4),
        pin=st.none() | st.integers(0, 5),
        tenant=st.sampled_from(TENANTS),
    )
    def submit(self, prompt, n_tasks, n_predict, pin, tenant):
        try:
            self.scripted.submit(
                prompt, n_tasks, n_predict, pin and pin % len(self.pool.workers.slots), tenant
            )
        except Overloaded:
            assert self.pool.n_queued_requests >= 4

    @rule(n=WORKER)
    def step(self, n):
        if self.workers[n].member.peer:
            self.workers[n].step()

    @rule(n=WORKER, preempted=st.booleans())
    def end_the_youngest(self, n, preempted):
        if tasks := self.workers[n].tasks:
            id = max(tasks)
            self.workers[n].end(Preempted(id) if preempted else Failure(id, "no", True))

    @rule(n=WORKER, expected=st.booleans(), n_slots=st.integers(1, 3))
    def die_or_join(self, n, expected, n_slots):
        worker = self.workers[n]
        self.stale += worker.tasks
        worker.die(expected) if worker.member.peer else worker.join(n_slots=n_slots)

    @rule(n=WORKER)
    def hear_from_the_dead(self, n):
        self.pool.receive(
            self.workers[n].member, Step(tuple(Partial(id, pack([99]), "x") for id in self.stale))
        )

    @rule(seconds=st.sampled_from([1, 11]))
    def wait(self, seconds):
        self.scripted.now += seconds
        self.pool.tick(seconds)

    @precondition(lambda self: self.scripted.open)
    @rule(data=st.data(), leaves=st.booleans())
    def read_or_leave(self, data, leaves):
        request = list(self.scripted.open)[data.draw(st.integers(0, len(self.scripted.open) - 1))]
        self.scripted.leave(request) if leaves else self.read(request)

    def read(self, request):
        try:
            for output in request.take():
                assert not self.ends[output.job]
                self.tokens[output.job] += unpack(output.tokens)
                self.ends[output.job] += output.ended
        except PoolError:
            self.scripted.leave(request)
            return
        if request.finished:
            for job in request.jobs:
                assert (self.tokens[job], self.ends[job]) == (
                    list(range(job.task.params.n_predict)),
                    1,
                )
            self.scripted.leave(request)

    @invariant()
    def the_gateway_and_its_workers_agree(self):
        for worker in self.workers:
            assert worker.member.running.keys() == worker.tasks.keys()
            assert sum(slot.job is not None for slot in worker.member.slots) == len(worker.tasks)

    @invariant()
    def slot_ids_are_in_order_and_no_total_falls(self):
        slots = [slot for _, slot in self.pool.workers.slots]
        assert [slot.id for slot in slots] == list(range(len(slots)))
        assert all(slot.job.slot_id == slot.id for slot in slots if slot.job)
        before, self.n_made = self.n_made, sum(slot.stats.generated_tokens for slot in slots)
        assert self.n_made >= before

    @invariant()
    def nothing_waits_while_a_worker_is_idle(self):
        if any(worker.member.peer and not worker.tasks for worker in self.workers):
            assert all(r.waiting[0].pin is not None for r in self.scripted.open if r.waiting)

    def teardown(self):
        for worker in self.workers:
            if not worker.member.peer:
                worker.join()
        self.scripted.finish()
        for request in [*self.scripted.open] * 2:  # an error comes after the output before it
            if request in self.scripted.open:
                self.read(request)
        assert (self.scripted.open, self.pool.n_queued_requests, self.pool.n_running_tasks) == (
            {},
            0,
            0,
        )
        shares = self.pool._queue.shares
        assert (shares.members, shares.waiting, shares.n_running, shares.n_pending) == (
            {},
            {},
            0,
            0,
        )
        for worker in self.workers:
            assert worker.member.n_prompt_tokens == 0
            worker.evict_all()
        assert (len(self.pool._dispatcher.index), self.pool._dispatcher._blocks) == (0, {})


TestAnyOrder = AnyOrder.TestCase
TestAnyOrder.settings = settings(max_examples=150, stateful_step_count=40)
