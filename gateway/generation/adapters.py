"""LoRA scales. Every task carries its own, so a change applies to new workers too."""

from pydantic import Field

from gateway.generation.catalog import ServedModel
from gateway.http.body import Body
from gateway.http.errors import invalid
from protocol.tasks import Scales


class AdapterScale(Body):
    """One entry of a request's `lora` list."""

    id: int
    scale: float = Field(0.0, ge=-1000, le=1000)


def resolve_scales(asked: list[AdapterScale] | None, served: ServedModel) -> Scales:
    """Return each adapter's scale: the default with no list, and 0 if a list leaves it out."""
    if asked is None:
        return served.scales
    scales = [0.0] * len(served.info.adapters)
    for entry in asked:
        if not 0 <= entry.id < len(scales):
            raise invalid("lora", f"there is no adapter {entry.id}; {len(scales)} are loaded")
        scales[entry.id] = entry.scale
    return tuple(scales)
