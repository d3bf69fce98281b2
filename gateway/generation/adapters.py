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
    """Return each adapter's scale: the default with no list, and 0 if a list leaves it out.

    A list cannot change a named adapter's scale. Only the model's name selects such an adapter,
    so that a key's list of models, and its usage, hold whatever else a request sends.
    """
    if asked is None:
        return served.scales
    adapters = served.info.adapters
    defaults = zip(adapters, served.scales, strict=True)
    scales = [scale if adapter.name else 0.0 for adapter, scale in defaults]
    for entry in asked:
        if not 0 <= entry.id < len(scales):
            raise invalid("lora", f"there is no adapter {entry.id}; {len(scales)} are loaded")
        if adapters[entry.id].name and entry.scale != scales[entry.id]:
            problem = f"adapter {entry.id} has a name, so its scale is fixed; select it with model"
            raise invalid("lora", problem)
        scales[entry.id] = entry.scale
    return tuple(scales)
