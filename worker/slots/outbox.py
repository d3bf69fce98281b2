"""Collect a worker's results into frames for the gateway, and decide when each frame leaves."""

import time

from protocol.messages import Step
from protocol.results import Result
from worker.kv.manager import KvManager
from worker.link import GatewayLink
from worker.slots.request_state import RequestState

_LONG_STEP = 2.5  # tokens are not held back through a blocking step of this many intervals


class Outbox:
    """The next frame. Tokens from the middle of streams may wait an interval; all else is urgent.

    The gateway asks for the interval, up to `max_interval`. `min_interval` is above 0 where
    reading a frame would take a core from the decode.
    """

    def __init__(
        self, link: GatewayLink, kv: KvManager, min_interval: float, max_interval: float
    ) -> None:
        self._link = link
        self._kv = kv
        self._min_interval = min_interval
        self._max_interval = max_interval
        self._sent_at = 0.0
        self._start_frame()

    def _start_frame(self) -> None:
        self._results: list[Result] = []
        self._streams: dict[RequestState, None] = {}  # those with new output, as an ordered set
        self._n_steps = 0
        self._n_tokens = 0
        self._seconds = 0.0
        self.is_urgent = False

    @property
    def interval(self) -> float:
        return max(self._min_interval, min(self._link.gather_seconds, self._max_interval))

    @property
    def due_in(self) -> float | None:
        """Seconds until the next frame is due, or None if there is nothing to send."""
        if self.is_urgent:
            return 0.0
        if not self._streams:
            return None
        return max(self._sent_at + self.interval - time.monotonic(), 0.0)

    def add_result(self, result: Result) -> None:
        self._results.append(result)
        self.is_urgent = True

    def add_output(self, request: RequestState) -> None:
        """Note that a request has new output. It is read only when the frame leaves."""
        self._streams[request] = None
        if not self.is_urgent:
            self.is_urgent = request.has_urgent_output

    def add_last_output(self, request: RequestState) -> None:
        """Read a request's output now, so that it goes before any result that is added later."""
        self._streams.pop(request, None)
        self._results += request.take_results()
        self.is_urgent = True

    def record_step(self, n_tokens: int, seconds: float) -> None:
        self._n_steps += 1
        self._n_tokens += n_tokens
        self._seconds += seconds

    def send_before_blocking(self, seconds: float) -> None:
        """Send the frame if it cannot wait while the loop is blocked for this long."""
        if self.is_urgent or (self._streams and seconds >= _LONG_STEP * self.interval):
            self._send()

    def send_if_due(self, next_chance_in: float) -> None:
        """Send the frame if it is due, or if the next chance is more than an interval away."""
        due_in = self.due_in
        if due_in is not None and (due_in == 0 or next_chance_in > self.interval):
            self._send()

    def _send(self) -> None:
        for request in self._streams:
            self._results += request.take_results()
        changes = self._kv.take_changes()
        step = Step(
            results=tuple(self._results),
            cached=tuple([sequence.n_computed if sequence else 0 for sequence in self._kv.slots]),
            n_tokens=self._n_tokens,
            seconds=self._seconds,
            n_steps=self._n_steps,
            stored=tuple(changes.stored.items()),
            evicted=tuple(changes.evicted),
            free_cells=self._kv.n_free,
            published=tuple(changes.published),
        )
        self._link.send(step)
        self._start_frame()
        self._sent_at = time.monotonic()
