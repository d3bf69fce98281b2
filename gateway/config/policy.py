"""How the launcher treats each model, and a host's models together.

The launcher has one mode. A model of a server that is no router, such as one given with -m, is a
pinned model with a few further differences, which `ModelPolicy` names.
"""

import math
from dataclasses import dataclass

from gateway.config.router import Residency, RouterSettings
from protocol.launch.layout import MIB


@dataclass(frozen=True, slots=True)
class ModelPolicy:
    """When one model loads and unloads. The defaults are those of a router's model."""

    load_at_start: bool = False

    pinned: bool = False
    """It never gives way to another model, and after a failure it loads again by itself."""

    idle_seconds: float = math.inf
    """After so long with no request it sleeps."""

    starts_with_server: bool = False
    """Such models are placed together, and the choice is printed. The server is not ready without
    them, and the command ends if all fail."""

    fills_memory: bool = False
    """Its caches grow into the memory that is left, and the host tier is sized afterwards.
    Otherwise the host tier comes first, and room is left for the models that may lie beside it."""

    starts_all_replicas: bool = False
    """It runs on all its places, and not on as many as its load needs."""

    rolling_reload: bool = False
    """It takes new files only at a reload, which replaces its processes one at a time."""

    fast_loads: bool = True
    """Requests wait for its loads, so started processes are kept for it, and loads are timed."""

    @classmethod
    def on_demand(cls, residency: Residency) -> "ModelPolicy":
        """Return the policy of a router's model."""
        return cls(
            load_at_start=residency.pinned or bool(residency.at_start),
            pinned=residency.pinned,
            idle_seconds=_idle_seconds(residency),
        )

    @classmethod
    def resident(cls, residency: Residency) -> "ModelPolicy":
        """Return the policy of a model of slotpool-worker, or of a server that is no router."""
        return cls(
            load_at_start=True,
            pinned=True,
            idle_seconds=_idle_seconds(residency),
            starts_with_server=True,
            fills_memory=True,
            starts_all_replicas=True,
            rolling_reload=True,
            fast_loads=False,
        )


@dataclass(frozen=True, slots=True)
class HostPolicy:
    """The limits on a host's models together. The defaults are those of a host with no router."""

    max_models: int = 0  # loaded at once; 0 for as many as fit
    max_wait: float = RouterSettings().max_wait  # seconds, of a request for a busy model's room
    autoload: bool = True  # whether a request loads its model
    gpu_margin: int = 0  # bytes that the models leave free on each GPU

    @classmethod
    def from_router(cls, router: RouterSettings) -> "HostPolicy":
        return cls(router.max_models, router.max_wait, router.autoload, router.margin_mib * MIB)


def _idle_seconds(residency: Residency) -> float:
    """Return the idle time after which a model sleeps. --pin overrides --sleep-idle-seconds."""
    if residency.pinned or residency.idle_seconds == -1:
        return math.inf
    return residency.idle_seconds
