"""What a worker has yet to tell the gateway, and when the next frame leaves."""

import time
from collections.abc import Callable, Sequence

from protocol.messages import Step
from protocol.results import Result
from worker.link import Link
from worker.slots.generation import Generation
from worker.slots.slot import Phase, Slot

_SHORT_STEP_SECONDS = 0.1


class Outbox:
    """A frame leaves after every step, unless decoding has all the cores.

    Whoever reads a frame then takes a core from the decode, and so stalls all its threads. So
    tokens from the middle of streams gather for `interval` seconds, and leave after the next
    decode: while we sample, the other cores have nothing to do. All else leaves at once.
    """

    def __init__(
        self,
        link: Link,
        slots: Sequence[Slot],
        held: Callable[[], tuple[int, ...]],
        interval: float,
    ) -> None:
        self._link, self._slots, self._held, self._interval = link, slots, held, interval
        self._results: list[Result] = []
        self._streams: dict[Generation, None] = {}  # those with tokens to report
        self._n_steps = self._n_tokens = 0
        self._seconds = self._sent_at = 0.0
        self.caches_changed = False

    def add(self, *results: Result) -> None:
        self._results += results

    def gather(self, generation: Generation) -> None:
        """It has new tokens, which may wait."""
        self._streams[generation] = None
        if generation.task.score_output:  # clients of llama-server expect one score an event
            self.collect(generation)

    def collect(self, generation: Generation) -> None:
        """Its tokens go in the next frame, before whatever is added after this."""
        if generation in self._streams:
            del self._streams[generation]
            self._results += generation.report()

    def decoded(self, n_tokens: int, seconds: float) -> None:
        self._link.flush()
        self._n_steps += 1
        self._n_tokens += n_tokens
        self._seconds += seconds

    def end_step(self, seconds: float) -> None:
        """`seconds` is how long the step decoded."""
        if not (self._results or self._streams or self.caches_changed):
            return
        if self._results or self.caches_changed or not self._may_wait(seconds):
            self._link.send(self._frame())
        elif time.monotonic() >= self._sent_at + self._interval:
            self._link.hold(self._frame())

    def _may_wait(self, seconds: float) -> bool:
        """Only through a short step. One that prefills is long, whatever the last one took."""
        if not (self._interval and 0 < seconds < _SHORT_STEP_SECONDS):
            return False
        return Phase.PREFILL not in [slot.phase for slot in self._slots]

    def _frame(self) -> Step:
        for generation in self._streams:
            self._results += generation.report()
        step = Step(
            results=tuple(self._results),
            cached=tuple([slot.position for slot in self._slots]),
            held=self._held() if self.caches_changed else None,
            n_tokens=self._n_tokens,
            seconds=self._seconds,
            n_steps=self._n_steps,
        )
        self._results, self._streams, self.caches_changed = [], {}, False
        self._n_steps, self._n_tokens, self._seconds = 0, 0, 0.0
        self._sent_at = time.monotonic()
        return step
