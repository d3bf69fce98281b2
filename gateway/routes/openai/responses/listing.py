"""What the routes of stored responses and conversations share: paths, and lists of items."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, Literal

import orjson
from aiohttp import web
from pydantic import BaseModel, Field
from sqlalchemy import Connection

from gateway.http.body import Body, validate
from gateway.http.exchange import Access, Route
from gateway.routes.call import Call
from gateway.routes.errors import as_responses_error
from gateway.routes.openai.responses.envelope import Json
from gateway.routes.respond import sized_reply
from gateway.store import items, objects
from gateway.store.items import Item, Page, PageQuery

_WITH_STATUS = ("message", "function_call", "function_call_output")


class ListQuery(Body):
    """The query of a route that lists items."""

    after: str = ""
    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"


def stored_route(
    method: str,
    path: str,
    handler: Callable[[Call], Awaitable[web.StreamResponse]],
    bodies: tuple[type[BaseModel], ...] = (),
) -> Route[Call]:
    """Declare a route with and without /v1. One with no body works at any quota, and in a drain."""
    access = Access.WORK if bodies else Access.READ
    return Route(method, (f"/v1{path}", path), handler, bodies, access, as_responses_error)


async def list_items(call: Call, kind: str) -> web.Response:
    """Answer with a page of the items of the response or conversation that the path names."""
    query = validate(ListQuery, dict(call.http.query))
    id = call.http.match_info["id"]

    def read(connection: Connection) -> Page:
        objects.require(connection, kind, id, call.caller.owner)
        wanted = PageQuery(query.after or None, query.limit, query.order == "asc")
        return items.read_page(connection, id, wanted)

    return await reply_with_page(call, await call.service.store.read(read))


async def reply_with_page(call: Call, page: Page) -> web.Response:
    return await sized_reply(call, items.size_of(page.items), partial(_as_list, *page))


def _as_list(listed: Sequence[Item], has_more: bool) -> Json:
    return {
        "object": "list",
        "data": [as_listed(item) for item in listed],
        "first_id": listed[0].id if listed else None,
        "last_id": listed[-1].id if listed else None,
        "has_more": has_more,
    }


def as_listed(stored: Item) -> Json:
    """Return an item with the fields that a request may leave out, and a reply may not."""
    item: Json = orjson.loads(stored.data)
    item["id"] = stored.id
    item["type"] = item.get("type") or "message"
    if item["type"] in _WITH_STATUS:
        item["status"] = item.get("status") or "completed"
    if item["type"] == "message":
        content = item.get("content") or []
        parts = content if isinstance(content, list) else [content]
        item["content"] = [_as_part(part, item.get("role")) for part in parts]
    return item


def _as_part(part: Any, role: str | None) -> Any:
    if isinstance(part, str):
        part = {"type": "output_text" if role == "assistant" else "input_text", "text": part}
    match part:
        case {"type": "output_text"}:
            return {"annotations": [], **part}
        case {"type": "input_image"}:
            return {"image_url": None, "detail": "auto", **part}
    return part
