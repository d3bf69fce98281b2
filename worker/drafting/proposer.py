"""The interface of a draft source, and the drafting state of one stream."""

from abc import ABC, abstractmethod
from collections import Counter

from protocol.drafts import DraftCount, DraftSource, PastReply
from protocol.tasks import Completion
from worker.engine.plan import Plan
from worker.scheduling.prices import Prices
from worker.scheduling.sequence import Draft, Sequence, token_array


class DraftedStream:
    """One task's limits for its next draft, and its counts of drafted and accepted tokens."""

    def __init__(self, task: Completion, sequence: Sequence) -> None:
        self.task = task
        self.sequence = sequence
        self.prediction = token_array(task.prediction)  # the reply that the client expects
        self.min_tokens = 0
        self.max_tokens = 0
        self.n_generated = 0  # how many tokens the task had generated at its latest draft
        self.n_drafts = 0
        self.n_drafted = Counter[DraftSource]()
        self.n_accepted = Counter[DraftSource]()

    def set_limits(self, n_verifiable: int, n_tokens_left: int) -> None:
        """Bound the next draft by the request, what a step can verify, and the tokens left."""
        params = self.task.params
        # A minimum above what a step can verify would mean no drafts at all.
        self.min_tokens = min(params.speculative_n_min, n_verifiable)
        self.max_tokens = min(params.speculative_n_max, n_verifiable, n_tokens_left - 1)

    def record_result(self, n_drafted: int, n_accepted: int) -> None:
        """Count the tokens of the current draft that a step has verified, and those it accepted."""
        assert self.sequence.draft
        self.n_drafts += 1
        self.n_drafted[self.sequence.draft.source] += n_drafted
        self.n_accepted[self.sequence.draft.source] += n_accepted

    @property
    def counts(self) -> tuple[DraftCount, ...]:
        return tuple(DraftCount(s.value, n, self.n_accepted[s]) for s, n in self.n_drafted.items())


class Proposer(ABC):
    """A source of drafts."""

    source: DraftSource
    uses_device = False

    @abstractmethod
    def propose(self, streams: list[DraftedStream], prices: Prices) -> list[Draft | None]:
        """Return a draft or None for each stream, only as long as may pay at these prices.

        Each stream's sequence holds the best draft of the sources that were asked before.
        """

    def observe_step(self, plan: Plan, sequences: list[Sequence]) -> None:  # noqa: B027
        """Take note of a plan that the model has just decoded. Each chunk has its sequence."""

    def index_replies(self, replies: list[PastReply]) -> None:  # noqa: B027
        """Take note of replies that have ended, on this worker or another."""

    def clear(self) -> None:  # noqa: B027
        """Drop all that is held of tasks that have ended."""
