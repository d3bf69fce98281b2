"""The KV cache of an M-RoPE model, where an image takes many cells but few positions.

All other code counts cells, and llama.cpp counts positions. This translates, and a saved state
carries its own translation. The cells of one image share a position, so they come and go together.
"""

import struct
from collections import defaultdict
from typing import NamedTuple

from worker.buffers import recycled
from worker.engine.cache import KvCache
from worker.engine.interface import SavedState
from worker.engine.plan import Chunk, Plan

_MARK = b"M-RoPE 1"
_FOOT = struct.Struct("<I8s")  # ends a state that has folds: how many stand before it, and the mark
_FOLD = struct.Struct("<4i")


class Fold(NamedTuple):
    start: int  # cells
    end: int  # short of the image's own end, while that is being decoded
    position: int
    next_position: int


class FoldedCache:
    """A `Memory`."""

    def __init__(self, cache: KvCache) -> None:
        self._cache = cache
        self._folds: defaultdict[int, list[Fold]] = defaultdict(list)  # by sequence, in order

    def position_of(self, sequence: int, cell: int) -> int:
        for fold in reversed(self._folds[sequence]):
            if cell >= fold.start:
                return fold.position if cell < fold.end else fold.next_position + cell - fold.end
        return cell

    def placed(self, chunks: list[Chunk]) -> list[Chunk]:
        """Of text alone."""
        return [c._replace(position=self.position_of(c.sequence, c.position)) for c in chunks]

    def book(self, plan: Plan) -> None:
        """Before its media are decoded."""
        ends = {chunk.sequence: chunk.position + len(chunk.tokens) for chunk in plan.chunks}
        for span in plan.media:
            id, start = span.sequence, self.position_of(span.sequence, span.offset)
            end, following = min(span.end, ends[id]), start + span.encoded.n_positions
            self._keep(id, span.offset)
            self._folds[id].append(Fold(span.offset, end, start, following))

    def length(self, sequence: int) -> int:
        n_positions = self._cache.length(sequence)
        if not (folds := self._folds[sequence]):
            return n_positions
        return folds[-1].end + max(n_positions - folds[-1].next_position, 0)

    def clear(self, sequence: int) -> None:
        self._cache.clear(sequence)
        self._keep(sequence, 0)

    def truncate(self, sequence: int, n: int) -> bool:
        if any(fold.start < n < fold.end for fold in self._folds[sequence]):
            return False
        if done := self._cache.truncate(sequence, self.position_of(sequence, n)):
            self._keep(sequence, n)
        return done

    def take_back(self, sequence: int, n: int) -> bool:
        """A guess is text, so every fold stays."""
        return self._cache.take_back(sequence, self.position_of(sequence, n))

    def rewind(self, sequence: int, n: int, partial_state: SavedState) -> bool:
        done = self._cache.rewind(sequence, self.position_of(sequence, n), partial_state)
        self._keep(sequence, n if done else 0)
        return done

    def share(self, source: int, target: int, start: int = -1, end: int = -1) -> None:
        """An image goes with the part that has its last cell. The parts before only count it."""
        self._cache.share(source, target, *(self.position_of(source, n) for n in (start, end)))
        self._folds[target] = [
            fold._replace(end=end, next_position=fold.position) if 0 <= end < fold.end else fold
            for fold in self._folds[source]
            if end < 0 or fold.start < end
        ]

    def snapshot(self, source: int, target: int) -> None:
        self._cache.snapshot(source, target)

    def drop_partial(self, sequence: int) -> bool:
        return self._cache.drop_partial(sequence)

    def cut(self, sequence: int, start: int, n: int) -> bool:
        return False  # llama.cpp cannot shift M-RoPE's positions

    def wait(self) -> None:
        self._cache.wait()

    def size(self, sequence: int, *, partial: bool = False) -> int:
        extra = 0 if partial else len(self._trailer(sequence))
        return self._cache.size(sequence, partial=partial) + extra

    def save(self, sequence: int, *, partial: bool = False) -> SavedState:
        trailer = b"" if partial else self._trailer(sequence)
        state = recycled(self.size(sequence, partial=partial))
        n = len(state) - len(trailer)
        self._cache.write(sequence, state[:n], partial=partial)
        state[n:] = trailer
        return state

    def load(self, sequence: int, state: SavedState, *, partial: bool = False) -> bool:
        folds = self._folds[sequence] if partial else []
        if not partial and state[-len(_MARK) :] == _MARK:
            n_bytes = _FOLD.size * _FOOT.unpack(state[-_FOOT.size :])[0] + _FOOT.size
            state, trailer = state[:-n_bytes], state[-n_bytes : -_FOOT.size]
            folds = [Fold(*values) for values in _FOLD.iter_unpack(trailer)]
        done = self._cache.load(sequence, state, partial=partial)
        self._folds[sequence] = folds if done else []
        return done

    def _keep(self, sequence: int, n: int) -> None:
        self._folds[sequence] = [fold for fold in self._folds[sequence] if fold.start < n]

    def _trailer(self, sequence: int) -> bytes:
        if not (folds := self._folds[sequence]):
            return b""
        return b"".join(_FOLD.pack(*fold) for fold in folds) + _FOOT.pack(len(folds), _MARK)
