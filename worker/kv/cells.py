"""Count the cells of the cache that are in use. llama.cpp does not, and sequences share some."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(eq=False, slots=True)
class _Run:
    """Shared cells at consecutive positions. Each sequence holds them from `start` to its end."""

    start: int
    ends: dict[int, int]  # by sequence id

    @property
    def size(self) -> int:
        return max(self.ends.values(), default=self.start) - self.start


class Cells:
    """The cells that each sequence id holds: first runs that it may share, then private cells."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.free = capacity
        self.lengths: defaultdict[int, int] = defaultdict(int)  # by sequence id
        self._runs: defaultdict[int, list[_Run]] = defaultdict(list)

    def grow(self, id: int, n: int) -> None:
        self.lengths[id] += n
        self.free -= n

    def share(self, source: int, target: int, n: int) -> None:
        """Give the source's first n cells to the target, which must be empty."""
        start = self._private_start(source)
        if start < n:
            self._runs[source].append(_Run(start, {source: n}))
        for run in self._runs[source]:
            if run.start < n:
                run.ends[target] = min(run.ends[source], n)
                self._runs[target].append(run)
        self.lengths[target] = n

    def truncate(self, id: int, n: int) -> None:
        """Keep a sequence's first n cells, and free those that no other sequence holds."""
        self.free += max(self.lengths[id] - max(n, self._private_start(id)), 0)
        self.lengths[id] = min(self.lengths[id], n)
        runs = self._runs[id]
        while runs and runs[-1].ends[id] > n:
            run = runs[-1]
            size_before = run.size
            if n > run.start:
                run.ends[id] = n
            else:
                del run.ends[id]
                runs.pop()
            self.free += size_before - run.size

    def shared_until(self, id: int) -> int:
        """Return the position after the last cell that another sequence holds too."""
        overlaps = (
            min(end, run.ends[id])
            for run in self._runs[id]
            for holder, end in run.ends.items()
            if holder != id
        )
        return max(overlaps, default=0)

    def held_by(self, prefixes: Mapping[int, int]) -> int:
        """Count the cells that these prefixes take together. Each is a length, by sequence id."""
        ends: defaultdict[_Run, int] = defaultdict(int)
        for id, n in prefixes.items():
            for run in self._runs[id]:
                ends[run] = max(ends[run], min(run.ends[id], n))
        n_private = sum(max(n - self._private_start(id), 0) for id, n in prefixes.items())
        return n_private + sum(max(end - run.start, 0) for run, end in ends.items())

    def _private_start(self, id: int) -> int:
        runs = self._runs[id]
        return runs[-1].ends[id] if runs else 0
