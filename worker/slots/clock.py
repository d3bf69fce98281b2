"""How long steps take, when the loop does not wait for each of them."""

from worker.slots.batch import RunningBatch


class StepClock:
    """Chunks of prompts that nobody waits for are timed together, by the next step that is."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._started: float | None = None  # when the first of those chunks was launched
        self._modelled = 0.0  # their seconds, by the cost model

    def expect(self, batch: RunningBatch, slowdown: float) -> float:
        """Note a chunk that nobody waits for, and return the seconds that it should take."""
        if self._started is None:
            self._started = batch.started
        self._modelled += batch.scheduled.prefill_seconds
        return batch.scheduled.prefill_seconds * slowdown

    def measure(
        self, batch: RunningBatch, launched: float, ended: float
    ) -> tuple[float, float | None]:
        """Return a finished step's seconds, and the slowdown of the chunks before it, if any."""
        started, modelled = self._started, self._modelled
        self.reset()
        if started is None:
            return ended - batch.started, None
        request = batch.scheduled.prefill_seconds
        if request:
            slowdown = (ended - started) / (modelled + request)
            return request * slowdown, slowdown
        # A launch returns only once the device has finished the step before.
        return ended - launched, (launched - started) / modelled
