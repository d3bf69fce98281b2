"""One log line for each request. It holds none of its text."""

import logging
from typing import Any

from aiohttp.http import HttpProcessingError

from gateway.http.exchange import Exchange, Route

log = logging.getLogger("slotpool")

CLIENT_LEFT = 499


def record(exchange: Exchange, route: Route[Any], status: int, seconds: float) -> None:
    name, outcome, works = route.paths[0], _outcome(status), route.access.works
    fields = {"id": exchange.id, "route": name, "status": status, "outcome": outcome}
    fields |= {"total_ms": milliseconds(seconds), "caller": exchange.caller.name}
    fields |= exchange.end(name, outcome) if works else {}
    log.log(logging.INFO if works else logging.DEBUG, "request", extra={"fields": fields})


def without_bad_headers(entry: logging.LogRecord) -> bool:
    """A filter for aiohttp's log, which quotes a header that it cannot parse, key and all."""
    if entry.exc_info and isinstance(error := entry.exc_info[1], HttpProcessingError):
        entry.msg, entry.args = "a request was not valid HTTP: %s", (type(error).__name__,)
        entry.exc_info = None
    return True


def _outcome(status: int) -> str:
    named = {CLIENT_LEFT: "cancelled", 429: "refused", 503: "refused", 501: "invalid"}
    return named.get(status) or ("ok" if status < 400 else "invalid" if status < 500 else "error")


def milliseconds(seconds: float) -> float:
    return round(seconds * 1000, 1)
