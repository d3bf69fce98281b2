"""When the gateway is the limit, streams get several tokens an event."""

_WINDOW_SECONDS = 0.5
_BUSY, _CALM = (
    0.8,
    0.35,
)  # shares of a core; halving the interval must not lead from one to the other
_SHORTEST, _LONGEST = 0.01, 0.16


class Pressure:
    def __init__(self, now: float, cpu_seconds: float) -> None:
        self._since = now, cpu_seconds
        self.interval = 0.0
        """For which workers should gather tokens."""

    def observe(self, now: float, cpu_seconds: float) -> None:
        then, used = self._since
        if now - then < _WINDOW_SECONDS:
            return
        self._since, load = (now, cpu_seconds), (cpu_seconds - used) / (now - then)
        if load > _BUSY:
            self.interval = min(max(2 * self.interval, _SHORTEST), _LONGEST)
        elif load < _CALM:
            self.interval = self.interval / 2 if self.interval > _SHORTEST else 0.0
