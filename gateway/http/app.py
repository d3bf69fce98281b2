"""Builds the aiohttp application, and wraps every route in access checks, errors and logging."""

import asyncio
import logging
import re
import secrets
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, Generic

from aiohttp import web
from aiohttp.typedefs import Handler

from gateway.config.settings import ServerSettings
from gateway.http import limits, request_log
from gateway.http.access import check_access, identify_caller
from gateway.http.body_memory import BodyMemory
from gateway.http.caller import Caller
from gateway.http.errors import ApiError, without_tracebacks
from gateway.http.exchange import Access, E, Exchange, Route, reply
from gateway.http.keyring import Keyring
from gateway.http.origins import PagePolicy
from gateway.http.quota import Quota
from gateway.http.sse import EARLY_STREAM

_REQUEST_ID = web.RequestKey("id", str)
_PLAIN_ID = re.compile(r"[!-~]{1,128}")


class AppState(ABC, Generic[E]):
    """The state that all requests to one server share: its settings, keys, quotas and drain."""

    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self.draining = False
        self.kept_connections: set[object] = set()  # those that a drain serves one more request
        self.n_working = 0  # requests that a drain waits for
        self.body_memory = BodyMemory(settings)
        self.keyring = Keyring()
        self.keyring.replace(settings, ())
        self.quotas: defaultdict[str, Quota] = defaultdict(Quota)  # by the caller's name

    @abstractmethod
    def begin(self, request: web.Request, id: str) -> E:
        """Create the `Exchange` that a route's handler gets for a request."""

    def is_refused_by_drain(self, request: web.Request) -> bool:
        """Return whether a drain refuses this request for work."""
        # With --reuse-port, a request that arrives in a drain was accepted before it.
        if not self.draining or self.settings.reuse_port:
            return False
        # A proxy can try another node, but a client's open connection leads only here.
        return "Via" in request.headers or request.protocol not in self.kept_connections

    def set_keys(self, settings: ServerSettings, named: Sequence[Caller]) -> bool:
        """Replace the API keys, and end revoked keys' requests. Return whether any changed."""
        changed = self.keyring.replace(settings, named)
        callers = self.keyring.callers
        names = {caller.name for caller in callers.values()}
        for name, quota in list(self.quotas.items()):
            for exchange in quota.running:
                if exchange.caller.digest and exchange.caller.digest not in callers:
                    exchange.interrupt(ApiError(401, "this request's key has been revoked"))
            if name not in names and not quota.running:
                del self.quotas[name]
        return changed


def make_app(state: AppState[E], routes: Sequence[Route[E]]) -> web.Application:
    """Build the application that serves these routes under --api-prefix."""

    async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
        response.headers["X-Request-Id"] = _request_id(request)
        response.headers["Request-Id"] = _request_id(request)  # as Anthropic's SDK reads it
        response.headers["Server"] = "slotpool"
        if state.draining and response.status != 101:
            response.force_close()
            response.headers["Connection"] = "close"
        if "Origin" in request.headers:
            pages = PagePolicy(state.settings, needs_key=state.keyring.needs_key)
            response.headers.update(pages.headers(request))

    @web.middleware
    async def before_routes(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method == "OPTIONS":
            return web.Response()
        error = request.match_info.http_exception
        if error is not None:
            return _reply_to_unrouted(request, error, routes)
        return await handler(request)

    app = web.Application(client_max_size=limits.BODY_BYTES, middlewares=[before_routes])
    app.on_response_prepare.append(add_headers)
    for route in routes:
        methods = ("GET", "HEAD") if route.method == "GET" else (route.method,)
        for path in route.paths:
            resource = app.router.add_resource(state.settings.api_prefix + path)
            for method in methods:
                resource.add_route(method, partial(_handle, state, route))
    return app


def _reply_to_unrouted(
    request: web.Request, error: web.HTTPException, routes: Sequence[Route[Any]]
) -> web.Response:
    """Return a 404 or 405, in the error format of the route that the path resembles."""
    allowed = error.headers.get("Allow")
    problem = (
        f"takes {allowed}, not {request.method}" if allowed else "is not a route; see /openapi.json"
    )
    nearby = (r for r in routes if r.access is not Access.OPEN and r.paths[0] in request.path)
    shape = next((route.error_shape for route in nearby), ApiError.as_openai)
    refusal = ApiError(error.status, f"{request.path[:200]!a} {problem}")
    refusal.request_id = _request_id(request)
    response = reply(shape(refusal), error.status)
    if allowed:
        response.headers["Allow"] = allowed
    return response


async def _handle(state: AppState[E], route: Route[E], request: web.Request) -> web.StreamResponse:
    """Serve one request, and then release all that it held and log it."""
    exchange = state.begin(request, _request_id(request))
    exchange.record.route = route.paths[0]
    is_work = route.access.is_work
    status = request_log.CLIENT_LEFT
    if is_work:
        state.n_working += 1
    try:
        response = await _respond(state, exchange, route)
        if EARLY_STREAM in request and isinstance(response, web.Response):
            response = await _send_error_event(request[EARLY_STREAM], response)
        if is_work and not response.prepared:
            await _send(exchange, response)  # so that a drain does not end before it is written
        status = exchange.error.status if exchange.error else response.status
        return response
    except (ConnectionError, TimeoutError):
        if request.transport:
            request.transport.abort()
        raise asyncio.CancelledError from None
    finally:
        if is_work:
            state.n_working -= 1
        exchange.close()
        exchange.claim.release()
        exchange.record.mark_ended(status)
        if is_work:
            exchange.end()
        else:
            request_log.log_request(exchange.record.fields(exchange.caller.name), logging.DEBUG)
        if quota := state.quotas.get(exchange.caller.name):
            quota.release(exchange)


async def _respond(state: AppState[E], exchange: E, route: Route[E]) -> web.StreamResponse:
    """Check access and quota, and run the route's handler. Turn an exception into a reply."""
    refuse = route.access.is_work and state.is_refused_by_drain(exchange.http)
    try:
        exchange.caller = identify_caller(exchange.http, route.access, state.keyring)
        check_access(exchange.http, route.access, state.settings, state.keyring)
        exchange.claim.caller = exchange.caller.name
        if refuse:
            raise ApiError(503, "the server is shutting down")
        if route.access.is_work:
            state.quotas[exchange.caller.name].admit(exchange)
        async with exchange.interruptible():
            return await route.handler(exchange)
    except (ConnectionError, TimeoutError):  # the client is gone, or has stopped reading
        raise
    except Exception as cause:
        if exchange.error:  # its stream could not even send the event for an earlier error
            raise ConnectionResetError from without_tracebacks(cause)
        error = exchange.error_for_client(cause)
    exchange.error = error if EARLY_STREAM in exchange.http else None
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


async def _send_error_event(
    stream: web.StreamResponse, refusal: web.Response
) -> web.StreamResponse:
    """Send an error as an event, because keep-alives have already sent the status 200."""
    data = refusal.body
    assert isinstance(data, bytes)
    if refusal.content_type == "application/json":
        data = b"event: error\ndata: %b\n\n" % data
    await stream.write(data)
    return stream


async def _send(exchange: Exchange, response: web.StreamResponse) -> None:
    async with asyncio.timeout(exchange.settings.client_timeout):
        await response.prepare(exchange.http)
        await response.write_eof()


def _request_id(request: web.Request) -> str:
    """Return the client's X-Request-Id if it is short and plain, or else a random id."""
    if _REQUEST_ID not in request:
        given = request.headers.get("X-Request-Id", "")
        request[_REQUEST_ID] = given if _PLAIN_ID.fullmatch(given) else secrets.token_hex(8)
    return request[_REQUEST_ID]
