"""What a batch would cost, by the widths of its chunks and the lengths of their contexts."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from protocol.costs import Costs
from worker.engine.interface import Capabilities
from worker.engine.plan import Chunk

_RAGGED = -1
# A GPU deals its thread blocks out equally among a batch's sequences, whatever their lengths. The
# longest one gets about so many times its equal share of the memory's speed.
_LONGEST_SHARE = 4


class BatchShape(NamedTuple):
    width: int = 0  # of every chunk, if they are all alike
    n_tokens: int = 0
    n_cells: int = 0  # of all its sequences
    n_own_checks: int = 0  # if each token looks only at its own sequence's cells
    n_chunks: int = 0
    longest: int = 0  # of the contexts

    def plus(self, width: int, n_cached: int, n_chunks: int = 1, longest: int = 0) -> "BatchShape":
        """Add chunks of one width. `n_cached` is the sum of their contexts."""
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
        """In a unified cache, unequal widths make every token look at all the batch's cells."""
        ragged = self.width == _RAGGED
        if ragged and not capabilities.mixes_widths:
            return math.inf
        all_cells = capabilities.unified and (ragged or not capabilities.reads_own_cells)
        n_checks = self.n_tokens * self.n_cells if all_cells else self.n_own_checks
        if (self.n_tokens if all_cells else self.width) < capabilities.tile:
            n_checks = max(n_checks, int(self.n_own_checks * capabilities.untiled))
        n_read = self.n_cells
        if costs.cell_read and not all_cells:
            n_read = max(n_read, self.longest * self.n_chunks // _LONGEST_SHARE)
            n_checks = self.width * n_read
        n, group = self.n_tokens, capabilities.row_group
        return costs.step(n + -n % group if n > group else n, n_checks, n_read)
