"""A step that has been launched, and the way from its outputs to its sequences' next tokens."""

import time
from collections.abc import Callable
from functools import partial

from worker.engine.interface import HostRows, Outputs
from worker.engine.plan import Chunk, Plan
from worker.sampling.draws import Draw, Draws
from worker.scheduling.scheduler import Decision
from worker.scheduling.sequence import Phase
from worker.slots.continuation import Continuation


class Flight:
    def __init__(self, decision: Decision, members: list[Continuation], started: float) -> None:
        """There is a member for each chunk."""
        self.decision, self.members, self.started = decision, members, started
        self.landed = started
        self.quick: dict[Continuation, Draw] = {}
        self.slow: dict[Continuation, Draw] = {}  # to be drawn beside the loop
        self.prompts: list[tuple[Continuation, range]] = []  # with the rows that score them

    @property
    def is_plain(self) -> bool:
        """Whether every member is a stream that gets just one token, and then has room for more."""
        if self.prompts or self.decision.plan.n_tokens != len(self.quick):
            return False
        return all(
            d.room > 1 and d.sampler.batches and not d.sampler.guide for d in self.quick.values()
        )

    def prepare(self, ending: frozenset[int], *, asynchronous: bool) -> None:
        """All that does not depend on the logits, grammars' masks included."""
        end = 0
        for own, chunk in zip(self.members, self.decision.plan.chunks, strict=True):
            sequence, first, end = own.sequence, end, end + chunk.n_outputs
            draws = chunk.n_outputs and sequence.phase is Phase.DECODE
            if sequence.phase is Phase.PREFILL:
                self.prompts.append((own, range(first, end if sequence.scores_prompt else first)))
                draws, first = not sequence.n_pending and own.room > 0, end - 1
            if draws:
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

    def next_tokens(self, outputs: Outputs) -> list[int]:
        """For a plain flight. A stream that has no token will fail, and any may stand in for it."""
        self.landed = time.monotonic()
        return [max(token, 0) for token in self.draws.pick(outputs)]

    def sequel(self) -> "Flight":
        """The same batch, a position further on."""
        plan = self.decision.plan
        chunks = [
            Chunk(chunk.sequence, chunk.position + 1, draw.tokens or [0], 1)
            for chunk, draw in zip(plan.chunks, self.quick.values(), strict=True)
        ]
        return Flight(Decision(Plan(chunks, plan.scales), True), self.members, self.landed)

    def detached(self, draw: Draw, outputs: Outputs) -> Callable[[], None]:
        """A slow draw, with copies of its rows, as work for another thread."""
        rows = [outputs.row(draw.row + n).copy() for n in range(1 + len(draw.draft))]
        draw.row = 0
        return partial(Draws([draw], self._ending).finish, HostRows(rows))
