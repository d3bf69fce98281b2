"""The facts that a GGUF file's header gives about its model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Header:
    """A figure that the file lacks, as a LoRA adapter lacks most, is 0."""

    architecture: str
    n_ctx_train: int
    n_layer: int
    n_embd: int
    n_vocab: int
    causal: bool
    weights_bytes: int
    fingerprint: str
    matrices: tuple[tuple[str, int], ...] = ()  # The layers' tensors, each with its bias and scale.
    classifies: bool = False  # Whether it has a head that gives a score.
    pooling: int = 0
    vocabulary: str = ""  # A digest.
    long_rope: bool = False  # Whether its rotations depend on the size of a sequence's cache.
    has_head: bool = False  # Whether it has the tensors of an MTP head.
    runs_alone: bool = True  # Unlike a file that has only such a head.
    recurrent: bool = False  # In some layers or all.
    window: int = 0  # Of its sliding-window layers.
    lacks_pooler: bool = False  # Whether its head is only the last layer of the two that it needs.
