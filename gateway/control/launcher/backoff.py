"""Exponential back-off between the tries of something that fails."""

_LONGEST_DELAY = 30.0


class Backoff:
    """A delay in seconds that doubles at each failure, up to 30."""

    def __init__(self, first_delay: float) -> None:
        self._first_delay = first_delay
        self.reset()

    def reset(self) -> None:
        """Allow a try at once, and start again from the first delay."""
        self._retry_at: float | None = None
        self._delay = self._first_delay

    def record_failure(self, now: float) -> float:
        """Put off the next try, and return for how long."""
        delay = self._delay
        self._retry_at = now + delay
        self._delay = min(2 * delay, _LONGEST_DELAY)
        return delay

    def is_waiting(self, now: float) -> bool:
        return self._retry_at is not None and now < self._retry_at
