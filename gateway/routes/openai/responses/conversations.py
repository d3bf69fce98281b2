"""/v1/conversations: stored lists of items, which responses read and extend."""

import secrets
from collections.abc import Sequence
from functools import partial
from typing import Any

import orjson
from aiohttp import web
from pydantic import Field
from sqlalchemy import Connection

from gateway.http.body import Body, run_json_work
from gateway.http.exchange import reply
from gateway.routes.call import Call
from gateway.routes.history.part import HistoryPart
from gateway.routes.openai.responses.history import (
    claim_parsed,
    find_references,
    load_history,
    replace_references,
)
from gateway.routes.openai.responses.items import read_item
from gateway.routes.openai.responses.listing import (
    as_listed,
    list_items,
    reply_with_page,
    stored_route,
)
from gateway.routes.openai.responses.request import InputItem
from gateway.routes.openai.responses.saving import as_stored
from gateway.routes.respond import sized_reply
from gateway.store import conversations, items, objects
from gateway.store.conversations import KIND, StoredConversation
from gateway.store.history import HistoryQuery
from gateway.store.items import Item, Page


class MetadataBody(Body):
    """The body that changes a conversation."""

    metadata: dict[str, Any] = Field(default_factory=dict)


class ConversationBody(MetadataBody):
    """The body that makes a conversation."""

    items: list[InputItem] = Field(default_factory=list)


class ItemsBody(Body):
    """The body that adds items to a conversation."""

    items: list[InputItem]


async def create_conversation(call: Call) -> web.Response:
    """Make a conversation."""
    if not call.http.body_exists:
        call.data = {}
    body = await call.body(ConversationBody)
    first = await _read_items(call)
    id = f"conv_{secrets.token_hex(12)}"

    def add(connection: Connection) -> StoredConversation:
        conversations.add(connection, id, call.caller.owner, orjson.dumps(body.metadata), first)
        return conversations.find(connection, id, call.caller.owner)

    return _reply_with(await call.service.store.write_in_time(add))


async def retrieve_conversation(call: Call) -> web.Response:
    """A conversation, without its items."""
    find = partial(conversations.find, id=call.http.match_info["id"], owner=call.caller.owner)
    return _reply_with(await call.service.store.read(find))


async def update_conversation(call: Call) -> web.Response:
    """Replace a conversation's metadata."""
    body = await call.body(MetadataBody)
    id = call.http.match_info["id"]

    def change(connection: Connection) -> StoredConversation:
        if "metadata" in call.data:
            metadata = orjson.dumps(body.metadata)
            conversations.set_metadata(connection, id, call.caller.owner, metadata)
        return conversations.find(connection, id, call.caller.owner)

    return _reply_with(await call.service.store.write(change))


async def delete_conversation(call: Call) -> web.Response:
    """Delete a conversation and its items."""
    id = call.http.match_info["id"]
    remove = partial(objects.remove, kind=KIND, id=id, owner=call.caller.owner)
    await call.service.store.erase(remove)
    return reply({"id": id, "object": "conversation.deleted", "deleted": True})


async def add_items(call: Call) -> web.Response:
    """Add items at the end of a conversation."""
    await call.body(ItemsBody)
    new = await _read_items(call)
    id = call.http.match_info["id"]

    def append(connection: Connection) -> list[Item]:
        objects.require(connection, KIND, id, call.caller.owner)
        added = conversations.append(connection, id, new)
        if new and not added:
            raise objects.not_found(KIND, id)
        return added

    added = await call.service.store.write_in_time(append)
    return await reply_with_page(call, Page(added, has_more=False))


async def list_conversation_items(call: Call) -> web.Response:
    """The items of a conversation."""
    return await list_items(call, KIND)


async def retrieve_item(call: Call) -> web.Response:
    """One item of a conversation."""
    id = call.http.match_info["id"]
    item_id = call.http.match_info["item_id"]

    def read(connection: Connection) -> Item:
        objects.require(connection, KIND, id, call.caller.owner)
        return items.find(connection, id, item_id)

    item = await call.service.store.read(read)
    return await sized_reply(call, len(item.data), partial(as_listed, item))


async def delete_item(call: Call) -> web.Response:
    """Delete one item of a conversation."""
    id = call.http.match_info["id"]

    def remove(connection: Connection) -> StoredConversation:
        conversations.remove_item(
            connection, id, call.caller.owner, call.http.match_info["item_id"]
        )
        return conversations.find(connection, id, call.caller.owner)

    return _reply_with(await call.service.store.erase(remove))


async def _read_items(call: Call) -> list[Item]:
    """Return the body's items. One that a response could not read is refused now."""
    given = call.data.get("items") or []

    def check(referenced: Sequence[bytes] = ()) -> list[Item]:
        whole = replace_references(given, referenced)
        for index, item in enumerate(whole):
            list(read_item(HistoryPart(item, f"items[{index}]")))
        return as_stored(whole)

    references = find_references(given, "items")
    if not references:
        return await call.run_body_work(check)
    query = HistoryQuery(call.caller.owner, "", "", references)
    history = await load_history(call.service.store, query, call.claim)
    await claim_parsed(history.referenced, call.claim)
    n_bytes = history.n_bytes + await call.run_body_work(lambda: len(orjson.dumps(given)))
    return await run_json_work(call.caller.name, n_bytes, partial(check, history.referenced))


def _reply_with(conversation: StoredConversation) -> web.Response:
    return reply(
        {
            "id": conversation.id,
            "object": "conversation",
            "created_at": int(conversation.created_at),
            "metadata": orjson.Fragment(conversation.metadata_json),
        }
    )


ROUTES = (
    stored_route("POST", "/conversations", create_conversation, (ConversationBody,)),
    stored_route("GET", "/conversations/{id}", retrieve_conversation),
    stored_route("POST", "/conversations/{id}", update_conversation, (MetadataBody,)),
    stored_route("DELETE", "/conversations/{id}", delete_conversation),
    stored_route("POST", "/conversations/{id}/items", add_items, (ItemsBody,)),
    stored_route("GET", "/conversations/{id}/items", list_conversation_items),
    stored_route("GET", "/conversations/{id}/items/{item_id}", retrieve_item),
    stored_route("DELETE", "/conversations/{id}/items/{item_id}", delete_item),
)
