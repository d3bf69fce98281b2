"""The fields about a request's jobs, for its line in the log."""

from collections.abc import Sequence
from typing import Any

from gateway.http.request_log import milliseconds
from gateway.pool.request import Job
from gateway.pool.stats import Miss
from protocol.tokens import count


def log_fields(model: str, submitted: Sequence[Job]) -> dict[str, Any]:
    """Return the workers, tokens, times and cache use of the jobs that got a slot."""
    jobs = [job for job in submitted if job.has_started]
    if not jobs:
        return {}
    arrived_at = jobs[0].request.arrived_at
    workers = {job.worker_id for job in jobs if job.worker_id is not None}
    starts = [job.timings.started_at for job in jobs if job.timings.started_at is not None]
    fields = {
        "model": model,
        "worker": ",".join(map(str, sorted(workers))),
        "prompt_tokens": sum(count(job.prompt) for job in jobs),
        "cached_tokens": sum(job.cache.n_cached for job in jobs),
        "generated_tokens": sum(count(job.generated) for job in jobs),
        "queue_ms": milliseconds(min(starts) - arrived_at),
    }
    if tiers := {job.cache.tier for job in jobs if job.cache.tier}:
        fields["cache_tier"] = ",".join(sorted(tiers))
    most_computed = max(jobs, key=lambda job: count(job.prompt) - job.cache.n_cached).cache
    if most_computed.miss:
        fields["cache_miss"] = most_computed.miss.value
    if most_computed.miss is Miss.CHANGED:
        fields["changed_at"] = most_computed.changed_at
    if firsts := [job.timings.first_token_at for job in jobs if job.timings.first_token_at]:
        fields["first_token_ms"] = milliseconds(min(firsts) - arrived_at)
    return fields
