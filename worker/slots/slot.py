"""A slot: one sequence of the KV cache, and the work that is using it. Plain data."""

from array import array
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from protocol.tasks import Scales


def token_array(packed: bytes = b"") -> "array[int]":
    return array("i", packed)


class Phase(Enum):
    IDLE = auto()
    WAITING = auto()  # has a task, and still holds the cache of the one before
    PREFILL = auto()
    DECODE = auto()


class CacheKey(NamedTuple):
    """Cached tokens serve another task only if this is the same."""

    scales: Scales = ()
    salt: str = ""


class Checkpoint(NamedTuple):
    """What a recurrent or sliding-window cache needs to go back to a position."""

    position: int
    state: bytearray


@dataclass(eq=False, slots=True)
class Cached:
    """Tokens whose KV state is at hand, in a slot or on the shelf."""

    task: int = 0  # the one that computed them
    key: CacheKey = field(default_factory=CacheKey)
    tokens: "array[int]" = field(default_factory=token_array)
    checkpoints: list[Checkpoint] = field(default_factory=list)
    cut_at: int | None = None  # after a context shift: the rest still depends on dropped tokens


@dataclass(eq=False, slots=True)
class Slot:
    id: int
    sequence: int  # in the KV cache
    cached: Cached = field(default_factory=Cached)
    phase: Phase = Phase.IDLE
    task: int = 0  # ids grow, so this is also its age
    key: CacheKey = field(default_factory=CacheKey)
    pending: "array[int]" = field(default_factory=token_array)  # to decode next
    draft: list[int] = field(default_factory=list)  # guesses at what follows them
    marks: set[int] = field(default_factory=set)  # positions at which to take a checkpoint
    scores_prompt: bool = False

    @property
    def running(self) -> bool:
        return self.phase is Phase.DECODE or self.phase is Phase.PREFILL

    @property
    def position(self) -> int:
        return len(self.cached.tokens)

    def consume(self, n: int) -> None:
        """The first n pending tokens have been decoded."""
        self.cached.tokens += self.pending[:n]
        del self.pending[:n]
