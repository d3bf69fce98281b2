"""What a draft model and an MTP head have in common: each runs ahead greedily, a pass a token."""

from abc import abstractmethod
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from protocol.costs import HOST_SECONDS, Costs
from protocol.drafts import DraftSource
from worker.drafting.proposer import DraftedStream, Proposer
from worker.drafting.record import AcceptanceStats
from worker.engine.interface import Logits
from worker.scheduling.prices import Prices
from worker.scheduling.sequence import Draft

_AMPLE = 2.0  # expected tokens; a stream that is offered so many for nothing takes no pass
_NEGLIGIBLE = 8.0  # logits so far under the best add nothing to a softmax
_LEAST_ODDS, _MOST_ODDS = 0.25, 20.0  # that a model's own confidence is taken for


@dataclass(eq=False, slots=True)
class DraftRun:
    """One stream's draft, while it grows."""

    stream: DraftedStream
    record: AcceptanceStats
    draft: Draft

    @property
    def chance(self) -> float:
        return self.draft.chances[-1] if self.draft.chances else 1.0


class RunAhead(Proposer):
    uses_device = True
    name: DraftSource

    def __init__(self, costs: Costs) -> None:
        """The costs are those of its own passes."""
        self._costs = costs
        self._records = WeakKeyDictionary[DraftedStream, AcceptanceStats]()

    def draft(self, streams: list[DraftedStream], prices: Prices) -> list[Draft | None]:
        runs = [self._begin(stream) for stream in streams]
        going = [run for run in runs if _wants(run.stream)]
        next_pass, n_tokens, seconds = self._first_pass, float(prices.n_streams), prices.step
        while going:
            cost = self._costs.step(len(going)) - HOST_SECONDS + len(going) * prices.token
            gain = sum(run.chance * run.record.hit_rate for run in going)
            owed = any(len(run.draft.tokens) < run.stream.least for run in going)
            if gain / cost <= n_tokens / seconds and not owed:
                break
            going = [run for run, row in next_pass(going) if self._extend(run, row)]
            next_pass, n_tokens, seconds = self._later_pass, n_tokens + gain, seconds + cost
        return [run.draft if run.draft.tokens else None for run in runs]

    def _begin(self, stream: DraftedStream) -> DraftRun:
        record = self._records.setdefault(stream, AcceptanceStats())
        record.begin(stream.sequence.tokens)
        return DraftRun(stream, record, Draft([], [], self.name, stream.least))

    def _extend(self, run: DraftRun, logits: Logits) -> bool:
        """Returns whether it may go on."""
        token = int(logits.argmax())
        near = logits[logits > logits[token] - _NEGLIGIBLE]
        others = max(float(np.exp(near - logits[token]).sum()) - 1, 0.0)
        odds = max(1 / max(others, 1 / _MOST_ODDS), _LEAST_ODDS)
        chance = run.chance * run.record.guess(token, odds)
        if 1 / (1 + others) < self._least_confidence(run.stream):
            return False
        run.draft.tokens.append(token)
        run.draft.chances.append(chance)
        return len(run.draft.tokens) < run.stream.longest

    def _least_confidence(self, stream: DraftedStream) -> float:
        return 0.0

    @abstractmethod
    def _first_pass(self, runs: list[DraftRun]) -> list[tuple[DraftRun, Logits]]:
        """The logits after each stream's last token, for those that it can reach."""

    @abstractmethod
    def _later_pass(self, runs: list[DraftRun]) -> list[tuple[DraftRun, Logits]]:
        """And after the last token of each draft."""


def _wants(stream: DraftedStream) -> bool:
    offered = stream.sequence.draft
    return not offered or sum(offered.chances) < _AMPLE
