"""Decides which queued job gets which free slot, by fair shares, caches and load."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from gateway.pool.affinity import Affinity
from gateway.pool.backfill import Backfill, live_slots
from gateway.pool.history import PromptHistory
from gateway.pool.preemption import choose_victim
from gateway.pool.prefixes import ALL_WORKERS, Blocks, Match, PrefixIndex, hash_blocks
from gateway.pool.queue import FairQueue
from gateway.pool.request import Job, Request
from gateway.pool.routing import FreeWorkers, choose_slot, slot_cost_in_tokens
from gateway.pool.worker import Slot, Worker
from gateway.pool.worker_set import WorkerSet
from protocol.costs import Costs
from protocol.messages import State, Step
from protocol.model import Purpose
from protocol.results import SlotRestored
from protocol.tasks import Completion
from protocol.tokens import count

# Two jobs with this many crashes never share a worker, so that the next crash shows the guilty one.
SUSPECT_CRASHES = 2
_LOOK_AHEAD = 4  # requests that may be passed over for one whose cache is on the free worker

Assignment = tuple[Job, Worker, Slot]


class _BestCache(NamedTuple):
    """The longest start of a job's prompt that any worker holds."""

    n_tokens: int
    holders: int
    n_lost: int  # tokens that the job would compute again, if it took a slot that is free now


class Dispatcher:
    """Holds one model's queue, knows which worker has which prefix, and assigns the slots.

    A user's requests take turns, a job each, so that a large batch starves no other request.
    Live requests are routed as if no batch ran. If a batch's lines are in the way of one, it is
    promised their worker, and they leave. Lines start only where `Backfill` has room for them.
    """

    def __init__(self, workers: WorkerSet, affinity: Affinity, backfill: Backfill) -> None:
        self.queue = FairQueue()
        self.index = PrefixIndex()
        self.history = PromptHistory()
        self._workers = workers
        self._affinity = affinity
        self._backfill = backfill
        self._free = FreeWorkers()  # for live requests
        self._draining: set[Worker] = set()
        self._blocks: dict[Job, Blocks] = {}  # of the jobs at the front of their requests

    def assign_slots(self, now: float) -> Iterator[Assignment]:
        """Take jobs from the queue while slots are free. The caller starts each before the next."""
        self._affinity.advance(now)
        for worker in list(self._draining):
            yield from self._assign_to_draining(worker)
        yield from self._keep_promises()
        while self._free.all and self.queue:
            assignment = self._next_assignment()
            if assignment is None:
                break
            self._backfill.record_live_use(assignment[1], now)
            yield assignment
        if self.queue.batch_shares.n_open:
            self._backfill.record_live_tasks(now)
            self._backfill.pause_excess_lines(self.queue, now)
            while assignment := self._next_batch_assignment(now):
                yield assignment

    def choose_to_preempt(self) -> Job | None:
        """Return the running job that should give its slot to the first job in the queue."""
        n_users = sum(len(key.members) for key in self.queue.shares.members.values())
        if self._free.all or n_users < 2:
            return None
        queued = (each.waiting[0] for each in self.queue if each not in self.queue.promised)
        job = next((job for job in queued if not job.must_use_pin), None)
        if job is None:
            return None
        _, holders = self.index.matches(self._blocks_for(job), ALL_WORKERS)[-1]
        workers = (worker for worker in self._workers.ready if _can_run(worker, job))
        return choose_victim(job, workers, holders)

    def remove(self, request: Request) -> None:
        """Take all of a request's waiting jobs out of the queue."""
        self._withdraw_promise(request)
        self.queue.discard(request)
        for job in request.waiting:
            self._blocks.pop(job, None)
        request.waiting.clear()

    def set_costs(self, costs: Costs) -> None:
        self._free.slot_cost = slot_cost_in_tokens(costs)
        self._affinity.token_seconds = costs.prompt_token

    def update_load(self, worker: Worker) -> None:
        """Note whether a worker can take a task. Call this when its state or load has changed."""
        info = self._workers.info
        if info is None:
            return
        live = live_slots(worker) if self.queue.batch_shares.n_running else worker.running.values()
        has_lines = len(live) < len(worker.running)
        n_running = len(live) + list(self.queue.promised.values()).count(worker)
        is_free = worker.state is State.READY and n_running < len(worker.slots)
        if not is_free or (worker.is_full and not has_lines):
            self._free.discard(worker.bit)
        elif info.purpose is Purpose.COMPLETION:
            self._free.set_load(worker.bit, n_running, sum(slot.n_to_prefill for slot in live))
        elif has_lines or worker.n_prompt_tokens < 2 * info.n_batch:  # it is sent one batch ahead
            self._free.set_load(worker.bit, n_running, 0)
        else:
            self._free.discard(worker.bit)

        if worker.peer and worker.state is State.DRAINING:
            self._draining.add(worker)
        else:
            self._draining.discard(worker)

    def index_started(self, job: Job, task_id: int, worker: Worker) -> None:
        """Note that a worker is about to hold all of a job's tokens."""
        blocks = self._blocks.pop(job, None) or _hash_job(job)
        self.index.add(worker.bit, task_id, blocks)
        job.cache.n_seen_before = self.history.longest(blocks).n_tokens

    def index_ended(self, job: Job, task_id: int, worker: Worker, n_stored: int) -> None:
        """Note that a worker keeps the first `n_stored` tokens of a task that has ended."""
        blocks = _blocks_within(_hash_job(job), n_stored)
        self.index.add(worker.bit, task_id, blocks)
        if blocks:
            worker.unpublished[task_id] = self.history.add(blocks, count(job.prompt))

    def index_restored(self, result: SlotRestored, worker: Worker) -> None:
        blocks = hash_blocks(result.tokens, (result.scales, result.salt))
        self.index.add(worker.bit, result.id, blocks)

    def update_index(self, worker: Worker, step: Step) -> None:
        """Note what a worker has published to its host's shared tiers, and what it has evicted."""
        for task_id in step.published:
            self.history.publish(worker.unpublished.pop(task_id, None), worker.host)
        for task_id in step.evicted:
            self.index.drop(worker.bit, task_id)
            worker.unpublished.pop(task_id, None)

    def _next_assignment(self) -> Assignment | None:
        waiting_for_cache: set[Request] = set()
        for request in self._requests_in_order():
            if not self._free.all:  # the last slots have just been promised
                break
            if request in self.queue.promised:
                continue
            if self._should_wait_for_cache(request):
                waiting_for_cache.add(request)
            elif worker := self._choose_worker(request.waiting[0]):
                slot = _find_slot(worker, request.waiting[0])
                if slot is None:
                    self.queue.promised[request] = worker
                    self.update_load(worker)
                    continue
                first = next(iter(self.queue))
                for passed in {*waiting_for_cache, first} - {request}:
                    passed.times_passed += 1
                return self.queue.pop_job(request), worker, slot
        self._affinity.set_waiting(waiting_for_cache)
        return None

    def _keep_promises(self) -> Iterator[Assignment]:
        """Start the live requests for which a batch's lines have made room."""
        for request, worker in list(self.queue.promised.items()):
            job = request.waiting[0]
            has_lines = len(live_slots(worker)) < len(worker.running)
            if worker.state is not State.READY or not _can_run(worker, job):
                self._withdraw_promise(request)
            elif slot := _find_slot(worker, job):
                yield self.queue.pop_job(request), worker, slot
            elif not has_lines:  # a live request has taken its place
                self._withdraw_promise(request)

    def _withdraw_promise(self, request: Request) -> None:
        if worker := self.queue.promised.pop(request, None):
            self.update_load(worker)

    def _next_batch_assignment(self, now: float) -> Assignment | None:
        """Give the first line that can run a slot, on a worker that has room for a line."""
        if self.queue:
            return None
        for request in islice(self.queue.batch_requests(), _LOOK_AHEAD):
            job = request.waiting[0]
            free = self._backfill.find_room(job, now)
            free.slot_cost = self._free.slot_cost
            worker = self._choose_among(free, job)
            if worker and (slot := _find_slot(worker, job)):
                self._backfill.charge_start(worker, job, now)
                return self.queue.pop_job(request), worker, slot
        return None

    def _assign_to_draining(self, worker: Worker) -> Iterator[Assignment]:
        """Give a draining worker the paused replies whose weights no ready worker has."""
        if any(other.fingerprint == worker.fingerprint for other in self._workers.ready):
            return
        for request in list(self.queue):
            slot = next((slot for slot in worker.slots if not slot.job), None)
            if slot is None or worker.is_full:
                return
            job = request.waiting[0]
            if job.resume.fingerprint == worker.fingerprint and _can_run(worker, job):
                yield self.queue.pop_job(request), worker, slot

    def _requests_in_order(self) -> Iterator[Request]:
        """Yield the request near the front that a free worker suits best, and then the queue."""
        first, *others = islice(self.queue, _LOOK_AHEAD + 1)
        if others and len(self._workers) > 1 and first.times_passed < _LOOK_AHEAD:
            near = (other for other in others if other.share.is_close_behind(first.share))
            yield min((first, *near), key=self._cost_of_moving)
        yield from self.queue

    def _should_wait_for_cache(self, request: Request) -> bool:
        """Return whether a request should wait for the busy worker that has its conversation.

        A prefix that several use, or that is still being computed, is worth a copy on each worker.
        """
        job = request.waiting[0]
        if job.pin is not None or len(request.waiting) > 1:
            return False
        cache = self._best_cache(job)
        if not self._affinity.may_wait(request, cache.n_lost, len(self.queue)):
            return False
        if request.times_passed >= _LOOK_AHEAD or cache.holders.bit_count() > 1:
            return False
        worker = self._workers[cache.holders.bit_length() - 1]
        blocks = _blocks_within(self._blocks_for(job), cache.n_tokens)
        task_ids = self.index.tasks_holding(worker.bit, blocks)
        if len(task_ids) != 1 or task_ids[0] in worker.running:
            return False
        if worker in self._draining:  # it will have no slot, but may be about to publish the cache
            return task_ids[0] in worker.unpublished
        return worker.state is State.READY

    def _cost_of_moving(self, request: Request) -> int:
        """Return the cache that a request loses on a free worker, in coarse steps.

        They are coarse so that a few tokens do not reorder the queue.
        """
        return math.ceil(self._best_cache(request.waiting[0]).n_lost / self._free.slot_cost)

    def _best_cache(self, job: Job) -> _BestCache:
        n_tokens, holders = self.index.matches(self._blocks_for(job), ALL_WORKERS)[-1]
        if holders & self._free.all:
            return _BestCache(n_tokens, holders, 0)
        n_on_free = max(n for n, _ in self._matches(job, self._free.all))
        return _BestCache(n_tokens, holders, max(n_tokens - n_on_free, 0))

    def _matches(self, job: Job, among: int) -> list[Match]:
        """Return how many of a job's tokens these workers need not compute.

        Tokens that a worker can load from a shared tier count for the time that loading saves.
        """
        blocks = self._blocks_for(job)
        matches = self.index.matches(blocks, among)
        n_stored, host = self.history.longest(blocks, published=True)
        if not n_stored:
            return matches
        loaders = [worker for worker in self._workers if worker.host == host and worker.bit & among]
        if not loaders:
            return matches
        loader_bits = sum(worker.bit for worker in loaders)
        ratio = loaders[0].load_ratio
        return matches + [
            (n_stored - round(ratio * (n_stored - n_held)), holders & loader_bits)
            for n_held, holders in matches
            if n_held < n_stored and holders & loader_bits
        ]

    def _choose_worker(self, job: Job) -> Worker | None:
        """Return the worker for a live job. A batch's lines may yet have to make room on it."""
        if job.pin is not None:
            worker, slot = self._workers.slots[job.pin]
            if self._free.all & worker.bit and not slot.live_job and _can_run(worker, job):
                return worker
            if job.must_use_pin:
                return None
        return self._choose_among(self._free, job)

    def _choose_among(self, free: FreeWorkers, job: Job) -> Worker | None:
        candidates = free.all
        while candidates:
            worker = self._workers[free.choose(self._matches(job, candidates))]
            if _can_run(worker, job):
                return worker
            candidates &= ~worker.bit
        return None

    def _blocks_for(self, job: Job) -> Blocks:
        if job not in self._blocks:
            self._blocks[job] = _hash_job(job)
        return self._blocks[job]


def _find_slot(worker: Worker, job: Job) -> Slot | None:
    """Return the slot in which a job can start on this worker now."""
    free = [slot for slot in worker.slots if not slot.job]
    if worker.is_full or not free:
        return None
    if pinned := next((slot for slot in free if slot.id == job.pin), None):
        return pinned
    if job.must_use_pin:
        return None
    return choose_slot(free, job.prompt) if isinstance(job.task, Completion) else free[0]


def _hash_job(job: Job) -> Blocks:
    task = job.task
    if not isinstance(task, Completion):
        return []
    return hash_blocks(task.tokens + job.generated, (task.scales, task.salt))


def _blocks_within(blocks: Blocks, n_tokens: int) -> Blocks:
    return [block for block in blocks if block[0] <= n_tokens]


def _can_run(worker: Worker, job: Job) -> bool:
    if not job.resume.accepts_weights(worker.fingerprint):
        return False
    if not _is_suspect(job):
        return True
    return not any(slot.job and _is_suspect(slot.job) for slot in worker.running.values())


def _is_suspect(job: Job) -> bool:
    return job.resume.n_crashes >= SUSPECT_CRASHES
