"""How many cells of the cache are in use. llama.cpp does not say, and sequences share some."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(eq=False, slots=True)
class _Run:
    """Cells at consecutive positions, of which each holder has the first so many."""

    start: int
    ends: dict[int, int]  # by sequence

    @property
    def size(self) -> int:
        return max(self.ends.values(), default=self.start) - self.start


class Cells:
    """A sequence is some runs that it may share, and then cells of its own."""

    def __init__(self, capacity: int) -> None:
        self.capacity = self.free = capacity
        self.lengths: defaultdict[int, int] = defaultdict(int)  # by sequence
        self._runs: defaultdict[int, list[_Run]] = defaultdict(list)

    def grow(self, id: int, n: int) -> None:
        self.lengths[id] += n
        self.free -= n

    def share(self, source: int, target: int, n: int) -> None:
        """The empty target gets the source's first n cells."""
        if (start := self._own_from(source)) < n:
            self._runs[source].append(_Run(start, {source: n}))
        for run in self._runs[source]:
            if run.start < n:
                run.ends[target] = min(run.ends[source], n)
                self._runs[target].append(run)
        self.lengths[target] = n

    def truncate(self, id: int, n: int) -> None:
        self.free += max(self.lengths[id] - max(n, self._own_from(id)), 0)
        self.lengths[id] = min(self.lengths[id], n)
        runs = self._runs[id]
        while runs and (run := runs[-1]).ends[id] > n:
            before = run.size
            if n > run.start:
                run.ends[id] = n
            else:
                del run.ends[id], runs[-1]
            self.free += before - run.size

    def shared_until(self, id: int) -> int:
        """The position after the last cell that another sequence has too."""
        overlaps = (
            min(end, run.ends[id])
            for run in self._runs[id]
            for holder, end in run.ends.items()
            if holder != id
        )
        return max(overlaps, default=0)

    def held_by(self, prefixes: Mapping[int, int]) -> int:
        """The cells in use if only so many tokens of only these sequences were kept."""
        ends: defaultdict[_Run, int] = defaultdict(int)
        for id, n in prefixes.items():
            for run in self._runs[id]:
                ends[run] = max(ends[run], min(run.ends[id], n))
        own = sum(max(n - self._own_from(id), 0) for id, n in prefixes.items())
        return own + sum(max(end - run.start, 0) for run, end in ends.items())

    def _own_from(self, id: int) -> int:
        runs = self._runs[id]
        return runs[-1].ends[id] if runs else 0
