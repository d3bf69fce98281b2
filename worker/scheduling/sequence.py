"""A sequence of tokens, from its task's arrival until it leaves the device. Plain data."""

from array import array
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import count
from typing import NamedTuple

import numpy as np

from protocol.drafts import DraftSource
from protocol.media import MediaSpan, whole_spans
from protocol.model import NO_TOKEN
from protocol.results import Tier
from protocol.tasks import Scales
from worker.engine.plan import Encoded


def token_array(packed: bytes = b"") -> "array[int]":
    return array("i", packed)


def without_spans(tokens: "array[int]") -> "array[int]":
    ids = np.array(tokens, np.int32)
    return token_array(ids[ids >= 0].tobytes())


class Phase(Enum):
    WAITING = auto()  # for its place on the device
    LOADING = auto()  # its cache is on the way from another tier, or others are making room
    PREFILL = auto()
    DECODE = auto()
    SAMPLING = auto()  # its next token is being drawn beside the loop
    ENDED = auto()  # its last tokens are yet to be reported
    CACHED = auto()  # its task is gone, and its tokens are kept for others


class CacheKey(NamedTuple):
    """Cached tokens serve another task only if this is the same."""

    scales: Scales = ()
    salt: str = ""


class Draft(NamedTuple):
    tokens: list[int]
    chances: list[float]  # for each, that it and all before it are right
    source: DraftSource
    least: int = 1  # a shorter part of it is not wanted


@dataclass(eq=False, slots=True)
class Sequence:
    task: int  # ids grow, so this is also its age
    slot: int
    tokens: "array[int]"
    key: CacheKey = field(default_factory=CacheKey)
    reuses: bool = True  # whether it may start from a cache
    persists: bool = True  # whether it may be written to the disk
    scores_prompt: bool = False
    phase: Phase = Phase.WAITING
    id: int = -1  # llama.cpp's, while it is on the device
    n_computed: int = 0  # tokens that are in the cache, or on their way there
    cut_at: int | None = None  # after a context shift: the rest still depends on dropped tokens
    draft: Draft | None = None
    may_guess: bool = True  # whether its chunks may end in a draft or in padding
    has_guessed: bool = False  # whether its last did, and has not been trimmed
    marks: set[int] = field(default_factory=set)  # positions at which to take a checkpoint
    fork: int = 0  # where it parts from other sequences, if they could not go back to there
    n_prompt: int = 0  # the tokens that its task came with
    n_cached: int = 0  # the tokens that it started from,
    tier: Tier | None = None  # and the slowest place that some came from
    changed_at: int = 0  # where it parts from the most alike cache, if that goes on
    wanted: bool = False  # whether it is likely to be continued, as it continues another
    write_at: int = 0  # the length at which more of it is written behind
    spans: dict[MediaSpan, Encoded | None] = field(default_factory=dict)  # yet to compute, in order
    last_step: int = 0  # that it had a part in
    last_user: int = 0  # the latest task that started from it
    serial: int = field(default_factory=count().__next__)  # a new gateway may repeat task ids

    @property
    def n_pending(self) -> int:
        return len(self.tokens) - self.n_computed

    @property
    def first_pending(self) -> int:
        return self.tokens[self.n_computed] if self.n_pending else NO_TOKEN

    @property
    def n_reusable(self) -> int:
        n = self.n_computed if self.cut_at is None else min(self.cut_at, self.n_computed)
        return whole_spans(self.tokens, n)

    @property
    def span_due(self) -> MediaSpan | None:
        """The one that its next token lies in."""
        span = next(iter(self.spans), None)
        return span if span and span.offset <= self.n_computed else None
