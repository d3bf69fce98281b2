"""The description of a model that a worker sends in its `Hello`.

It is all that the gateway knows of a model, so the gateway needs no model file.
"""

from dataclasses import dataclass
from enum import IntEnum, StrEnum

from protocol.media import ProjectorInfo
from protocol.params import Params

NO_TOKEN = -1


class Purpose(StrEnum):
    """The kind of request that a model serves."""

    COMPLETION = "completion"
    EMBEDDING = "embedding"
    RERANK = "rerank"


class Pooling(IntEnum):
    """How the embeddings of an input's tokens are combined. The numbers are those of llama.h."""

    NONE = 0
    MEAN = 1
    CLS = 2
    LAST = 3
    RANK = 4


@dataclass(frozen=True, slots=True)
class SpecialToken:
    """A token whose text is matched before ordinary text is tokenized.

    A control token is left out of generated text unless the task asks to keep it. The others, which
    llama.cpp calls user-defined, always show.
    """

    id: int
    text: str
    control: bool
    ends_generation: bool


@dataclass(frozen=True, slots=True)
class FillInTokens:
    """The ids of a model's fill-in-the-middle tokens. One that it lacks is NO_TOKEN."""

    prefix: int
    suffix: int
    middle: int
    repository: int
    file_separator: int


@dataclass(frozen=True, slots=True)
class VocabularyInfo:
    """A vocabulary's size and special tokens, which the gateway needs to build prompts."""

    size: int
    type: int
    special: tuple[SpecialToken, ...]
    bos: int
    eos: int
    sep: int
    bos_text: str
    eos_text: str
    add_bos: bool
    add_eos: bool
    add_sep: bool
    fill_in: FillInTokens | None


@dataclass(frozen=True, slots=True)
class Adapter:
    """A LoRA adapter's file, and its default scale."""

    path: str
    scale: float
    fingerprint: str = ""  # of its file, once a worker has loaded it
    name: str = ""  # by which a request's `model` selects it; such an adapter's default scale is 0


@dataclass(frozen=True, slots=True)
class ScoringHead:
    """The last layer of a reranker or a classifier, which has one output for each label."""

    labels: tuple[str, ...]
    problem_type: str = ""  # as in a transformers config, if the model's file has kept it
    gives_probabilities: bool = False  # whether llama.cpp applies a softmax to the logits


@dataclass(frozen=True, slots=True)
class ModelInfo:
    """A loaded model's sizes, templates and abilities."""

    path: str
    fingerprint: str  # of the weights' header and of samples of them, without adapters
    purpose: Purpose
    pooling: Pooling
    n_slots: int
    n_ctx: int  # of one slot
    n_ctx_total: int  # of one worker; below n_slots * n_ctx when the slots share a cache
    n_ctx_train: int
    n_batch: int
    n_embd: int
    n_params: int
    n_bytes: int
    vocabulary: VocabularyInfo
    chat_template: str
    tool_template: str
    rerank_template: str
    second_segment_offset: int  # what a converted cross-encoder adds to a document's token ids
    adapters: tuple[Adapter, ...]
    defaults: Params  # with what the model's file recommends
    speculates: bool
    saves_slots: bool
    build: str  # names its llama.cpp's source; a saved KV state is of use only to the same
    file_type: str = ""  # such as Q8_0
    projector: ProjectorInfo | None = None
    learns_replies: bool = False  # whether it drafts from the replies to earlier requests
    digest: str = ""  # of every byte of its files, and of the flags that change its logits
    commit: str = ""  # of its llama.cpp
    head: ScoringHead | None = None  # of a model that reranks; the last release's hosts send none

    @property
    def modalities(self) -> tuple[str, ...]:
        """The kinds of input that the model reads besides text."""
        return self.projector.modalities if self.projector else ()
