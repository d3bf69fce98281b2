"""GET /readyz, which holds a rolling upgrade back until the new server has loaded its models."""

from aiohttp import web

from gateway.http.errors import ApiError
from gateway.http.exchange import Access, Route
from gateway.routes.call import Call
from gateway.routes.status import health


async def readyz(call: Call) -> web.Response:
    """As /health, but 503 until each model that loads at the start has loaded once."""
    host = call.service.host
    if host and not host.pursue_first_loads():
        raise ApiError(503, "a model that loads at the start has not loaded yet; see /v1/models")
    return await health(call)


ROUTES = (Route("GET", ("/readyz",), readyz, access=Access.OPEN),)
