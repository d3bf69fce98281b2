"""Find the sequences on the device that begin as a prompt does."""

from bisect import bisect_left
from collections.abc import Iterator
from heapq import merge
from itertools import islice
from operator import itemgetter

from protocol.tokens import common_prefix
from worker.scheduling.sequence import CacheKey, Sequence

_SortKey = tuple[CacheKey, bytes, int]  # a sequence's key, tokens and unique serial number
_MAX_CANDIDATES = 32  # the search for a cache that can go back far enough stops after so many


class SequenceIndex:
    """Sequences, sorted by their tokens.

    Those that begin as a prompt does lie around it, and share less the further away they are.
    """

    def __init__(self) -> None:
        self._sorted: list[_SortKey] = []
        self._by_serial: dict[int, tuple[_SortKey, Sequence]] = {}

    def __iter__(self) -> Iterator[Sequence]:
        return (sequence for _, sequence in self._by_serial.values())

    def put(self, sequence: Sequence) -> None:
        """Index a sequence by its current tokens, computed or not."""
        self.discard(sequence)
        sort_key = sequence.key, sequence.tokens[: sequence.cut_at].tobytes(), sequence.serial
        self._sorted.insert(bisect_left(self._sorted, sort_key), sort_key)
        self._by_serial[sequence.serial] = sort_key, sequence

    def discard(self, sequence: Sequence) -> None:
        if known := self._by_serial.pop(sequence.serial, None):
            del self._sorted[bisect_left(self._sorted, known[0])]

    def nearest(self, key: CacheKey, tokens: bytes) -> Iterator[tuple[int, Sequence]]:
        """Yield (length of the common prefix, sequence), the longest first."""

        def walk(positions: range) -> Iterator[tuple[int, Sequence]]:
            for position in positions:
                other_key, other_tokens, serial = self._sorted[position]
                n_shared = common_prefix(other_tokens, tokens) if other_key == key else 0
                if not n_shared:
                    return
                yield n_shared, self._by_serial[serial][1]

        middle = bisect_left(self._sorted, (key, tokens))
        after = walk(range(middle, len(self._sorted)))
        before = walk(range(middle - 1, -1, -1))
        return islice(merge(after, before, key=itemgetter(0), reverse=True), _MAX_CANDIDATES)
