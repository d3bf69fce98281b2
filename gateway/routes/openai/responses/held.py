"""A background response that this node generates, and writes to the store step by step."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from sqlalchemy import Connection

from gateway.generation.catalog import ServedModel
from gateway.generation.choices import Choice
from gateway.generation.errors import as_api_error
from gateway.generation.run import Run
from gateway.generation.use import ModelUse
from gateway.http.errors import ApiError
from gateway.http.request_log import CLIENT_LEFT
from gateway.pool.errors import PoolError
from gateway.routes.openai.responses.ending import end_early
from gateway.routes.openai.responses.reply import ResponseRenderer
from gateway.routes.openai.responses.saving import take_snapshot
from gateway.routes.openai.responses.step_writer import StepWriter, until_store_answers
from gateway.store import background
from gateway.store.background import Hold, Start, Step, Update
from gateway.store.store import Store
from protocol.codec import encode
from protocol.tasks import Resume

_RECENT_STEPS = 16  # which this node's readers get without a query


class HoldLost(ApiError):
    """The response was cancelled or deleted, or another node has taken it over."""

    def __init__(self) -> None:
        super().__init__(CLIENT_LEFT, "the response has ended, or another node goes on with it")


def is_temporary(error: ApiError) -> bool:
    """Return whether a response may go on after this error: later, or on another node.

    A 401 may mean only that its key has a new secret.
    """
    return error.status in (401, 429, 503)


def template_digest(served: ServedModel) -> str:
    """Return a digest of the chat template, which decides how a reply is parsed."""
    return hashlib.sha256(served.chat.source.encode()).hexdigest()


@dataclass(slots=True)
class _Unwritten:
    events: bytearray = field(default_factory=bytearray)
    tokens: bytes = b""
    text: str = ""


class HeldResponse:
    """Writes one response under a hold. Every write raises HoldLost once the hold is not valid.

    It has one write under way at a time. Meanwhile the run goes on, and its mailbox gathers the
    output for the next step, even for as long as the database is down.
    """

    def __init__(
        self, store: Store, writer: StepWriter, hold: Hold, on_step: Callable[[], None]
    ) -> None:
        self.hold = hold
        self.recent: deque[Step] = deque(maxlen=_RECENT_STEPS)  # that are stored
        self.has_progressed = False  # whether a token was stored under this hold
        self.is_finishing = False  # whether its last step is being written
        self.has_ended = False  # for good, and on every node
        self.last_step: Step | None = None  # once it has finished under this hold
        self._n_bytes = 0  # of all its steps
        self._store = store
        self._writer = writer
        self._on_step = on_step

    def note_stored(self, steps: Sequence[Step]) -> None:
        """Take note of steps that the store has, and pass them on to this node's readers."""
        self.recent += steps
        self._n_bytes += sum(step.n_bytes for step in steps)
        self._on_step()

    @contextmanager
    def counting(self, use: ModelUse) -> Iterator[None]:
        """Leave a run's tokens in the usage only if the response ends in the block.

        A resumed job has all of its tokens, so they would otherwise be counted twice.
        """
        try:
            yield
        finally:
            if not self.has_ended:
                use.counts_tokens = False

    async def follow(self, run: Run, renderer: ResponseRenderer, served: ServedModel) -> None:
        """Store a run's output until its end. Call `note_stored` with its earlier steps first."""
        template = template_digest(served)
        while not self.has_ended:
            await self._write_next_step(run, renderer, template)

    async def fail(self, error: ApiError, last: Step | None = None) -> None:
        """End the response with an error, after a last step if there is one."""
        hold = self.hold

        def fail_if_held(connection: Connection) -> int | None:
            epoch = background.read_epochs(connection, [hold.id], lock=True).get(hold.id)
            if epoch == hold.epoch:
                if last:
                    background.apply(connection, [Update(hold, last)])
                end_early(connection, hold, error)
            return epoch

        self._check_epoch(await until_store_answers(partial(self._store.write, fail_if_held)))
        self.has_ended = True

    async def _write_next_step(self, run: Run, renderer: ResponseRenderer, template: str) -> None:
        [choice] = run.choices
        was_queued = renderer.envelope["status"] == "queued"
        unwritten = _Unwritten()
        try:
            await _read_output(run, renderer, unwritten)
        except (ApiError, PoolError) as cause:
            error = as_api_error(cause)
            if not is_temporary(error):
                await self.fail(error, self._make_step(unwritten, renderer, choice))
            raise error from None
        if not (unwritten.events or unwritten.tokens or unwritten.text):
            return

        step = self._make_step(unwritten, renderer, choice)
        response = None
        if renderer.ended or was_queued:
            response = take_snapshot(renderer.ended or renderer.envelope)
        start = None
        if step.tokens and not self.has_progressed and not renderer.ended:
            start = _describe_start(choice, template)
        await self.write(
            Update(self.hold, step, response, start, self._n_bytes), lambda: run.is_ending
        )

    async def write(self, update: Update, is_ending: Callable[[], bool] = lambda: False) -> None:
        """Store the next step, and pass it on to this node's readers."""
        self.is_finishing = update.is_last
        self._check_epoch(await self._writer.write(update, is_ending))
        if update.step.tokens:
            self.has_progressed = True
        if update.is_last:
            self.has_ended = True
            self.last_step = update.step
        self.note_stored([update.step])

    def _make_step(self, unwritten: _Unwritten, renderer: ResponseRenderer, choice: Choice) -> Step:
        return Step(
            number=self.recent[-1].number + 1,
            next_sequence=renderer.next_sequence,
            events=bytes(unwritten.events),
            tokens=unwritten.tokens,
            text=unwritten.text.encode(),
            mu=choice.job.resume.mu,
            decode_seconds=choice.job.timings.decode_seconds,
        )

    def _check_epoch(self, epoch: int | None) -> None:
        if epoch is None:
            self.has_ended = True
        if epoch != self.hold.epoch:
            raise HoldLost


async def _read_output(run: Run, renderer: ResponseRenderer, unwritten: _Unwritten) -> None:
    """Wait for output, and render it.

    A run's last tokens are stored only with its end, since no worker can go on after them.
    """
    while True:
        for delta in await run.read():
            if renderer.envelope["status"] == "queued":
                unwritten.events += renderer.leave_queue()
            unwritten.events += renderer.delta(run.choices[0], delta)
            unwritten.tokens += delta.output.tokens
            unwritten.text += delta.output.text
        if run.finished:
            unwritten.events += renderer.closing(run.choices)
            return
        if not run.is_ending:
            return


def _describe_start(choice: Choice, template: str) -> Start:
    job = choice.job
    task = encode(replace(choice.task, media=(), resume=Resume()))
    fingerprint = f"{job.resume.fingerprint} {template}"
    return Start(fingerprint, choice.n_cached, job.timings.prompt_seconds, task)
