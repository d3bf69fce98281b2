"""LoRA scales. Every task carries its own, so a change holds on every worker, new ones too."""

from pydantic import Field

from gateway.generation.catalog import ServedModel
from gateway.http.body import Body
from gateway.http.errors import invalid
from protocol.tasks import Scales


class AdapterScale(Body):
    id: int
    scale: float = Field(0.0, ge=-1000, le=1000)


def scales_for(asked: list[AdapterScale] | None, served: ServedModel) -> Scales:
    """An adapter that a list leaves out gets 0."""
    if asked is None:
        return served.scales
    scales = [0.0] * len(served.info.adapters)
    for entry in asked:
        if not 0 <= entry.id < len(scales):
            raise invalid("lora", f"there is no adapter {entry.id}; {len(scales)} are loaded")
        scales[entry.id] = entry.scale
    return tuple(scales)
