"""/lora-adapters: list the LoRA adapters, and set their default scales."""

from aiohttp import web

from gateway.generation.adapters import AdapterScale, resolve_scales
from gateway.generation.catalog import ServedAdapter, unnamed_adapters
from gateway.http.body import Body, validate
from gateway.http.errors import invalid
from gateway.http.exchange import Access, Route, reply
from gateway.routes.call import Call


class _ScaleList(Body):
    lora: list[AdapterScale]


async def list_adapters(call: Call) -> web.Response:
    """The loaded LoRA adapters that the key may use, and the scale of each."""
    served = await call.inspect_model()
    scales = served.scales
    entries = []
    for id, adapter in enumerate(served.info.adapters):
        entry = {"id": id, "path": adapter.path, "scale": scales[id]}
        entry |= {"task_name": "", "prompt_prefix": ""}
        if not adapter.name:
            entries.append(entry)
        elif call.caller.may_use(adapter.name):
            entries.append(entry | {"name": adapter.name})
    return reply(entries)


async def set_adapters(call: Call) -> web.Response:
    """Set the scales for requests that give none, from a list of `{id, scale}`."""
    served = await call.inspect_model()
    if isinstance(served, ServedAdapter):
        raise invalid("model", f"{served.name} is an adapter; set the scales of {served.base.name}")
    scales = resolve_scales(validate(_ScaleList, {"lora": await call.json()}).lora, served)
    served.chosen_scales = scales[: len(unnamed_adapters(served.info))]
    return reply({"success": True})


ROUTES = (
    Route("GET", ("/lora-adapters",), list_adapters, access=Access.READ),
    Route("POST", ("/lora-adapters",), set_adapters, access=Access.ADMIN),
)
