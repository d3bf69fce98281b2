"""The routes for health, status and metrics. None of them waits for a worker."""

from dataclasses import asdict
from typing import Any

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from gateway.generation.catalog import ServedAdapter, ServedModel
from gateway.http.access import check_access
from gateway.http.errors import ApiError
from gateway.http.exchange import Access, Route, reply
from gateway.pool.model import ModelPool
from gateway.routes.call import Call, Service
from gateway.telemetry.exposition import Snapshot, scrape, scrape_load


async def health(call: Call) -> web.Response:
    """Readiness: 200 when every model, or the one in `?model=`, can take work or be loaded."""
    service = call.service
    name = call.http.query.get("model")
    if name and service.pool.is_open and all(m.name != name for m in service.catalog.models):
        raise ApiError(503, f"no worker of {name[:200]!r} has joined")
    visible = _visible_models(call)
    models = [_find_named(call, name, visible)] if name else list(service.catalog.models)
    details: dict[str, Any] = {}
    if len(models) > 1 and visible and not service.router:
        details["models"] = {model.name: model.state for model in visible}
    if service.draining and not call.settings.reuse_port:
        raise ApiError(503, "the server is shutting down", **details)
    if service.router and not name:
        return reply({"status": "ok"})
    # One model's failure must not take the others out of a load balancer.
    needed = [model for model in models if not model.is_missing()] or models
    if not needed or any(m.state == "loading" and m.pool.load_queue.is_open for m in needed):
        raise ApiError(503, "Loading model", **details)
    if down := [model for model in needed if model.state in ("down", "failed")]:
        names = ", ".join(model.name for model in down if model in visible)
        which = f" for {names}" if details and names else ""
        raise ApiError(503, f"no worker is up{which}", **details)
    return reply({"status": "ok", **details})


def _visible_models(call: Call) -> list[ServedModel]:
    """Return the models that /v1/models would list for this request. /health needs no key."""
    try:
        caller = check_access(call.http, Access.READ, call.settings, call.service.keyring)
    except ApiError:
        return []
    return call.service.catalog.allowed(caller)


def _find_named(call: Call, name: str, visible: list[ServedModel]) -> ServedModel:
    try:
        return call.find_model()
    except ApiError as error:
        if error.status != 404:
            raise
    names = ", ".join(model.name for model in visible)
    advice = f"; choose from {names}" if names else ""
    raise ApiError(404, f"model: {name[:200]!r} is not served{advice}", "model")


async def livez(call: Call) -> web.Response:
    """Liveness: 200 for as long as the gateway answers, while loading and draining too."""
    return reply({"status": "ok"})


async def status(call: Call) -> web.Response:
    """What kind of server this is, what the caller is to it, and how its last reload went."""
    service = call.service
    return reply(
        {
            "router": service.router is not None,
            "keys": bool(service.keyring.callers),
            "admin": call.caller.admin,
            "draining": service.draining,
            "reload": _reload_json(service),
        }
    )


def _reload_json(service: Service) -> dict[str, Any] | None:
    """Describe the last reload, but not why it failed: that may quote a config file."""
    host = service.host
    if not (service.reloaded_at and host):
        return None
    if service.reload_error:
        state = "failed"
    elif host.n_reloads:
        state = "running"
    else:
        state = "failed" if host.last_reload_failed else "done"
    return {"at": service.reloaded_at, "state": state}


async def workers(call: Call) -> web.Response:
    """The inference workers of every model."""
    allowed = call.service.catalog.allowed(call.caller)
    models = [call.find_model()] if call.http.query.get("model") else allowed
    names = {model.name for model in models}
    listed = []
    for pool in call.service.catalog.pools_of(models):
        name = pool.name
        if name not in names and not call.caller.may_use(name):  # its model shares another's load
            name = next(model.name for model in models if model.pool is pool)
        for worker in pool.workers.present:
            entry = {"id": worker.status.worker} | asdict(worker.status)
            del entry["worker"]
            entry |= {"model": name, "state": worker.state, "last_error_at": worker.last_error_at}
            listed.append(entry)
    return reply(listed)


async def metrics(call: Call) -> web.Response:
    """Prometheus metrics: all, or with `?model=` only those of one model."""
    service = call.service
    usage = service.usage.seen_by(call.caller)
    gpus = service.host.gpu_use() if service.host else []
    is_whole = not call.http.query.get("model")
    if is_whole:
        models = service.catalog.allowed(call.caller)
        pools = _visible_pools(call, models)
    else:
        served = call.find_model()
        models = [served]
        # A load that several names share is counted under its own, so that scrapes add up.
        pools = [served.pool] if served.name == served.pool.name else []
        usage = [(key, model, totals) for key, model, totals in usage if model == served.name]
    reload_failed = bool(service.reload_error)
    body = scrape(Snapshot(models, pools, service.outcomes, usage, reload_failed, gpus, is_whole))
    headers = {
        "Content-Type": CONTENT_TYPE_PLAIN_0_0_4,
        "Process-Start-Time-Unix": str(call.service.started),
    }
    return web.Response(body=body, headers=headers)


async def load_metrics(call: Call) -> web.Response:
    """The load of all models together, for a router. It needs a key, or else --public-load."""
    service = call.service
    settings = call.settings
    if service.keyring.needs_key and (settings.public_load or settings.public_adapters):
        pools = list(service.pool.models.values())
        shown = list(service.catalog.models) if settings.public_adapters else []
    else:
        _require_key(call)
        shown = service.catalog.allowed(call.caller)
        pools = _visible_pools(call, shown)
    adapters = {model.name for model in shown if isinstance(model, ServedAdapter)}
    headers = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
    return web.Response(body=scrape_load(pools, adapters), headers=headers)


def _require_key(call: Call) -> None:
    try:
        call.caller = check_access(call.http, Access.READ, call.settings, call.service.keyring)
    except ApiError as error:
        if error.status != 401:
            raise
        raise ApiError(401, f"{error.message}, or start the server with --public-load") from None


def _visible_pools(call: Call, allowed: list[ServedModel]) -> list[ModelPool]:
    """Return the loads whose series the caller may see.

    A shared load's series have its first model's name, and count that model's traffic too.
    """
    names = {model.name for model in allowed}
    pools = call.service.catalog.pools_of(allowed)
    return [pool for pool in pools if pool.name in names or call.caller.may_use(pool.name)]


ROUTES = (
    Route("GET", ("/health", "/v1/health"), health, access=Access.OPEN),
    Route("GET", ("/livez",), livez, access=Access.OPEN),
    Route("GET", ("/status",), status, access=Access.READ),
    Route("GET", ("/workers",), workers, access=Access.READ),
    Route("GET", ("/metrics",), metrics, access=Access.READ),
    Route("GET", ("/metrics/load",), load_metrics, access=Access.OPEN),  # it checks the key itself
)
