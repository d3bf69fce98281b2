"""What a worker answers. Progress, PromptScores and Partial flow; any other result ends a task."""

from dataclasses import dataclass
from enum import StrEnum

from protocol.drafts import DraftCount
from protocol.tasks import CachedConversation, Scales


class StopType(StrEnum):
    NONE = "none"
    EOS = "eos"
    WORD = "word"
    LIMIT = "limit"


class Tier(StrEnum):
    """Where cached tokens lie."""

    DEVICE = "device"
    HOST = "host"
    DISK = "disk"


@dataclass(frozen=True, slots=True)
class Candidate:
    token: int
    piece: bytes
    logprob: float


@dataclass(frozen=True, slots=True)
class Score:
    """How likely a token was, and the likeliest ones in its place."""

    chosen: Candidate
    top: tuple[Candidate, ...]


@dataclass(frozen=True, slots=True)
class Progress:
    """Sent after each step that prefills."""

    id: int
    n_cached: int
    n_done: int  # the cached ones included
    seconds: float
    tier: Tier | None = None  # the slowest that cached tokens came from
    changed_at: int = 0  # where the prompt parts from the most alike cache, if that goes on


@dataclass(frozen=True, slots=True)
class PromptScores:
    id: int
    scores: tuple[Score, ...]  # the first token has no history, and its log-probability is 0
    encoded: tuple[
        bytes, ...
    ] = ()  # those that follow, each a frame that is read when it is needed


@dataclass(frozen=True, slots=True)
class Partial:
    """New tokens, and the text that has become final. Either may be empty."""

    id: int
    tokens: bytes
    text: str
    scores: tuple[Score, ...] = ()
    mu: float | None = None


@dataclass(frozen=True, slots=True)
class Final:
    id: int
    stop_type: StopType
    stopping_word: str
    truncated: bool
    seconds: float  # spent generating
    n_drafted: int = 0
    n_accepted: int = 0
    n_drafts: int = 0
    draft_counts: tuple[DraftCount, ...] = ()  # those tokens, by their source


@dataclass(frozen=True, slots=True)
class Preempted:
    """The shared cache was full. The gateway resumes the task when there is room."""

    id: int


@dataclass(frozen=True, slots=True)
class Cancelled:
    id: int


@dataclass(frozen=True, slots=True)
class Failure:
    id: int
    message: str
    bad_input: bool


@dataclass(frozen=True, slots=True)
class Embedded:
    id: int
    values: bytes  # float32: one vector, or without pooling one for each token


@dataclass(frozen=True, slots=True)
class Ranked:
    id: int
    score: float


@dataclass(frozen=True, slots=True)
class SlotSaved:
    id: int
    n_tokens: int
    n_bytes: int


@dataclass(frozen=True, slots=True)
class SlotRestored:
    id: int
    tokens: bytes
    scales: Scales
    salt: str
    n_bytes: int
    cached: bool  # false when the file's KV state did not fit this worker's layout


@dataclass(frozen=True, slots=True)
class SlotErased:
    id: int
    n_tokens: int
    conversation: CachedConversation | None = None  # that the slot held


@dataclass(frozen=True, slots=True)
class Tokenized:
    id: int
    prompts: tuple[bytes, ...]


@dataclass(frozen=True, slots=True)
class Detokenized:
    id: int
    texts: tuple[bytes, ...]  # one for each sequence, or for each token


@dataclass(frozen=True, slots=True)
class GrammarChecked:
    id: int


@dataclass(frozen=True, slots=True)
class Inspected:
    id: int
    projector: str  # its fingerprint
    pieces: tuple[bytes | int, ...]  # packed tokens, and for each span its number of cells


Result = (
    Progress
    | PromptScores
    | Partial
    | Final
    | Preempted
    | Cancelled
    | Failure
    | Embedded
    | Ranked
    | SlotSaved
    | SlotRestored
    | SlotErased
    | Tokenized
    | Detokenized
    | GrammarChecked
    | Inspected
)
