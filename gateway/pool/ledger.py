"""Book a running job's results: to the job, to its client's mailbox, and to the totals."""

from gateway.pool.members import Slot
from gateway.pool.request import Job
from gateway.pool.stats import Miss, ModelStats
from protocol.results import Embedded, Final, Partial, Progress, PromptScores, Ranked, Result, Tier
from protocol.tasks import Completion
from protocol.tokens import TOKEN_BYTES, count

_HEADWAY_BYTES = 64  # a job that has generated 16 more tokens did not kill the worker before
_UNCACHED = 64  # tokens; a worker may compute so many again, where that is quicker


def book_start(job: Job) -> None:
    job.resumed_at = count(job.generated) if job.has_started else None
    job.n_redone = 0
    job.running = True
    job.yielded = False
    job.request.has_begun = True
    job.request.n_running += 1
    for share in job.request.share.line:
        share.n_running += 1
    _promise(job, count(job.prompt) + 1)


def book_stop(job: Job) -> None:
    job.running = False
    job.request.n_running -= 1
    for share in job.request.share.line:
        share.n_running -= 1
    _promise(job, 0)


def _promise(job: Job, n_tokens: int) -> None:
    """So that slots which come free together do not all go to one caller."""
    for share in job.request.share.line:
        share.promised += n_tokens - job.promised
    job.promised = n_tokens


def book_partial(job: Job, slot: Slot, partial: Partial, stats: ModelStats, now: float) -> None:
    n = len(partial.tokens) // TOKEN_BYTES
    slot.stats.generated_tokens += n
    job.request.share.charge(n)
    if job.first_token_at:
        stats.between_tokens_time.observe((now - job.last_token_at) / (n or 1), n)
    else:
        job.first_token_at = now
        stats.first_token_time.observe(now - job.request.arrived)
    job.last_token_at = now
    job.generated += partial.tokens
    job.n_characters += len(partial.text)
    job.has_new_line = job.has_new_line or "\n" in partial.text
    job.mu = partial.mu
    if job.n_crashes and len(job.generated) >= job.n_bytes_at_crash + _HEADWAY_BYTES:
        job.n_crashes = 0
    job.request.add(job, partial)


def book_progress(job: Job, slot: Slot, progress: Progress, stats: ModelStats) -> None:
    if not slot.n_done:
        slot.n_done = progress.n_cached
        slot.stats.cached_tokens += progress.n_cached
        stats.cache_hits += progress.n_cached > 0
        if progress.n_cached:
            stats.tier_hits[tier := progress.tier or Tier.DEVICE] += 1
            stats.tier_tokens[tier] += progress.n_cached
        _promise(job, 0)
    slot.stats.prompt_tokens += progress.n_done - slot.n_done
    job.request.share.charge(progress.n_done - slot.n_done)
    job.n_redone += progress.n_done - slot.n_done
    slot.n_done = progress.n_done
    if not job.generated:  # a resumed job's figures stay those of its own prompt
        stats.prompt_seconds += max(progress.seconds - job.prompt_seconds, 0)
        if not job.prompt_seconds:  # or else what it finds cached is its own work
            job.n_cached, job.tier = progress.n_cached, progress.tier
            job.miss, job.changed_at = _cause_of_miss(job, progress), progress.changed_at
            stats.misses.update([job.miss] if job.miss else [])
        job.prompt_seconds = max(progress.seconds, job.prompt_seconds)
        job.request.news_for(job).progress = progress


def _cause_of_miss(job: Job, progress: Progress) -> Miss | None:
    task = job.task
    if isinstance(task, Completion) and (task.score_prompt or not task.params.cache_prompt):
        return Miss.DISABLED
    if job.n_served > max(progress.n_cached, progress.changed_at) + _UNCACHED:
        return Miss.EVICTED
    if progress.changed_at:
        return Miss.CHANGED
    return Miss.NEW if progress.n_cached < count(job.prompt) - 1 else None


def book_prompt_scores(job: Job, result: PromptScores) -> None:
    job.prompt_scored = True
    job.request.news_for(job).prompt_scores = result.scores + result.encoded


def book_end(job: Job, slot: Slot, result: Result, stats: ModelStats) -> None:
    if isinstance(result, Final):
        stats.drafted_tokens += result.n_drafted
        stats.drafts += result.n_drafts
        stats.accepted_tokens += result.n_accepted
        for each in result.draft_counts:
            stats.drafted_by_source[each.source] += each.n_drafted
            stats.accepted_by_source[each.source] += each.n_accepted
    elif isinstance(result, Embedded | Ranked):
        slot.stats.prompt_tokens += count(job.prompt)
        job.request.share.charge(count(job.prompt))
    stats.longest_context = max(stats.longest_context, count(job.prompt) + count(job.generated))
    job.end = result
    job.request.n_ended += 1
    job.request.news_for(job).ended = True
