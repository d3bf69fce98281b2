"""What a gateway and its own launcher tell each other of a model that comes and goes."""

from dataclasses import dataclass
from enum import Enum, auto


class ModelStatus(Enum):
    STARTING = auto()  # with the server, which is not ready without it
    LATE = auto()  # the server has started without it
    UNLOADED = auto()
    LOADING = auto()
    LOADED = auto()
    DRAINING = auto()
    SLEEPING = auto()
    FAILED = auto()  # and not to be tried again yet


@dataclass(frozen=True, slots=True)
class Traffic:
    """Times are those of the monotonic clock."""

    n_requests: int = 0  # that have been let in
    n_tasks: int = 0  # that run, or wait for a slot
    used_at: float = 0.0
    waiting_since: float | None = None  # of the first request that needs it loaded


@dataclass(frozen=True, slots=True)
class GpuUse:
    """One of the launcher's GPUs, in bytes."""

    name: str
    description: str
    limit: int  # what was free when the launcher found it
    models: dict[str, int]  # what their workers take, as measured when they were placed
