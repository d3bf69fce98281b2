"""Stores a finished response before its client sees that it is complete."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import orjson

from gateway.generation.choices import Choice
from gateway.generation.use import ModelUse
from gateway.http.body import run_json_work
from gateway.http.errors import ApiError
from gateway.routes.openai.responses.envelope import Json
from gateway.routes.openai.responses.history import WholeInput
from gateway.routes.openai.responses.reply import ResponseRenderer
from gateway.routes.openai.responses.request import ResponsesBody
from gateway.store import objects, responses
from gateway.store.errors import StoreError
from gateway.store.items import Item
from gateway.store.responses import Snapshot
from gateway.store.store import Store

_PATIENCE_SECONDS = 4.0  # for which a reply waits, if its request has not asked to be stored
_TOKEN_BYTES = 32  # of JSON, at most, for most tokens
_retractions: set[asyncio.Task[None]] = set()  # the event loop holds tasks only weakly


def as_stored(items: Sequence[Json], *, is_output: bool = False) -> list[Item]:
    return [Item(str(item.get("id") or ""), _compact(item), is_output) for item in items]


def take_snapshot(response: Json) -> Snapshot:
    output = as_stored(response["output"], is_output=True)
    return Snapshot(response["id"], response["status"], _compact(response), output)


def _compact(value: Json) -> bytes:
    return bytes(memoryview(orjson.dumps(value)))  # a copy, without orjson's spare capacity


def must_store(body: ResponsesBody) -> bool:
    """Return whether a request fails if its response cannot be stored."""
    return bool(body.conversation_id) if body.store is None else body.store


async def will_store(store: Store, body: ResponsesBody) -> bool:
    """Return whether to store a response. Raise StoreError now, and not after it is generated."""
    if not must_store(body):
        return body.store is None and store.seems_up
    await store.check()
    return True


async def save_response(
    store: Store,
    whole: WholeInput,
    use: ModelUse,
    renderer: ResponseRenderer,
    choices: Sequence[Choice],
) -> None:
    """Store a finished response. If that fails and was not asked for, it says `store: false`."""
    n_bytes = _TOKEN_BYTES * sum(choice.n_generated for choice in choices)
    response = await run_json_work(use.caller.name, n_bytes, lambda: renderer.whole(choices))
    owner = use.caller.owner

    def serialize() -> tuple[Snapshot, list[Item]]:
        return take_snapshot(response), as_stored(whole.own_items)

    snapshot, given = await use.offload(serialize)
    add = partial(responses.add, owner=owner, response=snapshot, origin=whole.origin, given=given)
    if must_store(whole.body):
        await store.write_in_time(add)
        return
    writing = asyncio.create_task(store.write_in_time(add, _PATIENCE_SECONDS))
    writing.add_done_callback(lambda _: writing.cancelled() or writing.exception())  # it is logged
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            await asyncio.shield(writing)
    except (StoreError, TimeoutError):
        response["store"] = False
        retraction = asyncio.create_task(_retract(store, writing, snapshot.id, owner))
        _retractions.add(retraction)
        retraction.add_done_callback(_retractions.discard)


async def _retract(store: Store, writing: asyncio.Task[None], id: str, owner: str) -> None:
    """Delete a response whose commit may have been only late, as its client was told otherwise."""
    with suppress(StoreError):
        await writing
    with suppress(ApiError):
        await store.erase(partial(objects.remove, kind=responses.KIND, id=id, owner=owner))
