"""The base of the draft model and the MTP head, which both draft greedily, one token a pass."""

from abc import abstractmethod
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from protocol.costs import HOST_SECONDS, Costs
from worker.drafting.acceptance import AcceptanceStats
from worker.drafting.proposer import DraftedStream, Proposer
from worker.engine.interface import Logits
from worker.scheduling.prices import Prices
from worker.scheduling.sequence import Draft

_ENOUGH_TOKENS = 2.0  # a stream takes no pass if an earlier source's draft promises this many
_LOGIT_RANGE = 8.0  # logits this far under the best add nothing to a softmax
_MIN_ODDS, _MAX_ODDS = 0.25, 20.0  # the bounds on what a model's own confidence is taken for


@dataclass(eq=False, slots=True)
class DraftRun:
    """One stream's draft, while it grows."""

    stream: DraftedStream
    stats: AcceptanceStats
    draft: Draft

    @property
    def chance(self) -> float:
        """The chance that all its tokens so far are accepted."""
        return self.draft.chances[-1] if self.draft.chances else 1.0


class AutoregressiveProposer(Proposer):
    """Runs passes of a small network for as long as the next is expected to raise throughput."""

    uses_device = True

    def __init__(self, costs: Costs) -> None:
        self._costs = costs  # of its own passes, not the model's
        self._stats = WeakKeyDictionary[DraftedStream, AcceptanceStats]()

    def propose(self, streams: list[DraftedStream], prices: Prices) -> list[Draft | None]:
        runs = [self._begin_run(stream) for stream in streams]
        active = [run for run in runs if _needs_draft(run.stream)]
        n_tokens = float(prices.n_streams)  # what the step is expected to make,
        seconds = prices.step_seconds  # and in how long
        run_pass = self._run_first_pass
        while active:
            cost = self._costs.step(len(active)) - HOST_SECONDS + len(active) * prices.token_seconds
            gain = sum(run.chance * run.stats.hit_rate for run in active)
            is_short = any(len(run.draft.tokens) < run.stream.min_tokens for run in active)
            if gain / cost <= n_tokens / seconds and not is_short:
                break
            active = [run for run, logits in run_pass(active) if self._extend(run, logits)]
            n_tokens += gain
            seconds += cost
            run_pass = self._run_later_pass
        return [run.draft if run.draft.tokens else None for run in runs]

    def _begin_run(self, stream: DraftedStream) -> DraftRun:
        stats = self._stats.setdefault(stream, AcceptanceStats())
        stats.begin_draft(stream.sequence.tokens)
        return DraftRun(stream, stats, Draft([], [], self.source, stream.min_tokens))

    def _extend(self, run: DraftRun, logits: Logits) -> bool:
        """Add the likeliest token if it is likely enough. Return whether the draft may go on."""
        token = int(logits.argmax())
        near = logits[logits > logits[token] - _LOGIT_RANGE]
        odds_against = max(float(np.exp(near - logits[token]).sum()) - 1, 0.0)
        odds = max(1 / max(odds_against, 1 / _MAX_ODDS), _MIN_ODDS)
        chance = run.chance * run.stats.add_token(token, odds)
        if 1 / (1 + odds_against) < self._min_probability(run.stream):
            return False
        run.draft.tokens.append(token)
        run.draft.chances.append(chance)
        return len(run.draft.tokens) < run.stream.max_tokens

    def _min_probability(self, stream: DraftedStream) -> float:
        return 0.0

    @abstractmethod
    def _run_first_pass(self, runs: list[DraftRun]) -> list[tuple[DraftRun, Logits]]:
        """Return the logits after each stream's last token, for the streams that it can reach."""

    @abstractmethod
    def _run_later_pass(self, runs: list[DraftRun]) -> list[tuple[DraftRun, Logits]]:
        """Return the logits after each draft's last token."""


def _needs_draft(stream: DraftedStream) -> bool:
    draft = stream.sequence.draft
    return not draft or sum(draft.chances) < _ENOUGH_TOKENS
