"""A router's routes: load, unload, download and delete a model."""

from aiohttp import web
from pydantic import Field

from gateway.generation.catalog import ServedModel
from gateway.http.access import NEEDS_ADMIN
from gateway.http.body import Body
from gateway.http.errors import ApiError, invalid
from gateway.http.exchange import Access, Route, reply
from gateway.http.origins import is_proxied
from gateway.routes.call import Call, RouterCommands

_DONE = {"success": True}


class NamedModel(Body):
    """A body that names one model."""

    model: str = Field(min_length=1, max_length=1024)


class DownloadBody(NamedModel):
    """The body of POST /models."""

    sidecars: list[str] = ["mmproj"]


async def load(call: Call) -> web.Response:
    """Load a model. The answer does not wait for that."""
    router = _require_router(call)
    name = (await call.body(NamedModel)).model
    served = _find_exact(call, name, 404)
    if served.status in ("loading", "loaded") and not served.is_draining:
        raise ApiError(400, "model is already running", "model")
    router.load(served.pool.name)
    return reply(_DONE)


async def unload(call: Call) -> web.Response:
    """Unload a model once its requests have ended, or stop its download."""
    router = _require_router(call)
    name = (await call.body(NamedModel)).model
    if call.service.downloads.get(name) != "downloading":
        served = _find_exact(call, name, 400)
        if served.status == "unloaded":
            raise ApiError(400, "model is not running", "model")
        for sharer in call.service.catalog.models:
            if sharer.pool is served.pool and sharer.config.pinned:
                raise invalid("model", f"{sharer.name} is pinned; remove its pin and reload first")
        name = served.pool.name
    router.unload(name)
    return reply(_DONE)


async def download(call: Call) -> web.Response:
    """Download a model from the hub, in the background."""
    router = _require_router(call)
    _check_may_change_files(call)
    body = await call.body(DownloadBody)
    await router.download(body.model.strip(), body.sidecars)
    return reply(_DONE)


async def delete(call: Call) -> web.Response:
    """Delete the download in `?model=`, or only its `?sidecar=`."""
    router = _require_router(call)
    name = call.http.query.get("model", "")
    _check_may_change_files(call)
    if name not in call.service.downloads:
        name = _find_exact(call, name, 404).name
    await router.delete(name, call.http.query.get("sidecar", ""))
    return reply(_DONE)


def _check_may_change_files(call: Call) -> None:
    """Beyond loopback, let only an admin use the hub's token or delete a file."""
    if (call.settings.wide_hosts or is_proxied(call.http)) and not call.caller.admin:
        raise ApiError(403, f"beyond loopback, {NEEDS_ADMIN}")


def _require_router(call: Call) -> RouterCommands:
    if not call.service.router:
        raise ApiError(501, "the models are fixed; start with --models-dir or --models-max")
    return call.service.router


def _find_exact(call: Call, name: str, status: int) -> ServedModel:
    """Return the configured model with this exact name or alias, or raise `status`."""
    allowed = call.service.catalog.allowed(call.caller)
    for served in allowed:
        if served.config.purpose and name in (served.name, *served.config.aliases):
            return served
    known = ", ".join(served.name for served in allowed) or "none"
    raise ApiError(status, f"model is not found: {name[:200]!r}; there are {known}", "model")


ROUTES = (
    Route("POST", ("/models/load",), load, (NamedModel,), Access.ADMIN),
    Route("POST", ("/models/unload",), unload, (NamedModel,), Access.ADMIN),
    Route("POST", ("/models",), download, (DownloadBody,), Access.ADMIN),
    Route("DELETE", ("/models",), delete, access=Access.ADMIN),
)
