"""The life of a model's jobs: starting, finishing, preemption and failover."""

from collections.abc import Callable, Iterator

from gateway.pool import accounting
from gateway.pool.dispatch import Dispatcher
from gateway.pool.errors import BadTask, PoolError, Unavailable
from gateway.pool.job_state import Interruption, JobStatus
from gateway.pool.request import Job, Request
from gateway.pool.stats import ModelStats
from gateway.pool.worker import Slot, Worker
from gateway.pool.worker_set import WorkerSet
from protocol.messages import Step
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
from protocol.tasks import Cancel, SlotErase, SlotRestore, SlotSave
from protocol.tokens import count

MAX_CRASHES = 4  # a job that was running at so many crashes in a row is taken to cause them


class JobTracker:
    """Moves one model's jobs between the queue and the slots. Every request ends exactly once."""

    def __init__(
        self,
        workers: WorkerSet,
        dispatcher: Dispatcher,
        stats: ModelStats,
        task_ids: Iterator[int],
        clock: Callable[[], float],
    ) -> None:
        self._workers = workers
        self._dispatcher = dispatcher
        self._queue = dispatcher.queue
        self._stats = stats
        self._task_ids = task_ids
        self._clock = clock
        self._n_preempting = 0

    def dispatch_and_flush(self) -> None:
        """Start the jobs that can start, preempt one if that is fair, and send the tasks."""
        for job, worker, slot in self._dispatcher.assign_slots(self._clock()):
            self._start(job, worker, slot)
        if self._queue and not self._n_preempting:  # one at a time
            victim = self._dispatcher.choose_to_preempt()
            if victim:
                self._preempt(victim)
        self._workers.flush()

    def apply_results(self, worker: Worker, step: Step) -> None:
        """Pass a step's results on to their jobs. Results of unknown tasks are dropped."""
        now = self._clock()
        for result in step.results:
            if result.id in worker.erasures:
                error = PoolError(result.message) if isinstance(result, Failure) else None
                worker.end_erasure(result.id, error)
            slot = worker.running.get(result.id)
            if slot is None or slot.job is None:
                continue
            job = slot.job
            match result:
                case Partial():
                    job.resume.fingerprint = worker.fingerprint
                    accounting.record_tokens(job, slot, result, self._stats, now)
                case Progress():
                    accounting.record_progress(job, slot, result, self._stats, now)
                    self._dispatcher.update_load(worker)
                case PromptScores():
                    accounting.record_prompt_scores(job, result)
                case _:
                    self._end_task(worker, slot, result, step)

    def fail_over(self, worker: Worker, *, expected: bool) -> None:
        """Put a lost worker's jobs at the front of the queue, to resume from what they delivered.

        `expected` says that the worker was stopped on purpose, so that no job is blamed.
        """
        cause = Interruption.WORKER_STOPPED if expected else Interruption.WORKER_LOST
        for task_id in sorted(worker.running, reverse=True):
            job = self._free_slot(worker, task_id)
            accounting.record_interruption(job, cause)
            if not expected:
                job.resume.n_crashes += 1
            job.resume.n_tokens_at_crash = count(job.generated)
            if isinstance(job.task, SlotSave | SlotErase):
                problem = "the slot's worker was lost, and its cache with it"
                self.fail(job.request, Unavailable(problem))
            elif job.resume.n_crashes >= MAX_CRASHES:
                problem = f"a worker died {MAX_CRASHES} times while running this request"
                self.fail(job.request, PoolError(problem))
            elif job.status is JobStatus.QUEUED:
                if expected:
                    self._stats.pauses += 1
                else:
                    self._stats.failovers += 1
                if not isinstance(job.task, SlotRestore):
                    job.pin = None
                self._requeue(job)

    def fail(self, request: Request, error: PoolError) -> None:
        """End a request with an error, unless it has ended already."""
        if not request.closed:
            request.error = error
            request.wake()
            self.close(request)

    def close(self, request: Request) -> None:
        """Take a request out of the queue, and cancel its running tasks."""
        if request.closed:
            return
        request.closed = True
        self._dispatcher.remove(request)
        for job in request.jobs:
            if job.has_slot:
                self._cancel_task(job)
            elif job.status is JobStatus.QUEUED:
                job.status = JobStatus.ABORTED

    def _start(self, job: Job, worker: Worker, slot: Slot) -> None:
        now = self._clock()
        task_id = next(self._task_ids)
        accounting.record_start(job, worker.status.worker, self._stats, now)
        job.status = JobStatus.RUNNING
        job.task_id = task_id
        job.slot_id = slot.id
        job.worker_id = worker.status.worker

        slot.job = job
        slot.started_at = now
        slot.n_prefilled = 0
        slot.last_task_id = task_id
        if not isinstance(job.task, SlotSave):
            slot.prompt = job.prompt
        worker.running[task_id] = slot
        worker.n_prompt_tokens += count(job.prompt)
        self._dispatcher.index_started(job, task_id, worker)
        self._dispatcher.update_load(worker)

        if isinstance(job.task, SlotErase):
            self._workers.forget_replies()
        self._workers.share_replies(worker)
        self._workers.enqueue(worker, job.make_task(task_id, slot.number))

    def _end_task(self, worker: Worker, slot: Slot, result: Result, step: Step) -> None:
        """Handle a task's last result. Its job finishes, fails, or goes back to the queue."""
        job = self._free_slot(worker, result.id)
        worker.is_full = isinstance(result, Preempted) and bool(worker.running)
        match result:
            case Preempted() | Cancelled():
                cause = Interruption.SHARE
                if isinstance(result, Preempted):
                    cause = Interruption.KV_CACHE
                    self._stats.preemptions += 1
                job.pin = None
                if job.status is JobStatus.QUEUED:
                    accounting.record_interruption(job, cause)
                    self._requeue(job)
            case Failure(bad_input=True):
                self.fail(job.request, BadTask(result.message))
            case Failure():
                self.fail(job.request, PoolError(result.message))
            case _:
                job.status = JobStatus.FINISHED
                accounting.record_finish(job, slot, result, self._stats)
                if worker.info and worker.info.learns_replies:
                    self._workers.replies.add(job)
        if isinstance(result, SlotRestored):
            slot.prompt = result.tokens
            if result.cached:
                self._dispatcher.index_restored(result, worker)
        else:
            n_stored = dict(step.stored).get(result.id, 0)
            self._dispatcher.index_ended(job, result.id, worker, n_stored)

    def _free_slot(self, worker: Worker, task_id: int) -> Job:
        """Take a task's job out of its slot, and return the job."""
        now = self._clock()
        slot = worker.running.pop(task_id)
        job = slot.job
        assert job
        slot.job = None
        if job.prompt:
            slot.last_job = job
        if not job.request.share.is_batch:  # or an autoscaler would add nodes for batches
            slot.stats.busy_seconds += now - slot.started_at
        worker.n_prompt_tokens -= count(job.prompt)
        accounting.record_stop(job, now)
        if job.status is JobStatus.PREEMPTING:
            self._n_preempting -= 1
        job.status = JobStatus.ABORTED if job.request.closed else JobStatus.QUEUED
        job.request.stalled_since = now
        return job

    def _preempt(self, job: Job) -> None:
        """Cancel a job's task, so that another caller gets its slot. Its cache stays."""
        job.status = JobStatus.PREEMPTING
        self._n_preempting += 1
        self._stats.handovers += 1
        self._cancel_task(job)

    def _cancel_task(self, job: Job) -> None:
        assert job.slot_id is not None
        worker, slot = self._workers.slots[job.slot_id]
        self._workers.enqueue(worker, Cancel(slot.last_task_id))

    def _requeue(self, job: Job) -> None:
        job.request.waiting.appendleft(job)
        self._queue.prepend(job.request)
