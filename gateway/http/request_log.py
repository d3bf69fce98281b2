"""Writes one log line for each request. The line holds none of the request's text."""

import logging
from typing import Any

from aiohttp.http import HttpProcessingError

from gateway.http.exchange import Exchange, Route

log = logging.getLogger("slotpool")

CLIENT_LEFT = 499


def log_request(exchange: Exchange, route: Route[Any], status: int, seconds: float) -> None:
    """Log a finished request: at INFO for a WORK or ADMIN route, and otherwise at DEBUG."""
    name = route.paths[0]
    outcome = outcome_of(status)
    fields = {"id": exchange.id, "route": name, "status": status, "outcome": outcome}
    fields |= {"total_ms": milliseconds(seconds), "caller": exchange.caller.name}
    if route.access.is_work:
        log.info("request", extra={"fields": fields | exchange.end(name, outcome)})
    else:
        log.debug("request", extra={"fields": fields})


def without_bad_headers(entry: logging.LogRecord) -> bool:
    """Filter aiohttp's log, which quotes a header that it cannot parse, API key included."""
    if entry.exc_info and isinstance(error := entry.exc_info[1], HttpProcessingError):
        entry.msg = "a request was not valid HTTP: %s"
        entry.args = (type(error).__name__,)
        entry.exc_info = None
    return True


def outcome_of(status: int) -> str:
    if status == CLIENT_LEFT:
        return "cancelled"
    if status in (429, 503):
        return "refused"
    if status < 400:
        return "ok"
    return "invalid" if status < 500 or status == 501 else "error"


def milliseconds(seconds: float) -> float:
    return round(seconds * 1000, 1)
