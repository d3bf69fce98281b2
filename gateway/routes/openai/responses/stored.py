"""The routes that fetch and delete a stored response."""

from functools import partial

from aiohttp import web
from pydantic import Field
from sqlalchemy import Connection

from gateway.http.body import Body, validate
from gateway.http.exchange import reply
from gateway.routes.call import Call
from gateway.routes.openai.responses import conversations
from gateway.routes.openai.responses.following import stream_stored_events
from gateway.routes.openai.responses.listing import list_items, stored_route
from gateway.routes.openai.responses.node import node_of
from gateway.store import background, objects, responses


class RetrieveQuery(Body):
    """The query of GET /v1/responses/{id}."""

    stream: bool = False
    starting_after: int = Field(-1, ge=-1, lt=2**31 - 1)


async def retrieve_response(call: Call) -> web.StreamResponse:
    """A stored response, or with stream=true the events of a background response."""
    query = validate(RetrieveQuery, dict(call.http.query))
    id = call.http.match_info["id"]
    if query.stream:
        sequence = query.starting_after + 1
        return await stream_stored_events(call, id, sequence, call.settings.ping_interval)
    read = partial(responses.read_body, id=id, owner=call.caller.owner)
    return web.Response(body=await call.service.store.read(read), content_type="application/json")


async def delete_response(call: Call) -> web.Response:
    """Delete a stored response. One that runs in the background is stopped."""
    id = call.http.match_info["id"]

    def remove(connection: Connection) -> None:
        objects.require(connection, responses.KIND, id, call.caller.owner)
        background.read_epochs(connection, [id], lock=True)  # first, as its writer does
        objects.remove(connection, responses.KIND, id, call.caller.owner)

    await call.service.store.erase(remove)
    node_of(call.service).stop_ended(id)
    return reply({"id": id, "object": "response.deleted", "deleted": True})


async def list_input_items(call: Call) -> web.Response:
    """The input items of a stored response."""
    return await list_items(call, responses.KIND)


ROUTES = (
    stored_route("GET", "/responses/{id}", retrieve_response),
    stored_route("DELETE", "/responses/{id}", delete_response),
    stored_route("GET", "/responses/{id}/input_items", list_input_items),
    *conversations.ROUTES,
)
