"""One task's sampler, and its choice between the fast path and the general one."""

from array import array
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
from worker.engine.grammars import GrammarMatcher
from worker.engine.interface import N_CANDIDATES, Ids, Logits
from worker.engine.stages import stages_in_use
from worker.engine.vocabulary import Vocabulary
from worker.sampling.bans import Bans
from worker.sampling.batched import RowParams, draw_one_row
from worker.sampling.chain import SamplerChain
from worker.sampling.penalties import BatchPenalties, Penalties
from worker.sampling.random_stages import RandomValues, hash_random_values
from worker.sampling.scores import score
from worker.sampling.shortlist import shortlist_or_all

Scorer = Callable[[], Score]  # computes a token's log-probabilities later, when there is time

_NO_TOKEN_LEFT = (
    "no token is left to pick: the grammar, logit_bias, ignore_eos, allowed_token_ids, bad_words"
    " and min_tokens rule out all"
)
_MIN_TEMPERATURE = 1e-5  # below this, dividing logits by the temperature could overflow
_FAST_ORDER = [Stage.PENALTIES, Stage.TOP_K, Stage.TOP_P, Stage.MIN_P, Stage.TEMPERATURE]
_KEEP_BEST_TOKEN = {Stage.TOP_K, Stage.TOP_P, Stage.MIN_P, Stage.TOP_N_SIGMA, Stage.TEMPERATURE}


class GbnfChecker(Protocol):
    """A GBNF grammar. Checking a token takes microseconds, and masking all takes milliseconds."""

    def mask_if_refused(self, token: int) -> NDArray[np.bool_] | None:
        """Return None if the token is allowed, and otherwise the mask of those that are."""

    def accept(self, token: int) -> None: ...


class TokenForcer(Protocol):
    """Dictates some of a reply's tokens, such as those that end its reasoning."""

    @property
    def is_active(self) -> bool:
        """Whether it may yet force a token."""

    def next_token(self, generated: Sequence[int]) -> int | None:
        """Return the token that must follow the reply's tokens, or None if any may."""


class Sampler:
    """One task's sampling state, with the matcher of its schema or the checker of its GBNF.

    Its methods raise ValueError for a grammar that fails, or when no token is left to pick.
    """

    def __init__(
        self,
        task: Completion,
        prompt: Sequence[int],
        vocabulary: Vocabulary,
        n_ctx: int,
        guide: GrammarMatcher | None = None,
        gbnf_checker: GbnfChecker | None = None,
    ) -> None:
        self.task = task
        self.guide = guide
        self.gbnf_checker = gbnf_checker
        self._vocabulary = vocabulary
        self._params = params = _clamp_params(task.params, n_ctx)
        stages = stages_in_use(params)
        self.row_params = _fast_path_params(params, stages)
        fast = self.row_params is not None
        self._chain = None if fast else SamplerChain(params, stages, vocabulary, task.resume.mu)
        penalizes = fast and Stage.PENALTIES in stages  # a chain has its own penalties
        self.penalties = Penalties(params, vocabulary, penalizes=penalizes)
        self._bans = Bans(task.rules, vocabulary) if task.rules and task.rules.bans else None
        self._can_batch = fast and not (gbnf_checker or self._bans)
        self.forcer: TokenForcer | None = None
        self._generated = array("i")
        self._history = self._chain or self.penalties  # the one that remembers earlier tokens
        if penalizes or self._chain:
            for token in prompt[-max(params.repeat_last_n, params.dry_penalty_last_n) :]:
                self._history.accept(token)

    @property
    def batches(self) -> bool:
        """Whether a `BatchSampler` can sample its next token."""
        return self._can_batch and not (self.forcer and self.forcer.is_active)

    @property
    def mu(self) -> float | None:
        """The state of Mirostat, or of adaptive-p."""
        return self._chain.mu if self._chain else None

    def random_values(self, attempt: int = 0) -> RandomValues:
        return hash_random_values(
            self._params.seed, self.task.choice, len(self._generated), attempt
        )

    def shortlist_row(self, row: Logits) -> tuple[Logits, Ids]:
        """Return a few constrained candidates that include the top k. The row is overwritten."""
        ids = self.guide.few_allowed_ids() if self.guide else None
        if ids is None:
            return self._shortlist(self._constrain(row))
        logits = BatchPenalties([self.penalties]).apply(row.take(ids)[None], ids[None])
        return logits[0], ids

    def sample(self, row: Logits) -> tuple[int, Scorer | None]:
        """Sample from a whole row, outside any batch. The row may be overwritten."""
        forced = self._forced_token()
        if forced is not None:
            if self._params.post_sampling_probs:  # it was the only candidate
                return forced, self.scorer(forced, np.zeros(1, np.float32), np.array([forced]))
            return forced, self.scorer(forced, row.copy())
        raw = row.copy() if self.task.score_output else row
        logits = self._constrain(row)
        token = self._draw(logits, attempt=0)
        allowed = self.gbnf_checker.mask_if_refused(token) if self.gbnf_checker else None
        if allowed is not None:
            token = self._draw(np.where(allowed, logits, np.float32(-np.inf)), attempt=1)
        if self._chain:
            self._chain.update_mu()
            if self._params.post_sampling_probs:
                left = self._chain.candidates
                return token, self.scorer(token, left.logits.copy(), left.ids.copy())
        return token, self.scorer(token, raw)

    def scorer(self, token: int, logits: Logits, ids: Ids | None = None) -> Scorer | None:
        if not self.task.score_output:
            return None
        return partial(score, self._vocabulary, token, self._params.n_probs, logits, ids)

    def check_token(self, token: int) -> None:
        """Raise ValueError, with the reason, if a draw gave NO_TOKEN."""
        if token == NO_TOKEN:
            if self.guide:
                self.guide.raise_if_failed()
            raise ValueError(_NO_TOKEN_LEFT)

    def accept(self, token: int) -> None:
        """Advance past a token of the output: one just sampled, forced or replayed."""
        self._generated.append(token)
        if self._bans:
            self._bans.accept(token)
        self._history.accept(token)
        grammar = self.guide or self.gbnf_checker
        if grammar and token not in self._vocabulary.ending:
            grammar.accept(token)

    def forced_tokens(self) -> list[int]:
        """Return the next tokens that need no logits, because the schema allows no other text."""
        if not self.guide or self._bans or self.task.score_output:
            return []
        return self.guide.forced_tokens()

    def _forced_token(self) -> int | None:
        """Return the forcer's next token, unless there is none or the guide forbids it."""
        if not (self.forcer and self.forcer.is_active):
            return None
        token = self.forcer.next_token(self._generated)
        if token is not None and self.guide and not self.guide.token_mask()[token]:
            return None
        return token

    def _constrain(self, row: Logits) -> Logits:
        self.penalties.apply_to_row(row)
        if self._bans:
            self._bans.apply_to_row(row)
        if self.guide:
            np.putmask(row, ~self.guide.token_mask(), -np.inf)
        return row

    def _shortlist(self, logits: Logits) -> tuple[Logits, Ids]:
        assert self.row_params
        ids = shortlist_or_all(logits, self.row_params.top_k)
        return logits.take(ids), ids

    def _draw(self, logits: Logits, attempt: int) -> int:
        random = self.random_values(attempt)
        if self._chain:
            token = self._chain.draw(logits, random)
        else:
            assert self.row_params
            best, ids = self._shortlist(logits)
            token = draw_one_row(best.tolist(), ids.tolist(), self.row_params, random.draw)
        self.check_token(token)
        return token


def _clamp_params(params: Params, n_ctx: int) -> Params:
    """Make the parameters safe. llama.cpp allocates a penalty window of any length it is given."""

    def window(n: int) -> int:
        return n_ctx if n < 0 else min(n, n_ctx)

    return replace(
        params,
        repeat_last_n=window(params.repeat_last_n),
        dry_penalty_last_n=window(params.dry_penalty_last_n),
        temperature=params.temperature if params.temperature >= _MIN_TEMPERATURE else 0.0,
        dynatemp_range=0.0 if params.mirostat else params.dynatemp_range,
    )


def _fast_path_params(params: Params, stages: list[Stage]) -> RowParams | None:
    """Return the parameters for the fast path, or None if the task needs the general one."""
    if params.post_sampling_probs or params.mirostat or params.adapts:
        return None
    after_penalties = stages[1:] if stages[:1] == [Stage.PENALTIES] else stages
    if _is_greedy(params, after_penalties):
        return RowParams()
    in_order = stages == [stage for stage in _FAST_ORDER if stage in stages]
    if not in_order or Stage.TOP_K not in stages or params.top_k > N_CANDIDATES:
        return None
    if Stage.TEMPERATURE in stages and params.dynatemp_range > 0:
        return None
    return RowParams.from_params(params, stages)


def _is_greedy(params: Params, stages: list[Stage]) -> bool:
    """Return whether these stages can only ever pick the best logit."""
    cold = Stage.TEMPERATURE in stages and params.temperature == 0 and params.dynatemp_range <= 0
    single = Stage.TOP_K in stages and params.top_k == 1
    return (cold or single) and _KEEP_BEST_TOKEN.issuperset(stages)
