"""A hashed n-gram index over recent replies, in a fixed amount of memory."""

from array import array
from collections.abc import Hashable, Iterator
from operator import mul
from secrets import randbits
from typing import NamedTuple

import numpy as np

from worker.drafting.ngram import NgramMatch, match_at

_CAPACITY = 2**18  # tokens, at 60 bytes each
_MIN_POSITIONS = 128  # a text takes at least this many, as even a short one keeps its scope alive
_NGRAM_SIZES = (2, 4, 12)
_MATCHES_PER_SIZE = 4
_MASK_64 = 2**64 - 1


class _Text(NamedTuple):
    scope: Hashable
    tokens: "array[int]"
    start: int  # its first position in the index


class SuffixIndex:
    """Finds the places in earlier texts of one scope that end as a given context does.

    Positions count all tokens ever added, and lie on a ring, so the oldest are overwritten. For
    each size of n-gram, a hash table gives the latest position after such an n-gram, and a chain
    leads from there to earlier texts. Hashes may collide, so scope and tokens are compared too.
    """

    def __init__(self, capacity: int = _CAPACITY) -> None:
        self._capacity = capacity
        self._end = 1  # the next free position; 0 ends a chain
        self._texts: list[_Text | None] = [None] * capacity  # by position
        self._latest = np.zeros((len(_NGRAM_SIZES), capacity), np.int64)  # by hash
        self._earlier = np.zeros((len(_NGRAM_SIZES), capacity), np.int64)  # by position
        self._factors = [randbits(64) | 1 for _ in range(max(_NGRAM_SIZES))]

    def add(self, scope: Hashable, tokens: "array[int]") -> None:
        """Index a text, for the searches of this scope alone."""
        capacity = self._capacity
        tokens = tokens[-capacity:]
        text = _Text(scope, tokens, self._end)
        first = self._end % capacity
        n_positions = max(len(tokens), _MIN_POSITIONS)
        n_before_wrap = min(n_positions, capacity - first)
        self._texts[first : first + n_before_wrap] = [text] * n_before_wrap
        self._texts[: n_positions - n_before_wrap] = [text] * (n_positions - n_before_wrap)
        self._end += n_positions

        ids = np.array(tokens, np.int64).view(np.uint64)
        hashes = np.full(len(ids), hash(scope) & _MASK_64, np.uint64)
        for n, factor in enumerate(self._factors[: len(ids)], 1):
            hashes[n:] += ids[:-n] * np.uint64(factor)  # each covers the n tokens before its own
            if n in _NGRAM_SIZES:
                table = _NGRAM_SIZES.index(n)
                buckets = (hashes[n:] >> np.uint64(32)) % capacity
                positions = np.arange(text.start + n, text.start + len(ids))
                self._earlier[table, positions % capacity] = self._latest[table, buckets]
                self._latest[table, buckets] = positions

    def find_matches(self, scope: Hashable, context: "array[int]") -> Iterator[NgramMatch]:
        """Yield the latest few matches for each size of n-gram."""
        capacity = self._capacity
        seed = hash(scope)
        backwards = context[: -1 - _NGRAM_SIZES[-1] : -1]
        for table, n in enumerate(_NGRAM_SIZES):
            digest = (seed + sum(map(mul, backwards[:n], self._factors))) & _MASK_64
            position = self._latest.item(table, (digest >> 32) % capacity)
            for _ in range(_MATCHES_PER_SIZE):
                if position < max(self._end - capacity, 1):
                    break
                text = self._texts[position % capacity]
                if text and text.scope == scope:
                    match = match_at(text.tokens, position - text.start, context)
                    if match.length >= n:
                        yield match
                position = self._earlier.item(table, position % capacity)

    def clear(self) -> None:
        """Drop all texts. Each is emptied in place, since running streams hold matches in it."""
        for text in filter(None, self._texts):
            del text.tokens[:]
        self._texts = [None] * self._capacity
        self._latest[:] = 0
        self._earlier[:] = 0
