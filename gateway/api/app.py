"""The aiohttp application: what happens around every route."""

import asyncio
import re
import secrets
import time
from collections.abc import Sequence
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from gateway.api import journal, limits
from gateway.api.access import check_access, cors_headers
from gateway.api.call import Access, Call, Route, reply
from gateway.api.errors import ApiError, as_api_error
from gateway.api.service import Service

_REQUEST_ID = web.RequestKey("id", str)
_PLAIN_ID = re.compile(r"[!-~]{1,128}")


def make_app(service: Service, routes: Sequence[Route]) -> web.Application:
    async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
        response.headers["X-Request-Id"] = _request_id(request)
        response.headers["Server"] = "slotpool"
        response.headers.update(cors_headers(request, service.settings))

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
            resource = app.router.add_resource(service.settings.api_prefix + path)
            for method in ("GET", "HEAD") if route.method == "GET" else (route.method,):
                resource.add_route(method, partial(_handle, service, route))
    return app


def _unrouted(
    request: web.Request, error: web.HTTPException, routes: Sequence[Route]
) -> web.Response:
    allowed = error.headers.get("Allow")
    problem = (
        f"takes {allowed}, not {request.method}" if allowed else "is not a route; see /openapi.json"
    )
    nearby = (r for r in routes if r.access is not Access.OPEN and r.paths[0] in request.path)
    shape = next((route.error_shape for route in nearby), ApiError.as_openai)
    response = reply(
        shape(ApiError(error.status, f"{request.path[:200]!a} {problem}")), error.status
    )
    response.headers.update({"Allow": allowed} if allowed else {})
    return response


async def _handle(service: Service, route: Route, request: web.Request) -> web.StreamResponse:
    call, started = Call(request, service, _request_id(request)), time.monotonic()
    works = route.access in (Access.WORK, Access.ADMIN)
    status = journal.CLIENT_LEFT
    service.n_working += works
    try:
        response = await _respond(call, route, refuse=works and service.draining)
        if works and not response.prepared:
            await _send(call, response)  # so that a drain does not end before it is written
        status = call.error.status if call.error else response.status
        return response
    except (ConnectionError, TimeoutError):
        if request.transport:
            request.transport.abort()
        raise asyncio.CancelledError from None
    finally:
        service.n_working -= works
        journal.record(call, route, status, time.monotonic() - started)


async def _respond(call: Call, route: Route, *, refuse: bool) -> web.StreamResponse:
    try:
        check_access(call.http, route.access, call.service.settings)
        if refuse:
            raise ApiError(503, "the server is shutting down")
        return await route.handler(call)
    except (ConnectionError, TimeoutError):  # the client is gone, or has stopped reading
        raise
    except Exception as cause:
        error = as_api_error(cause)
    response = reply(route.error_shape(error), error.status)
    if error.status in (429, 503):
        response.headers["Retry-After"] = "1"
    if error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    if refuse or error.status == 408:
        response.force_close()
    return response


async def _send(call: Call, response: web.StreamResponse) -> None:
    async with asyncio.timeout(call.service.settings.client_timeout):
        await response.prepare(call.http)
        await response.write_eof()


def _request_id(request: web.Request) -> str:
    if _REQUEST_ID not in request:
        given = request.headers.get("X-Request-Id", "")
        request[_REQUEST_ID] = given if _PLAIN_ID.fullmatch(given) else secrets.token_hex(8)
    return request[_REQUEST_ID]
