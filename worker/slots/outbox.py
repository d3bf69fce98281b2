"""What a worker has yet to tell the gateway, and when the next frame leaves."""

import time

from protocol.messages import Step
from protocol.results import Result
from worker.kv.manager import KvManager
from worker.link import GatewayLink
from worker.slots.request_state import RequestState

_LONG_STEP = 2.5  # intervals


class Outbox:
    """Tokens from the middle of streams may gather for an interval. All else leaves at once.

    They gather for `least` seconds where reading a frame would take a core from the decode, and for
    up to `most` when the gateway asks.
    """

    def __init__(self, link: GatewayLink, kv: KvManager, least: float, most: float) -> None:
        self._link, self._kv, self._least, self._most = link, kv, least, most
        self._results: list[Result] = []
        self._streams: dict[RequestState, None] = {}  # those with something to report
        self._n_steps = self._n_tokens = 0
        self._seconds = self._sent_at = 0.0
        self._urgent = False

    @property
    def interval(self) -> float:
        return max(self._least, min(self._link.gather_seconds, self._most))

    @property
    def due_in(self) -> float | None:
        """Seconds until the next frame is due. None if there is nothing to send."""
        if self._urgent:
            return 0.0
        return max(self._sent_at + self.interval - time.monotonic(), 0.0) if self._streams else None

    def add(self, *results: Result) -> None:
        self._results += results
        self._urgent = True

    def gather(self, request: RequestState) -> None:
        self._streams[request] = None
        self._urgent = self._urgent or request.is_urgent

    def collect(self, request: RequestState) -> None:
        """Its news goes in the next frame, before whatever is added after this."""
        self._streams.pop(request, None)
        self.add(*request.report())

    def decoded(self, n_tokens: int, seconds: float) -> None:
        self._n_steps += 1
        self._n_tokens += n_tokens
        self._seconds += seconds

    def send_before(self, seconds: float) -> None:
        """Send whatever cannot wait through a step that keeps the loop for so long."""
        if self._urgent or (self._streams and seconds >= _LONG_STEP * self.interval):
            self._send()

    def send_if_due(self, within: float) -> None:
        """`within` is the time until the next chance."""
        if (due_in := self.due_in) is not None and (not due_in or within > self.interval):
            self._send()

    def _send(self) -> None:
        for request in self._streams:
            self._results += request.report()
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
        self._results, self._streams, self._urgent = [], {}, False
        self._n_steps, self._n_tokens, self._seconds = 0, 0, 0.0
        self._sent_at = time.monotonic()
