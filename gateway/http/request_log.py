"""One log line for each request. It holds none of its text."""

import logging
from typing import Any

from gateway.http.exchange import Exchange, Route

log = logging.getLogger("slotpool")

CLIENT_LEFT = 499


def record(exchange: Exchange, route: Route[Any], status: int, seconds: float) -> None:
    name, outcome, works = route.paths[0], _outcome(status), route.access.works
    fields = {"id": exchange.id, "route": name, "status": status, "outcome": outcome}
    fields["total_ms"] = milliseconds(seconds)
    fields |= exchange.end(name, outcome) if works else {}
    log.log(logging.INFO if works else logging.DEBUG, "request", extra={"fields": fields})


def _outcome(status: int) -> str:
    named = {CLIENT_LEFT: "cancelled", 429: "refused", 503: "refused", 501: "invalid"}
    return named.get(status) or ("ok" if status < 400 else "invalid" if status < 500 else "error")


def milliseconds(seconds: float) -> float:
    return round(seconds * 1000, 1)
