"""A step that has been launched, and the way from its outputs to its sequences' next tokens."""

import time
from collections.abc import Callable
from functools import partial

from worker.engine.interface import Capabilities, HostRows, Logits, Outputs
from worker.engine.plan import Chunk, Plan
from worker.sampling.draws import Draws, SampleRequest
from worker.scheduling.scheduler import SchedulerOutput
from worker.scheduling.sequence import Phase
from worker.slots.request_state import RequestState


class RunningBatch:
    """A batch that the engine has been given, with the samples to take from its outputs."""

    def __init__(self, scheduled: SchedulerOutput, members: list[RequestState]) -> None:
        """There is a member for each chunk."""
        self.scheduled, self.members = scheduled, members
        self.started = self.landed = time.monotonic()
        self.quick: dict[RequestState, SampleRequest] = {}
        self.slow: dict[RequestState, SampleRequest] = {}  # to be drawn beside the loop
        self.prompts: list[tuple[RequestState, range]] = []  # with the rows that score them
        self._slow_rows: dict[RequestState, list[Logits]] = {}

    def prepare(self, ending: frozenset[int], *, asynchronous: bool) -> None:
        """All that does not depend on the logits, grammars' masks included."""
        end = 0
        for request, chunk in zip(self.members, self.scheduled.plan.chunks, strict=True):
            sequence, first, end = request.sequence, end, end + chunk.n_outputs
            draws = sequence.phase is Phase.DECODE
            if sequence.phase is Phase.PREFILL:
                self.prompts.append(
                    (request, range(first, end if sequence.scores_prompt else first))
                )
                draws, first = request.room > 0, end - 1
            if draws and not sequence.n_pending:
                draft = chunk.tokens[len(chunk.tokens) - (end - first - 1) :]
                self.quick[request] = SampleRequest(request.sampler, first, draft, request.room)
        # GBNF waits for another process. A whole row takes a millisecond or two, which is better
        # spent beside the next step if that need not wait for it.
        slow = [request for request in self.quick if not request.sampler.batches]
        if not (asynchronous and len(slow) < len(self.quick)):
            slow = [request for request in slow if request.sampler.judge]
        self.slow = {request: self.quick.pop(request) for request in slow}
        self._ending = ending
        self.draws = Draws(list(self.quick.values()), ending)

    @property
    def needs_only_picks(self) -> bool:
        """Whether it has one token for each stream, and is done with its outputs once picked."""
        is_plain = not self.prompts and self.scheduled.plan.n_tokens == len(self.members)
        return is_plain and all(request.sampler.batches for request in self.quick)

    def pick(self, next_batch: "RunningBatch", outputs: Outputs) -> list[int]:
        """Take all that is wanted of the outputs, just before the next batch overwrites them."""
        self.take_outputs(outputs)
        next_batch.started = self.landed
        return self.draws.pick(outputs)

    def next_batch(self, capabilities: Capabilities) -> "RunningBatch | None":
        """The same streams with one token each, if that can be planned before any is drawn.

        One whose slow draw is not done brings a filler, so that the batch keeps its shape, or is
        left out where its cache could not drop that. Where most have a grammar or a slow draw, it
        is better to wait for their tokens.
        """
        plan, members = self.scheduled.plan, self.members
        if (
            self.prompts
            or plan.n_tokens > len(members)
            or any(request.room < 2 for request in members)
        ):
            return None
        n_plain = sum(
            [request.sampler.batches and not request.sampler.guide for request in self.quick]
        )
        if 2 * n_plain < len(members):
            return None
        if not capabilities.rewinds:
            members = [
                request
                for request in members
                if request in self.quick or request.sequence.n_pending
            ]
            if len(members) < len(self.members) and not capabilities.unified:
                return None
        chunks = [
            Chunk(request.sequence.id, request.sequence.n_computed, [0], 1) for request in members
        ]
        return RunningBatch(SchedulerOutput(Plan(chunks, plan.scales), has_streams=True), members)

    def take_outputs(self, outputs: Outputs) -> None:
        """What the draws need of them, so that the next launch may overwrite them."""
        self.landed = time.monotonic()
        for request, draw in self.slow.items():
            rows = range(draw.row, draw.row + 1 + len(draw.draft))
            self._slow_rows[request] = [outputs.row(row).copy() for row in rows]

    def sample_inputs(self, next_batch: "RunningBatch", outputs: Outputs) -> list[int]:
        """Sample one input token for each sequence of the next batch.

        A sequence with no allowed token will fail, so it gets token 0 as padding.
        """
        picked = self.pick(next_batch, outputs)
        if len(picked) < len(next_batch.members):
            by_member = dict(zip(self.quick, picked, strict=True))
            picked = [
                by_member.get(request, request.sequence.first_pending)
                for request in next_batch.members
            ]
        return picked if min(picked) >= 0 else [max(token, 0) for token in picked]

    def slow_work(self, request: RequestState) -> Callable[[], None]:
        """For another thread."""
        self.slow[request].row = 0
        return partial(
            Draws([self.slow[request]], self._ending).finish, HostRows(self._slow_rows[request])
        )
