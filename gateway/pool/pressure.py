"""Chooses the stream interval: when the gateway is short of CPU, an event has several tokens."""

_WINDOW_SECONDS = 0.5
# These are shares of a core. Halving the interval must not lead from the one to the other.
_CALM = 0.35
_BUSY = 0.8
_MIN_INTERVAL = 0.01
_MAX_INTERVAL = 0.16


class Pressure:
    """Watches the gateway's use of its core, and doubles or halves the stream interval."""

    def __init__(self, now: float, cpu_seconds: float) -> None:
        self.interval = 0.0  # seconds for which workers should gather a stream's tokens
        self._window_start = now
        self._cpu_seconds = cpu_seconds

    def observe(self, now: float, cpu_seconds: float) -> None:
        elapsed = now - self._window_start
        if elapsed < _WINDOW_SECONDS:
            return
        load = (cpu_seconds - self._cpu_seconds) / elapsed
        self._window_start = now
        self._cpu_seconds = cpu_seconds
        if load > _BUSY:
            self.interval = min(max(2 * self.interval, _MIN_INTERVAL), _MAX_INTERVAL)
        elif load < _CALM:
            self.interval = self.interval / 2 if self.interval > _MIN_INTERVAL else 0.0
