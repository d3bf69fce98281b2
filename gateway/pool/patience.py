"""How long a conversation leaves a free slot empty, to get one on the worker that has its cache.

It waits no longer than computing what it would lose takes. So it is at worst twice as slow as if
it had moved at once, and no worker computes a history again for the want of a moment.
"""

from collections.abc import Iterable

from gateway.pool.request import Request
from protocol.messages import Step

_PROMPT_TOKENS = 32  # beyond the streams', in a step whose time tells the cost of a prompt


class Patience:
    def __init__(self, queue_timeout: float) -> None:
        self._longest = queue_timeout / 2
        self._token_seconds = 0.0
        self._waiting: Iterable[Request] = ()  # beside a free slot
        self._now = 0.0

    def observe(self, step: Step, n_running: int) -> None:
        if step.n_steps == 1 and step.n_tokens >= 2 * n_running + _PROMPT_TOKENS:
            self._token_seconds = step.seconds / step.n_tokens

    def advance(self, now: float) -> None:
        for request in self._waiting:
            request.held_out += now - self._now
        self._waiting, self._now = (), now

    def charge(self, requests: Iterable[Request]) -> None:
        """These leave a slot empty, from now until time next advances."""
        self._waiting = requests

    def lasts(self, request: Request, n_tokens: int) -> bool:
        near_timeout = self._now - request.stalled_since >= self._longest
        return request.held_out < n_tokens * self._token_seconds and not near_timeout
