"""One model's part of the pool. It joins the queue, the workers and the jobs that run on them."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

from gateway.pool.admission import AdmissionControl, QueueLimits
from gateway.pool.affinity import Affinity
from gateway.pool.backfill import Backfill, LiveUse
from gateway.pool.dispatch import Dispatcher
from gateway.pool.errors import PoolError, Unavailable
from gateway.pool.identity import adapter_names
from gateway.pool.load_queue import LoadQueue, ModelLease
from gateway.pool.queue import Ticket
from gateway.pool.request import Request
from gateway.pool.shares import Tenant
from gateway.pool.stats import ModelStats
from gateway.pool.tokenizer import Tokenizer
from gateway.pool.tracker import JobTracker
from gateway.pool.worker import Peer, Worker
from gateway.pool.worker_set import WorkerSet
from protocol.costs import Costs
from protocol.messages import State, Status, Step
from protocol.model import ModelInfo
from protocol.model_status import Traffic
from protocol.tasks import CacheErase, Completion, SlotTask

_RENUMBERED = "the slots have other ids now, as a worker has joined with another number of them"


class ModelPool:
    """The workers of one model, and the requests for them.

    A request calls `lease`, `admit` and `submit`, in that order. `Pool` calls `join`, `receive`
    and `lose` as workers come, answer and go.
    """

    def __init__(
        self,
        name: str,
        limits: QueueLimits,
        task_ids: Iterator[int],
        clock: Callable[[], float] = time.monotonic,
        live_use: LiveUse | None = None,
    ) -> None:
        self.name = name
        self.workers = WorkerSet()
        self.tokenizer = Tokenizer(task_ids)
        self.stats = ModelStats()
        self.load_queue = LoadQueue(name, clock)
        self._task_ids = task_ids
        self._clock = clock
        self._affinity = Affinity(limits.max_queue, limits.queue_timeout)
        self._backfill = Backfill(self.workers, live_use or LiveUse())
        self._dispatcher = Dispatcher(self.workers, self._affinity, self._backfill)
        self._queue = self._dispatcher.queue
        self.history = self._dispatcher.history
        self._jobs = JobTracker(self.workers, self._dispatcher, self.stats, task_ids, clock)
        self.admission = AdmissionControl(
            limits, self._queue, self.workers, self._jobs, self.load_queue, self.stats
        )

    @property
    def info(self) -> ModelInfo | None:
        """What the latest worker to join said of the model. None until one has joined."""
        return self.workers.info

    @property
    def ready(self) -> bool:
        return self.tokenizer.ready and bool(self.workers.ready)

    @property
    def has_served(self) -> bool:
        return self.info is not None and self.tokenizer.has_served

    @property
    def queued_requests(self) -> Iterator[Request]:
        """The live requests with a job that waits for a slot."""
        return iter(self._queue)

    @property
    def n_queued_requests(self) -> int:
        """Live requests with a job that waits for a slot. Others await a load or the tokenizer."""
        return len(self._queue)

    @property
    def n_running_tasks(self) -> int:
        """The tasks of live requests that have a slot."""
        return self._queue.shares.n_running

    @property
    def n_batch_tasks(self) -> int:
        """The tasks of batches' lines that have a slot."""
        return self._queue.batch_shares.n_running

    @property
    def traffic(self) -> Traffic:
        """The demand for this model, from which the launcher decides what to load."""
        if not self.n_queued_requests:
            return self.load_queue.traffic(self.n_running_tasks)
        # Requests wait, so all slots count as busy, even if it is cells that the workers lack.
        n_slots = sum(len(worker.slots) for worker in self.workers.connected)
        return self.load_queue.traffic(n_slots + self.n_queued_requests)

    def set_limits(self, limits: QueueLimits) -> None:
        self.admission.limits = limits
        self._affinity.set_limits(limits.max_queue, limits.queue_timeout)

    def lease(self, *, for_batch: bool = False) -> AbstractContextManager[ModelLease]:
        """Ask for the model to be loaded, and to stay loaded until the block ends."""
        if for_batch:
            return self.load_queue.lease_for_batch()
        return self.load_queue.lease(self.admission.limits.max_queue)

    def admit(self, tenant: Tenant) -> AbstractContextManager[Ticket]:
        return self.admission.admit(tenant)

    @contextmanager
    def submit(
        self,
        ticket: Ticket,
        tasks: Sequence[SlotTask],
        pin: int | None = None,
        *,
        pin_is_hint: bool = False,
    ) -> Iterator[Request]:
        """Queue a job for each task. Leaving the block cancels those that have not finished."""
        self.admission.check_ticket(ticket)
        if ticket.share.is_batch:  # it takes what is left
            pin = None
            tasks = [replace(t, is_batch=True) if isinstance(t, Completion) else t for t in tasks]
        if pin is not None and pin >= len(self.workers.slots):
            raise Unavailable(_RENUMBERED)
        self._queue.release(ticket)
        request = Request(tasks, ticket.share, self._clock(), pin, pin_is_hint)
        if tasks:
            self._queue.append(request)
            self._jobs.dispatch_and_flush()
        try:
            if request.waiting and not request.has_started:
                self.admission.enforce_limit(request)
            if request.error:
                raise request.error
            yield request
        finally:
            if request.n_finished == len(request.jobs) and not ticket.share.is_batch:
                self.stats.request_time.observe(self._clock() - request.arrived_at)
            self._jobs.close(request)
            self._jobs.dispatch_and_flush()
            request.release_memory()

    async def erase(self, task: CacheErase, workers: Sequence[Worker]) -> None:
        """Have these workers erase caches. It needs no slot, so it waits for no request."""
        self.workers.forget_replies()
        answers = []
        for worker in workers:
            task_id = next(self._task_ids)
            worker.erasures[task_id] = asyncio.Future()
            answers.append(worker.erasures[task_id])
            self.workers.enqueue(worker, replace(task, id=task_id))
        self._jobs.dispatch_and_flush()
        await asyncio.gather(*answers)

    def add_worker(self, status: Status, *, remote: bool = False) -> Worker:
        worker = self.workers.add(status, remote=remote)
        self._renumber_slots()
        return worker

    def update(self, worker: Worker, status: Status) -> None:
        """Record a worker's new status."""
        self.workers.set_status(worker, status)
        self._dispatcher.update_load(worker)

    def join(
        self,
        worker: Worker,
        peer: Peer,
        info: ModelInfo,
        features: tuple[str, ...] = (),
        costs: Costs | None = None,
    ) -> None:
        """Start to use a worker whose process has said hello."""
        if self.info and self.info.vocabulary != info.vocabulary:
            self.fail_all(Unavailable("the model was replaced while this request was waiting"))
            self.workers.replies.clear()
        elif self.info and adapter_names(self.info) != adapter_names(info):
            # A task selects its adapter by id, and that id may now be another adapter's.
            self.fail_all(Unavailable("the adapters changed while this request was waiting"))
        self.workers.connect(worker, peer, info, features, costs)
        if costs:
            self._dispatcher.set_costs(costs)
        self._renumber_slots()
        self._dispatcher.update_load(worker)
        self._fail_jobs_of_replaced_weights(self._queue.all_requests(), self.workers.present)
        self._jobs.dispatch_and_flush()

    def receive(self, worker: Worker, step: Step) -> None:
        """Handle the frame that a worker sends after a step."""
        n_running = len(worker.running)
        worker.cached = step.cached
        worker.stats.record_step(step, n_running)
        self._affinity.observe(step, n_running)
        is_charged = self.n_batch_tasks and self._backfill.charge_step(worker, step, self._clock())
        self._jobs.apply_results(worker, step)
        self._dispatcher.update_index(worker, step)
        if len(worker.running) < n_running or step.published or is_charged:
            self._dispatcher.update_load(worker)
            self._jobs.dispatch_and_flush()

    def lose(self, worker: Worker, *, expected: bool) -> None:
        """Move the jobs of a worker whose process is gone to the other workers."""
        self.workers.disconnect(worker)
        self._jobs.fail_over(worker, expected=expected)
        self._dispatcher.index.drop_all(worker.bit)
        self._dispatcher.update_load(worker)
        self._jobs.dispatch_and_flush()

    def tick(self, elapsed: float) -> None:
        """Do what depends on time alone: end waits for a cache, and expire requests."""
        timeout = self.admission.limits.queue_timeout
        self._backfill.record_live_tasks(self._clock())
        self.tokenizer.expire_tasks(elapsed, timeout)
        self.stats.queue_timeouts += self.load_queue.expire(timeout)
        if self.load_queue.is_open:
            self._unpin_from_stopped_workers()
        if ready := self.workers.ready:  # a line never expires, and starts again if it fails
            self._fail_jobs_of_replaced_weights(list(self._queue.batch_requests()), ready)
        self._jobs.dispatch_and_flush()  # first, so that a request that can move does not expire
        self.admission.expire_requests(self._clock())
        self._jobs.dispatch_and_flush()

    def fail_all(self, error: PoolError) -> None:
        """Fail every request that is queued or running."""
        running = [slot.job.request for _, slot in self.workers.slots if slot.job]
        for request in [*self._queue.all_requests(), *running]:
            self._jobs.fail(request, error)
        self._jobs.dispatch_and_flush()

    def forget_info(self) -> None:
        """Forget what the workers said of the model, unless a worker or a paused reply needs it."""
        is_needed = self.traffic.n_requests or self._queue.batch_shares.n_open
        if not is_needed and not self.workers.connected:
            self.workers.info = None
            self.workers.replies.clear()

    def _unpin_from_stopped_workers(self) -> None:
        """Let a completion take any slot if its own worker has stopped. Other tasks fail."""
        for request in list(self._queue):
            for job in request.waiting:
                if job.pin is not None and self.workers.slots[job.pin][0].state is State.STOPPED:
                    job.pin = None
                    if not isinstance(job.task, Completion):
                        self._jobs.fail(request, Unavailable("the slot's worker is not loaded"))
                        break

    def _fail_jobs_of_replaced_weights(
        self, requests: Sequence[Request], workers: Sequence[Worker]
    ) -> None:
        """Fail the paused replies whose weights none of these workers has."""
        present = {None, *(worker.fingerprint for worker in workers)}
        for request in requests:
            if any(job.resume.fingerprint not in present for job in request.waiting):
                error = Unavailable("the model was replaced while this reply was being written")
                self._jobs.fail(request, error)

    def _renumber_slots(self) -> None:
        """Number the slots again. A request that waits for one by its id must not get another."""
        previous = self.workers.slots
        self.workers.number_slots()
        slots = self.workers.slots
        for request in list(self._queue):
            for job in request.waiting:
                if job.pin is None:
                    continue
                if job.pin >= len(slots) or slots[job.pin] != previous[job.pin]:
                    job.pin = None
                    if not request.pin_is_hint:
                        self._jobs.fail(request, Unavailable(_RENUMBERED))
                        break
