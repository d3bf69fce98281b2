"""The pool of all models. The launcher's reports and the workers' frames arrive here."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import count

from gateway.pool import remote_hello
from gateway.pool.admission import QueueLimits
from gateway.pool.backfill import LiveUse
from gateway.pool.errors import Unavailable, WorkerRefused
from gateway.pool.identity import check_compatible
from gateway.pool.model import ModelPool
from gateway.pool.pressure import Pressure
from gateway.pool.worker import Peer, Worker
from protocol.messages import (
    TOKENIZER,
    Drain,
    Draining,
    Heartbeat,
    Hello,
    Refusal,
    State,
    Status,
    Step,
    TaskList,
    ToGateway,
    UnknownWorker,
)
from protocol.model_status import ModelStatus, Traffic

log = logging.getLogger("slotpool")

TICK_SECONDS = 0.1
_HELLO_SECONDS = 10


class Pool:
    """Holds a `ModelPool` for each model, and passes each report and frame on to the right one."""

    def __init__(
        self,
        names: Iterable[str],
        limits: QueueLimits,
        drain_timeout: float,
        first_id: int = 1,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.models: dict[str, ModelPool] = {}
        self.on_change: Callable[[], object] = lambda: None  # called when the launcher should look
        self.on_status: Callable[[], object] = lambda: None  # called when a model's status is set
        self._task_ids = count(first_id)
        self._clock = clock
        self._live_use = LiveUse()
        self._peers: dict[Peer, tuple[ModelPool, Worker | None]] = {}  # None for a tokenizer
        self._tokenizers: dict[str, Status] = {}  # this host's, by model
        self.configure(names, limits, drain_timeout)
        # A pool with no models of its own serves whatever the workers of other hosts bring.
        self.is_open = not self.models

    def configure(self, names: Iterable[str], limits: QueueLimits, drain_timeout: float) -> None:
        """Add models, and set the limits. A model that is not named stays until it is removed."""
        self._limits = limits
        self.drain_timeout = drain_timeout
        for name in names:
            self._add_model(name)
        for model in self.models.values():
            model.set_limits(limits)

    def set_model_status(self, model: str, status: ModelStatus, failure: str) -> None:
        """Set whether a model is loaded. `failure` says why its last load failed."""
        self.models[model].load_queue.set_status(status, failure)
        self.on_status()

    def traffic(self, model: str) -> Traffic:
        return self.models[model].traffic

    def abandon(self, model: str) -> None:
        """Fail the queued and running requests of a model that is being unloaded."""
        self.models[model].fail_all(Unavailable(f"{model} was unloaded before this request ended"))

    def forget(self, model: str) -> None:
        """Forget what an unloaded model's workers said of it, as its next load may differ."""
        self.models[model].forget_info()

    def remove(self, model: str) -> None:
        """Stop serving a model, and fail all requests for it."""
        self.abandon(model)
        removed = self.models.pop(model)
        removed.load_queue.refuse_waiting(Unavailable(f"{model} is no longer served"))
        self._tokenizers.pop(model, None)
        for peer, (owner, _) in list(self._peers.items()):
            if owner is removed:
                self._lose_peer(peer, expected=True)

    def report(self, status: Status) -> None:
        """Handle a new status of one of this host's processes. A failover starts here."""
        model = self.models[status.model]
        if status.worker == TOKENIZER:
            worker = None
            previous = self._tokenizers.get(model.name, status)
            self._tokenizers[model.name] = status
        else:
            worker = _local_worker(model, status)
            previous = worker.status
        if status.pid != previous.pid:  # the previous process is gone
            for peer, member in list(self._peers.items()):
                if member == (model, worker) and not peer.remote:
                    self._lose_peer(peer, expected=status.restarts == previous.restarts)
        if worker:
            model.update(worker, status)
            if worker.peer and status.state is State.DRAINING:
                worker.peer.send(TaskList(()))  # wake it, so that it sees its launcher's signal

    async def wait_for_drain(self, status: Status) -> None:
        """Wait until a local worker has no tasks, or for --drain-timeout."""
        await self._wait_until(status, lambda worker: not worker.running, self.drain_timeout)

    async def wait_for_join(self, status: Status) -> None:
        """Wait a little for the hello of a local worker that has loaded."""
        await self._wait_until(status, lambda worker: worker.peer is not None, _HELLO_SECONDS)

    def receive(self, peer: Peer, message: ToGateway) -> None:
        """Handle one frame from the socket."""
        if peer not in self._peers:
            if isinstance(message, Hello):
                self._handle_hello(peer, message)
            elif isinstance(message, Drain):
                peer.send(Draining(self._drain_remote_worker(message)))
            elif peer.remote:
                peer.send(UnknownWorker())
            return
        model, worker = self._peers[peer]
        match message:
            case Step() if worker:
                model.receive(worker, message)
            case Step():
                model.tokenizer.receive(message.results)
            case Heartbeat() if worker:
                worker.tiers = message.tiers
                worker.stats.record_heartbeat(message)

    async def run_timer(self) -> None:
        """Check the remote links, expire requests and set the stream interval, for ever."""
        pressure = Pressure(time.monotonic(), time.thread_time())
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self._check_remote_links()
            pressure.observe(time.monotonic(), time.thread_time())
            for model in self.models.values():
                model.tick(TICK_SECONDS)
                model.workers.set_stream_interval(pressure.interval)

    def _add_model(self, name: str) -> ModelPool:
        if name not in self.models:
            model = ModelPool(name, self._limits, self._task_ids, self._clock, self._live_use)
            model.load_queue.on_change = lambda: self.on_change()
            self.models[name] = model
        return self.models[name]

    async def _wait_until(
        self, status: Status, condition: Callable[[Worker], bool], seconds: float
    ) -> None:
        if status.worker == TOKENIZER:  # its tasks are simply sent again
            return
        worker = _local_worker(self.models[status.model], status)
        deadline = time.monotonic() + seconds
        while not condition(worker) and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(TICK_SECONDS / 10)

    def _drain_remote_worker(self, drain: Drain) -> bool:
        """Give a remote worker no more tasks. Return whether its launcher may stop it now."""
        for model, worker in self._peers.values():
            if not (worker and worker.origin):
                continue
            if worker.origin.launcher == drain.launcher and worker.status.pid == drain.pid:
                if worker.status.state is not State.DRAINING:
                    worker.drain_deadline = time.monotonic() + self.drain_timeout
                    model.update(worker, replace(worker.status, state=State.DRAINING))
                return not worker.running or time.monotonic() > worker.drain_deadline
        return True

    def _check_remote_links(self) -> None:
        """Lose the remote processes whose connections are gone. No launcher reports on those."""
        for peer, (model, worker) in list(self._peers.items()):
            if not peer.remote or peer.send(TaskList(())):
                continue
            if worker:
                status = worker.status
                log.warning("worker %d on %s is lost: its link is down", status.worker, status.host)
                status = replace(
                    status,
                    state=State.RESTARTING,
                    pid=None,
                    last_error="its link is down",
                    restarts=status.restarts + 1,
                )
                model.update(worker, status)
            self._lose_peer(peer, expected=False)

    def _lose_peer(self, peer: Peer, *, expected: bool) -> None:
        model, worker = self._peers.pop(peer)
        if worker:
            model.lose(worker, expected=expected)
        else:
            model.tokenizer.lose(peer, expected=expected)

    def _handle_hello(self, peer: Peer, hello: Hello) -> None:
        try:
            model = self._model_for_remote(hello) if peer.remote else self._model_for_local(hello)
            if model is None:
                return
            # A model that this host loads anew may have other settings.
            if model.info and hello.info and (peer.remote or not _is_loading_anew(model)):
                check_compatible(model.info, hello.info)
        except WorkerRefused as reason:
            log.warning("refused a worker on %r: %s", hello.status.host, reason)
            peer.send(Refusal(str(reason)))
            return
        if hello.info is None:
            self._peers[peer] = model, None
            model.tokenizer.join(peer)
            return
        if peer.remote:
            worker = remote_hello.take_over_worker(model, hello, self._unused_worker_id())
        else:
            worker = _local_worker(model, hello.status)
        self._peers[peer] = model, worker
        model.join(worker, peer, hello.info, hello.features, hello.costs)
        if peer.remote:
            remote_hello.warn_of_mixed_weights(model)

    def _model_for_local(self, hello: Hello) -> ModelPool | None:
        """Return a local process's model, or None if it died while its hello was on the way."""
        model = self.models.get(hello.status.model)
        if model is None:
            raise WorkerRefused(f"this gateway does not serve {hello.status.model!r}")
        expected = [each.status for each in model.workers if not each.remote and not each.peer]
        if model.name in self._tokenizers:
            expected.append(self._tokenizers[model.name])
        sender = hello.status
        if any(each.worker == sender.worker and each.pid == sender.pid for each in expected):
            return model
        return None

    def _model_for_remote(self, hello: Hello) -> ModelPool | None:
        if hello.info:
            self._check_remote_links()  # the worker may replace one that has just been lost
        name = remote_hello.find_model(hello, self.models.values(), accepts_new=self.is_open)
        return None if name is None else self._add_model(name)

    def _unused_worker_id(self) -> int:
        ids = [worker.status.worker for model in self.models.values() for worker in model.workers]
        return max(ids, default=-1) + 1


def _local_worker(model: ModelPool, status: Status) -> Worker:
    """Return the `Worker` with this id on this host, and add it if it is new."""
    for worker in model.workers:
        if not worker.remote and worker.status.worker == status.worker:
            return worker
    return model.add_worker(status)


def _is_loading_anew(model: ModelPool) -> bool:
    return model.load_queue.status is not ModelStatus.LOADED and not model.workers.connected
