"""/openapi.json, from the routes and their request models."""

import inspect
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

from aiohttp import web
from pydantic.json_schema import models_json_schema

from gateway.http.exchange import Access, Route, reply
from gateway.routes.call import Call
from gateway.routes.models import VERSION

_PARAMETER = re.compile(r"\{(\w+)[^}]*\}")
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def make_route(routes: Sequence[Route[Call]]) -> Route[Call]:
    """Return the route that serves the OpenAPI document of these routes."""
    document = cache(lambda: _document(routes))

    async def openapi(call: Call) -> web.Response:
        """This description."""
        return reply(document() | {"servers": [{"url": call.settings.api_prefix or "/"}]})

    return Route("GET", ("/openapi.json",), openapi, access=Access.READ)


def _document(routes: Sequence[Route[Call]]) -> dict[str, Any]:
    bodies = dict.fromkeys(body for route in routes for body in route.bodies)
    references, schemas = models_json_schema(
        [(body, "validation") for body in bodies], ref_template="#/components/schemas/{model}"
    )
    for model in schemas["$defs"].values():
        model.pop("description", None)  # a body's docstring is for readers of this code
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        for path in route.paths:
            operation = _operation(route, path)
            if route.bodies:
                schema = {"allOf": [references[body, "validation"] for body in route.bodies]}
                operation["requestBody"] = {"content": {"application/json": {"schema": schema}}}
            paths.setdefault(_PARAMETER.sub(r"{\1}", path), {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "slotpool", "version": VERSION},
        "paths": paths,
        "components": {"schemas": schemas["$defs"], "securitySchemes": _KEYS},
    }


def _operation(route: Route[Call], path: str) -> dict[str, Any]:
    return {
        "summary": inspect.getdoc(route.handler),
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in _PARAMETER.findall(path)
        ],
        "security": [] if route.access is Access.OPEN else [{}, *({name: []} for name in _KEYS)],
        "responses": {"200": {"description": "Done"}, "default": {"description": "An error"}},
    }
