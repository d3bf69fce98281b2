"""A model's recent load, from which its number of replicas follows."""

from collections import deque

_STEADY_SECONDS = 2.0
_PEAK_SECONDS = 5.0


class LoadWindow:
    """Samples of a model's number of tasks over the last 5 seconds."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, int]] = deque()

    def add_sample(self, n_tasks: int, now: float) -> None:
        self._samples.append((now, n_tasks))
        while self._samples[0][0] < now - _PEAK_SECONDS:
            self._samples.popleft()

    @property
    def steady(self) -> int:
        """The fewest tasks of the last 2 seconds."""
        newest, _ = self._samples[-1]
        return min(n_tasks for at, n_tasks in self._samples if at >= newest - _STEADY_SECONDS)

    @property
    def peak(self) -> int:
        return max(n_tasks for _, n_tasks in self._samples)
