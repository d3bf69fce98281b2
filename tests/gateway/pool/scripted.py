"""A pool with no sockets, and workers that do as the test says."""

from contextlib import ExitStack
from dataclasses import MISSING, fields
from itertools import count

from gateway.pool.admission import QueueLimits
from gateway.pool.model import ModelPool
from gateway.pool.shares import Tenant
from protocol.messages import Feature, State, Status, Step
from protocol.model import ModelInfo, Purpose
from protocol.params import Params
from protocol.results import Cancelled, Final, Partial, StopType
from protocol.tasks import Cancel, Completion, LearnReplies
from protocol.tokens import TOKEN_BYTES, pack, unpack

NOBODY = Tenant()


def model_info(**given):
    blank = {field.name: None for field in fields(ModelInfo) if field.default is MISSING}
    usual = {"fingerprint": "one", "purpose": Purpose.COMPLETION, "n_slots": 2, "adapters": ()}
    return ModelInfo(**blank | usual | given)


class ScriptedWorker:
    """Its task's k-th token is k, and spells the letter x."""

    remote = False

    def __init__(self, pool):
        self.pool = pool
        self.member = pool.add_worker(Status("m", len(pool.workers), "host", "CPU", State.READY))
        self.tasks, self.places, self.cancelled, self.learnt = {}, {}, set(), []
        self.cached = []  # ids of tasks that have ended

    def send(self, orders):
        for task in orders.tasks:
            if isinstance(task, Cancel):
                self.cancelled |= {task.id} & self.tasks.keys()
                continue
            if isinstance(task, LearnReplies):
                self.learnt += task.replies
                continue
            assert task.slot not in [other.slot for other in self.tasks.values()]
            assert task.resume.delivered == len(unpack(task.resume.tokens))
            self.tasks[task.id], self.places[task.id] = task, task.resume.delivered
        return True

    def join(self, **info):
        self.pool.join(self.member, self, model_info(**info), tuple(Feature))

    def die(self, expected=False):
        self.tasks, self.cancelled = {}, set()
        self.pool.lose(self.member, expected=expected)

    def end(self, result):
        stored = self._store(result.id)
        self.cancelled.discard(result.id)
        self.pool.receive(self.member, Step((result,), stored=(stored,)))

    def step(self):
        results, stored = [], []
        for id, task in list(self.tasks.items()):
            if id in self.cancelled:
                results.append(Cancelled(id))
                stored.append(self._store(id))
                continue
            results.append(Partial(id, pack([self.places[id]]), "x"))
            self.places[id] += 1
            if self.places[id] == task.params.n_predict:
                results.append(Final(id, StopType.LIMIT, "", False, 0.0))
                stored.append(self._store(id))
        self.cancelled = set()
        self.pool.receive(self.member, Step(tuple(results), stored=tuple(stored)))

    def evict_all(self):
        evicted, self.cached = tuple(self.cached), []
        self.pool.receive(self.member, Step((), evicted=evicted))

    def _store(self, id):
        """End a task. Returns its id, and how many of its tokens stay cached."""
        self.cached.append(id)
        return id, len(self.tasks.pop(id).tokens) // TOKEN_BYTES + self.places[id]


class ScriptedPool:
    def __init__(self, n_workers, max_queue=100, **info):
        self.now = 1.0
        self.pool = ModelPool("m", QueueLimits(max_queue, 10), count(1), lambda: self.now)
        self.workers = [ScriptedWorker(self.pool) for _ in range(n_workers)]
        for worker in self.workers:
            worker.join(**info)
        self.open = {}

    def submit(self, prompt=(1,), n_tasks=1, n_predict=3, pin=None, tenant=NOBODY, **fields):
        tasks = [
            Completion(index=i, tokens=pack(prompt), params=Params(n_predict=n_predict), **fields)
            for i in range(n_tasks)
        ]
        with ExitStack() as stack:
            ticket = stack.enter_context(self.pool.admit(tenant))
            request = stack.enter_context(self.pool.submit(ticket, tasks, pin))
            self.open[request] = stack.pop_all()
        return request

    def leave(self, request):
        self.open.pop(request).close()

    def finish(self):
        while any(worker.tasks for worker in self.workers):
            for worker in self.workers:
                if worker.tasks:
                    worker.step()
