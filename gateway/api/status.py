"""What is served, and whether it is well. All of it is answered from what the gateway holds."""

from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from gateway.api.call import Access, Call, Route, reply
from gateway.api.errors import ApiError
from gateway.api.service import Served
from gateway.api.slots import slot_json
from gateway.chat.errors import ChatError
from gateway.metrics.exposition import scrape
from gateway.pool.members import Slot
from protocol.model import Purpose

VERSION = version("slotpool")


async def health(call: Call) -> web.Response:
    """Readiness: 200 when every model, or the one in `?model=`, can take work now."""
    service, name = call.service, call.http.query.get("model")
    if name and service.pool.is_open and name not in service.pool.models:
        raise ApiError(503, f"no worker of {name[:200]!r} has joined")
    models = [call.model()] if name else list(service.models)
    states = {model.name: _state(model) for model in models}
    each: dict[str, Any] = {"models": states} if len(states) > 1 else {}
    if service.draining:
        raise ApiError(503, "the server is shutting down", **each)
    # One host's failure must not take the other hosts' models out of a load balancer.
    needed = [states[model.name] for model in models if not model.has_left()]
    if not states or "loading" in (needed or states.values()):
        raise ApiError(503, "Loading model", **each)
    if "down" in (needed or states.values()):
        raise ApiError(503, "no worker is up", **each)
    return reply({"status": "ok", **each})


async def livez(call: Call) -> web.Response:
    """Liveness: 200 for as long as the gateway answers, while loading and draining too."""
    return reply({"status": "ok"})


async def workers(call: Call) -> web.Response:
    """The inference workers of every model."""
    models = [call.model()] if call.http.query.get("model") else call.service.models
    listed = [
        {"id": worker.status.worker} | asdict(worker.status) | {"state": worker.state}
        for model in models
        for worker in model.pool.workers
    ]
    return reply(
        [{name: value for name, value in entry.items() if name != "worker"} for entry in listed]
    )


async def metrics(call: Call) -> web.Response:
    """Prometheus metrics."""
    body = scrape(list(call.service.pool.models.values()), call.service.outcomes)
    headers = {
        "Content-Type": CONTENT_TYPE_PLAIN_0_0_4,
        "Process-Start-Time-Unix": str(call.service.started),
    }
    return web.Response(body=body, headers=headers)


async def models(call: Call) -> web.Response:
    """The served models, in OpenAI's shape and in Ollama's."""
    served = list(call.service.models)
    data = [_model_json(model, call.service.started) for model in served]
    listed = [
        {"name": m.name, "model": m.name, "type": "model", "capabilities": [m.purpose]}
        for m in served
    ]
    return reply({"object": "list", "data": data, "models": listed})


async def one_model(call: Call) -> web.Response:
    """One served model."""
    return reply(_model_json(call.model(call.http.match_info["name"]), call.service.started))


async def props(call: Call) -> web.Response:
    """A model's settings and chat template."""
    served, settings = call.model(), call.service.settings
    info = served.info
    template, capabilities = _template(served)
    return reply(
        {
            "default_generation_settings": slot_json(served, served.pool.workers[0], Slot(0, 0))
            | {"n_past": 0},
            "total_slots": len(served.pool.slots),
            "model_alias": served.name,
            "model_path": info.path,
            "modalities": {"vision": False, "video": False, "audio": False},
            "endpoint_slots": not settings.no_slots,
            "endpoint_props": False,
            "endpoint_metrics": True,
            "ui": settings.ui,
            "chat_template": template,
            "chat_template_caps": capabilities,
            "bos_token": info.vocabulary.bos_text,
            "eos_token": info.vocabulary.eos_text,
            "build_info": f"slotpool {VERSION}, {info.build}",
            "is_sleeping": False,
        }
    )


def _template(served: Served) -> tuple[str, dict[str, bool]]:
    """A template that cannot be compiled fails chats, and is still shown here."""
    try:
        if served.purpose is Purpose.COMPLETION:
            return served.chat.source, served.chat.capabilities
    except ChatError:
        pass
    return served.info.chat_template, {}


def _state(model: Served) -> str:
    return "ready" if model.pool.ready else "down" if model.pool.has_served else "loading"


def _model_json(model: Served, created: int) -> dict[str, Any]:
    entry = {
        "id": model.name,
        "object": "model",
        "created": created,
        "owned_by": "slotpool",
        "aliases": model.offer.aliases or [model.name],
        "tags": model.offer.presentation.tags,
        "state": _state(model),
        "purpose": model.purpose,
        "architecture": {"input_modalities": ["text"], "output_modalities": ["text"]},
        "meta": None,
    }
    if info := model.pool.info:
        meta = {
            "vocab_type": info.vocabulary.type,
            "n_vocab": info.vocabulary.size,
            "n_ctx": info.n_ctx,
            "n_ctx_train": info.n_ctx_train,
            "n_embd": info.n_embd,
            "n_params": info.n_params,
            "size": info.n_bytes,
        }
        entry |= {"meta": meta, "max_model_len": info.n_ctx, "context_length": info.n_ctx}
    return entry


ROUTES = (
    Route("GET", ("/health", "/v1/health"), health, access=Access.OPEN),
    Route("GET", ("/livez",), livez, access=Access.OPEN),
    Route("GET", ("/workers",), workers, access=Access.READ),
    Route("GET", ("/metrics",), metrics, access=Access.READ),
    Route("GET", ("/v1/models", "/models"), models, access=Access.READ),
    Route("GET", ("/v1/models/{name:.+}",), one_model, access=Access.READ),
    Route("GET", ("/props",), props, access=Access.READ),
)
