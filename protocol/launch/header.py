"""The facts that a GGUF file's header gives about its model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Header:
    """The metadata that placement and loading need from a GGUF file.

    A figure that the file lacks is 0. A LoRA adapter lacks most of them.
    """

    architecture: str
    n_ctx_train: int
    n_layer: int
    n_embd: int
    n_vocab: int
    causal: bool
    weights_bytes: int
    fingerprint: str
    matrices: tuple[tuple[str, int], ...] = ()  # layer tensors, and bytes with bias and scale
    classifies: bool = False  # whether it has a head that gives a score
    pooling: int = 0
    vocabulary: str = ""  # a digest of the vocabulary
    long_rope: bool = False  # whether its RoPE factors depend on the size of a sequence's cache
    has_head: bool = False  # whether it has the tensors of an MTP head
    runs_alone: bool = True  # false for a file that has only an MTP head
    recurrent: bool = False  # whether any layer is recurrent
    window: int = 0  # the tokens that its sliding-window layers see
    lacks_pooler: bool = False  # whether its scoring head lacks the first of its two layers
