"""The KV cache of an M-RoPE model, where an image takes many cells but few positions.

All other code counts cells, and llama.cpp counts positions. This translates, and a saved state
carries its own translation. The cells of one image share a position, so they come and go together.
"""

import struct
from collections import defaultdict
from typing import NamedTuple

from worker.buffers import take_buffer
from worker.engine.cache import KvCache
from worker.engine.interface import SavedState
from worker.engine.plan import Chunk, Plan

# A saved state with media ends in a trailer: its spans, their number, and the magic bytes.
_MAGIC = b"M-RoPE 1"
_SPAN = struct.Struct("<4i")
_FOOTER = struct.Struct("<I8s")


class _Span(NamedTuple):
    """The cells of one image, and the positions that they take."""

    start: int
    end: int  # short of the image's real end, while the image is being decoded
    position: int
    next_position: int  # of the text after it


class MropeCache:
    """A `Memory` that counts in cells, around a cache that counts in positions."""

    def __init__(self, cache: KvCache) -> None:
        self._cache = cache
        self._spans: defaultdict[int, list[_Span]] = defaultdict(list)  # by sequence, in order

    def position_of(self, sequence: int, cell: int) -> int:
        for span in reversed(self._spans[sequence]):
            if cell >= span.start:
                return span.position if cell < span.end else span.next_position + cell - span.end
        return cell

    def translate_chunks(self, chunks: list[Chunk]) -> list[Chunk]:
        """Return these chunks of text with llama.cpp's positions."""
        return [c._replace(position=self.position_of(c.sequence, c.position)) for c in chunks]

    def record_media(self, plan: Plan) -> None:
        """Note where a plan's media lie. Call this before they are decoded."""
        ends = {chunk.sequence: chunk.position + len(chunk.tokens) for chunk in plan.chunks}
        for media in plan.media:
            id = media.sequence
            end = min(media.end, ends[id])
            position = self.position_of(id, media.offset)
            next_position = position + media.encoded.n_positions
            self._drop_spans_from(id, media.offset)
            self._spans[id].append(_Span(media.offset, end, position, next_position))

    def length(self, sequence: int) -> int:
        n_positions = self._cache.length(sequence)
        if not (spans := self._spans[sequence]):
            return n_positions
        return spans[-1].end + max(n_positions - spans[-1].next_position, 0)

    def clear(self, sequence: int) -> None:
        self._cache.clear(sequence)
        self._drop_spans_from(sequence, 0)

    def truncate(self, sequence: int, n: int) -> bool:
        if any(span.start < n < span.end for span in self._spans[sequence]):
            return False
        if done := self._cache.truncate(sequence, self.position_of(sequence, n)):
            self._drop_spans_from(sequence, n)
        return done

    def roll_back(self, sequence: int, n: int) -> bool:
        # A draft is text, so every span stays.
        return self._cache.roll_back(sequence, self.position_of(sequence, n))

    def rewind(self, sequence: int, n: int, partial_state: SavedState) -> bool:
        done = self._cache.rewind(sequence, self.position_of(sequence, n), partial_state)
        self._drop_spans_from(sequence, n if done else 0)
        return done

    def share(self, source: int, target: int, start: int = -1, end: int = -1) -> None:
        """Share an image with the range that has its last cell. Earlier ranges only count it."""
        self._cache.share(
            source, target, self.position_of(source, start), self.position_of(source, end)
        )
        self._spans[target] = [
            span._replace(end=end, next_position=span.position) if 0 <= end < span.end else span
            for span in self._spans[source]
            if end < 0 or span.start < end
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
        state = take_buffer(self.size(sequence, partial=partial))
        n = len(state) - len(trailer)
        self._cache.save_into(sequence, state[:n], partial=partial)
        state[n:] = trailer
        return state

    def load(self, sequence: int, state: SavedState, *, partial: bool = False) -> bool:
        spans = self._spans[sequence] if partial else []
        if not partial and state[-len(_MAGIC) :] == _MAGIC:
            n_spans, _ = _FOOTER.unpack(state[-_FOOTER.size :])
            n_bytes = n_spans * _SPAN.size + _FOOTER.size
            spans = [_Span(*span) for span in _SPAN.iter_unpack(state[-n_bytes : -_FOOTER.size])]
            state = state[:-n_bytes]
        done = self._cache.load(sequence, state, partial=partial)
        self._spans[sequence] = spans if done else []
        return done

    def _drop_spans_from(self, sequence: int, cell: int) -> None:
        self._spans[sequence] = [span for span in self._spans[sequence] if span.start < cell]

    def _trailer(self, sequence: int) -> bytes:
        if not (spans := self._spans[sequence]):
            return b""
        return b"".join(_SPAN.pack(*span) for span in spans) + _FOOTER.pack(len(spans), _MAGIC)
