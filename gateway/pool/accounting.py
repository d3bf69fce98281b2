"""Records a running job's results: in the job, in its client's mailbox, and in the counters."""

from gateway.pool.job_state import Attempt, Interruption
from gateway.pool.request import Job
from gateway.pool.stats import Miss, ModelStats
from gateway.pool.worker import Slot
from protocol.results import Embedded, Final, Partial, Progress, PromptScores, Ranked, Result, Tier
from protocol.tasks import Completion
from protocol.tokens import TOKEN_BYTES, count

_PROGRESS_TOKENS = 16  # a job that has generated so many since a crash did not cause it
_RECOMPUTED_TOKENS = 64  # a worker may compute so many cached tokens again, where that is quicker


def record_start(job: Job, worker_id: int, stats: ModelStats, now: float) -> None:
    """Record that a job has got a slot."""
    request = job.request
    if job.has_started:
        job.resume.resumed_at = count(job.generated)
    else:
        job.timings.started_at = now
        if not request.share.is_batch:  # a batch's line waits on purpose
            stats.queue_time.observe(now - request.arrived_at)
    job.timings.attempts.append(Attempt(worker_id, now, count(job.generated)))
    job.resume.n_recomputed = 0
    request.has_started = True
    request.n_running += 1
    for share in request.share.lineage:
        share.n_running += 1
    _set_pending(job, count(job.prompt) + 1)


def record_stop(job: Job, now: float) -> None:
    """Record that a job has left its slot, for whatever reason."""
    job.timings.attempts[-1].stopped_at = now
    job.request.n_running -= 1
    for share in job.request.share.lineage:
        share.n_running -= 1
    _set_pending(job, 0)


def record_interruption(job: Job, cause: Interruption) -> None:
    """Record why a job has left its slot unfinished.

    A worker that hangs is given up much later, so its attempt ends with its last output.
    """
    attempt = job.timings.attempts[-1]
    attempt.interruption = cause
    if cause in (Interruption.WORKER_LOST, Interruption.WORKER_STOPPED):
        times = attempt.started_at, attempt.progress_at, job.timings.last_token_at
        attempt.stopped_at = max(time for time in times if time is not None)


def record_tokens(job: Job, slot: Slot, partial: Partial, stats: ModelStats, now: float) -> None:
    """Record generated tokens, and pass them on to the client."""
    n_tokens = len(partial.tokens) // TOKEN_BYTES
    slot.stats.generated_tokens += n_tokens
    share = job.request.share
    share.charge(n_tokens)

    timings = job.timings
    if timings.last_token_at is None:
        timings.first_token_at = now
        if not share.is_batch:
            stats.first_token_time.observe(now - job.request.arrived_at)
    elif not share.is_batch:
        stats.between_tokens_time.observe((now - timings.last_token_at) / (n_tokens or 1), n_tokens)
    timings.last_token_at = now

    job.generated += partial.tokens
    if "\n" in partial.text:
        job.has_new_line = True
    resume = job.resume
    resume.n_delivered += len(partial.text)
    resume.mu = partial.mu
    if resume.n_crashes and count(job.generated) >= resume.n_tokens_at_crash + _PROGRESS_TOKENS:
        resume.n_crashes = 0
    job.request.add_tokens(job, partial)


def record_progress(
    job: Job, slot: Slot, progress: Progress, stats: ModelStats, now: float
) -> None:
    """Record how much of a task's prompt has been prefilled."""
    attempt = job.timings.attempts[-1]
    attempt.progress_at = now
    attempt.cache_seconds = progress.cache_seconds
    if not slot.n_prefilled:  # this is the task's first report
        slot.n_prefilled = progress.n_cached
        slot.stats.cached_tokens += progress.n_cached
        if progress.n_cached:
            stats.record_cache_hit(progress.tier or Tier.DEVICE, progress.n_cached)
        _set_pending(job, 0)
    n_computed = progress.n_done - slot.n_prefilled
    slot.n_prefilled = progress.n_done
    slot.stats.prompt_tokens += n_computed
    job.request.share.charge(n_computed)
    job.resume.n_recomputed += n_computed

    if job.generated:  # a resumed job keeps the figures of its own prompt
        return
    timings = job.timings
    if not timings.prompt_seconds:  # what it finds cached after a pause is its own work
        _record_cache_usage(job, progress, stats)
    if progress.seconds > timings.prompt_seconds:
        stats.prompt_seconds += progress.seconds - timings.prompt_seconds
        timings.prompt_seconds = progress.seconds
    job.request.unread_output(job).progress = progress


def record_prompt_scores(job: Job, result: PromptScores) -> None:
    job.resume.prompt_scored = True
    job.request.unread_output(job).prompt_scores = result.scores + result.encoded


def record_finish(job: Job, slot: Slot, result: Result, stats: ModelStats) -> None:
    """Record the result that finishes a job, and tell the client."""
    if isinstance(result, Final):
        stats.record_drafts(result)
    elif isinstance(result, Embedded | Ranked):
        slot.stats.prompt_tokens += count(job.prompt)
        job.request.share.charge(count(job.prompt))
    stats.longest_context = max(stats.longest_context, count(job.prompt) + count(job.generated))
    job.result = result
    job.request.n_finished += 1
    job.request.unread_output(job).ended = True


def _set_pending(job: Job, n_tokens: int) -> None:
    """Count a prompt ahead of its prefill, so that one caller does not get all free slots."""
    for share in job.request.share.lineage:
        share.n_pending += n_tokens - job.n_pending
    job.n_pending = n_tokens


def _record_cache_usage(job: Job, progress: Progress, stats: ModelStats) -> None:
    cache = job.cache
    cache.n_cached = progress.n_cached
    cache.tier = progress.tier
    cache.changed_at = progress.changed_at
    cache.miss = _cause_of_miss(job, progress)
    if cache.miss:
        stats.misses[cache.miss] += 1


def _cause_of_miss(job: Job, progress: Progress) -> Miss | None:
    task = job.task
    if isinstance(task, Completion) and (task.score_prompt or not task.params.cache_prompt):
        return Miss.DISABLED
    if job.cache.n_seen_before > max(progress.n_cached, progress.changed_at) + _RECOMPUTED_TOKENS:
        return Miss.EVICTED
    if progress.changed or progress.changed_at:  # the last release's workers send only the place
        return Miss.CHANGED
    return Miss.NEW if progress.n_cached < count(job.prompt) - 1 else None
