"""/v1/models and /props: the served models, and the settings of each."""

from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from aiohttp import web

from gateway.chat.errors import ChatError
from gateway.generation.catalog import ServedAdapter, ServedModel
from gateway.http.access import check_access
from gateway.http.exchange import Access, Route, reply
from gateway.pool.worker import Slot
from gateway.routes.call import Call, RouterCommands, Service
from gateway.routes.llamacpp.slots import slot_json
from protocol.launch.engine import engine_commit
from protocol.media import Modality
from protocol.model import Purpose

VERSION = version("slotpool")


async def models(call: Call) -> web.Response:
    """The served models, in the shapes of OpenAI, Anthropic and Ollama."""
    service = call.service
    if service.router and call.http.query.get("reload"):
        check_access(call.http, Access.ADMIN, call.settings, service.keyring)
        service.router.reload()
    served = [model for model in service.catalog.allowed(call.caller) if not model.config.hidden]
    entries = {model.name: model_json(model, service) for model in served}
    for name, status in service.downloads.items():
        if call.caller.may_use(name) and (status == "downloading" or name not in entries):
            entries[name] = entries.get(name, _download_json(name, service.started))
            entries[name]["status"] = {"value": status}
    data = list(entries.values())
    listed = [
        {"name": m.name, "model": m.name, "type": "model", "capabilities": _capabilities(m)}
        for m in served
    ]
    page = {  # Anthropic's fields
        "has_more": False,
        "first_id": next(iter(entries), None),
        "last_id": next(reversed(entries), None),
    }
    return reply({"object": "list", "data": data, "models": listed, **page})


async def one_model(call: Call) -> web.Response:
    """One served model."""
    return reply(model_json(call.find_model(call.http.match_info["name"]), call.service))


async def props(call: Call) -> web.Response:
    """A model's settings and chat template."""
    router = call.service.router
    if router and not call.http.query.get("model"):
        return reply(_router_props(call, router))
    served = await call.inspect_model()
    settings = call.settings
    info = served.info
    template, capabilities = _template(served)
    return reply(
        {
            "default_generation_settings": slot_json(served, served.pool.workers[0], Slot(0, 0))
            | {"n_past": 0},
            "total_slots": sum(
                len(w.slots) for w in served.pool.workers.present or served.pool.workers
            ),
            "model_alias": served.name,
            "model_path": info.path,
            "model_ftype": info.file_type,
            "modalities": {
                "vision": Modality.IMAGE in info.modalities,
                "video": False,
                "audio": Modality.AUDIO in info.modalities,
            },
            "media_marker": settings.media_marker,
            "endpoint_slots": not settings.no_slots,
            "endpoint_props": False,
            "endpoint_metrics": True,
            "ui": settings.ui,
            "ui_settings": {},
            "cors_proxy_enabled": False,
            "chat_template": template,
            "chat_template_caps": capabilities,
            "bos_token": info.vocabulary.bos_text,
            "eos_token": info.vocabulary.eos_text,
            "build_info": f"slotpool {VERSION}, llama.cpp {info.commit or 'unknown'}",
            "is_sleeping": served.status == "sleeping",
        }
    )


def _router_props(call: Call, router: RouterCommands) -> dict[str, Any]:
    return {
        "role": "router",
        "max_instances": router.max_models,
        "models_autoload": call.service.autoloads,
        "model_alias": "slotpool",
        "model_path": "none",
        "default_generation_settings": {"params": {}, "n_ctx": 0},
        "ui_settings": {},
        "build_info": f"slotpool {VERSION}, llama.cpp {engine_commit()}",
        "cors_proxy_enabled": False,
    }


def _common_json(name: str, created: int) -> dict[str, Any]:
    """Return the fields that OpenAI's and Anthropic's SDKs require."""
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "slotpool",
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(created, UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "lifecycle": "active",
    }


def _download_json(name: str, created: int) -> dict[str, Any]:
    entry = _common_json(name, created)
    return entry | {"aliases": [name], "tags": [], "source": "cache", "can_remove": True}


def failure_json(model: ServedModel) -> dict[str, Any]:
    failure = model.pool.load_queue.failure
    return {"failed": True, "exit_code": 1, "error": failure} if failure else {}


def _template(served: ServedModel) -> tuple[str, dict[str, bool]]:
    """Return the chat template and its capabilities. One that does not compile is shown too."""
    try:
        if served.purpose is Purpose.COMPLETION:
            return served.chat.source, served.chat.capabilities
    except ChatError:
        pass
    return served.info.chat_template, {}


def _modalities(model: ServedModel) -> tuple[str, ...]:
    return model.pool.info.modalities if model.pool.info else model.config.modalities


def _capabilities(model: ServedModel) -> list[str | None]:
    return [model.purpose, "multimodal"] if _modalities(model) else [model.purpose]


def _context_of(model: ServedModel, service: Service) -> int | None:
    """Return a slot's context: as loaded, or else as measured, or else as the flags set it."""
    if model.pool.info:
        return model.pool.info.n_ctx
    measured = service.host.context_of(model.pool.name) if service.host else None
    return measured or model.config.n_ctx


def model_json(model: ServedModel, service: Service) -> dict[str, Any]:
    entry = _common_json(model.name, service.started) | {
        "aliases": model.config.aliases or [model.name],
        "tags": model.config.chat_settings.tags,
        "state": model.state,
        "purpose": model.purpose,
        "architecture": {
            "input_modalities": ["text", *_modalities(model)],
            "output_modalities": ["text"],
        },
        "meta": None,
        "status": {"value": model.status} | failure_json(model),
        "source": model.config.source,
        "can_remove": model.config.is_removable,
        "pinned": model.config.pinned,
        "parent": None,
        "root": model.name,
    }
    if isinstance(model, ServedAdapter):
        entry |= {"parent": model.base.name, "root": model.adapter.path}
    if model.config.sidecars is not None:
        entry["sidecars"] = model.config.sidecars
    if n_ctx := _context_of(model, service):
        entry |= {"max_model_len": n_ctx, "context_length": n_ctx, "max_input_tokens": n_ctx}
        entry["meta"] = {"n_ctx": n_ctx}
    if info := model.pool.info:
        entry["meta"] = {
            "vocab_type": info.vocabulary.type,
            "n_vocab": info.vocabulary.size,
            "n_ctx": info.n_ctx,
            "n_ctx_train": info.n_ctx_train,
            "n_embd": info.n_embd,
            "n_params": info.n_params,
            "size": info.n_bytes,
            "ftype": info.file_type,
        }
    return entry


ROUTES = (
    Route("GET", ("/v1/models", "/models"), models, access=Access.READ),
    Route("GET", ("/v1/models/{name:.+}",), one_model, access=Access.READ),
    Route("GET", ("/props",), props, access=Access.READ),
)
