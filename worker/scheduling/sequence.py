"""The state of one sequence of tokens, which the scheduler and the KV manager share."""

from array import array
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import count
from typing import NamedTuple

import numpy as np

from protocol.drafts import DraftSource
from protocol.media import MediaSpan, prefix_of_whole_spans
from protocol.model import NO_TOKEN
from protocol.results import Tier
from protocol.tasks import Scales
from worker.engine.plan import SpanEmbeddings


def token_array(packed: bytes = b"") -> "array[int]":
    return array("i", packed)


def without_spans(tokens: "array[int]") -> "array[int]":
    """Return the text tokens alone. The ids in a media span are negative."""
    ids = np.array(tokens, np.int32)
    return token_array(ids[ids >= 0].tobytes())


class Phase(Enum):
    """Where a sequence is in its life."""

    WAITING = auto()  # it has no place on the device yet
    LOADING = auto()  # its cache is on the way from another tier, or others are making room
    PREFILL = auto()
    DECODE = auto()
    SAMPLING = auto()  # a background thread is sampling its next token
    ENDED = auto()  # its last tokens are yet to be reported
    CACHED = auto()  # its task is gone, and its tokens are kept for others


class CacheKey(NamedTuple):
    """What two tasks must have in common to share cached tokens: LoRA scales and cache salt."""

    scales: Scales = ()
    salt: str = ""


class Draft(NamedTuple):
    """Tokens proposed to follow a sequence, for speculative decoding."""

    tokens: list[int]
    chances: list[float]  # for each token, the chance that it and all before it are accepted
    source: DraftSource
    min_tokens: int = 1  # the scheduler takes at least this many, or none


@dataclass(eq=False, slots=True)
class Sequence:
    """A task's tokens and their cache, from the task's arrival until they leave the device."""

    task: int  # the task's id; ids grow, so a lower one is older
    slot: int
    tokens: "array[int]"
    key: CacheKey = field(default_factory=CacheKey)
    reuses: bool = True  # whether it may start from a cache
    persists: bool = True  # whether it may be written to the disk
    scores_prompt: bool = False  # whether each prompt token needs its logits
    is_batch: bool = False  # whether it is a line of a batch
    phase: Phase = Phase.WAITING
    id: int = -1  # llama.cpp's sequence id, while it is on the device
    n_computed: int = 0  # tokens that are in the cache, or on their way there
    cut_at: int | None = None  # where a context shift cut; later cells depend on dropped tokens
    draft: Draft | None = None
    may_draft: bool = True  # whether its chunks may end in a draft or in padding
    has_draft_cells: bool = False  # whether its last chunk did, and has not been trimmed
    checkpoints_due: set[int] = field(
        default_factory=set
    )  # positions at which to take a checkpoint
    fork: int = 0  # where it diverges from other sequences, if they could not rewind to there
    n_prompt: int = 0  # how many tokens its task came with
    n_cached: int = 0  # how many of those were found in a cache
    tier: Tier | None = None  # the slowest tier that some of them came from
    changed_at: int | None = None  # where it diverges from the most similar cache, if it does
    cache_ready_at: float = 0.0  # when it had all that it gets from caches, on the monotonic clock
    wanted: bool = False  # whether it is likely to be continued, as it continues another
    write_at: int = 0  # the length at which more of it is written to the shared tiers
    # The media spans that are yet to be computed, in order. One that is not yet encoded has None.
    spans: dict[MediaSpan, SpanEmbeddings | None] = field(default_factory=dict)
    last_step: int = 0  # the number of the last step that it was in
    last_used_by: int = 0  # the id of the latest task that started from it
    serial: int = field(default_factory=count().__next__)  # a new gateway may repeat task ids

    @property
    def n_pending(self) -> int:
        return len(self.tokens) - self.n_computed

    @property
    def first_pending(self) -> int:
        return self.tokens[self.n_computed] if self.n_pending else NO_TOKEN

    @property
    def n_reusable(self) -> int:
        """The length of the prefix that another task can start from."""
        n = self.n_computed if self.cut_at is None else min(self.cut_at, self.n_computed)
        return prefix_of_whole_spans(self.tokens, n)

    @property
    def current_span(self) -> MediaSpan | None:
        """The media span that its next token lies in, if any."""
        span = next(iter(self.spans), None)
        return span if span and span.offset <= self.n_computed else None

    @property
    def awaits_encoding(self) -> bool:
        span = self.current_span
        return span is not None and self.spans[span] is None
