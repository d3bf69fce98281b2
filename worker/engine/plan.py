"""What one step asks of the engine, as plain data."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from protocol.tasks import Scales


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence."""

    sequence: int
    position: int
    tokens: list[int]
    n_outputs: int  # how many of the last tokens need their logits
    n_padding: int = 0  # tokens after them, which only give the chunk the width of the others

    @property
    def width(self) -> int:
        return len(self.tokens) + self.n_padding


class SpanEmbeddings(NamedTuple):
    """The embeddings that a projector made of one span of an image or of audio."""

    rows: NDArray[np.float32]  # one for each cell
    positions: NDArray[np.int32]  # M-RoPE's four for each cell, if the span stood at the start
    moving: NDArray[np.int32]  # 1 where such a position grows with the span's own, and else 0
    n_positions: int  # how far the span moves the text after it
    causal: bool  # if not, the span is decoded whole, in a step of its own


class EncodedSpan(NamedTuple):
    """An encoded span, with the sequence and the cell at which it starts."""

    sequence: int
    offset: int
    encoded: SpanEmbeddings

    @property
    def end(self) -> int:
        return self.offset + len(self.encoded.rows)


class Plan(NamedTuple):
    """The tokens that one step decodes, with the scales of the LoRA adapters."""

    chunks: list[Chunk]
    scales: Scales
    media: tuple[EncodedSpan, ...] = ()  # for the negative ids in its chunks

    @property
    def n_tokens(self) -> int:
        return sum([len(chunk.tokens) + chunk.n_padding for chunk in self.chunks])
