"""Writes a line's result, as OpenAI's output files or Anthropic's results have it."""

import secrets
from dataclasses import dataclass
from typing import Any

import orjson

from gateway.http.errors import ApiError
from gateway.routes.batches.endpoints import ENDPOINTS, MESSAGES
from gateway.store.batches import Batch, LineResult, Outcome, StopReason

STORE_FULL = "the batch was stopped, as its results were about to exceed --store-size"
_STOPS = {
    StopReason.CANCELLED: (Outcome.CANCELLED, "the batch was cancelled before this line ended"),
    StopReason.EXPIRED: (Outcome.EXPIRED, "the batch expired before this line ended"),
    StopReason.STORE_FULL: (Outcome.ERRORED, STORE_FULL),
}
_ANTHROPIC_TYPES = {Outcome.CANCELLED: "canceled", Outcome.EXPIRED: "expired"}


@dataclass(frozen=True, slots=True)
class ResultWriter:
    """Writes the result of one line."""

    endpoint: str
    number: int
    custom_id: bytes  # as JSON

    def success(self, request_id: str, reply: bytes) -> LineResult:
        body = orjson.Fragment(reply)
        if self.endpoint == MESSAGES:
            return self._write(Outcome.SUCCEEDED, result={"type": "succeeded", "message": body})
        response = {"status_code": 200, "request_id": request_id, "body": body}
        return self._write(Outcome.SUCCEEDED, response=response, error=None)

    def failure(self, error: ApiError) -> LineResult:
        """Write the error that the live route would give, and for OpenAI the line's number."""
        body = ENDPOINTS[self.endpoint].error_shape(error)
        if self.endpoint == MESSAGES:
            return self._write(Outcome.ERRORED, result={"type": "errored", "error": body})
        response = {"status_code": error.status, "request_id": error.request_id, "body": body}
        details = self._describe(body["error"]["type"], error.message, error.param)
        return self._write(Outcome.ERRORED, response=response, error=details)

    def stop(self, reason: StopReason) -> LineResult:
        outcome, message = _STOPS[reason]
        if self.endpoint != MESSAGES:
            error = self._describe(f"batch_{reason}", message, None)
            return self._write(outcome, response=None, error=error)
        if outcome is Outcome.ERRORED:
            return self.failure(ApiError(413, message))
        return self._write(outcome, result={"type": _ANTHROPIC_TYPES[outcome]})

    def _describe(self, code: str, message: str, param: str | None) -> dict[str, Any]:
        message = f"line {self.number}: {message}"
        return {"code": code, "message": message, "param": param, "line": self.number}

    def _write(self, outcome: Outcome, **fields: Any) -> LineResult:
        head: dict[str, Any] = {"custom_id": orjson.Fragment(self.custom_id)}
        if self.endpoint != MESSAGES:
            head = {"id": f"batch_req_{secrets.token_hex(12)}"} | head
        data = orjson.dumps(head | fields, option=orjson.OPT_APPEND_NEWLINE)
        return LineResult(self.number, outcome, data)


def write_stopped_line(batch: Batch, number: int, custom_id: bytes) -> LineResult:
    assert batch.stop_reason
    return ResultWriter(batch.endpoint, number, custom_id).stop(batch.stop_reason)
