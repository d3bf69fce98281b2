"""What one step asks of the engine, as plain data."""

from typing import NamedTuple

from protocol.tasks import Scales


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence."""

    sequence: int
    position: int
    tokens: list[int]
    n_outputs: int  # how many of the last tokens need their logits


class Plan(NamedTuple):
    chunks: list[Chunk]
    scales: Scales

    @property
    def n_tokens(self) -> int:
        return sum(len(chunk.tokens) for chunk in self.chunks)


class CacheFull(Exception):
    """The plan does not fit the KV cache, which is as it was before."""
