"""The frames on the socket. A worker speaks first, and then sends at most a frame a step."""

from dataclasses import dataclass
from enum import StrEnum

from protocol.costs import Costs
from protocol.model import ModelInfo
from protocol.results import Result, Tier
from protocol.tasks import Task

TOKENIZER = -1  # in place of a worker's id


class State(StrEnum):
    LOADING = "loading"
    READY = "ready"
    DRAINING = "draining"
    RESTARTING = "restarting"
    STOPPED = "stopped"  # its model has given up this place; no frame carries it


class Feature(StrEnum):
    """What a worker can do that one of the last release cannot."""

    TOKEN_RULES = "token-rules"  # it keeps to a completion's `rules`


@dataclass(frozen=True, slots=True)
class Status:
    """What a launcher knows of one of its processes."""

    model: str
    worker: int
    host: str
    device: str
    state: State = State.LOADING
    pid: int | None = None
    restarts: int = 0
    last_error: str | None = None


@dataclass(frozen=True, slots=True)
class Hello:
    status: Status
    fingerprint: str
    info: ModelInfo | None  # a tokenizer has only the vocabulary, and sends none
    features: tuple[str, ...] = ()  # text, since a later worker may name more than we know
    costs: Costs | None = None
    launcher: str = ""  # the same from every process that one `slotpool-worker` starts


@dataclass(frozen=True, slots=True)
class Step:
    results: tuple[Result, ...]
    cached: tuple[int, ...] = ()  # tokens in each slot's cache
    unused: tuple[int, ...] | None = None  # it keeps the later fields in their positions
    n_tokens: int = 0  # decoded since the last frame
    seconds: float = 0.0
    n_steps: int = 1  # that did so
    stored: tuple[tuple[int, int], ...] = ()  # tasks that end here, and how many tokens stay cached
    evicted: tuple[int, ...] = ()  # tasks whose tokens have left the device since the last frame
    free_cells: int = 0  # of the KV cache on the device
    published: tuple[int, ...] = ()  # ended tasks that any worker of its host can now load


@dataclass(frozen=True, slots=True)
class TierUse:
    tier: Tier
    used: int  # bytes
    capacity: int
    writable: bool = True
    byte_seconds: float = 0.0  # that its latest reads took


@dataclass(frozen=True, slots=True)
class Heartbeat:
    """Sent every few seconds, to show that the link still carries."""

    device_free: int = 0  # bytes on its GPUs
    device_total: int = 0
    tiers: tuple[TierUse, ...] = ()
    n_encoded: int = 0  # cells that its projector has made since the last pulse
    encode_seconds: float = 0.0


@dataclass(frozen=True, slots=True)
class TaskList:
    tasks: tuple[Task, ...]


@dataclass(frozen=True, slots=True)
class UnknownWorker:
    """The gateway does not know this worker, which drops its tasks and says hello again."""


@dataclass(frozen=True, slots=True)
class Refusal:
    """The gateway will not use this worker, which ends."""

    reason: str


@dataclass(frozen=True, slots=True)
class SetStreamInterval:
    """The gateway is short of time: let tokens from the middle of streams gather for so long."""

    seconds: float


@dataclass(frozen=True, slots=True)
class Drain:
    """From another host's launcher: give this worker no more tasks. Sent until it has drained."""

    launcher: str
    pid: int


@dataclass(frozen=True, slots=True)
class Draining:
    """The answer to a `Drain`."""

    done: bool  # the worker has no tasks, or has had long enough


ToGateway = Hello | Step | Heartbeat | Drain
ToWorker = TaskList | UnknownWorker | Refusal | SetStreamInterval | Draining
