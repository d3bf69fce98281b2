"""LoRA adapters. Every task carries its scales, so a change holds on every worker, new ones too."""

from aiohttp import web
from pydantic import Field

from gateway.api.body import Body, validate
from gateway.api.call import Access, Call, Route, reply
from gateway.api.errors import invalid
from gateway.api.service import Served
from protocol.tasks import Scales


class AdapterScale(Body):
    id: int
    scale: float = Field(0.0, ge=-1000, le=1000)


class _Listed(Body):
    lora: list[AdapterScale]


def scales_for(asked: list[AdapterScale] | None, served: Served) -> Scales:
    """An adapter that a list leaves out gets 0."""
    if asked is None:
        return served.scales
    scales = [0.0] * len(served.info.adapters)
    for entry in asked:
        if not 0 <= entry.id < len(scales):
            raise invalid("lora", f"there is no adapter {entry.id}; {len(scales)} are loaded")
        scales[entry.id] = entry.scale
    return tuple(scales)


async def list_adapters(call: Call) -> web.Response:
    """The loaded LoRA adapters, and the scale of each."""
    served = call.model()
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
    served = call.model()
    served.chosen_scales = scales_for(validate(_Listed, {"lora": await call.json()}).lora, served)
    return reply({"success": True})


ROUTES = (
    Route("GET", ("/lora-adapters",), list_adapters, access=Access.READ),
    Route("POST", ("/lora-adapters",), set_adapters, access=Access.ADMIN),
)
