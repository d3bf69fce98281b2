"""One task's way from logits to a token."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from protocol.model import NO_TOKEN
from protocol.params import Params
from protocol.results import Score
from protocol.stages import Stage
from protocol.tasks import Completion
from worker.engine.constraints import GrammarMatcher
from worker.engine.interface import N_CANDIDATES, Ids, Logits
from worker.engine.stages import stages_in_use
from worker.engine.vocabulary import Vocabulary
from worker.sampling import random_stages
from worker.sampling.adjustments import Adjustments, BatchAdjustments
from worker.sampling.bans import Bans
from worker.sampling.batched import Rule, draw_alone
from worker.sampling.chain import AnyChain
from worker.sampling.scores import score
from worker.sampling.shortlist import shortlist

Scorer = Callable[[], Score]  # to be called when there is time

_NO_TOKEN_LEFT = (
    "no token is left to pick: the grammar, logit_bias, ignore_eos, allowed_token_ids, bad_words"
    " and min_tokens rule out all"
)
_COLDEST = 1e-5  # below this, dividing logits by the temperature could overflow
_BATCHED_ORDER = [Stage.PENALTIES, Stage.TOP_K, Stage.TOP_P, Stage.MIN_P, Stage.TEMPERATURE]


class GbnfChecker(Protocol):
    """GBNF, where masking the vocabulary takes milliseconds, and checking a token microseconds."""

    def objection(self, token: int) -> NDArray[np.bool_] | None:
        """None if the token is allowed, and else which are."""

    def accept(self, token: int) -> None: ...


class Sampler:
    """Raises ValueError for a grammar that fails, or that leaves no token to pick."""

    def __init__(
        self,
        task: Completion,
        prompt: Sequence[int],
        vocabulary: Vocabulary,
        n_ctx: int,
        guide: GrammarMatcher | None = None,
        judge: GbnfChecker | None = None,
    ) -> None:
        self.task, self._vocabulary, self.guide, self.judge = task, vocabulary, guide, judge
        self._params = params = _bounded(task.params, n_ctx)
        stages = stages_in_use(params)
        self.rule = _rule(params, stages)
        """For the batched samplers. None where only llama.cpp's can do what is asked."""
        self._chain = None if self.rule else AnyChain(params, stages, vocabulary, task.resume.mu)
        penalizes = bool(self.rule) and Stage.PENALTIES in stages
        self.adjustments = Adjustments(params, vocabulary, penalizes=penalizes)
        self._bans = Bans(task.rules, vocabulary) if task.rules and task.rules.bans else None
        self.batches = bool(self.rule) and not (judge or self._bans)
        self._place = 0
        if penalizes or self._chain:
            for token in prompt[-max(params.repeat_last_n, params.dry_penalty_last_n) :]:
                (self._chain or self.adjustments).accept(token)

    @property
    def mu(self) -> float | None:
        """The state of Mirostat, or of adaptive-p."""
        return self._chain.mu if self._chain else None

    def roll(self, attempt: int = 0) -> random_stages.RandomValues:
        return random_stages.roll(self._params.seed, self.task.choice, self._place, attempt)

    def candidates(self, row: Logits) -> tuple[Logits, Ids]:
        """A few that include the rule's top k. The row is overwritten."""
        if self.guide and (few := self.guide.few_allowed()) is not None:
            return BatchAdjustments([self.adjustments]).applied(row.take(few)[None], few[None])[
                0
            ], few
        return self._best_of(self._constrained(row))

    def sample(self, raw: Logits) -> tuple[int, Scorer | None]:
        """For a sampler that does not batch. The row may be overwritten."""
        kept = raw.copy() if self.task.score_output else raw
        token = self._draw(logits := self._constrained(raw), 0)
        if self.judge and (allowed := self.judge.objection(token)) is not None:
            token = self._draw(np.where(allowed, logits, np.float32(-np.inf)), 1)
        if self._chain:
            self._chain.settle()
            if self._params.post_sampling_probs:
                left = self._chain.candidates
                return token, self.scorer(token, left.logits.copy(), left.ids.copy())
        return token, self.scorer(token, kept)

    def scorer(self, token: int, logits: Logits, ids: Ids | None = None) -> Scorer | None:
        if not self.task.score_output:
            return None
        return partial(score, self._vocabulary, token, self._params.n_probs, logits, ids)

    def checked(self, token: int) -> int:
        if token != NO_TOKEN:
            return token
        if self.guide:
            self.guide.check()
        raise ValueError(_NO_TOKEN_LEFT)

    def accept(self, token: int) -> None:
        """Take in a token of the output: one just sampled, forced or replayed."""
        self._place += 1
        if self._bans:
            self._bans.accept(token)
        (self._chain or self.adjustments).accept(token)
        if (grammar := self.guide or self.judge) and token not in self._vocabulary.ending:
            grammar.accept(token)

    def forced(self) -> list[int]:
        """Next tokens that need no logits, because the schema allows no other text."""
        if not self.guide or self._bans or self.task.score_output:
            return []
        return self.guide.forced()

    def _constrained(self, row: Logits) -> Logits:
        self.adjustments.apply_to_row(row)
        if self._bans:
            self._bans.apply_to_row(row)
        if self.guide:
            np.putmask(row, ~self.guide.allowed(), -np.inf)
        return row

    def _best_of(self, logits: Logits) -> tuple[Logits, Ids]:
        assert self.rule
        ids = shortlist(logits, self.rule.top_k)
        ids = np.flatnonzero(logits > -np.inf) if ids is None else ids
        return logits.take(ids), ids

    def _draw(self, logits: Logits, attempt: int) -> int:
        dice = self.roll(attempt)
        if self._chain:
            return self.checked(self._chain.draw(logits, dice))
        assert self.rule
        best, ids = self._best_of(logits)
        return self.checked(draw_alone(best.tolist(), ids.tolist(), self.rule, dice.draw))


def _bounded(params: Params, n_ctx: int) -> Params:
    """llama.cpp allocates a window of whatever length it is given."""

    def window(n: int) -> int:
        return n_ctx if n < 0 else min(n, n_ctx)

    return replace(
        params,
        repeat_last_n=window(params.repeat_last_n),
        dry_penalty_last_n=window(params.dry_penalty_last_n),
        temperature=params.temperature if params.temperature >= _COLDEST else 0.0,
        dynatemp_range=0.0 if params.mirostat else params.dynatemp_range,
    )


def _rule(params: Params, stages: list[Stage]) -> Rule | None:
    if params.post_sampling_probs or params.mirostat or params.adapts:
        return None
    after_penalties = stages[stages[:1] == [Stage.PENALTIES] :]
    if _is_greedy(params, after_penalties):
        return Rule()
    in_order = stages == [stage for stage in _BATCHED_ORDER if stage in stages]
    if not in_order or Stage.TOP_K not in stages or params.top_k > N_CANDIDATES:
        return None
    if Stage.TEMPERATURE in stages and params.dynatemp_range > 0:
        return None
    return Rule.of(params, stages)


def _is_greedy(params: Params, stages: list[Stage]) -> bool:
    """Whether the chain can only ever pick the best logit."""
    keep_the_best = {Stage.TOP_K, Stage.TOP_P, Stage.MIN_P, Stage.TOP_N_SIGMA, Stage.TEMPERATURE}
    cold = Stage.TEMPERATURE in stages and params.temperature == 0 and params.dynatemp_range <= 0
    single = Stage.TOP_K in stages and params.top_k == 1
    return (cold or single) and keep_the_best.issuperset(stages)
