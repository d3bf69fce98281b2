"""The parts of a job's state: its status, how to resume it, its use of caches, and its times."""

from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto

from gateway.pool.stats import Miss
from protocol.results import Tier


class JobStatus(Enum):
    """Where a job is. It goes back to QUEUED when it is preempted or its worker is lost."""

    QUEUED = auto()
    RUNNING = auto()
    PREEMPTING = auto()  # its worker has been told to give the slot to another caller
    FINISHED = auto()
    ABORTED = auto()  # its request failed, or its client left


@dataclass(slots=True)
class ResumeState:
    """What a job needs, beside its generated tokens, to go on in another slot."""

    fingerprint: str | None = None  # of the weights that generated its tokens
    n_delivered: int = 0  # characters of text that workers have sent
    mu: float | None = None  # the state of Mirostat or adaptive-p
    prompt_scored: bool = False
    resumed_at: int | None = None  # how many tokens it had generated when it last resumed
    n_recomputed: int = 0  # tokens that it has prefilled since it last got a slot
    n_crashes: int = 0  # of workers that ran it, since it last made progress
    n_tokens_at_crash: int = 0  # how many tokens it had generated at the last crash

    def accepts_weights(self, fingerprint: str) -> bool:
        """Return whether the job may run on these weights. A reply never changes weights."""
        return self.fingerprint is None or self.fingerprint == fingerprint


@dataclass(slots=True)
class CacheUsage:
    """How much of a job's prompt was cached, and why the rest was not."""

    n_cached: int = 0
    n_seen_before: int = 0  # leading tokens that an earlier prompt had too
    tier: Tier | None = None  # that the cached tokens came from
    miss: Miss | None = None
    changed_at: int = 0  # where the prompt differs from the most similar cache, after Miss.CHANGED


class Interruption(StrEnum):
    """Why a job had to leave its slot before it had finished."""

    SHARE = "share"  # the gateway gave the slot to another caller
    KV_CACHE = "kv_cache"  # its worker lacked cells
    WORKER_STOPPED = "worker_stopped"  # on purpose: for another model, or by a reload
    WORKER_LOST = "worker_lost"  # its worker died, hung or was disconnected


@dataclass(slots=True)
class Attempt:
    """One stay of a job in a slot. Its times are those of the monotonic clock."""

    worker_id: int
    started_at: float
    n_generated: int  # the job's tokens before this attempt
    cache_seconds: float = 0.0  # that the worker took to find and load cached tokens
    progress_at: float | None = None  # of the worker's latest report on the prefill
    stopped_at: float | None = None
    interruption: Interruption | None = None


@dataclass(slots=True)
class Timings:
    """When a job reached each stage, on the monotonic clock."""

    started_at: float | None = None  # when it first got a slot
    first_token_at: float | None = None
    last_token_at: float | None = None
    prompt_seconds: float = 0.0
    attempts: list[Attempt] = field(default_factory=list)

    @property
    def decode_seconds(self) -> float:
        """The time from the first token to the latest."""
        if self.first_token_at is None or self.last_token_at is None:
            return 0.0
        return self.last_token_at - self.first_token_at
