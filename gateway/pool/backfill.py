"""Decides how much of a worker the lines of batches may use. They get what live requests leave.

A worker that has had no live request for a moment is all theirs. Beside live requests, lines cost
time in two ways, and each has a budget by the worker's cost model: their streams make each step
wider, and their prefill holds the live streams up. A line that is paused keeps its cache.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from weakref import WeakKeyDictionary

from gateway.pool.queue import FairQueue
from gateway.pool.request import Job
from gateway.pool.routing import FreeWorkers
from gateway.pool.worker import Slot, Worker
from gateway.pool.worker_set import WorkerSet
from protocol.launch.layout import HOST
from protocol.messages import State, Step
from protocol.model import Purpose
from protocol.results import Progress
from protocol.tasks import Cancel, Completion
from protocol.tokens import count

QUIET_SECONDS = 1.0  # a client that sends one request after another is back within this
_MAX_WIDENING = 1.03  # of the time of a step with only the live streams
_PREFILL_SHARE = 0.03  # of the time
_MAX_CACHE_USE = 0.5  # beyond this share of the cells, a worker might preempt a live task
_GROUP_SHARE = 0.125  # of the slots, which must be free before more lines start
_SLICE_TOKENS = 256  # a line with no more left to prefill is not paused for its cost


class LiveUse:
    """When each device last ran each model's live requests. All models share one of these."""

    def __init__(self) -> None:
        self._times: dict[tuple[str, str], WeakKeyDictionary[WorkerSet, float]]
        self._times = defaultdict(WeakKeyDictionary)

    def record(self, worker: Worker, model: WorkerSet, now: float) -> None:
        for device in _devices_of(worker):
            self._times[device][model] = now

    def is_used_by_others(self, worker: Worker, model: WorkerSet, now: float) -> bool:
        """Return whether another model has just run a live request on this worker's devices."""
        return any(
            other is not model and now - used_at < QUIET_SECONDS
            for device in _devices_of(worker)
            for other, used_at in self._times[device].items()
        )


class Backfill:
    """Says where one model has room for another line, and pauses the lines that are too many."""

    def __init__(self, workers: WorkerSet, live_use: LiveUse) -> None:
        self._workers = workers
        self._live_use = live_use
        self._live_at: dict[Worker, float] = {}  # when it last had a live task
        self._paid_at: dict[Worker, float] = {}  # until when its lines' prefill is over budget
        self._started_at: dict[Worker, float] = {}  # when it last got a line
        self._pausing: set[int] = set()  # the ids of tasks that have been told to stop

    def record_live_use(self, worker: Worker, now: float) -> None:
        self._live_at[worker] = now
        self._live_use.record(worker, self._workers, now)

    def record_live_tasks(self, now: float) -> None:
        for worker in self._workers:
            if any(slot.live_job for slot in worker.running.values()):
                self.record_live_use(worker, now)

    def find_room(self, job: Job, now: float) -> FreeWorkers:
        """Return the workers on which this line may start."""
        free = FreeWorkers()
        for worker in self._workers:
            if self._has_room(worker, job, now):
                free.set_load(worker.bit, len(worker.running), worker.n_to_prefill)
        return free

    def _has_room(self, worker: Worker, job: Job, now: float) -> bool:
        info = worker.info
        if info is None or worker.state is not State.READY or worker.is_full:
            return False
        if len(worker.running) >= len(worker.slots):
            return False
        if self._shares_busy_device(worker, now):
            return False
        is_encoder = info.purpose is not Purpose.COMPLETION
        if self._is_quiet(worker, now):
            if is_encoder:
                return worker.n_prompt_tokens < 2 * info.n_batch
            return self._may_join_group(worker, now)
        if self._is_over_budget(worker, now):
            return False
        if is_encoder:
            return not worker.running
        if any(map(_is_prefilling, worker.running.values())):
            return False
        return _fits_beside_live(worker, [*_jobs_in(_line_slots(worker)), job])

    def _may_join_group(self, worker: Worker, now: float) -> bool:
        """Return whether a group of lines starts now. A GPU idles before each prefill."""
        n_free = len(worker.slots) - len(worker.running)
        return self._started_at.get(worker) == now or n_free >= _GROUP_SHARE * len(worker.slots)

    def pause_excess_lines(self, queue: FairQueue, now: float) -> None:
        """Cancel the tasks of the lines that must give way. Their jobs go back to the queue."""
        self._pausing &= {task_id for worker in self._workers for task_id in worker.running}
        promised = set(queue.promised.values())
        for worker in self._workers:
            if worker in promised:
                self.record_live_use(worker, now)
            for slot in self._find_excess(worker, worker in promised, now):
                is_pausable = slot.job and isinstance(slot.job.task, Completion)
                if is_pausable and slot.last_task_id not in self._pausing:
                    self._pausing.add(slot.last_task_id)
                    self._workers.enqueue(worker, Cancel(slot.last_task_id))

    def charge_start(self, worker: Worker, job: Job, now: float) -> None:
        """Note a line's start. Count the cost of an encoder's line, which reports no progress."""
        self._started_at[worker] = now
        if not isinstance(job.task, Completion) and not self._is_quiet(worker, now):
            self._charge(worker, count(job.prompt), now)

    def charge_step(self, worker: Worker, step: Step, now: float) -> bool:
        """Count a step's prefill of lines beside live requests. Return whether it had any."""
        if self._is_quiet(worker, now):
            return False
        has_charged = False
        for result in step.results:
            slot = worker.running.get(result.id) if isinstance(result, Progress) else None
            if slot and isinstance(result, Progress) and slot.has_line:
                self._charge(worker, result.n_done - max(slot.n_prefilled, result.n_cached), now)
                has_charged = True
        return has_charged

    def _charge(self, worker: Worker, n_tokens: int, now: float) -> None:
        if worker.costs:
            seconds = worker.costs.step(max(n_tokens, 1)) + worker.costs.reshape
            paid_at = max(self._paid_at.get(worker, now), now)
            self._paid_at[worker] = paid_at + seconds / _PREFILL_SHARE

    def _is_quiet(self, worker: Worker, now: float) -> bool:
        return now - self._live_at.get(worker, -math.inf) >= QUIET_SECONDS

    def _shares_busy_device(self, worker: Worker, now: float) -> bool:
        """Return whether another worker has just run a live request on this one's devices."""
        if self._live_use.is_used_by_others(worker, self._workers, now):
            return True
        gpus = set(_devices_of(worker)) - {(worker.host, HOST)}  # a model divides the CPU's cores
        others = (other for other in self._workers if other is not worker)
        live = (other for other in others if not self._is_quiet(other, now))
        return any(not gpus.isdisjoint(_devices_of(other)) for other in live)

    def _is_over_budget(self, worker: Worker, now: float) -> bool:
        return now < self._paid_at.get(worker, now)

    def _find_excess(self, worker: Worker, is_promised: bool, now: float) -> Iterator[Slot]:
        """Yield the slots whose lines must leave. The oldest lines stay."""
        lines = [slot for slot in _line_slots(worker) if slot.last_task_id not in self._pausing]
        if not lines:
            return
        is_shared = self._shares_busy_device(worker, now)
        if self._is_quiet(worker, now) and not is_shared:
            return
        live = live_slots(worker)
        if is_promised or is_shared or worker.is_full:
            yield from lines
            return
        has_live_prefill = any(map(_is_prefilling, live))
        is_over_budget = self._is_over_budget(worker, now)
        staying: list[Slot] = []
        for slot in lines:
            delays_live = has_live_prefill and _is_prefilling(slot)
            is_too_long = is_over_budget and _has_long_prefill(slot)
            fits = _fits_beside_live(worker, _jobs_in([*staying, slot]))
            if delays_live or is_too_long or not fits:
                yield slot
            else:
                staying.append(slot)


def live_slots(worker: Worker) -> list[Slot]:
    """Return the slots that run live requests."""
    return [slot for slot in worker.running.values() if not slot.has_line]


def _line_slots(worker: Worker) -> list[Slot]:
    return [slot for slot in worker.running.values() if slot.has_line]


def _is_prefilling(slot: Slot) -> bool:
    return slot.activity == "prefill"


def _has_long_prefill(slot: Slot) -> bool:
    """Return whether a line has much left to prefill, and would keep the rest if it were paused."""
    task = slot.job.task if slot.job else None
    if not isinstance(task, Completion) or task.score_prompt:
        return False
    return task.params.cache_prompt and slot.n_to_prefill > _SLICE_TOKENS


def _fits_beside_live(worker: Worker, lines: Sequence[Job]) -> bool:
    """Return whether these lines leave live requests their speed and room."""
    costs = worker.costs
    live = _jobs_in(live_slots(worker))
    n_live = max(len(live), 1)  # one may be about to come back
    n_streams = n_live + len(lines)
    if costs is None or worker.info is None or n_streams > len(worker.slots):
        return False
    n_live_cells = sum(map(_count_cells, live))
    n_cells = n_live_cells + sum(map(_count_cells, lines))
    if n_cells > _MAX_CACHE_USE * worker.info.n_ctx_total:
        return False
    alone = costs.step(n_live, n_live_cells, n_live_cells)
    return costs.step(n_streams, n_cells, n_cells) <= _MAX_WIDENING * alone


def _jobs_in(slots: Sequence[Slot]) -> list[Job]:
    return [slot.job for slot in slots if slot.job]


def _count_cells(job: Job) -> int:
    return count(job.prompt) + count(job.generated)


def _devices_of(worker: Worker) -> list[tuple[str, str]]:
    return [(worker.host, device) for device in worker.status.device.split(",")]
