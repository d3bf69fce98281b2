"""/requests: the latest requests, and where their time went."""

from aiohttp import web

from gateway.http.exchange import Access, Route, reply
from gateway.routes.call import Call


async def recent_requests(call: Call) -> web.Response:
    """The latest requests that have ended: the caller's own, or for an admin those of all."""
    return reply({"data": call.service.recent_requests.seen_by(call.caller)})


ROUTES = (Route("GET", ("/requests",), recent_requests, access=Access.READ),)
