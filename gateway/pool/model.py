"""One model's workers and requests. Every request ends exactly once, whatever its workers do."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace

from gateway.pool import ledger
from gateway.pool.affinity import Affinity
from gateway.pool.dispatch import Dispatcher
from gateway.pool.errors import BadTask, Overloaded, PoolError, Unavailable
from gateway.pool.identity import difference, fingerprint_with_adapters
from gateway.pool.load_queue import LoadQueue, ModelLease
from gateway.pool.members import Peer, Slot, Worker, numbered_slots
from gateway.pool.queue import Ticket
from gateway.pool.replies import ReplyLog
from gateway.pool.request import Job, Request
from gateway.pool.shares import Tenant
from gateway.pool.stats import ModelStats
from gateway.pool.tokenizer import Tokenizer
from protocol.costs import Costs
from protocol.messages import SetStreamInterval, State, Status, Step, TaskList
from protocol.model import ModelInfo
from protocol.presence import Traffic
from protocol.results import (
    Cancelled,
    Failure,
    Partial,
    Preempted,
    Progress,
    PromptScores,
    Result,
    SlotRestored,
)
from protocol.tasks import (
    CacheErase,
    Cancel,
    Completion,
    Forget,
    Learn,
    SlotErase,
    SlotRestore,
    SlotSave,
    SlotTask,
    Task,
)
from protocol.tokens import count

MAX_CRASHES = 4
_RENUMBERED = "the slots have other ids now, as a worker has joined with another number of them"


@dataclass(frozen=True, slots=True)
class Admission:
    max_queue: int
    queue_timeout: float


class ModelPool:
    def __init__(
        self,
        name: str,
        admission: Admission,
        ids: Iterator[int],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.name = name
        self.info: ModelInfo | None = None  # from the latest hello
        self.fingerprint = ""  # of its weights and adapters
        self.workers: list[Worker] = []
        self.slots: list[tuple[Worker, Slot]] = []  # by id
        self.tokenizer = Tokenizer(ids)
        self.stats = ModelStats()
        self.gate = LoadQueue(name, clock)
        self._admission, self._ids, self._clock = admission, ids, clock
        self._dispatcher = Dispatcher(
            self.workers,
            self.slots,
            self._start,
            Affinity(admission.max_queue, admission.queue_timeout),
        )
        self._queue, self.history = self._dispatcher.queue, self._dispatcher.history
        self._replies = ReplyLog()
        self._preempting_id: int | None = None  # the task that is giving up its slot
        self._unsent: set[Worker] = set()  # those with something in their outbox

    @property
    def ready(self) -> bool:
        return self.tokenizer.ready and any(w.state is State.READY for w in self.workers)

    @property
    def has_served(self) -> bool:
        return self.info is not None and self.tokenizer.has_served

    @property
    def n_waiting(self) -> int:
        return len(self._queue)

    @property
    def n_running(self) -> int:
        return sum(len(worker.running) for worker in self.workers)

    @property
    def present_workers(self) -> list[Worker]:
        """The others are kept for their counters, and for the ids of their slots."""
        return [worker for worker in self.workers if worker.state is not State.STOPPED]

    @property
    def traffic(self) -> Traffic:
        """While requests wait, the workers are full, whether of tasks or of tokens."""
        n_slots = sum(len(worker.slots) for worker in self.workers if worker.peer)
        return self.gate.traffic(n_slots + self.n_waiting if self.n_waiting else self.n_running)

    def limit(self, admission: Admission) -> None:
        self._admission = admission
        self._dispatcher.affinity.limit(admission.max_queue, admission.queue_timeout)

    def forget(self) -> None:
        """Paused replies still need what is known, and they bring the model back at once."""
        if not (self.traffic.n_requests or any(worker.peer for worker in self.workers)):
            self.info = None
            self._replies.clear()

    def visit(self) -> AbstractContextManager[ModelLease]:
        """Keeps the model here, or brings it."""
        return self.gate.visit(self._admission.max_queue)

    @contextmanager
    def admit(self, party: Tenant) -> Iterator[Ticket]:
        """Count a request before any work is done for it. It may yet lose its place to another."""
        ticket = Ticket(self._queue.shares.open(party))
        try:
            self._queue.hold(ticket)
            self._keep_to_the_limit(ticket)
            self.check(ticket)
            yield ticket
        finally:
            self._queue.release(ticket)
            ticket.share.close()

    def check(self, ticket: Ticket) -> None:
        if ticket.refused:
            raise self._queue_is_full()

    @contextmanager
    def submit(
        self,
        ticket: Ticket,
        tasks: Sequence[SlotTask],
        pin: int | None = None,
        *,
        pin_is_hint: bool = False,
    ) -> Iterator[Request]:
        """Leaving the block cancels whatever has not ended."""
        self.check(ticket)
        if pin is not None and pin >= len(self.slots):
            raise Unavailable(_RENUMBERED)
        self._queue.release(ticket)
        request = Request(tasks, ticket.share, self._clock(), pin, pin_is_hint)
        if tasks:
            self._queue.append(request)
            self._settle()
        try:
            if request.waiting and not request.has_begun:
                self._keep_to_the_limit(request)
            if request.error:
                raise request.error
            yield request
        finally:
            if request.n_ended == len(request.jobs):
                self.stats.request_time.observe(self._clock() - request.arrived)
            self._close(request)
            self._settle()
            request.discard()

    async def erase(self, task: CacheErase, workers: Sequence[Worker]) -> None:
        """Have these workers erase caches. It needs no slot, so it waits for no request."""
        self._forget_replies()
        answers = []
        for worker in workers:
            id = next(self._ids)
            worker.erasures[id] = asyncio.Future()
            answers.append(worker.erasures[id])
            self._order(worker, replace(task, id=id))
        self._settle()
        await asyncio.gather(*answers)

    def add_worker(self, status: Status, *, remote: bool = False) -> Worker:
        self.workers.append(worker := Worker(status, len(self.workers), remote))
        self._lay_out_slots()
        return worker

    def update(self, worker: Worker, status: Status) -> None:
        before = worker.status
        if (status.last_error, status.restarts) != (before.last_error, before.restarts):
            worker.last_error_at = time.time() if status.last_error else None
        worker.status = status
        self._refresh(worker)

    def join(
        self,
        worker: Worker,
        peer: Peer,
        info: ModelInfo,
        features: tuple[str, ...] = (),
        costs: Costs | None = None,
    ) -> None:
        if self.info and self.info.vocabulary != info.vocabulary:
            self.abandon(Unavailable("the model was replaced while this request was waiting"))
            self._replies.clear()
        if self.info and not info.digest and not difference(self.info, info):
            info = replace(info, digest=self.info.digest)  # a host of 0.1 sends none
        self.info = self.info if info == self.info else info
        twins = (w.fingerprint for w in self.workers if w.info and not difference(w.info, info))
        worker.fingerprint = next(twins, "") or fingerprint_with_adapters(info)
        worker.peer, worker.info, worker.costs = peer, info, costs
        worker.features, worker.gathers_for, worker.n_replies = features, 0.0, 0
        self.fingerprint = worker.fingerprint
        if costs:
            self._dispatcher.learn(costs)
        self._lay_out_slots()
        self._refresh(worker)
        self._fail_orphans()
        self._settle()

    def lose(self, worker: Worker, *, expected: bool) -> None:
        """Its jobs go to the front of the queue, to be resumed from what they have delivered."""
        worker.peer, worker.full, worker.cached = None, False, ()
        worker.outbox, worker.marks, worker.tiers = [], {}, ()
        for id in list(worker.erasures):
            _end_erasure(worker, id, Unavailable("a worker was lost while it erased; try again"))
        for id in sorted(worker.running, reverse=True):
            job = self._vacate(worker, id)
            job.n_crashes += not expected
            job.n_bytes_at_crash = len(job.generated)
            if isinstance(job.task, SlotSave | SlotErase):
                self._fail(
                    job.request, Unavailable("the slot's worker was lost, and its cache with it")
                )
            elif job.n_crashes >= MAX_CRASHES:
                self._fail(
                    job.request,
                    PoolError(f"a worker died {MAX_CRASHES} times while running this request"),
                )
            elif not job.request.closed:
                self.stats.failovers += 1
                job.pin = job.pin if isinstance(job.task, SlotRestore) else None
                self._requeue(job)
        for slot in worker.slots:
            slot.prompt = b""
        self._dispatcher.index.drop_all(worker.bit)
        self._refresh(worker)
        self._settle()

    def receive(self, worker: Worker, step: Step) -> None:
        now, n_running = self._clock(), len(worker.running)
        if step.n_tokens:
            totals = worker.stats
            totals.steps += step.n_steps
            totals.step_seconds += step.seconds
            totals.step_tokens += step.n_tokens
            totals.busy_slots += n_running * step.n_steps
            self._dispatcher.affinity.observe(step, n_running)
        worker.cached, worker.stats.free_cells = step.cached, step.free_cells
        for result in step.results:
            if result.id in worker.erasures:
                error = PoolError(result.message) if isinstance(result, Failure) else None
                _end_erasure(worker, result.id, error)
            slot = worker.running.get(result.id)
            if slot is None or (job := slot.job) is None:
                continue
            match result:
                case Partial():
                    job.fingerprint = worker.fingerprint
                    ledger.book_partial(job, slot, result, self.stats, now)
                case Progress():
                    ledger.book_progress(job, slot, result, self.stats)
                    self._refresh(worker)
                case PromptScores():
                    ledger.book_prompt_scores(job, result)
                case _:
                    self._end(worker, slot, result, step)
        self._dispatcher.revise(worker, step)
        if len(worker.running) < n_running or step.published:
            self._refresh(worker)
            self._settle()

    def tick(self, elapsed: float) -> None:
        timeout = self._admission.queue_timeout
        self.tokenizer.tick(elapsed, timeout)
        self.stats.queue_timeouts += self.gate.expire(timeout)
        self._unpin_from_stopped()
        self._settle()  # a request that was waiting for its own worker may take another now
        deadline = self._clock() - timeout
        for request in list(self._queue):
            if self._will_resume(request.waiting[0]):
                request.stalled_since = self._clock()
            elif not request.n_running and request.stalled_since < deadline:
                self.stats.queue_timeouts += 1
                self._fail(
                    request,
                    Unavailable(f"no slot came free within the queue's limit of {timeout:g} s"),
                )
        self._settle()

    def ask_to_gather(self, seconds: float) -> None:
        for worker in self.workers:
            if worker.peer and worker.gathers_for != seconds:
                worker.gathers_for = seconds
                worker.peer.send(SetStreamInterval(seconds))

    def abandon(self, error: PoolError) -> None:
        """Fail every request that has been let in, and has not ended."""
        running = [slot.job.request for _, slot in self.slots if slot.job]
        for request in [*self._queue, *running]:
            self._fail(request, error)
        self._settle()

    def _start(self, job: Job, worker: Worker, slot: Slot) -> None:
        now = self._clock()
        if not job.has_started:
            job.started_at = now
            self.stats.queue_time.observe(now - job.request.arrived)
        ledger.book_start(job)
        job.id, job.slot, job.worker = next(self._ids), slot.id, worker.status.worker
        slot.job, slot.since, slot.n_done, slot.used = job, now, 0, job.id
        if not isinstance(job.task, SlotSave):
            slot.prompt = job.prompt
        worker.running[job.id] = slot
        worker.n_tokens += count(job.prompt)
        self._dispatcher.remember(job, worker)
        if isinstance(job.task, SlotErase):
            self._forget_replies()
        self._share_replies(worker)
        self._order(worker, job.as_task(slot.number))
        self._refresh(worker)

    def _share_replies(self, worker: Worker) -> None:
        """Send a worker the finished replies that it has not heard of, to draft from."""
        if new := self._replies.since(worker.n_replies):
            worker.n_replies = self._replies.n_added
            self._order(worker, Learn(new))

    def _forget_replies(self) -> None:
        """Any worker may have heard an erased conversation's replies, so all forget all."""
        self._replies.clear()
        for worker in self.workers:
            if worker.peer:
                self._order(worker, Forget())

    def _end(self, worker: Worker, slot: Slot, result: Result, step: Step) -> None:
        job = self._vacate(worker, result.id)
        worker.full = isinstance(result, Preempted) and bool(worker.running)
        match result:
            case Preempted() | Cancelled():
                self.stats.preemptions += isinstance(result, Preempted)
                job.pin = None
                if not job.request.closed:
                    self._requeue(job)
            case Failure():
                self._fail(
                    job.request, (BadTask if result.bad_input else PoolError)(result.message)
                )
            case _:
                ledger.book_end(job, slot, result, self.stats)
                if worker.info and worker.info.learns_replies:
                    self._replies.add(job)
        if isinstance(result, SlotRestored):
            slot.prompt = result.tokens
            if result.cached:
                self._dispatcher.remember_restored(result, worker)
        else:
            self._dispatcher.remember(job, worker, dict(step.stored).get(result.id, 0))

    def _vacate(self, worker: Worker, id: int) -> Job:
        slot, now = worker.running.pop(id), self._clock()
        job, slot.job = slot.job, None
        assert job
        if job.prompt:
            slot.last = job
        slot.stats.busy_seconds += now - slot.since
        worker.n_tokens -= count(job.prompt)
        ledger.book_stop(job)
        if id == self._preempting_id:
            self._preempting_id = None
        job.request.stalled_since = now
        return job

    def _preempt(self, worker: Worker, slot: Slot) -> None:
        """A cancelled task leaves its cache, and its job waits to go on from there."""
        assert slot.job
        self._preempting_id = slot.job.id
        slot.job.yielded = True
        self.stats.handovers += 1
        self._order(worker, Cancel(slot.job.id))

    def _keep_to_the_limit(self, newcomer: Request | Ticket) -> None:
        if not self._queue.overflows(newcomer, self._admission.max_queue, self.workers):
            return
        refused = self._queue.to_refuse(newcomer)
        self.stats.queue_full += refused is not None
        if isinstance(refused, Ticket):
            refused.refused = True
            self._queue.release(refused)
        elif refused:
            self._fail(refused, self._queue_is_full())

    def _queue_is_full(self) -> Overloaded:
        return Overloaded(
            f"the queue is full, at its limit of {self._admission.max_queue} requests"
        )

    def _will_resume(self, job: Job) -> bool:
        """A job that has begun is first in line. It may wait for as long as a worker is up, or
        its model is only waiting for its turn."""
        if not (self.gate.is_open or self.gate.failure):
            return job.has_started
        ready = (worker for worker in self.workers if worker.state is State.READY)
        return (
            job.has_started
            and job.pin is None
            and any(job.fingerprint in ("", w.fingerprint) for w in ready)
        )

    def _requeue(self, job: Job) -> None:
        job.request.waiting.appendleft(job)
        self._queue.prepend(job.request)

    def _fail(self, request: Request, error: PoolError) -> None:
        if not request.closed:
            request.error = error
            request.wake()
            self._close(request)

    def _unpin_from_stopped(self) -> None:
        """While the model is here, nothing says that a worker which has left will come back."""
        for request in list(self._queue) if self.gate.is_open else ():
            for job in request.waiting:
                if job.pin is not None and self.slots[job.pin][0].state is State.STOPPED:
                    job.pin = None
                    if not isinstance(job.task, Completion):
                        self._fail(request, Unavailable("the slot's worker is not loaded"))
                        break

    def _fail_orphans(self) -> None:
        """A stream never moves to other weights, and its own may be gone for good."""
        present = {worker.fingerprint for worker in self.present_workers}
        for request in list(self._queue):
            if any(job.fingerprint and job.fingerprint not in present for job in request.waiting):
                self._fail(
                    request,
                    Unavailable("the model was replaced while this reply was being written"),
                )

    def _close(self, request: Request) -> None:
        if request.closed:
            return
        request.closed = True
        self._dispatcher.remove(request)
        for job in request.jobs if request.n_running else ():
            if job.running:
                self._order(self.slots[job.slot][0], Cancel(job.id))

    def _order(self, worker: Worker, task: Task) -> None:
        worker.outbox.append(task)
        self._unsent.add(worker)

    def _settle(self) -> None:
        """Start what can start, and send each worker its orders in one frame."""
        self._dispatcher.dispatch(self._clock())
        if self._queue and self._preempting_id is None and (taken := self._dispatcher.to_preempt()):
            self._preempt(*taken)
        while self._unsent:
            worker = self._unsent.pop()
            tasks, worker.outbox = tuple(worker.outbox), []
            if worker.peer and tasks:
                worker.peer.send(TaskList(tasks))

    def _refresh(self, worker: Worker) -> None:
        if self.info:
            self._dispatcher.refresh(worker, self.info)

    def _lay_out_slots(self) -> None:
        """A request that waits for a slot by its id must not get another."""
        before = list(self.slots)
        self.slots[:] = numbered_slots(self.workers, self.info)
        for request in list(self._queue):
            for job in request.waiting:
                if job.pin is not None and self.slots[job.pin :][:1] != [before[job.pin]]:
                    job.pin = None
                    if not request.pin_is_hint:
                        self._fail(request, Unavailable(_RENUMBERED))
                        break


def _end_erasure(worker: Worker, id: int, error: PoolError | None) -> None:
    answer = worker.erasures.pop(id)
    if answer.cancelled():  # its caller has left
        return
    if error:
        answer.set_exception(error)
    else:
        answer.set_result(None)
