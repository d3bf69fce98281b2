"""/lora-adapters: list the LoRA adapters, and set their default scales."""

from aiohttp import web

from gateway.generation.adapters import AdapterScale, resolve_scales
from gateway.http.body import Body, validate
from gateway.http.exchange import Access, Route, reply
from gateway.routes.call import Call


class _ScaleList(Body):
    lora: list[AdapterScale]


async def list_adapters(call: Call) -> web.Response:
    """The loaded LoRA adapters, and the scale of each."""
    served = await call.inspect_model()
    return reply(
        [
            {"id": id, "path": adapter.path, "scale": scale, "task_name": "", "prompt_prefix": ""}
            for id, (adapter, scale) in enumerate(
                zip(served.info.adapters, served.scales, strict=True)
            )
        ]
    )


async def set_adapters(call: Call) -> web.Response:
    """Set the scales for requests that give none, from a list of `{id, scale}`."""
    served = await call.inspect_model()
    served.chosen_scales = resolve_scales(
        validate(_ScaleList, {"lora": await call.json()}).lora, served
    )
    return reply({"success": True})


ROUTES = (
    Route("GET", ("/lora-adapters",), list_adapters, access=Access.READ),
    Route("POST", ("/lora-adapters",), set_adapters, access=Access.ADMIN),
)
