"""Estimate a batch's time from the widths of its chunks and the lengths of their contexts.

A chunk's *width* is its number of tokens. A *check* is one token's attention to one cell.
In a unified cache, chunks of unequal width check each token against all their cells, which can
take six times as long as two batches. So they share a batch only while their contexts are short.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from protocol.costs import Costs
from worker.engine.interface import Capabilities
from worker.engine.plan import Chunk

_RAGGED = -1  # the width of a batch whose chunks differ in width
# A GPU deals its thread blocks out equally among a batch's sequences, whatever their lengths. The
# longest one gets about this many times its equal share of the memory's speed.
_LONGEST_SHARE = 4


class BatchShape(NamedTuple):
    """The totals of a batch that its time depends on."""

    width: int = 0  # of every chunk, or `_RAGGED`
    n_tokens: int = 0
    n_cells: int = 0  # of all its sequences
    n_own_checks: int = 0  # if each token attends only to its own sequence's cells
    n_chunks: int = 0
    longest: int = 0  # the length of the longest context

    def plus(self, width: int, n_cached: int, n_chunks: int = 1, longest: int = 0) -> "BatchShape":
        """Return the shape with more chunks of one width. `n_cached` sums their contexts."""
        if not n_chunks:
            return self
        n_cells = n_cached + n_chunks * width
        return BatchShape(
            width if self.width in (0, width) else _RAGGED,
            self.n_tokens + n_chunks * width,
            self.n_cells + n_cells,
            self.n_own_checks + width * n_cells,
            self.n_chunks + n_chunks,
            max(self.longest, longest, n_cached // n_chunks),
        )

    def with_chunks(self, chunks: Iterable[Chunk]) -> "BatchShape":
        shape = self
        for chunk in chunks:
            shape = shape.plus(chunk.width, chunk.position)
        return shape

    def seconds(self, costs: Costs, capabilities: Capabilities) -> float:
        """Return the batch's time by the cost model, or infinity if one pass cannot take it."""
        ragged = self.width == _RAGGED
        if ragged and not capabilities.mixes_widths:
            return math.inf
        # In a unified cache, unequal widths make every token attend to all the batch's cells.
        all_cells = capabilities.unified and (ragged or not capabilities.reads_own_cells)
        n_checks = self.n_tokens * self.n_cells if all_cells else self.n_own_checks
        n_queries = self.n_tokens if all_cells else self.width
        if n_queries < capabilities.tile:
            n_checks = max(n_checks, int(self.n_own_checks * capabilities.untiled_slowdown))
        n_read = self.n_cells
        if costs.cell_read and not all_cells:
            n_read = max(n_read, self.longest * self.n_chunks // _LONGEST_SHARE)
            n_checks = self.width * n_read
        n_rows = self.n_tokens
        if n_rows > capabilities.row_group:
            n_rows += -n_rows % capabilities.row_group  # round up to whole groups
        return costs.step(n_rows, n_checks, n_read)


def batch_seconds(chunks: Iterable[Chunk], costs: Costs, capabilities: Capabilities) -> float:
    """Return the time of one batch of these chunks, by the cost model."""
    return BatchShape().with_chunks(chunks).seconds(costs, capabilities)
