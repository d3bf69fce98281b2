"""Which running task gives its slot to a caller that is under its share."""

from collections.abc import Iterable

from gateway.pool.members import Slot, Worker
from gateway.pool.request import Job
from gateway.pool.shares import parted
from protocol.tasks import Completion
from protocol.tokens import count


def victim_for(waiter: Job, workers: Iterable[Worker], holders: int) -> tuple[Worker, Slot] | None:
    """The youngest task of the caller with the most slots, if it can beside the waiter's cache."""
    ranked = []
    for worker in workers:
        for slot in worker.running.values():
            if (job := slot.job) and _can_resume(job):
                own, rival = parted(waiter.request.share, user := job.request.share)
                if own is not rival and own.may_take_from(rival):
                    excess = rival is not user, -rival.priority, rival.n_running / rival.weight
                    rank = *excess, user.n_running, bool(holders & worker.bit), job.id
                    ranked.append((rank, worker, slot))
    return max(ranked, key=lambda entry: entry[0])[1:] if ranked else None


def _can_resume(job: Job) -> bool:
    """Whether a pause loses little. A pinned task would lose its slot."""
    task, pinned = job.task, job.pin is not None and not job.request.pin_is_hint
    if not isinstance(task, Completion) or pinned or job.request.closed:
        return False
    if job.resumed_at is not None:  # if its cache keeps getting lost, it must still make headway
        return count(job.generated) - job.resumed_at > job.n_redone
    return bool(job.generated) or (task.params.cache_prompt and not task.score_prompt)
