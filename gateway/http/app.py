"""The aiohttp application: what happens around every route."""

import asyncio
import re
import secrets
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, Generic

from aiohttp import web
from aiohttp.typedefs import Handler

from gateway.config.settings import ServerSettings
from gateway.http import limits, request_log
from gateway.http.access import check_access
from gateway.http.body_memory import BodyMemory
from gateway.http.caller import Caller
from gateway.http.errors import ApiError
from gateway.http.exchange import Access, E, Exchange, Route, reply
from gateway.http.keyring import Keyring
from gateway.http.origins import PagePolicy
from gateway.http.quota import Quota
from gateway.http.sse import BEGUN

_REQUEST_ID = web.RequestKey("id", str)
_PLAIN_ID = re.compile(r"[!-~]{1,128}")


class AppState(ABC, Generic[E]):
    """What all exchanges of one server share."""

    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self.draining = False
        self.n_working = 0  # requests that a drain waits for
        self.body_memory = BodyMemory(settings)
        self.keyring = Keyring()
        self.keyring.replace(settings, ())
        self.quotas: defaultdict[str, Quota] = defaultdict(Quota)  # by the caller's name

    @abstractmethod
    def begin(self, request: web.Request, id: str) -> E: ...

    def set_keys(self, settings: ServerSettings, named: Sequence[Caller]) -> bool:
        """Ends the requests of keys that are gone. Returns whether anything changed."""
        changed, callers = self.keyring.replace(settings, named), self.keyring.callers
        names = {caller.name for caller in callers.values()}
        for name, quota in list(self.quotas.items()):
            for exchange in quota.running:
                if exchange.caller.digest and exchange.caller.digest not in callers:
                    exchange.interrupt(ApiError(401, "this request's key has been revoked"))
            if name not in names and not quota.running:
                del self.quotas[name]
        return changed


def make_app(front: AppState[E], routes: Sequence[Route[E]]) -> web.Application:
    async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
        response.headers["X-Request-Id"] = _request_id(request)
        response.headers["Request-Id"] = _request_id(request)  # as Anthropic's SDK reads it
        response.headers["Server"] = "slotpool"
        if front.draining and front.settings.reuse_port:
            response.force_close()
            response.headers["Connection"] = "close"
        if "Origin" in request.headers:
            pages = PagePolicy(front.settings, needs_key=front.keyring.needs_key)
            response.headers.update(pages.headers(request))

    @web.middleware
    async def before_routes(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method == "OPTIONS":
            return web.Response()
        error = request.match_info.http_exception
        return await handler(request) if error is None else _unrouted(request, error, routes)

    app = web.Application(client_max_size=limits.BODY_BYTES, middlewares=[before_routes])
    app.on_response_prepare.append(add_headers)
    for route in routes:
        for path in route.paths:
            resource = app.router.add_resource(front.settings.api_prefix + path)
            for method in ("GET", "HEAD") if route.method == "GET" else (route.method,):
                resource.add_route(method, partial(_handle, front, route))
    return app


def _unrouted(
    request: web.Request, error: web.HTTPException, routes: Sequence[Route[Any]]
) -> web.Response:
    allowed = error.headers.get("Allow")
    problem = (
        f"takes {allowed}, not {request.method}" if allowed else "is not a route; see /openapi.json"
    )
    nearby = (r for r in routes if r.access is not Access.OPEN and r.paths[0] in request.path)
    shape = next((route.error_shape for route in nearby), ApiError.as_openai)
    refusal = ApiError(error.status, f"{request.path[:200]!a} {problem}")
    refusal.request_id = _request_id(request)
    response = reply(shape(refusal), error.status)
    response.headers.update({"Allow": allowed} if allowed else {})
    return response


async def _handle(front: AppState[E], route: Route[E], request: web.Request) -> web.StreamResponse:
    exchange, started = front.begin(request, _request_id(request)), time.monotonic()
    works = route.access.works
    status = request_log.CLIENT_LEFT
    front.n_working += works
    try:
        response = await _respond(front, exchange, route)
        if BEGUN in request and isinstance(response, web.Response):
            response = await _into_stream(request[BEGUN], response)
        if works and not response.prepared:
            await _send(exchange, response)  # so that a drain does not end before it is written
        status = exchange.error.status if exchange.error else response.status
        return response
    except (ConnectionError, TimeoutError):
        if request.transport:
            request.transport.abort()
        raise asyncio.CancelledError from None
    finally:
        front.n_working -= works
        exchange.close()
        exchange.claim.release()
        request_log.record(exchange, route, status, time.monotonic() - started)
        if quota := front.quotas.get(exchange.caller.name):
            quota.release(exchange)


async def _respond(front: AppState[E], exchange: E, route: Route[E]) -> web.StreamResponse:
    # On a shared port, what still comes was accepted before the port was left to the others.
    refuse = route.access.works and front.draining and not front.settings.reuse_port
    try:
        exchange.caller = check_access(exchange.http, route.access, front.settings, front.keyring)
        exchange.claim.caller = exchange.caller.name
        if refuse:
            raise ApiError(503, "the server is shutting down")
        if route.access.works:
            front.quotas[exchange.caller.name].admit(exchange)
        async with exchange.interruptible():
            return await route.handler(exchange)
    except (ConnectionError, TimeoutError):  # the client is gone, or has stopped reading
        raise
    except Exception as cause:
        if exchange.error:  # its stream could not even be told of that one
            raise ConnectionResetError from cause
        error = exchange.explain(cause).with_traceback(None)  # a cycle would keep the body
    exchange.error = error if BEGUN in exchange.http else None
    response = reply(route.error_shape(error), error.status)
    if error.status in (429, 503):
        response.headers["Retry-After"] = str(error.retry_after)
    if error.should_retry:  # OpenAI's and Anthropic's SDKs obey it, whatever the status
        response.headers["X-Should-Retry"] = "true"
    if error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    if refuse or error.status == 408:
        response.force_close()
    return response


async def _into_stream(stream: web.StreamResponse, refusal: web.Response) -> web.StreamResponse:
    """Keep-alives have sent the status, so an error becomes an event."""
    data = refusal.body
    assert isinstance(data, bytes)
    is_json = refusal.content_type == "application/json"
    await stream.write(b"event: error\ndata: %b\n\n" % data if is_json else data)
    return stream


async def _send(exchange: Exchange, response: web.StreamResponse) -> None:
    async with asyncio.timeout(exchange.settings.client_timeout):
        await response.prepare(exchange.http)
        await response.write_eof()


def _request_id(request: web.Request) -> str:
    if _REQUEST_ID not in request:
        given = request.headers.get("X-Request-Id", "")
        request[_REQUEST_ID] = given if _PLAIN_ID.fullmatch(given) else secrets.token_hex(8)
    return request[_REQUEST_ID]
