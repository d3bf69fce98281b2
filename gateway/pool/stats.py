"""The counters behind the metrics. They belong to the gateway, and so outlive any worker."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum

from protocol.messages import Heartbeat, Step
from protocol.results import Final, Tier

BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)


class Miss(StrEnum):
    """Why a prompt's tokens were computed."""

    NEW = "new"
    EVICTED = "evicted"  # they had been computed, and were lost or out of reach
    CHANGED = "changed"  # the most similar cache continues with other tokens
    DISABLED = "disabled"  # by the request


class Rejection(StrEnum):
    """Why an image or a sound was refused."""

    SOURCE = "source"  # its bytes could not be fetched, or were too many
    CONTENT = "content"


class Durations:
    """A histogram of seconds. The last bucket has no upper bound."""

    def __init__(self) -> None:
        self.buckets = [0] * (len(BOUNDS) + 1)
        self.sum = 0.0

    def observe(self, seconds: float, times: int = 1) -> None:
        self.buckets[bisect_left(BOUNDS, seconds)] += times
        self.sum += seconds * times


@dataclass(slots=True)
class SlotStats:
    """The counters of one slot."""

    generated_tokens: int = 0
    prompt_tokens: int = 0  # computed, not cached
    cached_tokens: int = 0
    busy_seconds: float = 0.0  # of the tasks that have ended


@dataclass(slots=True)
class WorkerStats:
    """The counters of one worker, and its latest figures of memory."""

    steps: int = 0
    step_seconds: float = 0.0
    step_tokens: int = 0
    busy_slots: int = 0  # summed over steps
    free_cells: int = 0
    device_free: int = 0
    device_total: int = 0
    encoded_tokens: int = 0
    encode_seconds: float = 0.0

    def record_step(self, step: Step, n_running: int) -> None:
        self.free_cells = step.free_cells
        if step.n_tokens:
            self.steps += step.n_steps
            self.step_seconds += step.seconds
            self.step_tokens += step.n_tokens
            self.busy_slots += n_running * step.n_steps

    def record_heartbeat(self, heartbeat: Heartbeat) -> None:
        self.device_free = heartbeat.device_free
        self.device_total = heartbeat.device_total
        self.encoded_tokens += heartbeat.n_encoded
        self.encode_seconds += heartbeat.encode_seconds


@dataclass(slots=True)
class ModelStats:
    """The counters and histograms of one model."""

    prompt_seconds: float = 0.0
    longest_context: int = 0
    cache_hits: int = 0
    drafts: int = 0
    tier_hits: Counter[Tier] = field(default_factory=Counter)
    tier_tokens: Counter[Tier] = field(default_factory=Counter)
    misses: Counter[Miss] = field(default_factory=Counter)
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    drafted_by_source: Counter[str] = field(default_factory=Counter)
    accepted_by_source: Counter[str] = field(default_factory=Counter)
    media_files: int = 0
    media_bytes: int = 0
    media_tokens: int = 0
    media_rejections: Counter[Rejection] = field(default_factory=Counter)
    failovers: int = 0  # after a worker died, hung or was disconnected
    pauses: int = 0  # after a worker was stopped on purpose
    preemptions: int = 0  # by a worker that lacked cells
    handovers: int = 0  # preemptions by the gateway, for another caller's fair share
    queue_full: int = 0
    queue_timeouts: int = 0
    queue_time: Durations = field(default_factory=Durations)
    first_token_time: Durations = field(default_factory=Durations)
    between_tokens_time: Durations = field(default_factory=Durations)
    request_time: Durations = field(default_factory=Durations)

    def record_cache_hit(self, tier: Tier, n_tokens: int) -> None:
        self.cache_hits += 1
        self.tier_hits[tier] += 1
        self.tier_tokens[tier] += n_tokens

    def record_drafts(self, final: Final) -> None:
        self.drafts += final.n_drafts
        self.drafted_tokens += final.n_drafted
        self.accepted_tokens += final.n_accepted
        for counts in final.draft_counts:
            self.drafted_by_source[counts.source] += counts.n_drafted
            self.accepted_by_source[counts.source] += counts.n_accepted
