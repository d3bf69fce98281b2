"""The workers of one model, and the tasks that wait to be sent to them."""

import time
from collections.abc import Iterator
from dataclasses import replace

from gateway.pool.errors import Unavailable
from gateway.pool.identity import describe_difference, fingerprint_with_adapters
from gateway.pool.replies import ReplyLog
from gateway.pool.worker import Peer, Slot, Worker
from protocol.costs import Costs
from protocol.messages import SetStreamInterval, State, Status, TaskList
from protocol.model import ModelInfo
from protocol.tasks import ForgetReplies, LearnReplies, Task


class WorkerSet:
    """One model's workers and slots. A stopped worker stays, to keep its counters and slot ids."""

    def __init__(self) -> None:
        self.info: ModelInfo | None = None  # from the latest hello
        self.fingerprint = ""  # of the weights and adapters in the latest hello
        self.slots: list[tuple[Worker, Slot]] = []  # by slot id
        self.replies = ReplyLog()
        self._workers: list[Worker] = []
        self._unflushed: set[Worker] = set()

    def __iter__(self) -> Iterator[Worker]:
        return iter(self._workers)

    def __len__(self) -> int:
        return len(self._workers)

    def __getitem__(self, index: int) -> Worker:
        return self._workers[index]

    @property
    def present(self) -> list[Worker]:
        """The workers that have not been stopped."""
        return [worker for worker in self._workers if worker.state is not State.STOPPED]

    @property
    def connected(self) -> list[Worker]:
        return [worker for worker in self._workers if worker.peer]

    @property
    def ready(self) -> list[Worker]:
        """The workers that take new tasks."""
        return [worker for worker in self._workers if worker.state is State.READY]

    def add(self, status: Status, *, remote: bool) -> Worker:
        worker = Worker(status, len(self._workers), remote)
        self._workers.append(worker)
        return worker

    def set_status(self, worker: Worker, status: Status) -> None:
        previous = worker.status
        if status.last_error != previous.last_error or status.restarts != previous.restarts:
            worker.last_error_at = time.time() if status.last_error else None
        worker.status = status

    def connect(
        self,
        worker: Worker,
        peer: Peer,
        info: ModelInfo,
        features: tuple[str, ...],
        costs: Costs | None,
    ) -> None:
        """Record what a worker's new process said in its hello."""
        if self.info and not info.digest and not describe_difference(self.info, info):
            info = replace(info, digest=self.info.digest)  # a host of 0.1 sends none
        if info != self.info:  # what was derived from an equal one stays valid
            self.info = info
        self.fingerprint = self._fingerprint_of(info)
        worker.fingerprint = self.fingerprint
        worker.peer = peer
        worker.info = info
        worker.costs = costs
        worker.features = features
        worker.stream_interval = 0.0
        worker.n_replies_sent = 0

    def disconnect(self, worker: Worker) -> None:
        """Forget what a worker's lost process held."""
        worker.peer = None
        worker.is_full = False
        worker.cached = ()
        worker.tiers = ()
        worker.outbox = []
        worker.unpublished = {}
        for slot in worker.slots:
            slot.prompt = b""
        for task_id in list(worker.erasures):
            worker.end_erasure(task_id, Unavailable("a worker was lost while it erased; try again"))

    def number_slots(self) -> None:
        """Give all slots their ids. A worker that has yet to join counts as large as the latest."""
        for worker in self._workers:
            if worker.info:
                worker.resize(worker.info.n_slots)
            elif self.info and not worker.slots:
                worker.resize(self.info.n_slots)
        self.slots = [(worker, slot) for worker in self._workers for slot in worker.slots]
        for slot_id, (_, slot) in enumerate(self.slots):
            slot.id = slot_id
            if slot.job:
                slot.job.slot_id = slot_id

    def enqueue(self, worker: Worker, task: Task) -> None:
        """Have the next `flush` send a task."""
        worker.outbox.append(task)
        self._unflushed.add(worker)

    def flush(self) -> None:
        """Send each worker its enqueued tasks, in one frame."""
        while self._unflushed:
            worker = self._unflushed.pop()
            tasks = tuple(worker.outbox)
            worker.outbox = []
            if worker.peer and tasks:
                worker.peer.send(TaskList(tasks))

    def share_replies(self, worker: Worker) -> None:
        """Enqueue the finished replies that a worker has not been sent, for it to draft from."""
        if replies := self.replies.since(worker.n_replies_sent):
            worker.n_replies_sent = self.replies.n_added
            self.enqueue(worker, LearnReplies(replies))

    def forget_replies(self) -> None:
        """Have all workers forget all replies, as any may know those of an erased conversation."""
        self.replies.clear()
        for worker in self.connected:
            self.enqueue(worker, ForgetReplies())

    def set_stream_interval(self, seconds: float) -> None:
        for worker in self._workers:
            if worker.peer and worker.stream_interval != seconds:
                worker.stream_interval = seconds
                worker.peer.send(SetStreamInterval(seconds))

    def _fingerprint_of(self, info: ModelInfo) -> str:
        """Return one fingerprint for all workers that hold the same model, digest or none."""
        for worker in self._workers:
            if worker.info and not describe_difference(worker.info, info):
                return worker.fingerprint
        return fingerprint_with_adapters(info)
