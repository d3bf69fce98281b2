"""What a gateway and its own launcher tell each other about loading and unloading models.

Both run in one process, so these types never cross a socket.
"""

from dataclasses import dataclass
from enum import Enum, auto


class ModelStatus(Enum):
    """Whether a model is loaded. The launcher reports it to the gateway."""

    STARTING = auto()  # it loads with the server, which is not ready without it
    LATE = auto()  # the server has started without it
    UNLOADED = auto()
    LOADING = auto()
    LOADED = auto()
    DRAINING = auto()
    SLEEPING = auto()  # unloaded for being idle
    FAILED = auto()  # its load has failed, and is not to be tried again yet


@dataclass(frozen=True, slots=True)
class Traffic:
    """The demand for a model, from which the launcher decides to load or unload it.

    Times are those of the monotonic clock.
    """

    n_requests: int = 0  # that have been admitted
    n_tasks: int = 0  # that run, or wait for a slot
    used_at: float = 0.0
    waiting_since: float | None = None  # of the first request that needs it loaded
    has_batch: bool = False  # whether a batch has lines for it; the other fields leave those out


@dataclass(frozen=True, slots=True)
class GpuUse:
    """The memory of one GPU in bytes, which the launcher reports for the gateway's metrics."""

    name: str
    description: str
    limit: int  # what was free when the launcher found it
    models: dict[str, int]  # what each model's workers take, as measured when they were placed
