"""One caller's running requests, and its limits on them and on tokens."""

import math
import time
from collections.abc import Callable

from gateway.http.caller import Caller
from gateway.http.errors import ApiError
from gateway.http.exchange import Exchange


class OverLimit(ApiError):
    def __init__(self, limit: str, retry_after: int) -> None:
        super().__init__(429, f"this key is at its limit of {limit}; try again in {retry_after} s")
        self.retry_after = retry_after


class Quota:
    """A leaky bucket of tokens. A request's cost is known only as it runs, so it may overflow."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.running: dict[Exchange, int] = {}  # with the tokens charged for each so far
        self._level = 0.0
        self._clock, self._charged_at = clock, clock()

    def admit(self, exchange: Exchange) -> None:
        caller = exchange.caller
        self._charge(caller)
        if (rate := caller.tokens_per_minute) and self._level >= rate:
            seconds = math.floor((self._level - rate) / rate * 60) + 1
            raise OverLimit(f"{rate} tokens a minute", seconds)
        if caller.max_requests and len(self.running) >= caller.max_requests:
            raise OverLimit(f"{caller.max_requests} concurrent request(s)", 1)
        self.running[exchange] = 0

    def release(self, exchange: Exchange) -> None:
        if exchange in self.running:
            self._charge(exchange.caller)
            del self.running[exchange]

    def _charge(self, caller: Caller) -> None:
        if not caller.tokens_per_minute:
            return
        now, totals = self._clock(), {each: each.n_computed for each in self.running}
        computed = sum(totals.values()) - sum(self.running.values())
        leaked = (now - self._charged_at) * caller.tokens_per_minute / 60
        self._level = max(self._level + computed - leaked, 0)
        self.running, self._charged_at = totals, now
