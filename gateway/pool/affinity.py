"""Decides how long a request waits for the worker that has its cache, while another is free.

It waits about as long as computing its cached tokens again would take. So at worst it starts twice
as late as if it had moved at once, and a short wait never costs a worker a long prefill.
"""

from collections.abc import Iterable

from gateway.pool.request import Request
from protocol.messages import Step

_PREFILL_TOKENS = 32  # a step with so many beyond its streams' tokens shows the cost of prefill
_SHORTEST_WAIT = 0.1  # seconds; the pool's timer could not end a shorter wait in time


class Affinity:
    """Measures the cost of prefill, and times the requests that leave a slot empty."""

    def __init__(self, max_queue: int, queue_timeout: float) -> None:
        self.set_limits(max_queue, queue_timeout)
        self.token_seconds = 0.0  # to prefill one token
        self._waiting: Iterable[Request] = ()
        self._now = 0.0

    def set_limits(self, max_queue: int, queue_timeout: float) -> None:
        self._max_queue = max_queue
        self._longest_wait = queue_timeout / 2

    def observe(self, step: Step, n_running: int) -> None:
        """Update the cost of prefill, if this step was mostly prefill."""
        if step.n_tokens >= 2 * n_running * step.n_steps + _PREFILL_TOKENS:
            latest = step.seconds / step.n_tokens
            self.token_seconds = (latest + (self.token_seconds or latest)) / 2

    def set_waiting(self, requests: Iterable[Request]) -> None:
        """Note the requests that leave a slot empty, from now until the next `advance`."""
        self._waiting = requests

    def advance(self, now: float) -> None:
        for request in self._waiting:
            request.affinity_seconds += now - self._now
        self._waiting = ()
        self._now = now

    def may_wait(self, request: Request, n_tokens: int, n_queued: int) -> bool:
        """Return whether `n_tokens` of cache are worth a longer wait.

        Waiting must never get a request refused, or make one time out.
        """
        if n_queued > self._max_queue or self._now - request.stalled_since >= self._longest_wait:
            return False
        return n_tokens * self.token_seconds > max(request.affinity_seconds, _SHORTEST_WAIT)
