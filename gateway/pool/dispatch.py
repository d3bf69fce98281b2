"""The queue, and the moment when a waiting job gets a slot."""

import math
from collections.abc import Callable, Iterator
from itertools import islice

from gateway.pool.affinity import Affinity
from gateway.pool.history import PromptHistory
from gateway.pool.members import Slot, Worker
from gateway.pool.preemption import victim_for
from gateway.pool.prefixes import Blocks, PrefixIndex, blocks_of
from gateway.pool.queue import FairQueue
from gateway.pool.request import Job, Request
from gateway.pool.routing import Vacancies, choose_slot, load_in_tokens
from protocol.costs import Costs
from protocol.messages import State, Step
from protocol.model import ModelInfo, Purpose
from protocol.results import SlotRestored
from protocol.tasks import Completion
from protocol.tokens import count

SUSPECT_CRASHES = 2  # jobs with this many never share a worker, so that the innocent are cleared
_LOOK_AHEAD = 4  # requests that may be passed over for one whose cache is on the free worker


class Dispatcher:
    """A user's requests take turns, a job each, so that a large batch starves no one."""

    def __init__(
        self,
        workers: list[Worker],
        slots: list[tuple[Worker, Slot]],
        start: Callable[[Job, Worker, Slot], None],
        affinity: Affinity,
    ) -> None:
        self._workers, self._slots, self._start, self.affinity = workers, slots, start, affinity
        self.queue = FairQueue()
        self.index, self.history = PrefixIndex(), PromptHistory()
        self._vacancies = Vacancies()
        self._draining: set[Worker] = set()
        self._blocks: dict[Job, Blocks] = {}  # of the jobs at the front of their requests

    def remove(self, request: Request) -> None:
        self.queue.discard(request)
        for job in request.waiting:
            self._blocks.pop(job, None)
        request.waiting.clear()

    def refresh(self, worker: Worker, info: ModelInfo) -> None:
        """Call whenever a worker's state or load has changed."""
        n_running, generates = len(worker.running), info.purpose is Purpose.COMPLETION
        # An encoder is sent one batch of look-ahead.
        sated = not generates and worker.n_tokens >= 2 * info.n_batch
        has_room = n_running < len(worker.slots) and not (worker.full or sated)
        free = worker.state is State.READY and has_room
        load = self._vacancies.load_of(n_running, worker.n_to_prefill if generates else 0)
        self._vacancies.set(worker.bit, load if free else None)
        draining = worker.peer and worker.state is State.DRAINING
        (self._draining.add if draining else self._draining.discard)(worker)

    def learn(self, costs: Costs) -> None:
        self._vacancies.load_in_tokens = load_in_tokens(costs)
        self.affinity.token_seconds = costs.prompt_token

    def remember(self, job: Job, worker: Worker, n_tokens: float = math.inf) -> None:
        """The worker holds so many of the job's tokens."""
        blocks = self._blocks.pop(job, []) or _blocks_of(job)
        self.index.add(worker.bit, job.id, held := [b for b in blocks if b[0] <= n_tokens])
        if job.running:
            job.n_served = self.history.longest(blocks).n_tokens
        elif held:
            worker.marks[job.id] = self.history.add(held, count(job.prompt))

    def revise(self, worker: Worker, step: Step) -> None:
        """What it says that it has stored and evicted."""
        for id in step.published:
            self.history.publish(worker.marks.pop(id, None), worker.host)
        for id in step.evicted:
            self.index.drop(worker.bit, id)
            worker.marks.pop(id, None)

    def remember_restored(self, result: SlotRestored, worker: Worker) -> None:
        self.index.add(
            worker.bit, result.id, blocks_of(result.tokens, (result.scales, result.salt))
        )

    def dispatch(self, now: float) -> None:
        self.affinity.advance(now)
        for worker in list(self._draining):
            self._finish_on(worker)
        while self._vacancies.all and self.queue:
            holding_out: set[Request] = set()
            for request in self._in_order():
                if self._holds_out(request):
                    holding_out.add(request)
                elif seat := self._seat(request.waiting[0]):
                    for passed in {*holding_out, next(iter(self.queue))} - {request}:
                        passed.times_passed += 1
                    self._start(self._take_turn(request), *seat)
                    break
            else:
                self.affinity.charge(holding_out)
                return

    def to_preempt(self) -> tuple[Worker, Slot] | None:
        """For the request whose turn it is, when no slot is free."""
        keys = self.queue.shares.members.values()
        if self._vacancies.all or sum(len(key.members) for key in keys) < 2:
            return None
        waiters = (request.waiting[0] for request in self.queue)
        job = next((job for job in waiters if job.pin is None or job.request.pin_is_hint), None)
        if job is None:
            return None
        _, holders = self.index.matches(self._blocks_for(job), -1)[-1]
        ready = (w for w in self._workers if w.state is State.READY and _suits(w, job))
        return victim_for(job, ready, holders)

    def _finish_on(self, draining: Worker) -> None:
        """A paused reply whose weights no other worker has goes on where it began."""
        weights = draining.fingerprint
        if any(w.state is State.READY and w.fingerprint == weights for w in self._workers):
            return
        for request in list(self.queue):
            free = next((slot for slot in draining.slots if not slot.job), None)
            if not free or draining.full:
                return
            if request.waiting[0].fingerprint == weights and _suits(draining, request.waiting[0]):
                self._start(self._take_turn(request), draining, free)

    def _take_turn(self, request: Request) -> Job:
        job = request.waiting.popleft()
        request.times_passed = 0
        if request.waiting:
            self.queue.append(request)
        else:
            self.queue.discard(request)
        return job

    def _in_order(self) -> Iterator[Request]:
        """The order of the shares, but for a short step forward towards a cache."""
        first, *others = islice(self.queue, _LOOK_AHEAD + 1)
        if others and len(self._workers) > 1 and first.times_passed < _LOOK_AHEAD:
            near = (other for other in others if other.share.is_close_behind(first.share))
            yield min((first, *near), key=self._regret)
        yield from self.queue

    def _holds_out(self, request: Request) -> bool:
        """Whether it goes on with a conversation on a full worker, and had better wait for that.

        A prefix that several use, or that is still being computed, is worth a copy on each worker.
        """
        job = request.waiting[0]
        if job.pin is not None or len(request.waiting) > 1:
            return False
        n_held, n_lost, holders = self._at_stake(job)
        patient = self.affinity.lasts(request, n_lost, len(self.queue))
        if not patient or request.times_passed >= _LOOK_AHEAD or holders.bit_count() > 1:
            return False
        home = self._workers[holders.bit_length() - 1]
        held = [block for block in self._blocks_for(job) if block[0] <= n_held]
        users = self.index.tasks_holding(home.bit, held)
        # One that drains has no slot to wait for, but is about to publish the cache.
        comes = home.state is State.READY or (home in self._draining and {*users} & {*home.marks})
        return bool(comes) and len(users) == 1 and users[0] not in home.running

    def _regret(self, request: Request) -> int:
        """In coarse steps, so that a few tokens do not reorder the queue."""
        _, n_lost, _ = self._at_stake(request.waiting[0])
        return math.ceil(n_lost / self._vacancies.load_in_tokens)

    def _at_stake(self, job: Job) -> tuple[int, int, int]:
        """The most of its prompt that is held, what moving costs in tokens, and its holders."""
        blocks = self._blocks_for(job)
        n_held, holders = self.index.matches(blocks, -1)[-1]
        if holders & self._vacancies.all:
            return n_held, 0, holders
        n_near = max(n for n, _ in self._matches(job, self._vacancies.all))
        return n_held, max(n_held - n_near, 0), holders

    def _matches(self, job: Job, among: int) -> list[tuple[int, int]]:
        """Tokens that some workers need not compute. Those to load count for the time saved."""
        blocks = self._blocks_for(job)
        matches = self.index.matches(blocks, among)
        n_stored, host = self.history.longest(blocks, published=True)
        loaders = [w for w in self._workers if w.host == host and w.bit & among] if n_stored else []
        if not loaders:
            return matches
        bits, ratio = sum(worker.bit for worker in loaders), loaders[0].load_ratio
        return matches + [
            (n_stored - round(ratio * (n_stored - n)), holders & bits)
            for n, holders in matches
            if n < n_stored and holders & bits
        ]

    def _seat(self, job: Job) -> tuple[Worker, Slot] | None:
        if job.pin is not None:
            worker, slot = self._slots[job.pin]
            if self._vacancies.all & worker.bit and not slot.job and _suits(worker, job):
                return worker, slot
            if not job.request.pin_is_hint:
                return None
        among = self._vacancies.all
        while among:
            worker = self._workers[self._vacancies.best(self._matches(job, among))]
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
    return job.n_crashes < SUSPECT_CRASHES or not any(
        o and o.n_crashes >= SUSPECT_CRASHES for o in others
    )
