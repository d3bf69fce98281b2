"""A request in the pool: its jobs, and the output that its client has not read yet."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from gateway.pool.errors import PoolError
from gateway.pool.job_state import CacheUsage, JobStatus, ResumeState, Timings
from gateway.pool.shares import Share
from protocol.results import Partial, Progress, Result, Score
from protocol.tasks import Completion, Embedding, Rerank, Resume, SlotTask


@dataclass(eq=False, slots=True)
class Job:
    """One task of a request, with all that workers have sent for it.

    A job outlives workers. Each time that it gets a slot, it is sent as a task with a new id.
    """

    request: "Request"
    index: int  # within its request
    task: SlotTask
    pin: int | None  # the id of the slot that the client asked for
    status: JobStatus = JobStatus.QUEUED
    # These three say where it last ran.
    task_id: int | None = None
    slot_id: int | None = None
    worker_id: int | None = None
    generated: bytearray = field(default_factory=bytearray)  # packed tokens
    has_new_line: bool = False
    result: Result | None = None  # that finished it
    n_pending: int = 0  # its part of `Share.n_pending`
    resume: ResumeState = field(default_factory=ResumeState)
    cache: CacheUsage = field(default_factory=CacheUsage)
    timings: Timings = field(default_factory=Timings)

    def __post_init__(self) -> None:
        """Take up the output of a task that another server began."""
        if isinstance(self.task, Completion) and self.task.resume.tokens:
            self.generated += self.task.resume.tokens
            self.resume.n_delivered = self.task.resume.delivered
            self.resume.mu = self.task.resume.mu

    @property
    def has_started(self) -> bool:
        """Whether it has ever had a slot."""
        return self.timings.started_at is not None

    @property
    def has_slot(self) -> bool:
        return self.status in (JobStatus.RUNNING, JobStatus.PREEMPTING)

    @property
    def must_use_pin(self) -> bool:
        """Whether no other slot than the pinned one will do."""
        return self.pin is not None and not self.request.pin_is_hint

    @property
    def prompt(self) -> bytes:
        """Its packed prompt tokens. A task that saves, restores or erases a slot has none."""
        return self.task.tokens if isinstance(self.task, Completion | Embedding | Rerank) else b""

    def make_task(self, task_id: int, slot_number: int) -> SlotTask:
        """Return the task to send to a worker, with what it needs to resume."""
        task = replace(self.task, id=task_id, slot=slot_number)
        if isinstance(task, Completion) and (self.generated or self.resume.prompt_scored):
            resume = Resume(bytes(self.generated), self.resume.n_delivered, self.resume.mu)
            return replace(task, resume=resume, score_prompt=False)
        return task


@dataclass(slots=True)
class JobOutput:
    """All that a job has produced since its client last read."""

    job: Job
    tokens: bytes = b""
    text: str = ""
    scores: Sequence[Score] = ()
    prompt_scores: tuple[Score | bytes, ...] = ()
    progress: Progress | None = None
    ended: bool = False


class Request:
    """The jobs of one client's request, and the mailbox from which the client reads their output.

    The pool never waits for a client. Output that a slow client has not read is merged here.
    """

    def __init__(
        self,
        tasks: Sequence[SlotTask],
        share: Share,
        now: float,
        pin: int | None,
        pin_is_hint: bool,
    ) -> None:
        self.jobs = [Job(self, index, task, pin) for index, task in enumerate(tasks)]
        self.share = share  # its user's
        self.waiting = deque(self.jobs)
        self.pin_is_hint = pin_is_hint
        self.arrived_at = now
        self.stalled_since = now  # the queue's timeout counts from here
        self.n_running = 0
        self.n_finished = 0
        self.times_passed = 0  # how often a later request has got a slot before it
        self.affinity_seconds = 0.0  # for which it has left a slot empty, to stay with its cache
        self.has_started = False
        self.closed = False
        self.error: PoolError | None = None
        self.on_output: Callable[[], object] | None = None  # called in place of waking the reader
        self._unread: dict[Job, JobOutput] = {}
        self._reader: asyncio.Future[None] | None = None

    @property
    def finished(self) -> bool:
        """Whether the client has read all that there will be."""
        return self.n_finished == len(self.jobs) and not self._unread

    @property
    def is_ending(self) -> bool:
        """Whether a job has finished, or the request has failed."""
        return bool(self.n_finished or self.closed)

    def unread_output(self, job: Job) -> JobOutput:
        """Return the job's unread output for the pool to fill in, and notify the reader."""
        output = self._unread.get(job)
        if output is None:
            output = JobOutput(job)
            self._post(output)
        return output

    def add_tokens(self, job: Job, partial: Partial) -> None:
        output = self._unread.get(job)
        if output is None:
            self._post(JobOutput(job, partial.tokens, partial.text, partial.scores))
            return
        output.tokens += partial.tokens
        output.text += partial.text
        if partial.scores:
            output.scores = [*output.scores, *partial.scores]

    def wake(self) -> None:
        """Make a waiting `read` return, even if it has nothing."""
        if self._reader and not self._reader.done():
            self._reader.set_result(None)

    def take(self) -> list[JobOutput]:
        """Return the unread output without waiting. Raise an error once all before it is read."""
        if self.error and not self._unread:
            raise self.error
        outputs = list(self._unread.values())
        self._unread = {}
        return outputs

    async def read(self) -> list[JobOutput]:
        """Wait until there is output, or until `wake` is called, and then `take`."""
        if not self._unread and not self.error:
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        return self.take()

    async def results(self) -> list[Result]:
        """Wait for all jobs to finish, and return their results."""
        while not self.finished:
            await self.read()
        return [job.result for job in self.jobs if job.result]

    def release_memory(self) -> None:
        """Drop the jobs and their media, which a slot's last job would otherwise keep alive."""
        for job in self.jobs:
            if isinstance(job.task, Completion | Embedding | Rerank) and job.task.media:
                job.task = replace(job.task, media=())
        self.jobs = []
        self._unread = {}

    def _post(self, output: JobOutput) -> None:
        if not self.jobs:  # they were released, and this is a cancelled job's last output
            return
        if not self._unread:
            if self.on_output:
                self.on_output()
            else:
                self.wake()
        self._unread[output.job] = output
