"""A suffix index over recent replies, in a fixed amount of memory."""

from array import array
from collections.abc import Hashable, Iterator
from operator import mul
from secrets import randbits
from typing import NamedTuple

import numpy as np

from worker.drafting.leads import NgramMatch, lead_at

CAPACITY = 2**18  # tokens, at 60 bytes each
_LEAST_ROOM = 128  # for a text, which comes with its scope however short it is
_SUFFIXES = (2, 4, 12)  # tokens
_EACH = 4  # places for a suffix
_WORD = 2**64 - 1


class _Text(NamedTuple):
    scope: Hashable
    tokens: "array[int]"
    start: int  # its first position in the index


class SuffixIndex:
    """Positions count all tokens ever added, and lie on a ring, so the oldest are overwritten.

    For each length of suffix, a hash table gives the latest position after such a suffix, and a
    chain leads from there to earlier texts. The hashes only suggest: scope and tokens are compared.
    """

    def __init__(self, capacity: int = CAPACITY) -> None:
        self._capacity, self._end = capacity, 1  # 0 ends a chain
        self._texts: list[_Text | None] = [None] * capacity
        self._latest = np.zeros((len(_SUFFIXES), capacity), np.int64)
        self._earlier = np.zeros((len(_SUFFIXES), capacity), np.int64)
        self._factors = [randbits(64) | 1 for _ in range(max(_SUFFIXES))]

    def add(self, scope: Hashable, tokens: "array[int]") -> None:
        tokens, capacity = tokens[-self._capacity :], self._capacity
        text, first = _Text(scope, tokens, self._end), self._end % capacity
        room = max(len(tokens), _LEAST_ROOM)
        n_before_wrap = min(room, capacity - first)
        self._texts[first : first + n_before_wrap] = [text] * n_before_wrap
        self._texts[: room - n_before_wrap] = [text] * (room - n_before_wrap)
        self._end += room
        ids = np.array(tokens, np.int64).view(np.uint64)
        hashes = np.full(len(ids), hash(scope) & _WORD, np.uint64)  # of what precedes each token
        for n, factor in enumerate(self._factors[: len(ids)], 1):
            hashes[n:] += ids[:-n] * np.uint64(factor)
            if n in _SUFFIXES:
                table, buckets = _SUFFIXES.index(n), (hashes[n:] >> np.uint64(32)) % capacity
                positions = np.arange(text.start + n, text.start + len(ids))
                self._earlier[table, positions % capacity] = self._latest[table, buckets]
                self._latest[table, buckets] = positions

    def leads(self, scope: Hashable, context: "array[int]") -> Iterator[NgramMatch]:
        capacity, seed, backwards = self._capacity, hash(scope), context[: -1 - _SUFFIXES[-1] : -1]
        for table, n in enumerate(_SUFFIXES):
            digest = seed + sum(map(mul, backwards[:n], self._factors)) & _WORD
            position = self._latest.item(table, (digest >> 32) % capacity)
            for _ in range(_EACH):
                if position < max(self._end - capacity, 1):
                    break
                text = self._texts[position % capacity]
                if text and text.scope == scope:
                    lead = lead_at(text.tokens, position - text.start, context)
                    if lead.length >= n:
                        yield lead
                position = self._earlier.item(table, position % capacity)

    def clear(self) -> None:
        """In place, since running streams hold leads into the texts."""
        for text in filter(None, self._texts):
            del text.tokens[:]
        self._texts = [None] * self._capacity
        self._latest[:] = self._earlier[:] = 0
