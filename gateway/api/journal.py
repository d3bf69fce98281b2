"""One log line and one count for each request. Neither holds any of its text."""

import logging

from gateway.api.call import Access, Call, Route
from protocol.tokens import count

log = logging.getLogger("slotpool")

CLIENT_LEFT = 499


def record(call: Call, route: Route, status: int, seconds: float) -> None:
    works = route.access in (Access.WORK, Access.ADMIN)
    model, outcome = call.served.name if call.served else "", _outcome(status)
    if works:
        call.service.outcomes[model, route.paths[0], outcome] += 1
    level = logging.INFO if works else logging.DEBUG
    if not log.isEnabledFor(level):
        return
    fields = {"id": call.id, "route": route.paths[0], "status": status, "outcome": outcome}
    fields["total_ms"] = _ms(seconds)
    if jobs := [job for job in call.jobs if job.id]:
        arrived = jobs[0].request.arrived
        firsts = [job.first_token_at for job in jobs if job.first_token_at]
        fields |= {
            "model": model,
            "worker": ",".join(map(str, sorted({job.worker for job in jobs}))),
            "prompt_tokens": sum(count(job.prompt) for job in jobs),
            "cached_tokens": sum(job.n_cached for job in jobs),
            "generated_tokens": sum(count(job.generated) for job in jobs),
            "queue_ms": _ms(min(job.started_at for job in jobs) - arrived),
        }
        if firsts:
            fields["first_token_ms"] = _ms(min(firsts) - arrived)
    log.log(level, "request", extra={"fields": fields})


def _outcome(status: int) -> str:
    named = {CLIENT_LEFT: "cancelled", 429: "refused", 503: "refused", 501: "invalid"}
    return named.get(status) or ("ok" if status < 400 else "invalid" if status < 500 else "error")


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 1)
