"""The tasks that the gateway sends to workers and tokenizers, inside a `TaskList`.

Each task ends in exactly one terminal result, unless its class says that it has none. A task's id
is never used again: one that is resumed elsewhere gets a new id. The gateway sends a task only to a
slot that it knows to be free.
"""

from dataclasses import dataclass
from enum import IntEnum

from protocol.drafts import PastReply
from protocol.media import Media
from protocol.params import Params

EVERY_TASK = 0  # as the id of a `Cancel`; real ids count from 1

Scales = tuple[float, ...]  # one for each loaded LoRA adapter


@dataclass(frozen=True, slots=True)
class Resume:
    """How far a completion had got when it was preempted or its worker died."""

    tokens: bytes = b""  # generated so far
    delivered: int = 0  # characters of their text that the gateway already has
    mu: float | None = None  # the state of Mirostat, or of adaptive-p


@dataclass(frozen=True, slots=True)
class ReasoningMarkers:
    """The text that marks a reply's reasoning. Stop strings do not act inside the reasoning."""

    opening: str  # at the start of the reply, after any whitespace
    closings: tuple[str, ...]  # the first of these to appear ends the reasoning
    is_open: bool  # whether the prompt ends inside the reasoning
    before_answer: str = ""  # a header before the answer, such as harmony's final channel
    stops: tuple[str, ...] = ()  # the task's stop strings that do act inside the reasoning


@dataclass(frozen=True, slots=True)
class ReasoningEnd:
    """A client's order to end a reply's reasoning, and the text that is forced to end it."""

    markers: ReasoningMarkers
    message: str  # the last words of the reasoning
    closing: str  # what follows them; special tokens are parsed only here
    position: int = 0  # how many tokens of the reply the gateway had when the order came


@dataclass(frozen=True, slots=True)
class TokenRules:
    """Limits on the tokens that a completion may sample and on where it ends, beyond `Params`."""

    stop_tokens: bytes = b""  # they end it as the model's own end tokens do
    allowed: bytes = b""  # unless it is empty, no other token is sampled
    banned_words: tuple[bytes, ...] = ()  # runs of tokens that the reply must not have
    min_tokens: int = 0  # before which no token or string ends it
    keeps_stop: bool = False  # whether the stop string or token stays in the text

    @property
    def bans(self) -> bool:
        """Whether the rules forbid any token."""
        return bool(self.allowed or self.banned_words or self.min_tokens)


@dataclass(frozen=True, slots=True, kw_only=True)
class Completion:
    """Gateway to worker: generate text after a prompt, which may come from a chat or an infill."""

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
    thought: ReasoningMarkers | None = None  # how the reply's reasoning is marked
    media: tuple[Media, ...] = ()
    owner: str = ""  # the name of the caller's API key
    prediction: bytes = b""  # tokens that the client expects the reply to resemble, to draft from
    rules: TokenRules | None = None
    reasoning_end: ReasoningEnd | None = None  # an order that came before this task started
    is_batch: bool = False  # a line of a batch, which must not be in live requests' way


@dataclass(frozen=True, slots=True, kw_only=True)
class Embedding:
    """Gateway to worker: compute the embedding of one input."""

    id: int = 0
    slot: int = 0
    index: int = 0
    tokens: bytes
    scales: Scales = ()
    media: tuple[Media, ...] = ()
    salt: str = ""  # for its encoded media


@dataclass(frozen=True, slots=True, kw_only=True)
class Rerank:
    """Gateway to worker: score one document against a query, or classify one text."""

    id: int = 0
    slot: int = 0
    index: int = 0
    tokens: bytes  # the query and one document, joined, or the text
    scales: Scales = ()
    media: tuple[Media, ...] = ()
    salt: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class SlotSave:
    """Gateway to worker: write a slot's tokens and KV state to a file in --slot-save-path."""

    id: int = 0
    slot: int = 0
    filename: str


@dataclass(frozen=True, slots=True, kw_only=True)
class SlotRestore:
    """Gateway to worker: load a file that a `SlotSave` wrote into a slot."""

    id: int = 0
    slot: int = 0
    filename: str
    salt_prefix: str = ""  # goes before the file's salt, if that names no owner


@dataclass(frozen=True, slots=True)
class CachedConversation:
    """What identifies a conversation in the caches: its tokens, LoRA scales and salt."""

    tokens: bytes
    scales: Scales
    salt: str


@dataclass(frozen=True, slots=True, kw_only=True)
class SlotErase:
    """Gateway to worker: empty a slot.

    The result names the slot's conversation, so that a `CacheErase` can remove it from every
    worker.
    """

    id: int = 0
    slot: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheErase:
    """Gateway to worker: erase from every tier what no task is using. It ends in `SlotErased`."""

    id: int = 0
    slot: int = 0
    only: tuple[CachedConversation, ...] = ()  # unless it is empty, all others are kept


@dataclass(frozen=True, slots=True)
class Cancel:
    """Gateway to worker or tokenizer: end the task with this id now.

    It is always answered with `Cancelled`, even if the task has already ended.
    """

    id: int

    def ends(self, task: int) -> bool:
        """Return whether this cancels the task with the given id."""
        return self.id in (task, EVERY_TASK)


@dataclass(frozen=True, slots=True)
class EndReasoning:
    """Gateway to worker: end the reasoning of the completion with this id. It has no result."""

    id: int
    order: ReasoningEnd


@dataclass(frozen=True, slots=True)
class LearnReplies:
    """Gateway to worker: add the pool's finished replies to the draft index. It has no result."""

    replies: tuple[PastReply, ...]
    id: int = 0


@dataclass(frozen=True, slots=True)
class ForgetReplies:
    """Gateway to worker: drop all past replies from the draft index. It has no result."""

    id: int = 0


class SpecialTokenMode(IntEnum):
    """Whether a special token's text is tokenized as that token or as ordinary text."""

    PARSED = 0
    CONTROL_AS_TEXT = 1  # llama.cpp's parse_special=false: user-defined tokens still match
    ALL_AS_TEXT = 2


Piece = str | bytes  # text, or packed token ids


@dataclass(frozen=True, slots=True, kw_only=True)
class Tokenize:
    """Gateway to tokenizer: turn prompts, each made of texts and token ids, into tokens."""

    id: int = 0
    prompts: tuple[tuple[Piece, ...], ...]
    add_special: bool = False  # to a prompt that begins with text
    special_tokens: SpecialTokenMode = SpecialTokenMode.PARSED


@dataclass(frozen=True, slots=True, kw_only=True)
class Detokenize:
    """Gateway to tokenizer: turn sequences of tokens into text."""

    id: int = 0
    sequences: tuple[bytes, ...]
    as_pieces: bool = False  # return each token's text separately


@dataclass(frozen=True, slots=True, kw_only=True)
class CheckGrammar:
    """Gateway to tokenizer: check that a grammar or guide compiles, or a value fits a schema."""

    id: int = 0
    grammar: str = ""
    guide: str = ""
    schema: str = ""  # a JSON schema, as text
    value: str = ""  # JSON text


@dataclass(frozen=True, slots=True, kw_only=True)
class InspectMedia:
    """Gateway to tokenizer: decode an image or audio file, and count the cells of its spans.

    The model must have a projector.
    """

    id: int = 0
    data: bytes


SlotTask = Completion | Embedding | Rerank | SlotSave | SlotRestore | SlotErase | CacheErase
VocabularyTask = Tokenize | Detokenize | CheckGrammar | InspectMedia
Task = SlotTask | VocabularyTask | Cancel | EndReasoning | LearnReplies | ForgetReplies

SHORT_WORK = 2**14  # a tokenizer does up to so much work in its loop, and more in a fork


def estimate_work(task: Tokenize | Detokenize) -> int:
    """Estimate a task's cost, as the number of characters that take as long to tokenize."""
    if isinstance(task, Detokenize):
        return sum(len(tokens) // 4 + 16 for tokens in task.sequences)
    return sum(len(piece) + 16 for prompt in task.prompts for piece in prompt)
