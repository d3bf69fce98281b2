"""The results that workers and tokenizers send to the gateway, inside a `Step`.

Each result's `id` is that of its task. A task may have many of `Progress`, `PromptScores` and
`Partial`. Any other result ends it.
"""

from dataclasses import dataclass
from enum import StrEnum

from protocol.drafts import DraftCount
from protocol.tasks import CachedConversation, Scales


class StopType(StrEnum):
    """Why a completion ended, in llama-server's words."""

    NONE = "none"
    EOS = "eos"
    WORD = "word"
    LIMIT = "limit"


class Tier(StrEnum):
    """Where cached tokens are stored, from the fastest tier to the slowest."""

    DEVICE = "device"
    HOST = "host"
    DISK = "disk"


@dataclass(frozen=True, slots=True)
class Candidate:
    """A token, its text and its log-probability."""

    token: int
    piece: bytes
    logprob: float


@dataclass(frozen=True, slots=True)
class Score:
    """The log-probability of the token at one position, and the likeliest tokens there."""

    chosen: Candidate
    top: tuple[Candidate, ...]


@dataclass(frozen=True, slots=True)
class Progress:
    """Worker to gateway, after each step that prefills: how much of a prompt is computed."""

    id: int
    n_cached: int
    n_done: int  # the cached ones included
    seconds: float
    tier: Tier | None = None  # the slowest that cached tokens came from
    changed_at: int = 0  # where the prompt first differs from the closest cached sequence, or 0
    changed: bool = False  # whether it differs from that sequence, which it may do at token 0
    cache_seconds: float = 0.0  # the part of `seconds` before the prefill could begin


@dataclass(frozen=True, slots=True)
class PromptScores:
    """Worker to gateway, after the prefill: the prompt's log-probabilities, for `score_prompt`."""

    id: int
    scores: tuple[Score, ...]  # the first token has no history, and its log-probability is 0
    encoded: tuple[bytes, ...] = ()  # the later scores, as frames to decode only when needed


@dataclass(frozen=True, slots=True)
class Partial:
    """Worker to gateway: a completion's new tokens, and the text that has become final.

    Either may be empty.
    """

    id: int
    tokens: bytes
    text: str
    scores: tuple[Score, ...] = ()
    mu: float | None = None  # the state of Mirostat or adaptive-p, kept for a `Resume`


@dataclass(frozen=True, slots=True)
class Final:
    """Worker to gateway: a completion has finished, with the reason and its statistics."""

    id: int
    stop_type: StopType
    stopping_word: str
    truncated: bool
    seconds: float  # spent generating
    n_drafted: int = 0
    n_accepted: int = 0
    n_drafts: int = 0
    draft_counts: tuple[DraftCount, ...] = ()  # the drafted and accepted tokens, by source


@dataclass(frozen=True, slots=True)
class Preempted:
    """Worker to gateway: the KV cache had no room for the task, which the gateway must resume."""

    id: int


@dataclass(frozen=True, slots=True)
class Cancelled:
    """Worker or tokenizer to gateway: the answer to a `Cancel`. No more results will follow."""

    id: int


@dataclass(frozen=True, slots=True)
class Failure:
    """Worker or tokenizer to gateway: a task of any kind has failed."""

    id: int
    message: str
    bad_input: bool  # whether the fault is the client's


@dataclass(frozen=True, slots=True)
class Embedded:
    """Worker to gateway: the answer to an `Embedding`."""

    id: int
    values: bytes  # float32: one vector, or without pooling one for each token


@dataclass(frozen=True, slots=True)
class Ranked:
    """Worker to gateway: the answer to a `Rerank`, with the document's relevance."""

    id: int
    score: float  # the head's first output
    outputs: tuple[float, ...] = ()  # all of them, from a worker whose `ModelInfo` has a `head`


@dataclass(frozen=True, slots=True)
class SlotSaved:
    """Worker to gateway: the answer to a `SlotSave`, with the size of what was written."""

    id: int
    n_tokens: int
    n_bytes: int


@dataclass(frozen=True, slots=True)
class SlotRestored:
    """Worker to gateway: the answer to a `SlotRestore`, with the conversation in the file."""

    id: int
    tokens: bytes
    scales: Scales
    salt: str
    n_bytes: int
    cached: bool  # false when the file's KV state did not fit this worker's layout


@dataclass(frozen=True, slots=True)
class SlotErased:
    """Worker to gateway: the answer to a `SlotErase` or a `CacheErase`."""

    id: int
    n_tokens: int
    conversation: CachedConversation | None = None  # that the slot held


@dataclass(frozen=True, slots=True)
class Tokenized:
    """Tokenizer to gateway: the answer to a `Tokenize`, with each prompt's packed tokens."""

    id: int
    prompts: tuple[bytes, ...]


@dataclass(frozen=True, slots=True)
class Detokenized:
    """Tokenizer to gateway: the answer to a `Detokenize`."""

    id: int
    texts: tuple[bytes, ...]  # one for each sequence, or for each token


@dataclass(frozen=True, slots=True)
class GrammarChecked:
    """Tokenizer to gateway: a `CheckGrammar` has found no fault."""

    id: int


@dataclass(frozen=True, slots=True)
class MediaInspected:
    """Tokenizer to gateway: the tokens and spans that stand for a media file in a prompt."""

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
    | MediaInspected
)
