"""What the gateway asks of a worker. Each task ends in exactly one terminal result.

A task's id is never used again: one that is resumed elsewhere gets a new id. The gateway sends a
task only to a slot that it knows to be free.
"""

from dataclasses import dataclass
from enum import IntEnum

from protocol.drafts import PastReply
from protocol.media import Media
from protocol.params import Params

EVERY_TASK = 0  # ids count from 1

Scales = tuple[float, ...]  # one for each loaded LoRA adapter


@dataclass(frozen=True, slots=True)
class Resume:
    """Where a completion stood when it lost its slot."""

    tokens: bytes = b""  # generated so far
    delivered: int = 0  # characters of their text that the gateway already has
    mu: float | None = None  # the state of Mirostat, or of adaptive-p


@dataclass(frozen=True, slots=True)
class ReasoningMarkers:
    """How a reply's thought is marked in its text. Stop strings do not act inside it."""

    opening: str  # at the start of the reply, after any whitespace
    closings: tuple[str, ...]  # the first of these to come ends it
    is_open: bool  # whether the prompt ends inside it
    before_answer: str = ""  # a header that the answer has, as harmony's final channel
    stops: tuple[str, ...] = ()  # those of the task that act even so


@dataclass(frozen=True, slots=True)
class TokenRules:
    """What a completion may pick, and where it ends, beyond its `Params`."""

    stop_tokens: bytes = b""  # they end it as the model's own end tokens do
    allowed: bytes = b""  # if there are some, no other token is picked
    banned_words: tuple[bytes, ...] = ()  # runs of tokens that the reply must not have
    min_tokens: int = 0  # before which no token or string ends it
    keeps_stop: bool = False  # whether the stop string or token stays in the text

    @property
    def bans(self) -> bool:
        return bool(self.allowed or self.banned_words or self.min_tokens)


@dataclass(frozen=True, slots=True, kw_only=True)
class Completion:
    """Continue a prompt. A chat or an infill is a completion by the time it is tokens."""

    id: int = 0
    slot: int = 0
    index: int = 0  # within its request
    choice: int = 0  # among those of its prompt; with the seed, it decides the random numbers
    tokens: bytes
    params: Params
    guide: str = ""  # see guides.py
    keep_tokens: bytes = b""  # control tokens that stay in the text
    scales: Scales = ()
    salt: str = ""  # caches are shared only between tasks with the same salt
    score_output: bool = False
    score_prompt: bool = False
    resume: Resume = Resume()
    thought: ReasoningMarkers | None = None  # only for a worker with the feature
    media: tuple[Media, ...] = ()
    owner: str = ""  # the name of its key
    prediction: bytes = b""  # tokens that the reply is expected to be like
    rules: TokenRules | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Embedding:
    id: int = 0
    slot: int = 0
    index: int = 0
    tokens: bytes
    scales: Scales = ()
    media: tuple[Media, ...] = ()
    salt: str = ""  # for its encoded media


@dataclass(frozen=True, slots=True, kw_only=True)
class Rerank:
    id: int = 0
    slot: int = 0
    index: int = 0
    tokens: bytes  # the query and one document, joined
    scales: Scales = ()
    media: tuple[Media, ...] = ()
    salt: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class SlotSave:
    id: int = 0
    slot: int = 0
    filename: str


@dataclass(frozen=True, slots=True, kw_only=True)
class SlotRestore:
    id: int = 0
    slot: int = 0
    filename: str
    salt_prefix: str = ""  # for a file whose salt names no owner


@dataclass(frozen=True, slots=True)
class CachedConversation:
    tokens: bytes
    scales: Scales
    salt: str


@dataclass(frozen=True, slots=True, kw_only=True)
class SlotErase:
    """Empty a slot. Its result names the conversation, for a `CacheErase` on every worker."""

    id: int = 0
    slot: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheErase:
    """Forget all that no task is using, in every tier. It ends in a `SlotErased`."""

    id: int = 0
    slot: int = 0
    only: tuple[CachedConversation, ...] = ()  # if there are some, all others are kept


@dataclass(frozen=True, slots=True)
class Cancel:
    """End the task with this id now. It is always answered, even for a task that is not there."""

    id: int

    def ends(self, task: int) -> bool:
        return self.id in (task, EVERY_TASK)


@dataclass(frozen=True, slots=True)
class Learn:
    """Replies that have ended in the pool, to draft from. It has no result."""

    replies: tuple[PastReply, ...]
    id: int = 0


@dataclass(frozen=True, slots=True)
class Forget:
    """Keep nothing of ended tasks for drafts. It has no result."""

    id: int = 0


class SpecialTokenMode(IntEnum):
    """What becomes of text that spells a special token."""

    PARSED = 0
    CONTROL_AS_TEXT = 1  # llama.cpp's parse_special=false: user-defined tokens still match
    ALL_AS_TEXT = 2


Piece = str | bytes  # text, or packed token ids


@dataclass(frozen=True, slots=True, kw_only=True)
class Tokenize:
    id: int = 0
    prompts: tuple[tuple[Piece, ...], ...]
    add_special: bool = False  # to a prompt that begins with text
    spelling: SpecialTokenMode = SpecialTokenMode.PARSED


@dataclass(frozen=True, slots=True, kw_only=True)
class Detokenize:
    id: int = 0
    sequences: tuple[bytes, ...]
    as_pieces: bool = False  # spell each token on its own


@dataclass(frozen=True, slots=True, kw_only=True)
class CheckGrammar:
    """Check that a grammar or a guide compiles, or that a value matches a JSON schema."""

    id: int = 0
    grammar: str = ""
    guide: str = ""
    schema: str = ""  # JSON text, as the next is
    value: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class Inspect:
    """Read an image or a sound, and say what stands for it in a prompt. It needs a projector."""

    id: int = 0
    data: bytes


SlotTask = Completion | Embedding | Rerank | SlotSave | SlotRestore | SlotErase | CacheErase
VocabularyTask = Tokenize | Detokenize | CheckGrammar | Inspect
Task = SlotTask | VocabularyTask | Cancel | Learn | Forget

SHORT_WORK = 2**14  # a tokenizer answers so much at once, and does more beside its loop


def work_in(task: Tokenize | Detokenize) -> int:
    """In characters to tokenize, or in what takes about as long."""
    if isinstance(task, Detokenize):
        return sum(len(tokens) // 4 + 16 for tokens in task.sequences)
    return sum(len(piece) + 16 for prompt in task.prompts for piece in prompt)
