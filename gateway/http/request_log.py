"""Writes one log line for each request. The line holds none of the request's text."""

import logging
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from aiohttp.http import HttpProcessingError

from gateway.http.errors import ApiError

log = logging.getLogger("slotpool")

CLIENT_LEFT = 499
_TRACE_HEADERS = ("traceparent", "tracestate")
# The message of any other 4xx may quote a prompt or a reply.
_LOGGED_MESSAGES = (401, 403, 404, 408, 413, 429)
_FIELD_NAME = re.compile(r"[a-z_]{1,64}")
_TEXT_CHARACTERS = 500


@dataclass(slots=True)
class RequestRecord:
    """What the log says of any request. Its times are those of the monotonic clock."""

    id: str
    method: str = ""  # empty if the request did not come by itself over HTTP
    route: str = ""
    status: int = CLIENT_LEFT
    arrived_at: float = field(default_factory=time.monotonic)
    received_at: float | None = None  # when its whole body had arrived
    ended_at: float = 0.0
    trace_headers: dict[str, str] = field(default_factory=dict)
    # The error itself is not kept, as its traceback would keep the body.
    error_fields: dict[str, str] = field(default_factory=dict)

    @property
    def outcome(self) -> str:
        return outcome_of(self.status)

    def mark_received(self) -> None:
        self.received_at = time.monotonic()

    def mark_ended(self, status: int) -> None:
        self.status = status
        self.ended_at = time.monotonic()

    def keep_error(self, error: ApiError) -> None:
        """Keep an error's message, or only its type if the message may quote the request."""
        if error.status >= 500 or error.status in _LOGGED_MESSAGES or error.param == "model":
            self.error_fields = {"error": short_text(error.message)}
        else:
            self.error_fields = {"error": error.as_openai()["error"]["type"]}
        if name := _FIELD_NAME.match(error.param or ""):  # deeper keys are the client's own text
            self.error_fields["param"] = name[0]

    def fields(self, caller: str) -> dict[str, Any]:
        """Return the first fields of its line."""
        fields: dict[str, Any] = {"id": self.id}
        if self.method:
            fields["method"] = self.method
        fields |= {"route": self.route, "status": self.status, "outcome": self.outcome}
        fields |= {"total_ms": milliseconds(self.ended_at - self.arrived_at), "caller": caller}
        return fields | self.error_fields


def log_request(fields: Mapping[str, Any], level: int = logging.INFO) -> None:
    log.log(level, "request", extra={"fields": fields})


def find_trace_headers(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: headers[name] for name in _TRACE_HEADERS if name in headers}


def short_text(text: str) -> str:
    """Cut a text to a length that suits a field, and replace what UTF-8 cannot encode."""
    return text[:_TEXT_CHARACTERS].encode(errors="replace").decode()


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
