"""Decides which model a process on another host serves, and which `Worker` it takes over."""

import logging
from collections.abc import Collection
from dataclasses import replace

from gateway.pool.errors import WorkerRefused
from gateway.pool.identity import describe_difference
from gateway.pool.model import ModelPool
from gateway.pool.worker import Origin, Worker
from protocol.messages import Hello
from protocol.model import ModelInfo

log = logging.getLogger("slotpool")


def find_model(hello: Hello, models: Collection[ModelPool], *, accepts_new: bool) -> str | None:
    """Return the name of the model that a remote process joins, or raise WorkerRefused.

    With `accepts_new`, it may be a name that no model has yet.
    Return None while it is too early to tell. The process will say hello again.
    """
    if not hello.launcher:
        raise WorkerRefused("its host runs a release that is too old; upgrade slotpool there")
    # A tokenizer goes where its workers went, and a host that has joined may reload other weights.
    origin = Origin.from_hello(hello)
    for each in models:
        if _has_worker_from(each, origin):
            return each.name
    info = hello.info
    if info is None:  # a tokenizer has come before its workers
        return None

    name = hello.status.model
    named = next((each for each in models if each.name == name), None)
    same_weights = [each for each in models if _has_weights(each, info)]
    if named in same_weights:
        return name
    if same_weights and not named:
        return same_weights[0].name
    if accepts_new and not (named and named.workers.connected):
        return name
    if any(each.info is None and (each is named or each.load_queue.is_open) for each in models):
        return None  # the weights of a model that may match are not known yet

    if named and named.info:
        difference = describe_difference(named.info, info)
        advice = "; give it another name with --alias" if accepts_new else ""
        raise WorkerRefused(
            f"its model has {difference} than the {name!r} that this gateway serves{advice}"
        )
    served = ", ".join(
        f"{each.name} (it has {describe_difference(each.info, info)})"
        for each in models
        if each.info
    )
    raise WorkerRefused(f"its model {name!r} is not one that this gateway serves: {served}")


def take_over_worker(model: ModelPool, hello: Hello, unused_id: int) -> Worker:
    """Return the `Worker` for a remote process. It reuses a lost one's, so that ids stay few."""
    status = hello.status
    origin = Origin.from_hello(hello)
    if hello.info and not _has_weights(model, hello.info) and not _has_worker_from(model, origin):
        # Other weights take the name over, so the earlier hosts may not simply come back.
        for worker in model.workers:
            worker.origin = None

    def likeness(worker: Worker) -> tuple[bool, bool, bool]:
        known = worker.status
        return worker.origin == origin, known.host == status.host, known.device == status.device

    if lost := [worker for worker in model.workers if worker.remote and not worker.peer]:
        worker = max(lost, key=likeness)
    else:
        worker = model.add_worker(replace(status, worker=unused_id), remote=True)
    previous = worker.status
    status = replace(
        status,
        model=model.name,
        worker=previous.worker,
        restarts=previous.restarts,
        last_error=status.last_error or previous.last_error,
    )
    worker.origin = origin
    model.update(worker, status)
    log.info("worker %d on %r has joined", status.worker, status.host)
    return worker


def warn_of_mixed_weights(model: ModelPool) -> None:
    workers = model.workers
    outdated = [
        each.status for each in workers.connected if each.fingerprint != workers.fingerprint
    ]
    if outdated:
        log.warning(
            "%s answers from two sets of weights until these are reloaded too: %s",
            model.name,
            ", ".join(f"worker {status.worker} on {status.host!r}" for status in outdated),
        )


def _has_worker_from(model: ModelPool, origin: Origin) -> bool:
    return any(worker.origin == origin for worker in model.workers)


def _has_weights(model: ModelPool, offered: ModelInfo) -> bool:
    """Return whether a model has these weights. During a reload it has the old and the new."""
    infos = [model.info, *(worker.info for worker in model.workers.connected)]
    return any(info and not describe_difference(info, offered) for info in infos)
