"""The limits on a model's queue: how many requests may wait, and for how long."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gateway.pool.backfill import live_slots
from gateway.pool.errors import Overloaded, Unavailable
from gateway.pool.load_queue import LoadQueue
from gateway.pool.queue import FairQueue, Ticket
from gateway.pool.request import Job, Request
from gateway.pool.shares import Tenant
from gateway.pool.stats import ModelStats
from gateway.pool.tracker import JobTracker
from gateway.pool.worker_set import WorkerSet


@dataclass(frozen=True, slots=True)
class QueueLimits:
    """The values of --max-queue and --queue-timeout."""

    max_queue: int
    queue_timeout: float


class AdmissionControl:
    """Refuses requests when a model's queue is full, and fails those that have waited too long."""

    def __init__(
        self,
        limits: QueueLimits,
        queue: FairQueue,
        workers: WorkerSet,
        jobs: JobTracker,
        load_queue: LoadQueue,
        stats: ModelStats,
    ) -> None:
        self.limits = limits
        self._queue = queue
        self._workers = workers
        self._jobs = jobs
        self._load_queue = load_queue
        self._stats = stats

    @contextmanager
    def admit(self, tenant: Tenant) -> Iterator[Ticket]:
        """Count a request before any work is done for it. It may yet lose its place to another."""
        root = self._queue.batch_shares if tenant.is_batch else self._queue.shares
        ticket = Ticket(root.open(tenant))
        try:
            if not tenant.is_batch:
                self._queue.hold(ticket)
            self.enforce_limit(ticket)
            self.check_ticket(ticket)
            yield ticket
        finally:
            self._queue.release(ticket)
            ticket.share.close()

    def check_ticket(self, ticket: Ticket) -> None:
        """Raise Overloaded if the request has lost its place."""
        if ticket.refused:
            raise self._queue_full_error()

    def enforce_limit(self, newcomer: Request | Ticket) -> None:
        """Refuse one request if the newcomer makes the queue too long. It may be another one."""
        if newcomer.share.is_batch or not self._overflows(newcomer):
            return
        refused = self._queue.choose_to_refuse(newcomer)
        if refused is None:
            return
        self._stats.queue_full += 1
        if isinstance(refused, Ticket):
            refused.refused = True
            self._queue.release(refused)
        else:
            self._jobs.fail(refused, self._queue_full_error())

    def expire_requests(self, now: float) -> None:
        """Fail the queued requests that have made no progress within the timeout."""
        timeout = self.limits.queue_timeout
        for request in list(self._queue):
            if self._will_resume(request.waiting[0]):
                request.stalled_since = now
            elif not request.n_running and request.stalled_since < now - timeout:
                self._stats.queue_timeouts += 1
                error = Unavailable(f"no slot came free within the queue's limit of {timeout:g} s")
                self._jobs.fail(request, error)

    def _overflows(self, newcomer: Request | Ticket) -> bool:
        """Return whether the queue is over its limit. Tickets count, beyond the free slots."""
        n_tickets = self._queue.shares.n_preparing
        n_places = self.limits.max_queue - self._queue.n_without_slot
        if n_tickets <= n_places:
            return False
        if n_places < 0 and isinstance(newcomer, Request):
            return True
        n_free_slots = sum(len(each.slots) - len(live_slots(each)) for each in self._workers.ready)
        return n_tickets > max(n_places, 0) + n_free_slots

    def _will_resume(self, job: Job) -> bool:
        """Return whether a job was paused and is sure to get a slot again, and so never expires.

        That is so while a worker that can run it is up, or its model waits to be loaded again.
        """
        if not job.has_started:
            return False
        if not self._load_queue.is_open and not self._load_queue.failure:
            return True
        if job.pin is not None:
            return False
        return any(job.resume.accepts_weights(each.fingerprint) for each in self._workers.ready)

    def _queue_full_error(self) -> Overloaded:
        return Overloaded(f"the queue is full, at its limit of {self.limits.max_queue} requests")
