"""What one step asks of the engine, as plain data."""

from typing import NamedTuple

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


class Plan(NamedTuple):
    chunks: list[Chunk]
    scales: Scales

    @property
    def n_tokens(self) -> int:
        return sum([len(chunk.tokens) + chunk.n_padding for chunk in self.chunks])
