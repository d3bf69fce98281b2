"""The interface of a draft source, and what it is told of a stream."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence as Several

from protocol.drafts import DraftCount, DraftSource, PastReply
from protocol.tasks import Completion
from worker.engine.plan import Plan
from worker.scheduling.prices import Prices
from worker.scheduling.sequence import Draft, Sequence, token_array


class DraftedStream:
    """A task, as far as drafts go."""

    def __init__(self, task: Completion, sequence: Sequence) -> None:
        self.task, self.sequence = task, sequence
        self.prediction = token_array(task.prediction)
        self.least = self.longest = 0  # of its next draft
        self.drafted_at = -1  # how many tokens it had generated at its latest
        self.n_drafts = 0
        self.n_drafted, self.n_accepted = Counter[DraftSource](), Counter[DraftSource]()

    def limit(self, most: int, room: int) -> None:
        """`most` is what a step can check. A least length beyond that would mean no drafts."""
        params = self.task.params
        self.least = min(params.speculative_n_min, most)
        self.longest = min(params.speculative_n_max, most, room - 1)

    def book(self, n_drafted: int, n_accepted: int) -> None:
        """A step has checked so much of its draft."""
        assert self.sequence.draft
        self.n_drafts += 1
        self.n_drafted[self.sequence.draft.source] += n_drafted
        self.n_accepted[self.sequence.draft.source] += n_accepted

    @property
    def counts(self) -> tuple[DraftCount, ...]:
        return tuple(DraftCount(s.value, n, self.n_accepted[s]) for s, n in self.n_drafted.items())


class Proposer(ABC):
    uses_device = False

    @abstractmethod
    def draft(self, streams: list[DraftedStream], prices: Prices) -> list[Draft | None]:
        """One for each, as far as it may pay. A sequence holds what earlier sources offered."""

    def follow(self, plan: Plan, sequences: list[Sequence]) -> None:  # noqa: B027
        """The model has just decoded this, a chunk for each."""

    def learn(self, replies: Several[PastReply]) -> None:  # noqa: B027
        """They have ended, on this worker or another."""

    def forget(self) -> None:  # noqa: B027
        """All that it holds of tasks that have ended."""
