"""The queue, and the moment when a waiting job gets a slot."""

from collections.abc import Callable, Iterator
from itertools import islice

from gateway.pool.members import Slot, Worker
from gateway.pool.prefixes import Blocks, PrefixIndex, blocks_of
from gateway.pool.request import Job, Request
from gateway.pool.routing import LOAD_IN_TOKENS, Vacancies, choose_slot
from protocol.messages import State
from protocol.model import ModelInfo, Purpose
from protocol.results import SlotRestored
from protocol.tasks import Completion

SUSPECT_STRIKES = 2  # jobs with this many never share a worker, so that the innocent are cleared
_LOOK_AHEAD = 4  # requests that may be passed over for one whose cache is on the free worker


class Dispatcher:
    """Requests take turns, a job each, so that a large batch starves no one."""

    def __init__(self, workers: list[Worker], start: Callable[[Job, Worker, Slot], None]) -> None:
        self._workers, self._start = workers, start
        self.queue: dict[Request, None] = {}
        self.index = PrefixIndex()
        self._vacancies = Vacancies()
        self._blocks: dict[Job, Blocks] = {}  # of the jobs at the front of their requests

    def enqueue(self, request: Request, *, first: bool = False) -> None:
        self.queue = {request: None} | self.queue if first else self.queue
        self.queue[request] = None

    def remove(self, request: Request) -> None:
        self.queue.pop(request, None)
        for job in request.waiting:
            self._blocks.pop(job, None)
        request.waiting.clear()

    def refresh(self, worker: Worker, info: ModelInfo) -> None:
        """Call whenever a worker's state or load has changed."""
        load = len(worker.running)
        # An encoder is sent one batch of look-ahead.
        sated = info.purpose is not Purpose.COMPLETION and worker.n_tokens >= 2 * info.n_batch
        free = (
            worker.state is State.READY and load < len(worker.slots) and not (worker.full or sated)
        )
        self._vacancies.set(worker.bit, load if free else None)

    def remember(self, job: Job, worker: Worker) -> None:
        self.index.add(worker.bit, job.id, self._blocks.pop(job, []) or _blocks_of(job))

    def remember_restored(self, result: SlotRestored, worker: Worker) -> None:
        self.index.add(
            worker.bit, result.id, blocks_of(result.tokens, (result.scales, result.salt))
        )

    def dispatch(self) -> None:
        while self._vacancies.all and self.queue:
            for request in self._in_order():
                if seat := self._seat(request.waiting[0]):
                    del self.queue[request]
                    job = request.waiting.popleft()
                    request.times_passed = 0
                    if request.waiting:
                        self.queue[request] = None
                    self._start(job, *seat)
                    break
            else:
                return

    def _in_order(self) -> Iterator[Request]:
        """First come, first served, but for a short step forward towards a cache."""
        first, *others = islice(self.queue, _LOOK_AHEAD + 1)
        if others and len(self._workers) > 1 and first.times_passed < _LOOK_AHEAD:
            best = min((first, *others), key=self._regret)
            if best is not first:
                first.times_passed += 1
                yield best
        yield from self.queue

    def _regret(self, request: Request) -> int:
        """How much more of its prompt a busy worker holds than any free one, in coarse steps."""
        blocks = self._blocks_for(request.waiting[0])
        anywhere, free = (
            self.index.matches(blocks, among)[-1][0] for among in (-1, self._vacancies.all)
        )
        return -((free - anywhere) // LOAD_IN_TOKENS)

    def _seat(self, job: Job) -> tuple[Worker, Slot] | None:
        if job.pin is not None:
            place, number = divmod(job.pin, len(self._workers[0].slots))
            worker = self._workers[place]
            if (
                self._vacancies.all & worker.bit
                and not worker.slots[number].job
                and _suits(worker, job)
            ):
                return worker, worker.slots[number]
            if not job.request.pin_is_hint:
                return None
        among = self._vacancies.all
        while among:
            worker = self._workers[
                self._vacancies.best(self.index.matches(self._blocks_for(job), among))
            ]
            if _suits(worker, job):
                free = (slot for slot in worker.slots if not slot.job)
                generates = isinstance(job.task, Completion)
                return worker, choose_slot(list(free), job.prompt) if generates else next(free)
            among &= ~worker.bit
        return None

    def _blocks_for(self, job: Job) -> Blocks:
        if job not in self._blocks:
            self._blocks[job] = _blocks_of(job)
        return self._blocks[job]


def _blocks_of(job: Job) -> Blocks:
    task = job.task
    if not isinstance(task, Completion):
        return []
    return blocks_of(task.tokens + job.generated, (task.scales, task.salt))


def _suits(worker: Worker, job: Job) -> bool:
    if job.fingerprint not in ("", worker.fingerprint):
        return False
    others = (slot.job for slot in worker.running.values())
    return job.strikes < SUSPECT_STRIKES or not any(
        o and o.strikes >= SUSPECT_STRIKES for o in others
    )
