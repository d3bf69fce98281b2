"""The fields about a request's model, jobs and phases, for its line in the log and its span."""

from collections.abc import Sequence
from typing import Any

from gateway.generation.use import ModelUse
from gateway.http.request_log import milliseconds
from gateway.pool.job_state import Interruption
from gateway.pool.request import Job
from gateway.pool.stats import Miss
from gateway.telemetry.phases import Interval, Phase, seconds_by_phase
from protocol.tokens import count


def use_fields(use: ModelUse) -> dict[str, Any]:
    """Return the model and the reply's id, and the figures of the jobs that got a slot."""
    fields: dict[str, Any] = {"model": use.served.name}
    if use.reply_id:
        fields["reply_id"] = use.reply_id
    if jobs := [job for job in use.jobs if job.has_started]:
        fields |= _job_fields(jobs)
        fields |= _interruption_fields(jobs)
    return fields


def phase_fields(intervals: Sequence[Interval], use: ModelUse | None) -> dict[str, float]:
    """Return the time of each phase that took any. A request with jobs always has `queue_ms`."""
    fields = {}
    for phase, seconds in seconds_by_phase(intervals).items():
        if value := milliseconds(seconds):
            fields[f"{phase.label}_ms"] = value
    if use and use.jobs:
        fields.setdefault(f"{Phase.QUEUE.label}_ms", 0.0)
    return fields


def _job_fields(jobs: Sequence[Job]) -> dict[str, Any]:
    workers = {job.worker_id for job in jobs if job.worker_id is not None}
    fields: dict[str, Any] = {
        "worker": ",".join(map(str, sorted(workers))),
        "prompt_tokens": sum(count(job.prompt) for job in jobs),
        "cached_tokens": sum(job.cache.n_cached for job in jobs),
        "generated_tokens": sum(count(job.generated) for job in jobs),
    }
    if tiers := {job.cache.tier for job in jobs if job.cache.tier}:
        fields["cache_tier"] = ",".join(sorted(tiers))
    most_computed = max(jobs, key=lambda job: count(job.prompt) - job.cache.n_cached).cache
    if most_computed.miss:
        fields["cache_miss"] = most_computed.miss.value
    if most_computed.miss is Miss.CHANGED:
        fields["changed_at"] = most_computed.changed_at
    arrived_at = jobs[0].request.arrived_at
    firsts = [job.timings.first_token_at for job in jobs if job.timings.first_token_at]
    if firsts and min(firsts) >= arrived_at:  # a reply that another server began has it earlier
        fields["first_token_ms"] = milliseconds(min(firsts) - arrived_at)
    return fields


def _interruption_fields(jobs: Sequence[Job]) -> dict[str, str]:
    causes = set()
    lost = set()
    for job in jobs:
        for attempt in job.timings.attempts:
            if attempt.interruption is Interruption.WORKER_LOST:
                lost.add(attempt.worker_id)
            elif attempt.interruption:
                causes.add(attempt.interruption)
    fields = {}
    if causes:
        fields["paused_by"] = ",".join(sorted(causes))
    if lost:
        fields["lost_worker"] = ",".join(map(str, sorted(lost)))
    return fields
