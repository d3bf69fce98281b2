"""Time the steps, of which the loop does not wait for all."""

from worker.slots.batch import RunningBatch


class StepClock:
    """Times steps. Prefill chunks that nothing waits for are timed with the next awaited step."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._started_at: float | None = None  # when the first of those chunks was launched
        self._modelled = 0.0  # their seconds, by the cost model

    def estimate(self, batch: RunningBatch, slowdown: float) -> float:
        """Note a chunk that nothing waits for, and return the seconds that it should take."""
        if self._started_at is None:
            self._started_at = batch.started_at
        self._modelled += batch.scheduled.prefill_seconds
        return batch.scheduled.prefill_seconds * slowdown

    def measure(
        self, batch: RunningBatch, launched_at: float, ended_at: float
    ) -> tuple[float, float | None]:
        """Return a finished step's seconds, and the slowdown of the chunks before it, if any."""
        started_at = self._started_at
        modelled = self._modelled
        self.reset()
        if started_at is None:
            return ended_at - batch.started_at, None
        if prefill_seconds := batch.scheduled.prefill_seconds:
            slowdown = (ended_at - started_at) / (modelled + prefill_seconds)
            return prefill_seconds * slowdown, slowdown
        # A launch returns only once the device has finished the step before.
        return ended_at - launched_at, (launched_at - started_at) / modelled
