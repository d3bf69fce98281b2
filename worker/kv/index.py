"""Find the sequences that begin as a prompt does.

In sorted order they lie around the prompt, and share less with it the further away they are.
"""

from bisect import bisect_left
from collections.abc import Iterator
from heapq import merge
from itertools import islice
from operator import itemgetter

from protocol.tokens import common_prefix
from worker.scheduling.sequence import CacheKey, Sequence

_Entry = tuple[CacheKey, bytes, int]  # the number makes it unique
_NEAREST = 32  # a search for one that can go back far enough gives up after so many


class SequenceIndex:
    def __init__(self) -> None:
        self._sorted: list[_Entry] = []
        self._entries: dict[int, tuple[_Entry, Sequence]] = {}  # by that number

    def __iter__(self) -> Iterator[Sequence]:
        return (sequence for _, sequence in self._entries.values())

    def put(self, sequence: Sequence) -> None:
        """By its tokens as they are now, computed or not."""
        self.discard(sequence)
        entry = sequence.key, sequence.tokens[: sequence.cut_at].tobytes(), sequence.serial
        self._sorted.insert(bisect_left(self._sorted, entry), entry)
        self._entries[sequence.serial] = entry, sequence

    def discard(self, sequence: Sequence) -> None:
        if known := self._entries.pop(sequence.serial, None):
            del self._sorted[bisect_left(self._sorted, known[0])]

    def nearest(self, key: CacheKey, tokens: bytes) -> Iterator[tuple[int, Sequence]]:
        """Sequences, each with the number of tokens that it shares; the most first."""

        def outwards(places: range) -> Iterator[tuple[int, Sequence]]:
            for place in places:
                own_key, own, serial = self._sorted[place]
                if own_key != key or not (n := common_prefix(own, tokens)):
                    return
                yield n, self._entries[serial][1]

        at = bisect_left(self._sorted, (key, tokens))
        sides = outwards(range(at, len(self._sorted))), outwards(range(at - 1, -1, -1))
        return islice(merge(*sides, key=itemgetter(0), reverse=True), _NEAREST)
