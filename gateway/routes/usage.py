"""/usage: the requests and tokens of each key."""

from dataclasses import asdict

from aiohttp import web

from gateway.http.exchange import Access, Route, reply
from gateway.routes.call import Call


async def usage(call: Call) -> web.Response:
    """Totals by key and model: the caller's own, or for an admin those of all."""
    rows = call.service.usage.seen_by(call.caller)
    data = [{"key": name, "model": model} | asdict(totals) for name, model, totals in rows]
    return reply({"caller": call.caller.name, "since": call.service.started, "data": data})


ROUTES = (Route("GET", ("/usage",), usage, access=Access.READ),)
