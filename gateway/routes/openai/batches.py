"""/v1/batches: OpenAI's batches, whose lines come from a file."""

import time
from functools import partial
from typing import Annotated, Any, Literal

import orjson
from aiohttp import web
from pydantic import BaseModel, Field
from sqlalchemy import Connection

from gateway.http.body import Body
from gateway.http.errors import ApiError, invalid
from gateway.http.exchange import Access, Route, reply
from gateway.routes.batches.endpoints import ENDPOINTS, MESSAGES
from gateway.routes.batches.intake import WINDOW_SECONDS, Intake
from gateway.routes.batches.paging import Cursor, describe_page, read_query
from gateway.routes.batches.requests import normalize_route
from gateway.routes.batches.results import STORE_FULL
from gateway.routes.batches.splitting import JsonLines
from gateway.routes.batches.transfer import read_content
from gateway.routes.call import Call
from gateway.routes.openai import files as file_routes
from gateway.store import batches, files, objects
from gateway.store.batches import Batch, State, StopReason

_KIND = "batch"
_MAX_LINES = 50_000
_LAST_STATUSES = {
    None: "completed",
    StopReason.CANCELLED: "cancelled",
    StopReason.EXPIRED: "expired",
    StopReason.STORE_FULL: "failed",
}

_Metadata = dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]]


class OutputExpiry(Body):
    """How long a batch's output files are kept."""

    seconds: int = Field(ge=1, le=file_routes.MAX_LIFETIME)


class BatchBody(Body):
    """The body of POST /v1/batches."""

    input_file_id: str
    endpoint: str
    completion_window: Literal["24h"] = "24h"
    metadata: _Metadata | None = Field(None, max_length=16)
    output_expires_after: OutputExpiry | None = None


class BatchesQuery(BaseModel):
    """The query of GET /v1/batches."""

    after: Cursor = ""
    limit: int = Field(20, ge=1, le=100)


def _status_of(batch: Batch) -> str:
    if batch.state is State.ENDED:
        return _LAST_STATUSES[batch.stop_reason]
    if batch.state is State.STOPPING:
        return "cancelling" if batch.stop_reason is StopReason.CANCELLED else "finalizing"
    return "in_progress"


def _describe_times(batch: Batch) -> dict[str, int | None]:
    is_cancelled = batch.stop_reason is StopReason.CANCELLED
    times = dict.fromkeys(f"{status}_at" for status in _LAST_STATUSES.values()) | {
        "created_at": batch.created_at,
        "in_progress_at": batch.created_at,
        "expires_at": batch.expires_at,
        "cancelling_at": batch.stopped_at if is_cancelled else None,
        "finalizing_at": None if is_cancelled else batch.stopped_at or batch.ended_at,
        f"{_LAST_STATUSES[batch.stop_reason]}_at": batch.ended_at,
    }
    return {name: int(seconds) if seconds else None for name, seconds in times.items()}


def _describe(batch: Batch) -> dict[str, Any]:
    has_ended = batch.state is State.ENDED
    errors = None
    if batch.stop_reason is StopReason.STORE_FULL:
        error = {"code": "batch_store_full", "message": STORE_FULL, "param": None, "line": None}
        errors = {"object": "list", "data": [error]}
    counts = {"total": batch.n_lines, "completed": batch.n_succeeded, "failed": batch.n_failed}
    return {
        "id": batch.id,
        "object": "batch",
        "endpoint": batch.endpoint,
        "completion_window": "24h",
        "status": _status_of(batch),
        "input_file_id": batch.input_file_id,
        "output_file_id": batch.output_id if has_ended and batch.n_succeeded else None,
        "error_file_id": batch.error_id if has_ended and batch.n_failed else None,
        "errors": errors,
        "request_counts": counts,
        "metadata": orjson.Fragment(batch.metadata_json),
    } | _describe_times(batch)


def _find_batch(connection: Connection, call: Call) -> Batch:
    return batches.find(connection, _KIND, call.http.match_info["id"], call.caller.owner)


async def create_batch(call: Call) -> web.Response:
    """Start a batch from an uploaded file. Its lines use the capacity that live requests leave."""
    body = await call.body(BatchBody)
    endpoint = normalize_route(body.endpoint)
    known = [name for name in ENDPOINTS if name != MESSAGES]
    if endpoint not in known:
        raise invalid("endpoint", f"choose from {', '.join(known)}, not {body.endpoint[:60]!r}")

    def use_file(connection: Connection) -> files.File:
        file = files.find_file(connection, body.input_file_id, call.caller.owner, "input_file_id")
        files.check_room(connection, file.n_bytes, call.settings.store_mib)
        objects.touch(connection, file.id)
        return file

    store = call.service.store
    file = await store.write(use_file)
    now = time.time()
    batch = Batch(
        id=files.make_id("batch_"),
        endpoint=endpoint,
        output_id=files.make_id("file-"),
        error_id=files.make_id("file-"),
        created_at=now,
        expires_at=now + WINDOW_SECONDS,
        input_file_id=file.id,
        metadata_json=orjson.dumps(body.metadata),
        output_lifetime=body.output_expires_after.seconds if body.output_expires_after else None,
    )
    intake = Intake(call, batch, _KIND, _MAX_LINES)
    started = await intake.run(read_content(store, file.id, file.n_bytes), JsonLines().feed)
    return reply(_describe(started))


async def list_batches(call: Call) -> web.Response:
    """The key's batches, the newest first."""
    query = read_query(call, BatchesQuery)
    page = files.Page(query.limit, query.after)
    read = partial(batches.list_batches, kind=_KIND, owner=call.caller.owner, page=page)
    found = await call.service.store.read(read)
    entries = list(map(_describe, found[: page.limit]))
    return reply({"object": "list"} | describe_page(entries, has_more=len(found) > page.limit))


async def get_batch(call: Call) -> web.Response:
    """A batch's status and counts, and once it has ended the ids of its files."""
    return reply(_describe(await call.service.store.read(partial(_find_batch, call=call))))


async def cancel_batch(call: Call) -> web.Response:
    """Stop a batch. The results that it has are kept."""

    def cancel(connection: Connection) -> Batch:
        batch = _find_batch(connection, call)
        return batches.stop(connection, batch.id, StopReason.CANCELLED) or batch

    batch = await call.service.store.write(cancel)
    if batch.stop_reason is not StopReason.CANCELLED:
        raise ApiError(409, f"the batch cannot be cancelled, as its status is {_status_of(batch)}")
    return reply(_describe(batch))


ROUTES = (
    *file_routes.ROUTES,
    Route("POST", ("/v1/batches",), create_batch, (BatchBody,)),
    Route("GET", ("/v1/batches",), list_batches, access=Access.READ),
    Route("GET", ("/v1/batches/{id}",), get_batch, access=Access.READ),
    Route("POST", ("/v1/batches/{id}/cancel",), cancel_batch),
)
