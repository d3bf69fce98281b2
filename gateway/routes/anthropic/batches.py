"""/v1/messages/batches: Anthropic's Message Batches."""

import time
from datetime import UTC, datetime
from functools import partial
from typing import Any

from aiohttp import web
from pydantic import BaseModel, Field
from sqlalchemy import Connection

from gateway.http.body import Body
from gateway.http.compression import decompressed_blocks
from gateway.http.errors import ApiError
from gateway.http.exchange import Access, Route, reply
from gateway.routes.anthropic.reply import as_anthropic
from gateway.routes.batches.endpoints import MESSAGES
from gateway.routes.batches.intake import WINDOW_SECONDS, Intake
from gateway.routes.batches.paging import Cursor, describe_page, read_query
from gateway.routes.batches.splitting import RequestsArray
from gateway.routes.batches.transfer import check_announced_size, receive_parts, send_content
from gateway.routes.call import Call
from gateway.store import batches, files, objects
from gateway.store.batches import Batch, State, StopReason

_KIND = "message batch"
_PATH = "/v1/messages/batches"
_MAX_REQUESTS = 100_000
_MAX_BYTES = 256 * 2**20


class MessageBatchRequest(Body):
    """One request of a batch."""

    custom_id: str
    params: dict[str, Any] = Field(description="the body of a request to /v1/messages")


class MessageBatchBody(Body):
    """The body of POST /v1/messages/batches, for /openapi.json. It is never in memory whole."""

    requests: list[MessageBatchRequest]


class MessageBatchesQuery(BaseModel):
    """The query of GET /v1/messages/batches."""

    after_id: Cursor = ""
    before_id: Cursor = ""
    limit: int = Field(20, ge=1, le=1000)


def _format_time(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def _describe(batch: Batch) -> dict[str, Any]:
    is_cancelled = batch.stop_reason is StopReason.CANCELLED
    status = "canceling" if is_cancelled else "in_progress"
    progress = {
        "processing": batch.n_lines - batch.n_succeeded - batch.n_failed,
        "succeeded": batch.n_succeeded,
        "errored": batch.n_errored,
        "canceled": batch.n_cancelled,
        "expired": batch.n_expired,
    }
    # Anthropic's API specifies that all requests count as processing until the end.
    counts = dict.fromkeys(progress, 0) | {"processing": batch.n_lines}
    results_url = None
    if batch.state is State.ENDED:
        status = "ended"
        counts = progress
        # The SDKs join a path to their base URL. Behind a proxy, only they know that URL.
        results_url = f"{_PATH}/{batch.id}/results"
    return {
        "id": batch.id,
        "type": "message_batch",
        "processing_status": status,
        "request_counts": counts,
        "progress": progress,
        "created_at": _format_time(batch.created_at),
        "expires_at": _format_time(batch.expires_at),
        "cancel_initiated_at": _format_time(batch.stopped_at if is_cancelled else None),
        "ended_at": _format_time(batch.ended_at),
        "archived_at": None,
        "results_url": results_url,
    }


def _find_batch(connection: Connection, call: Call) -> Batch:
    return batches.find(connection, _KIND, call.http.match_info["id"], call.caller.owner)


def _find_ended_batch(connection: Connection, call: Call) -> Batch:
    batch = _find_batch(connection, call)
    if batch.state is not State.ENDED:
        raise ApiError(400, "the batch has not ended yet; wait for that, or cancel it")
    return batch


async def create_batch(call: Call) -> web.Response:
    """Start a batch of Messages requests. They use the capacity that live requests leave."""
    await check_announced_size(call, _MAX_BYTES)
    id = files.make_id("msgbatch_")
    now = time.time()
    batch = Batch(
        id=id,
        endpoint=MESSAGES,
        output_id=id,
        error_id=id,
        created_at=now,
        expires_at=now + WINDOW_SECONDS,
    )
    blocks = receive_parts(call, decompressed_blocks(call.http), _MAX_BYTES)
    started = await Intake(call, batch, _KIND, _MAX_REQUESTS).run(blocks, RequestsArray().feed)
    return reply(_describe(started))


async def list_batches(call: Call) -> web.Response:
    """The key's Message Batches, the newest first."""
    query = read_query(call, MessageBatchesQuery)
    goes_back = bool(query.before_id)
    page = files.Page(query.limit, query.before_id or query.after_id, oldest_first=goes_back)
    read = partial(batches.list_batches, kind=_KIND, owner=call.caller.owner, page=page)
    found = await call.service.store.read(read)
    entries = list(map(_describe, found[: page.limit]))
    if goes_back:
        entries.reverse()
    return reply(describe_page(entries, has_more=len(found) > page.limit))


async def get_batch(call: Call) -> web.Response:
    """A Message Batch's status and counts."""
    return reply(_describe(await call.service.store.read(partial(_find_batch, call=call))))


async def get_results(call: Call) -> web.StreamResponse:
    """The results of a Message Batch that has ended, as JSONL."""
    store = call.service.store
    batch = await store.read(partial(_find_ended_batch, call=call))
    n_bytes = await store.read(partial(files.count_bytes, id=batch.id))
    if not n_bytes:  # it has just been deleted
        raise objects.not_found(_KIND, batch.id)
    return await send_content(call, batch.id, n_bytes)


async def cancel_batch(call: Call) -> web.Response:
    """Stop a Message Batch. The results that it has are kept."""

    def cancel(connection: Connection) -> Batch:
        batch = _find_batch(connection, call)
        return batches.stop(connection, batch.id, StopReason.CANCELLED) or batch

    return reply(_describe(await call.service.store.write(cancel)))


async def delete_batch(call: Call) -> web.Response:
    """Delete a Message Batch that has ended, with its results."""

    def delete(connection: Connection) -> str:
        id = _find_ended_batch(connection, call).id
        objects.remove(connection, _KIND, id, call.caller.owner)
        return id

    id = await call.service.store.erase(delete)
    return reply({"id": id, "message_batch_id": id, "type": "message_batch_deleted"})


_route = partial(Route, error_shape=as_anthropic)

ROUTES = (
    _route("POST", (_PATH,), create_batch, (MessageBatchBody,)),
    _route("GET", (_PATH,), list_batches, access=Access.READ),
    _route("GET", (_PATH + "/{id}",), get_batch, access=Access.READ),
    _route("GET", (_PATH + "/{id}/results",), get_results, access=Access.READ),
    _route("POST", (_PATH + "/{id}/cancel",), cancel_batch),
    _route("DELETE", (_PATH + "/{id}",), delete_batch),
)
