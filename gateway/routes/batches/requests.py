"""Reads one request of a batch: its custom_id, its body, and the route that it names."""

from typing import Any, NamedTuple

import orjson

from gateway.http.body import parse_within_limits
from gateway.http.errors import ApiError, invalid, without_tracebacks
from gateway.routes.batches.endpoints import MESSAGES
from gateway.routes.batches.ordering import make_sort_key
from gateway.routes.batches.splitting import RequestText
from gateway.store.batches_lines import NewLine

NO_CUSTOM_ID = b"null"
_CUSTOM_ID_CHARACTERS = 256


class BadLine(NamedTuple):
    """A request that fails without being run."""

    number: int
    custom_id: bytes  # as JSON
    error: ApiError


def read_request(request: RequestText, endpoint: str) -> NewLine | BadLine:
    """Return a line with the model's name as the client wrote it, or what is wrong with it."""
    custom_id = NO_CUSTOM_ID
    try:
        what = "the request" if endpoint == MESSAGES else "this line of JSONL"
        fields = parse_within_limits(request.text, what)
        if not isinstance(fields, dict):
            raise ApiError(400, "the request must be a JSON object, with a custom_id and a body")
        custom_id = _read_custom_id(fields)
        _check_route(fields, endpoint)
        body = _read_body(fields, "params" if endpoint == MESSAGES else "body")
    except ApiError as error:
        return BadLine(request.number, custom_id, without_tracebacks(error))
    model = body.get("model") or ""
    return NewLine(request.number, custom_id, model, make_sort_key(body), orjson.dumps(body))


def normalize_route(url: str) -> str:
    """Return a route's path with /v1, however its start and its end were written."""
    return "/v1/" + url.strip().strip("/").removeprefix("v1/")


def _read_custom_id(fields: dict[str, Any]) -> bytes:
    custom_id = fields.get("custom_id")
    if type(custom_id) not in (str, int) or not 0 < len(str(custom_id)) <= _CUSTOM_ID_CHARACTERS:
        raise invalid("custom_id", f"it must be a text of 1 to {_CUSTOM_ID_CHARACTERS} characters")
    return orjson.dumps(custom_id)


def _check_route(fields: dict[str, Any], endpoint: str) -> None:
    method = str(fields.get("method") or "POST")
    if method.strip().upper() != "POST":
        raise invalid("method", f"it must be POST, not {method[:60]!r}")
    url = str(fields.get("url") or endpoint)
    if normalize_route(url) != endpoint:
        raise invalid("url", f"it must be the batch's endpoint, {endpoint}, not {url[:60]!r}")


def _read_body(fields: dict[str, Any], name: str) -> dict[str, Any]:
    body = fields.get(name)
    if not isinstance(body, dict):
        raise invalid(name, "it must be a JSON object")
    if not isinstance(body.get("model") or "", str):
        raise invalid("model", "it must be a text")
    for streaming in ("stream", "stream_options"):  # a result is always whole
        body.pop(streaming, None)
    return body
