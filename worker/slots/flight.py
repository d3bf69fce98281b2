"""A step that has been launched, and the way from its outputs to its sequences' next tokens."""

import time
from collections.abc import Callable
from functools import partial

from worker.engine.interface import Capabilities, HostRows, Logits, Outputs
from worker.engine.plan import Chunk, Plan
from worker.sampling.draws import Draw, Draws
from worker.scheduling.scheduler import Decision
from worker.scheduling.sequence import Phase
from worker.slots.continuation import Continuation


class Flight:
    def __init__(self, decision: Decision, members: list[Continuation]) -> None:
        """There is a member for each chunk."""
        self.decision, self.members = decision, members
        self.started = self.landed = time.monotonic()
        self.quick: dict[Continuation, Draw] = {}
        self.slow: dict[Continuation, Draw] = {}  # to be drawn beside the loop
        self.prompts: list[tuple[Continuation, range]] = []  # with the rows that score them
        self._slow_rows: dict[Continuation, list[Logits]] = {}

    def prepare(self, ending: frozenset[int], *, asynchronous: bool) -> None:
        """All that does not depend on the logits, grammars' masks included."""
        end = 0
        for own, chunk in zip(self.members, self.decision.plan.chunks, strict=True):
            sequence, first, end = own.sequence, end, end + chunk.n_outputs
            draws = sequence.phase is Phase.DECODE
            if sequence.phase is Phase.PREFILL:
                self.prompts.append((own, range(first, end if sequence.scores_prompt else first)))
                draws, first = own.room > 0, end - 1
            if draws and not sequence.n_pending:
                draft = chunk.tokens[len(chunk.tokens) - (end - first - 1) :]
                self.quick[own] = Draw(own.sampler, first, draft, own.room)
        # GBNF waits for another process. A whole row takes a millisecond or two, which is better
        # spent beside the next step if that need not wait for it.
        slow = [own for own in self.quick if not own.sampler.batches]
        if not (asynchronous and len(slow) < len(self.quick)):
            slow = [own for own in slow if own.sampler.judge]
        self.slow = {own: self.quick.pop(own) for own in slow}
        self._ending = ending
        self.draws = Draws(list(self.quick.values()), ending)

    @property
    def needs_only_picks(self) -> bool:
        """Whether it has one token for each stream, and is done with its outputs once picked."""
        is_plain = not self.prompts and self.decision.plan.n_tokens == len(self.members)
        return is_plain and all(own.sampler.batches for own in self.quick)

    def pick(self, sequel: "Flight", outputs: Outputs) -> list[int]:
        """Take all that is wanted of the outputs, just before the sequel overwrites them."""
        self.take_outputs(outputs)
        sequel.started = self.landed
        return self.draws.pick(outputs)

    def sequel(self, can: Capabilities) -> "Flight | None":
        """The same streams with one token each, if that can be planned before any is drawn.

        One whose slow draw is not done brings a filler, so that the batch keeps its shape, or is
        left out where its cache could not drop that. Where most have a grammar or a slow draw, it
        is better to wait for their tokens.
        """
        plan, members = self.decision.plan, self.members
        if self.prompts or plan.n_tokens > len(members) or any(own.room < 2 for own in members):
            return None
        n_plain = sum([own.sampler.batches and not own.sampler.guide for own in self.quick])
        if 2 * n_plain < len(members):
            return None
        if not can.rewinds:
            members = [own for own in members if own in self.quick or own.sequence.n_pending]
            if len(members) < len(self.members) and not can.unified:
                return None
        chunks = [Chunk(own.sequence.id, own.sequence.n_computed, [0], 1) for own in members]
        return Flight(Decision(Plan(chunks, plan.scales), has_streams=True), members)

    def take_outputs(self, outputs: Outputs) -> None:
        """What the draws need of them, so that the next launch may overwrite them."""
        self.landed = time.monotonic()
        for own, draw in self.slow.items():
            rows = range(draw.row, draw.row + 1 + len(draw.draft))
            self._slow_rows[own] = [outputs.row(row).copy() for row in rows]

    def tokens_for(self, sequel: "Flight", outputs: Outputs) -> list[int]:
        """A stream that is left no token will fail, and any may stand in for it."""
        picked = self.pick(sequel, outputs)
        if len(picked) < len(sequel.members):
            by_member = dict(zip(self.quick, picked, strict=True))
            picked = [by_member.get(own, own.sequence.first_pending) for own in sequel.members]
        return picked if min(picked) >= 0 else [max(token, 0) for token in picked]

    def slow_work(self, own: Continuation) -> Callable[[], None]:
        """For another thread."""
        self.slow[own].row = 0
        return partial(Draws([self.slow[own]], self._ending).finish, HostRows(self._slow_rows[own]))
