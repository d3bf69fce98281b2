"""A run: one generation, from the moment that it is queued until it is closed."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack

from gateway.generation.checking import SchemaChecker, SchemaViolation
from gateway.generation.choices import Choice, Delta
from gateway.pool.request import JobOutput, Request

OnFinish = Callable[[Sequence[Choice]], Awaitable[None]]


class Run:
    """The jobs of one generation, and the choices that their output adds up to.

    A run knows nothing of HTTP, and goes on whether or not it is read. It keeps its model loaded
    until `close`, which cancels the unfinished jobs and records the tokens that they used.
    It is a `Mailbox` of deltas, so an `EventStream` can follow it.
    """

    def __init__(
        self,
        request: Request,
        choices: list[Choice],
        checker: SchemaChecker | None,
        submission: ExitStack,
        resources: ExitStack,
        on_finish: OnFinish | None = None,
    ) -> None:
        self.choices = choices
        self._request = request
        self._checker = checker
        self._submission = submission  # closing it takes the request out of the pool
        self._resources = resources
        self._on_finish = on_finish
        self._violation: SchemaViolation | None = None

    @property
    def finished(self) -> bool:
        """Whether every delta has been read, and no error is left to raise."""
        return self._request.finished and self._violation is None

    @property
    def is_ending(self) -> bool:
        return self._request.is_ending

    @property
    def on_output(self) -> Callable[[], object] | None:
        return self._request.on_output

    @on_output.setter
    def on_output(self, callback: Callable[[], object] | None) -> None:
        self._request.on_output = callback

    async def read(self) -> list[Delta]:
        """Wait for output, and return it. A reply that breaks its schema raises after its text."""
        if self._violation:
            raise self._violation
        outputs = await self._request.read()
        if self._checker:
            self._checker.record(outputs)
            for output in outputs:
                if output.ended and (violation := await self._checker.check(output.job)):
                    self._violation = violation
                    output.ended = False
        deltas = self._apply(outputs)
        if self._on_finish and self.finished:
            await self._on_finish(self.choices)
        return deltas

    def replay(self, text: str) -> Delta:
        """Add text that the only choice had before it was resumed. Call this before any `read`."""
        output = JobOutput(self.choices[0].job, text=text)
        if self._checker:
            self._checker.record([output])
        return self.choices[0].add_output(output)

    def take(self) -> list[Delta]:
        """Return the unread output without waiting. Call this only while `is_ending` is false."""
        outputs = self._request.take()
        if self._checker:
            self._checker.record(outputs)
        return self._apply(outputs)

    async def wait(self) -> None:
        """Wait until all choices are complete."""
        while not self.finished:
            await self.read()
        self._submission.close()

    def wake(self) -> None:
        self._request.wake()

    def close(self) -> None:
        self._resources.close()

    def _apply(self, outputs: list[JobOutput]) -> list[Delta]:
        return [self.choices[output.job.index].add_output(output) for output in outputs]
