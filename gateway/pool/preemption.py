"""Chooses the running job that gives its slot to a caller who is under its fair share."""

from collections.abc import Iterable

from gateway.pool.request import Job
from gateway.pool.shares import as_siblings
from gateway.pool.worker import Worker
from protocol.tasks import Completion
from protocol.tokens import count


def choose_victim(waiter: Job, workers: Iterable[Worker], cache_holders: int) -> Job | None:
    """Return the job to preempt for `waiter`, if there is one that it is fair to preempt."""
    ranks: dict[Job, tuple[float, ...]] = {}
    for worker in workers:
        for task_id, slot in worker.running.items():
            job = slot.job
            if job is None or job.request.share.is_batch or not _is_cheap_to_pause(job):
                continue
            user = job.request.share
            share, rival = as_siblings(waiter.request.share, user)
            if share is not rival and share.may_take_from(rival):
                ranks[job] = (
                    rival is not user,  # prefer a job of another key,
                    -rival.priority,  # of the lowest priority,
                    rival.n_running / rival.weight,  # of the caller with the most slots,
                    user.n_running,
                    bool(cache_holders & worker.bit),  # on a worker with the waiter's cache,
                    task_id,  # and the youngest
                )
    return max(ranks, key=ranks.__getitem__, default=None)


def _is_cheap_to_pause(job: Job) -> bool:
    task = job.task
    if not isinstance(task, Completion) or job.must_use_pin or job.request.closed:
        return False
    resume = job.resume
    if resume.resumed_at is not None:  # it must make progress, even if its cache is lost each time
        return count(job.generated) - resume.resumed_at > resume.n_recomputed
    return bool(job.generated) or (task.params.cache_prompt and not task.score_prompt)
