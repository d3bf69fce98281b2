"""All models and who serves them: reports from the launcher and frames from the socket end here."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import count

from gateway.pool.errors import Unavailable
from gateway.pool.identity import difference
from gateway.pool.members import Origin, Peer, Worker
from gateway.pool.model import Admission, ModelPool
from gateway.pool.pressure import Pressure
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
from protocol.model import ModelInfo
from protocol.presence import ModelStatus, Traffic

log = logging.getLogger("slotpool")

TICK_SECONDS = 0.1
_HELLO_SECONDS = 10
_ALIKE = ("purpose", "n_ctx", "vocabulary")  # on all workers of a model


class Pool:
    def __init__(
        self,
        names: Iterable[str],
        admission: Admission,
        drain_timeout: float,
        first_id: int = 1,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """With no names, it serves whatever models the workers of other hosts bring."""
        self._ids, self._clock = count(first_id), clock
        self.on_change: Callable[[], object] = lambda: None  # of who waits at a gate
        self.on_tell: Callable[[], object] = lambda: None  # of a model's presence
        self.models: dict[str, ModelPool] = {}
        self.configure(names, admission, drain_timeout)
        self.is_open = not self.models
        self._members: dict[Peer, tuple[ModelPool, Worker | None]] = {}  # None for a tokenizer
        self._tokenizers: dict[str, Status] = {}  # this host's, by model

    def configure(self, names: Iterable[str], admission: Admission, drain_timeout: float) -> None:
        """A model that is no longer named stays until it is removed."""
        self._admission, self.drain_timeout = admission, drain_timeout
        for name in names:
            self._add(name)
        for model in self.models.values():
            model.limit(admission)

    def tell(self, model: str, presence: ModelStatus, failure: str) -> None:
        self.models[model].gate.change(presence, failure)
        self.on_tell()

    def traffic(self, model: str) -> Traffic:
        return self.models[model].traffic

    def abandon(self, model: str) -> None:
        self.models[model].abandon(Unavailable(f"{model} was unloaded before this request ended"))

    def forget(self, model: str) -> None:
        self.models[model].forget()

    def remove(self, model: str) -> None:
        self.abandon(model)
        gone = self.models.pop(model)
        gone.gate.turn_away(Unavailable(f"{model} is no longer served"))
        self._tokenizers.pop(model, None)
        for peer in [peer for peer, (own, _) in self._members.items() if own is gone]:
            self._lose(peer, expected=True)

    def report(self, status: Status) -> None:
        """This host's launcher says that a process has changed state."""
        model = self.models[status.model]
        worker = None if status.worker == TOKENIZER else self._local_worker(model, status)
        before = worker.status if worker else self._tokenizers.get(model.name, status)
        if status.pid != before.pid:
            for peer in [
                p
                for p, member in self._members.items()
                if member == (model, worker) and not p.remote
            ]:
                self._lose(peer, expected=status.restarts == before.restarts)
        if worker:
            model.update(worker, status)
            if worker.peer and status.state is State.DRAINING:
                worker.peer.send(TaskList(()))  # an idle one would sleep on its launcher's signal
        else:
            self._tokenizers[model.name] = status

    async def drained(self, status: Status) -> None:
        await self._until(status, lambda worker: not worker.running, self.drain_timeout)

    async def joined(self, status: Status) -> None:
        await self._until(status, lambda worker: worker.peer is not None, _HELLO_SECONDS)

    def receive(self, peer: Peer, message: ToGateway) -> None:
        if peer not in self._members:
            if isinstance(message, Hello):
                self._greet(peer, message)
            elif isinstance(message, Drain):
                peer.send(Draining(self._drain_remote(message)))
            elif peer.remote:
                peer.send(UnknownWorker())
            return
        model, worker = self._members[peer]
        match message:
            case Step() if worker:
                model.receive(worker, message)
            case Step():
                model.tokenizer.receive(message.results)
            case Heartbeat() if worker:
                worker.tiers = message.tiers
                worker.stats.device_free, worker.stats.device_total = (
                    message.device_free,
                    message.device_total,
                )
                worker.stats.encoded_tokens += message.n_encoded
                worker.stats.encode_seconds += message.encode_seconds

    async def keep_time(self) -> None:
        pressure = Pressure(time.monotonic(), time.thread_time())
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self._check_links()
            pressure.observe(time.monotonic(), time.thread_time())
            for model in self.models.values():
                model.tick(TICK_SECONDS)
                model.ask_to_gather(pressure.interval)

    def _add(self, name: str) -> ModelPool:
        if name not in self.models:
            self.models[name] = model = ModelPool(name, self._admission, self._ids, self._clock)
            model.gate.on_change = lambda: self.on_change()
        return self.models[name]

    async def _until(self, status: Status, holds: Callable[[Worker], bool], seconds: float) -> None:
        if status.worker == TOKENIZER:  # its tasks are simply asked again
            return
        worker = self._local_worker(self.models[status.model], status)
        deadline = time.monotonic() + seconds
        while not holds(worker) and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(TICK_SECONDS / 10)

    def _drain_remote(self, asked: Drain) -> bool:
        """Whether the worker may be stopped now."""
        for model, worker in self._members.values():
            launcher = worker and worker.origin and worker.origin.launcher
            if worker and (launcher, worker.status.pid) == (asked.launcher, asked.pid):
                if worker.status.state is not State.DRAINING:
                    worker.drains_until = time.monotonic() + self.drain_timeout
                    model.update(worker, replace(worker.status, state=State.DRAINING))
                return not worker.running or time.monotonic() > worker.drains_until
        return True

    def _check_links(self) -> None:
        """No launcher tells us of another host's workers: only their connections do."""
        for peer in [peer for peer in self._members if peer.remote and not peer.send(TaskList(()))]:
            model, worker = self._members[peer]
            if worker:
                log.warning(
                    "worker %d on %s is lost: its link is down",
                    worker.status.worker,
                    worker.status.host,
                )
                status = replace(
                    worker.status, state=State.RESTARTING, pid=None, last_error="its link is down"
                )
                model.update(worker, replace(status, restarts=status.restarts + 1))
            self._lose(peer, expected=False)

    def _lose(self, peer: Peer, *, expected: bool) -> None:
        model, worker = self._members.pop(peer)
        if worker:
            model.lose(worker, expected=expected)
        else:
            model.tokenizer.lose(peer, expected=expected)

    def _greet(self, peer: Peer, hello: Hello) -> None:
        try:
            model = self._model_for_remote(hello) if peer.remote else self._model_for_local(hello)
            # A model that is loaded anew may have other settings.
            if model and model.info and hello.info and (peer.remote or not _is_new(model)):
                _check_alike(model.info, hello.info)
        except _Unwelcome as reason:
            log.warning("refused a worker on %r: %s", hello.status.host, reason)
            peer.send(Refusal(str(reason)))
            return
        if model and hello.info:
            status = hello.status
            worker = (
                self._remote_worker(model, hello)
                if peer.remote
                else self._local_worker(model, status)
            )
            self._members[peer] = model, worker
            model.join(worker, peer, hello.info, hello.features, hello.costs)
            if peer.remote:
                _warn_if_mixed(model)
        elif model:
            self._members[peer] = model, None
            model.tokenizer.join(peer)

    def _model_for_local(self, hello: Hello) -> ModelPool | None:
        """None for a process that died while its hello was on the way."""
        model = self.models.get(hello.status.model)
        if model is None:
            raise _Unwelcome(f"this gateway does not serve {hello.status.model!r}")
        living = [
            worker.status for worker in model.workers if not worker.remote and not worker.peer
        ]
        living += filter(None, [self._tokenizers.get(model.name)])
        known = any((s.worker, s.pid) == (hello.status.worker, hello.status.pid) for s in living)
        return model if known else None

    def _model_for_remote(self, hello: Hello) -> ModelPool | None:
        """None while it is too early to tell. The worker will say hello again."""
        if not hello.launcher:
            raise _Unwelcome("its host runs a release that is too old; upgrade slotpool there")
        name, offered, models = hello.status.model, hello.info, self.models.values()
        home = next((m for m in models if _has_admitted(m, Origin.of(hello))), None)
        if offered is None:  # a tokenizer goes where its workers went
            return home
        self._check_links()
        if home:  # a reload may bring other weights
            return home
        same = [m for m in models if _holds(m, offered)]
        model = self.models.get(name) or next(iter(same), None)
        if model in same:
            return model
        if self.is_open and not (model and any(worker.peer for worker in model.workers)):
            return self._add(name)
        if any(m.info is None and (m is model or m.gate.is_open) for m in models):
            return None
        if model and model.info:
            raise _Unwelcome(
                f"its model has {difference(model.info, offered)} than the {name!r} that this"
                " gateway serves" + "; give it another name with --alias" * self.is_open
            )
        served = (f"{m.name} (it has {difference(m.info, offered)})" for m in models if m.info)
        raise _Unwelcome(
            f"its model {name!r} is not one that this gateway serves: {', '.join(served)}"
        )

    def _local_worker(self, model: ModelPool, status: Status) -> Worker:
        known = (w for w in model.workers if not w.remote and w.status.worker == status.worker)
        return next(known, None) or model.add_worker(status)

    def _remote_worker(self, model: ModelPool, hello: Hello) -> Worker:
        """It takes the place of one that is gone, its own if it can, so that ids stay few."""
        status, origin = hello.status, Origin.of(hello)
        if hello.info and not _holds(model, hello.info) and not _has_admitted(model, origin):
            for worker in model.workers:  # it takes the name over, so they cannot just come back
                worker.origin = None
        gone = [worker for worker in model.workers if worker.remote and not worker.peer]
        gone.sort(
            key=lambda w: (
                w.origin != origin,
                w.status.host != status.host,
                w.status.device != status.device,
            )
        )
        if not gone:
            ids = [w.status.worker for each in self.models.values() for w in each.workers]
            gone = [model.add_worker(replace(status, worker=max(ids, default=-1) + 1), remote=True)]
        before, gone[0].origin = gone[0].status, origin
        last_error = status.last_error or before.last_error
        model.update(
            gone[0],
            replace(
                status,
                model=model.name,
                worker=before.worker,
                restarts=before.restarts,
                last_error=last_error,
            ),
        )
        log.info("worker %d on %r has joined", before.worker, status.host)
        return gone[0]


class _Unwelcome(Exception):
    pass


def _is_new(model: ModelPool) -> bool:
    return model.gate.presence is not ModelStatus.LOADED and not any(w.peer for w in model.workers)


def _has_admitted(model: ModelPool, origin: Origin) -> bool:
    return any(worker.origin == origin for worker in model.workers)


def _holds(model: ModelPool, offered: ModelInfo) -> bool:
    """In the middle of a reload, that is true of both the old weights and the new."""
    infos = [model.info, *(worker.info for worker in model.workers if worker.peer)]
    return any(info and not difference(info, offered) for info in infos)


def _warn_if_mixed(model: ModelPool) -> None:
    others = [w for w in model.workers if w.peer and w.fingerprint != model.fingerprint]
    if others:
        log.warning(
            "%s answers from two sets of weights until these are reloaded too: %s",
            model.name,
            ", ".join(f"worker {w.status.worker} on {w.status.host!r}" for w in others),
        )


def _check_alike(known: ModelInfo, offered: ModelInfo) -> None:
    for name in _ALIKE:
        if (ours := getattr(known, name)) != (theirs := getattr(offered, name)):
            figures = "" if name == "vocabulary" else f" ({theirs} against {ours})"
            raise _Unwelcome(f"its {name} differs from that of the model's other workers{figures}")
    if len(known.adapters) != len(offered.adapters):
        raise _Unwelcome("its LoRA adapters differ from those of the model's other workers")
