"""From a row of logits to a token, for one task."""

import math
from dataclasses import replace

import numpy as np

from protocol.params import Params
from protocol.results import Score
from protocol.stages import Stage
from protocol.tasks import Completion
from worker.engine import chance
from worker.engine.candidates import Candidates, Logits, shortlist
from worker.engine.constraints import Gbnf, Guide
from worker.engine.scores import score
from worker.engine.stages import REMEMBERING, chains_around_xtc, stages_in_use
from worker.engine.vocabulary import Vocabulary

_COLDEST = 1e-5  # below this, dividing logits by the temperature could overflow


class Sampler:
    """Raises ValueError for a grammar that is bad, or that leaves no token to pick."""

    def __init__(
        self,
        task: Completion,
        prompt: list[int],
        vocabulary: Vocabulary,
        candidates: Candidates,
        n_ctx: int,
    ) -> None:
        self._task, self._vocabulary, self._candidates = task, vocabulary, candidates
        self._params = params = _bounded(task.params, n_ctx)
        self._gbnf = Gbnf(params.grammar, vocabulary, candidates) if params.grammar else None
        self._guide = Guide(task.guide, vocabulary) if task.guide else None
        self._bias_ids, self._biases = _biases(params, vocabulary)
        stages = stages_in_use(params)
        self._chain, *self._after_xtc = chains = chains_around_xtc(stages, params, vocabulary)
        self._remembering = chains if REMEMBERING.intersection(stages) else []
        self._top_k = params.top_k if stages[:1] == [Stage.TOP_K] else 0
        self._greedy = _is_greedy(params, stages) and not params.post_sampling_probs
        bans = self._gbnf or self._guide or len(self._bias_ids)
        self._may_ban = bool(bans) or Stage.TYPICAL in stages
        self._place = 0
        self.mu: float | None = None
        """Mirostat's state."""
        if params.mirostat:
            self.mu = 2 * params.mirostat_tau if task.resume.mu is None else task.resume.mu
        for chain in self._remembering:
            for token in prompt[-max(params.repeat_last_n, params.dry_penalty_last_n) :]:
                chain.accept(token)

    def sample(self, raw: Logits) -> tuple[int, Score | None]:
        """The row may be overwritten."""
        logits = self._guide.mask(raw) if self._guide else raw
        if len(self._bias_ids):
            logits = logits.copy() if self._task.score_output else logits
            logits[self._bias_ids] += self._biases
        token, surprise, scored = self._attempt(raw, logits, 0)
        # Masking the vocabulary with GBNF takes milliseconds; checking one token, microseconds.
        if self._gbnf and not self._gbnf.allows(token):
            token, surprise, scored = self._attempt(raw, self._gbnf.mask(logits), 1)
        if self.mu is not None:
            self.mu -= self._params.mirostat_eta * (surprise - self._params.mirostat_tau)
        return token, scored

    def accept(self, token: int) -> None:
        """Take in a token of the output: one just sampled, forced or replayed."""
        self._place += 1
        for chain in self._remembering:
            chain.accept(token)
        if (grammar := self._guide or self._gbnf) and token not in self._vocabulary.ending:
            grammar.accept(token)

    def forced(self) -> list[int]:
        """Next tokens that need no logits, because the schema allows no other text."""
        if not self._guide or self._task.score_output:
            return []
        return self._guide.forced()

    def _attempt(
        self, raw: Logits, logits: Logits, attempt: int
    ) -> tuple[int, float, Score | None]:
        params, candidates, surprise = self._params, self._candidates, 0.0
        if self._greedy:
            token = int(logits.argmax())
        else:
            dice = chance.roll(params.seed, self._task.choice, self._place, attempt)
            self._narrow(logits, dice)
            place = chance.draw(candidates, dice.draw)
            token = candidates.id_at(place)
            if params.mirostat:
                surprise = -math.log2(candidates.probabilities()[place])
        if not math.isfinite(logits.item(token)):
            raise ValueError(_NO_TOKEN_LEFT)
        if not self._task.score_output:
            return token, surprise, None
        among = (candidates.logits, candidates.ids) if params.post_sampling_probs else (raw, None)
        return token, surprise, score(self._vocabulary, token, params.n_probs, *among)

    def _narrow(self, logits: Logits, dice: chance.Dice) -> None:
        params, candidates = self._params, self._candidates
        ids = shortlist(logits, self._top_k) if self._top_k else None
        if ids is None and self._may_ban:
            # Banned tokens must go: llama.cpp's typical sampler makes NaN of their entropy.
            ids = np.flatnonzero(logits > -np.inf)
        if ids is not None and not len(ids):
            raise ValueError(_NO_TOKEN_LEFT)
        candidates.set(logits if ids is None else logits.take(ids), ids)
        candidates.apply(self._chain.pointer)
        for chain in self._after_xtc:
            if dice.xtc < params.xtc_probability:
                chance.exclude_top_choices(candidates, params.xtc_threshold, params.min_keep)
            candidates.apply(chain.pointer)
        if self.mu is not None:
            chance.limit_surprise(candidates, params.mirostat, self.mu)


_NO_TOKEN_LEFT = "no token is left to pick: the grammar, logit_bias and ignore_eos rule out all"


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


def _is_greedy(params: Params, stages: list[Stage]) -> bool:
    """Whether the chain can only ever pick the best logit."""
    keep_the_best = {Stage.TOP_K, Stage.TOP_P, Stage.MIN_P, Stage.TOP_N_SIGMA, Stage.TEMPERATURE}
    cold = Stage.TEMPERATURE in stages and params.temperature == 0 and params.dynatemp_range <= 0
    single = Stage.TOP_K in stages and params.top_k == 1
    return (cold or single) and keep_the_best.issuperset(stages)


def _biases(params: Params, vocabulary: Vocabulary) -> tuple[np.ndarray, Logits]:
    total: dict[int, float] = {}
    for token, bias in params.logit_bias:
        total[token] = total.get(token, 0.0) + bias
    vocabulary.check(list(total))
    banned = [*vocabulary.suppressed, *(vocabulary.ending if params.ignore_eos else ())]
    total |= dict.fromkeys(banned, -math.inf)
    return np.array(list(total), np.intp), np.array(list(total.values()), np.float32)
