"""The top-level messages on the socket between the gateway and its workers.

A worker sends `Hello` first, and then at most one frame a step.
"""

from dataclasses import dataclass
from enum import StrEnum

from protocol.costs import Costs
from protocol.model import ModelInfo
from protocol.results import Result, Tier
from protocol.tasks import Task

TOKENIZER = -1  # in place of a worker's id


class State(StrEnum):
    """Where a worker process is in its life."""

    LOADING = "loading"
    READY = "ready"
    DRAINING = "draining"
    RESTARTING = "restarting"
    STOPPED = "stopped"  # its model no longer has this worker; never sent in a frame


class Feature(StrEnum):
    """An ability that a worker names in its `Hello`, and that the last release's workers lack."""

    TOKEN_RULES = "token-rules"  # it obeys a completion's `rules`
    END_REASONING = "end-reasoning"  # it obeys `EndReasoning`, and a completion's `reasoning_end`


@dataclass(frozen=True, slots=True)
class Status:
    """The identity and state of a worker or tokenizer process, as its launcher knows them."""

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
    """Worker or tokenizer to gateway, once it has loaded: asks to join, and describes its model."""

    status: Status
    fingerprint: str
    info: ModelInfo | None  # a tokenizer has only the vocabulary, and sends none
    features: tuple[str, ...] = ()  # not Feature, since a newer worker may name more
    costs: Costs | None = None
    launcher: str = ""  # the same from every process that one `slotpool-worker` starts


@dataclass(frozen=True, slots=True)
class Step:
    """Worker or tokenizer to gateway: the results, metrics and cache changes since the last one."""

    results: tuple[Result, ...]
    cached: tuple[int, ...] = ()  # tokens in each slot's cache
    unused: tuple[int, ...] | None = None  # it keeps the later fields in their positions
    n_tokens: int = 0  # decoded since the last frame
    seconds: float = 0.0
    n_steps: int = 1  # in which those tokens were decoded
    stored: tuple[tuple[int, int], ...] = ()  # tasks that end here, and how many tokens stay cached
    evicted: tuple[int, ...] = ()  # tasks whose tokens have left the device since the last frame
    free_cells: int = 0  # of the KV cache on the device
    published: tuple[int, ...] = ()  # ended tasks that any worker of its host can now load


@dataclass(frozen=True, slots=True)
class TierUse:
    """How full one cache tier is. A `Heartbeat` carries one for each tier."""

    tier: Tier
    used: int  # bytes
    capacity: int
    writable: bool = True
    byte_seconds: float = 0.0  # to read one byte: the median of its latest reads


@dataclass(frozen=True, slots=True)
class Heartbeat:
    """Worker to gateway, every few seconds: shows that the link is up, and reports memory use."""

    device_free: int = 0  # bytes on its GPUs
    device_total: int = 0
    tiers: tuple[TierUse, ...] = ()
    n_encoded: int = 0  # cells that its projector has encoded since the last heartbeat
    encode_seconds: float = 0.0


@dataclass(frozen=True, slots=True)
class TaskList:
    """Gateway to worker or tokenizer: tasks to run, in order."""

    tasks: tuple[Task, ...]


@dataclass(frozen=True, slots=True)
class UnknownWorker:
    """Gateway to a remote worker that it does not know: drop all tasks, and send `Hello` again."""


@dataclass(frozen=True, slots=True)
class Refusal:
    """Gateway to a worker that it will not use, which then exits."""

    reason: str


@dataclass(frozen=True, slots=True)
class SetStreamInterval:
    """Gateway to worker: hold back tokens from the middle of streams for up to so long.

    The gateway sends it when it is short of CPU time, so that it gets fewer and larger results.
    """

    seconds: float


@dataclass(frozen=True, slots=True)
class Drain:
    """Another host's launcher to gateway: give the worker with this pid no more tasks.

    The launcher repeats it until the answer says that the worker is done.
    """

    launcher: str
    pid: int


@dataclass(frozen=True, slots=True)
class Draining:
    """Gateway to another host's launcher: the answer to a `Drain`."""

    done: bool  # the worker has no tasks, or its time to finish them has run out


ToGateway = Hello | Step | Heartbeat | Drain
ToWorker = TaskList | UnknownWorker | Refusal | SetStreamInterval | Draining
