"""The gateway's picture of a worker and its slots. It outlives the worker's process."""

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
    """The far end of one connection."""

    @property
    def remote(self) -> bool: ...

    def send(self, message: ToWorker) -> bool:
        """False if the connection is gone."""


class Origin(NamedTuple):
    """What the tokenizer and workers of a model on another host have in common."""

    name: str  # of the model, there
    launcher: str

    @classmethod
    def of(cls, hello: Hello) -> "Origin":
        return cls(hello.status.model, hello.launcher)


@dataclass(eq=False, slots=True)
class Slot:
    id: int  # across the model's workers, and stable while each keeps its size
    number: int  # within its worker
    job: Job | None = None
    since: float = 0.0  # when its job started
    n_done: int = 0  # tokens that the job has prefilled or found cached
    last: Job | None = None
    prompt: bytes = b""  # that its cache is thought to start with
    used: int = 0  # the id of its latest task
    stats: SlotStats = field(default_factory=SlotStats)

    @property
    def activity(self) -> str:
        if self.job is None:
            return "idle"
        return "generating" if self.job.last_token_at > self.since else "prefill"


@dataclass(eq=False, slots=True)
class Worker:
    status: Status
    place: int  # among its model's workers
    remote: bool = False
    last_error_at: float | None = None  # a Unix time
    peer: Peer | None = None
    origin: Origin | None = None  # of a remote one
    info: ModelInfo | None = None  # from its latest hello
    fingerprint: str = ""  # of its weights and adapters
    features: tuple[str, ...] = ()
    drains_until: float = 0.0  # of a remote one
    gathers_for: float = 0.0  # seconds, as it was last asked to
    slots: list[Slot] = field(default_factory=list)
    running: dict[int, Slot] = field(default_factory=dict)  # by task id
    erasures: dict[int, asyncio.Future[None]] = field(default_factory=dict)  # by task id
    cached: tuple[int, ...] = ()  # tokens in each slot
    n_tokens: int = 0  # in the prompts of its running tasks
    full: bool = False  # it has preempted a task, and none has ended since
    outbox: list[Task] = field(default_factory=list)
    stats: WorkerStats = field(default_factory=WorkerStats)
    costs: Costs | None = None
    tiers: tuple[TierUse, ...] = ()  # from its latest pulse
    n_replies: int = 0  # of the pool's, when it last heard of them
    marks: dict[int, int | None] = field(default_factory=dict)  # of held tasks, in the history

    @property
    def host(self) -> str:
        """Workers with the same share their host and disk tiers."""
        return self.origin.launcher if self.origin else ""

    @property
    def load_ratio(self) -> float:
        """The time to load a token from its quickest shared tier, over the time to compute it."""
        if not (costs := self.costs):
            return 1.0
        reading = next((use.byte_seconds for use in self.tiers if use.tier is not Tier.DEVICE), 0.0)
        return min(costs.token_bytes * max(costs.copy_byte, reading) / costs.prompt_token, 1.0)

    @property
    def n_to_prefill(self) -> int:
        """Tokens of its running tasks' prompts that it has yet to report as computed."""
        slots = self.running.values()
        return sum([max(count(s.job.prompt) - s.n_done, 0) for s in slots if s.job])

    @property
    def state(self) -> State:
        on_its_way = self.status.state is State.READY and not self.peer
        return State.LOADING if on_its_way else self.status.state

    @property
    def bit(self) -> int:
        return 1 << self.place

    def resize(self, n_slots: int) -> None:
        """No total may fall, so those of the slots that go pass to the first."""
        self.slots += [Slot(0, number) for number in range(len(self.slots), n_slots)]
        if gone := self.slots[n_slots:]:
            totals = zip(*(astuple(slot.stats) for slot in (self.slots[0], *gone)), strict=True)
            self.slots[0].stats = SlotStats(*map(sum, totals))
            del self.slots[n_slots:]

    def n_cached(self, slot: Slot) -> int:
        return self.cached[slot.number] if slot.number < len(self.cached) else 0


def numbered_slots(workers: list[Worker], latest: ModelInfo | None) -> list[tuple[Worker, Slot]]:
    """Ids run through the workers. One that has yet to join counts as large as the latest."""
    for worker in workers:
        if info := worker.info or (None if worker.slots else latest):
            worker.resize(info.n_slots)
    slots = [(worker, slot) for worker in workers for slot in worker.slots]
    for id, (_, slot) in enumerate(slots):
        slot.id = id
        if slot.job:
            slot.job.slot = id
    return slots
