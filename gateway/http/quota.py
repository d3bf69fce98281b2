"""Enforces one caller's limits on concurrent requests and on tokens a minute."""

import math
import time
from collections.abc import Callable
from typing import Protocol

from gateway.http.caller import Caller
from gateway.http.errors import ApiError


class Metered(Protocol):
    """A request that counts against its caller's limits."""

    caller: Caller

    @property
    def n_computed(self) -> int: ...

    def interrupt(self, error: ApiError) -> None: ...


class OverLimit(ApiError):
    """The 429 for a key that has reached one of its limits."""

    def __init__(self, limit: str, retry_after: int) -> None:
        super().__init__(429, f"this key is at its limit of {limit}; try again in {retry_after} s")
        self.retry_after = retry_after


class Quota:
    """One caller's running requests, and a leaky bucket of the tokens that they have cost.

    A request's cost is known only as it runs, so the bucket may overflow. Live requests are held
    only to what live requests use, so that a batch never gets them refused. A batch's lines get
    what is left of the limits.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.running: dict[Metered, int] = {}  # with the tokens charged for each so far
        self._level = 0.0  # tokens in the bucket
        self._live_level = 0.0  # what it would hold with no batches
        self._clock = clock
        self._charged_at = clock()

    def admit(self, request: Metered) -> None:
        """Count a request as running, or raise OverLimit."""
        caller = request.caller
        self._charge(caller)
        rate = caller.tokens_per_minute
        level = self._level if caller.is_batch else self._live_level
        if rate and level >= rate:
            seconds = math.floor((level - rate) / rate * 60) + 1
            raise OverLimit(f"{rate} tokens a minute", seconds)
        if caller.max_requests and self._count_running(caller) >= caller.max_requests:
            raise OverLimit(f"{caller.max_requests} concurrent request(s)", 1)
        self.running[request] = 0

    def release(self, request: Metered) -> None:
        if request in self.running:
            self._charge(request.caller)
            del self.running[request]

    def _count_running(self, caller: Caller) -> int:
        if caller.is_batch:
            return len(self.running)
        return sum(not request.caller.is_batch for request in self.running)

    def _charge(self, caller: Caller) -> None:
        """Add the tokens computed since the last charge, and subtract those that have leaked."""
        if not caller.tokens_per_minute:
            return
        now = self._clock()
        totals = {request: request.n_computed for request in self.running}
        computed = sum(totals.values()) - sum(self.running.values())
        computed_live = sum(
            totals[request] - n_charged
            for request, n_charged in self.running.items()
            if not request.caller.is_batch
        )
        leaked = (now - self._charged_at) * caller.tokens_per_minute / 60
        self._level = max(self._level + computed - leaked, 0)
        self._live_level = max(self._live_level + computed_live - leaked, 0)
        self.running = totals
        self._charged_at = now
