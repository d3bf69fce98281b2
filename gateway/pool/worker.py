"""What the gateway knows of one worker and its slots. This outlives the worker's process."""

import asyncio
from dataclasses import astuple, dataclass, field
from typing import NamedTuple, Protocol

from gateway.pool.request import Job
from gateway.pool.stats import SlotStats, WorkerStats
from protocol.costs import Costs
from protocol.messages import Hello, State, Status, TierUse, ToWorker
from protocol.model import ModelInfo
from protocol.results import Tier
from protocol.tasks import Task
from protocol.tokens import count


class Peer(Protocol):
    """The connection to one worker or tokenizer process."""

    @property
    def remote(self) -> bool: ...

    def send(self, message: ToWorker) -> bool:
        """Send a message. Return False if the connection is gone."""


class Origin(NamedTuple):
    """A model on another host. Its tokenizer and its workers all have the same origin."""

    name: str  # that the model has on that host
    launcher: str

    @classmethod
    def from_hello(cls, hello: Hello) -> "Origin":
        return cls(hello.status.model, hello.launcher)


@dataclass(eq=False, slots=True)
class Slot:
    """A place on a worker for one task at a time."""

    id: int  # among all slots of the model; stable while each worker keeps its number of slots
    number: int  # within its worker
    job: Job | None = None
    started_at: float = 0.0  # of its job
    n_prefilled: int = 0  # tokens that its job has computed or found cached
    last_job: Job | None = None  # the last one with a prompt that has left the slot
    last_task_id: int = 0  # ids grow, so the slot with the lowest was used longest ago
    prompt: bytes = b""  # that its cache is thought to start with
    stats: SlotStats = field(default_factory=SlotStats)

    @property
    def has_line(self) -> bool:
        """Whether its job is a batch's line, which gives way to any live request."""
        return self.job is not None and self.job.request.share.is_batch

    @property
    def live_job(self) -> Job | None:
        return None if self.has_line else self.job

    @property
    def n_to_prefill(self) -> int:
        """Tokens of its job's prompt that the worker has yet to report as computed."""
        return max(count(self.job.prompt) - self.n_prefilled, 0) if self.job else 0

    @property
    def activity(self) -> str:
        if self.job is None:
            return "idle"
        last_token_at = self.job.timings.last_token_at
        if last_token_at is not None and last_token_at > self.started_at:
            return "generating"
        return "prefill"


@dataclass(eq=False, slots=True)
class Worker:
    """One replica of a model. A process that replaces a dead one takes over its `Worker`."""

    status: Status
    index: int  # among its model's workers
    remote: bool = False
    last_error_at: float | None = None  # a Unix time
    peer: Peer | None = None  # None while no process is connected
    origin: Origin | None = None  # of a remote worker
    drain_deadline: float = 0.0  # of a remote worker
    # From its latest hello:
    info: ModelInfo | None = None
    fingerprint: str = ""  # of its weights and adapters
    features: tuple[str, ...] = ()
    costs: Costs | None = None
    # From its latest step and heartbeat:
    cached: tuple[int, ...] = ()  # tokens in each slot
    tiers: tuple[TierUse, ...] = ()
    # What it has been given:
    slots: list[Slot] = field(default_factory=list)
    running: dict[int, Slot] = field(default_factory=dict)  # by task id
    erasures: dict[int, asyncio.Future[None]] = field(default_factory=dict)  # by task id
    n_prompt_tokens: int = 0  # of its running tasks
    is_full: bool = False  # it has preempted a task for lack of cells, and none has ended since
    stream_interval: float = 0.0  # that it was last sent
    n_replies_sent: int = 0  # `ReplyLog.n_added`, when it was last sent replies
    # For each ended task that it has yet to publish, the prompt's hash in the `PromptHistory`.
    unpublished: dict[int, int | None] = field(default_factory=dict)
    outbox: list[Task] = field(default_factory=list)
    stats: WorkerStats = field(default_factory=WorkerStats)

    @property
    def state(self) -> State:
        """Its launcher's word, except that it is not ready until its hello has arrived."""
        if self.status.state is State.READY and not self.peer:
            return State.LOADING
        return self.status.state

    @property
    def bit(self) -> int:
        """Its bit in a set of workers. Routing keeps such sets as integers."""
        return 1 << self.index

    @property
    def host(self) -> str:
        """An id of its host, empty for this one. A host's workers share host and disk tiers."""
        return self.origin.launcher if self.origin else ""

    @property
    def load_ratio(self) -> float:
        """The time to load a token from its quickest shared tier, over the time to compute it."""
        costs = self.costs
        if costs is None:
            return 1.0
        read_costs = (use.byte_seconds for use in self.tiers if use.tier is not Tier.DEVICE)
        byte_seconds = max(costs.copy_byte, next(read_costs, 0.0))
        return min(costs.token_bytes * byte_seconds / costs.prompt_token, 1.0)

    @property
    def n_to_prefill(self) -> int:
        return sum(slot.n_to_prefill for slot in self.running.values())

    def n_cached(self, slot: Slot) -> int:
        return self.cached[slot.number] if slot.number < len(self.cached) else 0

    def resize(self, n_slots: int) -> None:
        """Add or remove slots. No counter may fall, so the first slot inherits removed ones'."""
        self.slots += [Slot(0, number) for number in range(len(self.slots), n_slots)]
        if removed := self.slots[n_slots:]:
            counters = [astuple(slot.stats) for slot in (self.slots[0], *removed)]
            self.slots[0].stats = SlotStats(*map(sum, zip(*counters, strict=True)))
            del self.slots[n_slots:]

    def end_erasure(self, task_id: int, error: Exception | None) -> None:
        """Wake the caller that waits for a `CacheErase` task."""
        answer = self.erasures.pop(task_id)
        if answer.cancelled():  # the caller has left
            return
        if error:
            answer.set_exception(error)
        else:
            answer.set_result(None)
