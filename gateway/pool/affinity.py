"""How long a conversation leaves a free slot empty, to get one on the worker that has its cache.

It waits about as long as computing what it would lose takes. So at worst it starts twice as late
as if it had moved at once, and no worker computes a history again for the want of a moment.
"""

from collections.abc import Iterable

from gateway.pool.request import Request
from protocol.messages import Step

_PROMPT_TOKENS = 32  # beyond the streams', in a step whose time tells the cost of a prompt
_SHORTEST_WAIT = 0.1  # seconds; the pool's timer could not end a shorter one in time


class Affinity:
    def __init__(self, max_queue: int, queue_timeout: float) -> None:
        self.limit(max_queue, queue_timeout)
        self.token_seconds = 0.0
        self._waiting: Iterable[Request] = ()  # beside a free slot
        self._now = 0.0

    def limit(self, max_queue: int, queue_timeout: float) -> None:
        self._max_queue, self._longest = max_queue, queue_timeout / 2

    def observe(self, step: Step, n_running: int) -> None:
        if step.n_tokens >= 2 * n_running * step.n_steps + _PROMPT_TOKENS:
            latest = step.seconds / step.n_tokens
            self.token_seconds = (latest + (self.token_seconds or latest)) / 2

    def advance(self, now: float) -> None:
        for request in self._waiting:
            request.held_out += now - self._now
        self._waiting, self._now = (), now

    def charge(self, requests: Iterable[Request]) -> None:
        """These leave a slot empty, from now until time next advances."""
        self._waiting = requests

    def lasts(self, request: Request, n_tokens: int, n_queued: int) -> bool:
        """Waiting must never get a request refused, or make one time out."""
        if n_queued > self._max_queue or self._now - request.stalled_since >= self._longest:
            return False
        return n_tokens * self.token_seconds > max(request.held_out, _SHORTEST_WAIT)
