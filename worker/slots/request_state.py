"""One completion in progress: its sequence, its sampler, its text, and when it ends.

A token is appended as soon as it is sampled, which decides only what the next launch must know. It
is detokenized later, while the device works. So a stop string may be found one step late.
"""

import logging
import time
from dataclasses import dataclass
from functools import partial

from protocol.codec import encode
from protocol.launch.model import ModelSettings
from protocol.model import ModelInfo
from protocol.results import (
    Candidate,
    Failure,
    Final,
    Partial,
    Progress,
    PromptScores,
    Result,
    Score,
    StopType,
)
from protocol.tasks import Completion, ReasoningEnd, TokenRules
from protocol.tokens import pack, unpack
from worker.drafting.proposer import DraftedStream
from worker.engine.interface import Logits
from worker.engine.vocabulary import Vocabulary
from worker.sampling.draws import SampleRequest
from worker.sampling.gbnf import GbnfHelper
from worker.sampling.sampler import Sampler, Scorer
from worker.sampling.schema_cache import SchemaCache
from worker.sampling.scores import score
from worker.scheduling.sequence import CacheKey, Phase, Sequence, token_array
from worker.slots.reasoning import ReasoningEnder
from worker.slots.spans import sorted_spans, strip_spans
from worker.slots.text import OutputText

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class ModelResources:
    """What all of a worker's completions have in common."""

    vocabulary: Vocabulary
    info: ModelInfo
    settings: ModelSettings
    guides: SchemaCache
    gbnf: GbnfHelper


class RequestState:
    """A completion on a worker. Any thread may make one, which raises ValueError for a bad task."""

    def __init__(self, task: Completion, resources: ModelResources) -> None:
        params = task.params
        info = resources.info
        vocabulary = resources.vocabulary
        self.task = task
        self._info = info
        self._vocabulary = vocabulary
        self._shifts_context = resources.settings.context_shift and not task.media
        self._prompt = token_array(task.tokens)

        text_tokens = strip_spans(self._prompt, task.media, info.projector)
        vocabulary.check(text_tokens)
        if task.media and task.score_prompt:
            raise ValueError("a prompt with images or audio cannot be scored")
        resumed_tokens = unpack(task.resume.tokens)
        vocabulary.check(resumed_tokens)
        if not 0 < len(self._prompt) < info.n_ctx:
            raise ValueError(f"a prompt must have 1 to {info.n_ctx - 1} tokens")

        matcher = resources.guides.start(task.guide) if task.guide else None
        checker = resources.gbnf.gbnf_checker(params.grammar) if params.grammar else None
        self.sampler = Sampler(task, text_tokens, vocabulary, info.n_ctx, matcher, checker)
        self.sequence = _create_sequence(task)
        self.drafts = DraftedStream(task, self.sequence)
        vocabulary.check(self.drafts.prediction)

        self._rules = task.rules or TokenRules()
        self._stop_tokens = frozenset(unpack(self._rules.stop_tokens))
        shown = vocabulary.hidden if resources.settings.special else set(unpack(task.keep_tokens))
        self._hidden = vocabulary.hidden - shown  # the tokens that add no text
        if self._stop_tokens and not self._rules.keeps_stop:
            self._hidden |= self._stop_tokens
        self._output = OutputText(params.stop, params.n_indent, task.thought)

        # The output that `take_results` has yet to return.
        self._progress: list[Result] = []
        self._prompt_scorers: list[Scorer] = []
        self._prompt_scores: list[bytes] = []
        self._prompt_scores_due = False
        self._tokens: list[int] = []
        self._n_detokenized = 0  # of `_tokens`
        self._scorers: list[Scorer] = []
        self._text = ""
        self._mu = task.resume.mu  # the state of Mirostat or adaptive-p after those tokens

        self.n_generated = 0
        self._stop_type = StopType.NONE
        self._failure: Failure | None = None
        self._has_shifted = False
        self._out_of_context = False
        self._phase_started_at = time.monotonic()  # of the prefill, and then of the generating
        self._replay(resumed_tokens)
        self._ender: ReasoningEnder | None = None
        if task.reasoning_end:
            self.end_reasoning(task.reasoning_end)

    @property
    def finished(self) -> bool:
        return self._stop_type is not StopType.NONE

    @property
    def n_tokens_left(self) -> int:
        """How many more tokens fit before a limit or a context shift."""
        in_context = self._info.n_ctx - len(self.sequence.tokens)
        limit = self.task.params.n_predict
        return in_context if limit < 0 else min(in_context, limit - self.n_generated)

    @property
    def has_urgent_output(self) -> bool:
        """Whether it has a first token, progress or scores, which must not wait for more output.

        Clients of llama-server expect one score an event.
        """
        has_first_token = self.n_generated == len(self._tokens)
        return bool(has_first_token or self._progress or self._scorers)

    def end_reasoning(self, order: ReasoningEnd) -> None:
        """Have the sampler force the end of the reasoning."""
        if self._ender:
            self._ender.repeat(order.position)
        else:
            self._ender = ReasoningEnder(order, self._vocabulary)
            self.sampler.forcer = self._ender

    def record_prefill(self, rows: list[Logits]) -> None:
        """Report a finished chunk of the prompt. Each row scores the token after its own."""
        sequence = self.sequence
        now = time.monotonic()
        n_probs = self.task.params.n_probs
        start = sequence.n_computed - len(rows) + 1
        for token, row in zip(self._prompt[start : start + len(rows)], rows, strict=False):
            self._prompt_scorers.append(partial(score, self._vocabulary, token, n_probs, row))
        progress = Progress(
            self.task.id,
            sequence.n_cached,
            sequence.n_computed,
            now - self._phase_started_at,
            sequence.tier,
            changed_at=sequence.changed_at or 0,
            changed=sequence.changed_at is not None,
            cache_seconds=sequence.cache_ready_at - self._phase_started_at,
        )
        self._progress.append(progress)
        if not sequence.n_pending:
            sequence.phase = Phase.DECODE
            self._phase_started_at = now
            self._prompt_scores_due = sequence.scores_prompt
            sequence.scores_prompt = False
            if self.task.params.n_predict == 0:
                self._stop(StopType.LIMIT)

    def append_sample(self, sample: SampleRequest) -> None:
        """Append the tokens that a step sampled, up to the first that ends the completion."""
        self.sequence.n_computed += sample.n_accepted
        if sample.draft:
            self.drafts.record_result(len(sample.draft), sample.n_accepted)
        self._scorers += sample.scorers
        self._mu = sample.sampler.mu
        for token in sample.tokens:
            if not self._append_token(token):
                break
        if sample.error and not self.finished:
            self._failure = Failure(self.task.id, str(sample.error), bad_input=True)
            self._stop(StopType.LIMIT)
        self.sequence.n_computed = min(self.sequence.n_computed, len(self.sequence.tokens))

    def plan_context_shift(self) -> tuple[int, int] | None:
        """If the context is full, return where the caller must drop tokens, and how many."""
        n_ctx = self._info.n_ctx
        if self.finished or len(self.sequence.tokens) < n_ctx:
            return None
        params = self.task.params
        n_keep = params.n_keep
        if n_keep < 0:
            n_keep = len(self._prompt)
        elif self._info.vocabulary.add_bos:
            n_keep += 1
        n_keep = max(min(n_keep, n_ctx - 4), 0)
        n_left = n_ctx - 1 - n_keep
        n_discard = params.n_discard or n_left // 2
        self._has_shifted = True
        return n_keep, max(min(n_discard, n_left - 1), 1)

    def detokenize(self) -> None:
        """Turn the new tokens into text, which may end the completion at one of them."""
        output = self._output
        tokens = self._tokens
        for index in range(self._n_detokenized, len(tokens)):
            if self._rules.min_tokens:
                n_before = self.n_generated - len(tokens) + index
                output.stops.set_active(n_before >= self._rules.min_tokens)
            if tokens[index] not in self._hidden:
                self._text += output.feed(self._vocabulary.piece(tokens[index]))
            if output.stops.matched or output.indent.tripped or self._is_out_of_time():
                self._stop_after(index)
                break
        self._n_detokenized = len(tokens)

    def take_results(self) -> list[Result]:
        """Return the results that are new since the last call.

        The last tokens and the final result go together, so a task that is resumed has not ended.
        """
        self.detokenize()
        results = self._progress
        self._progress = []
        if self.task.score_prompt:
            results += self._take_prompt_scores()
        if self.finished:
            self._text += self._output.flush()
            if self._rules.keeps_stop:
                self._text += self._output.stops.matched
        if self._tokens or self._text:
            scores = tuple([scorer() for scorer in self._scorers])
            results.append(Partial(self.task.id, pack(self._tokens), self._text, scores, self._mu))
            self._tokens = []
            self._n_detokenized = 0
            self._scorers = []
            self._text = ""
        if self.finished:
            results.append(self._failure or self._build_final())
        return results

    def _append_token(self, token: int) -> bool:
        """Append one token, and return whether more may follow."""
        info = self._info
        limit = self.task.params.n_predict
        self.sequence.tokens.append(token)
        self._tokens.append(token)
        self.n_generated += 1
        if token in self._vocabulary.ending or token in self._stop_tokens:
            self._stop(StopType.EOS)
            return False
        if self._shifts_context:
            n_ctx_train = info.n_ctx_train or info.n_ctx
            self._out_of_context = limit < 0 and self.n_generated >= n_ctx_train
        else:
            self._out_of_context = len(self.sequence.tokens) >= info.n_ctx
        if self._out_of_context or self.n_generated == limit:
            self._stop(StopType.LIMIT)
            return False
        return True

    def _stop(self, stop_type: StopType) -> None:
        self._stop_type = stop_type
        if self.sequence.phase is Phase.DECODE:
            self.sequence.phase = Phase.ENDED

    def _stop_after(self, index: int) -> None:
        """End the completion at one of `_tokens`. Drop later ones, and any end of theirs."""
        is_last = index + 1 == len(self._tokens)
        if not is_last:
            self._out_of_context = False
        if not (is_last and self.finished):
            self._stop(StopType.LIMIT)
        del self._tokens[index + 1 :]
        del self._scorers[index + 1 :]

    def _build_final(self) -> Final:
        if self._out_of_context:
            log.warning(
                "task %d ran out of context after %d tokens, and is truncated",
                self.task.id,
                self.n_generated,
            )
        stop_string = self._output.stops.matched
        return Final(
            self.task.id,
            StopType.WORD if stop_string else self._stop_type,
            stop_string,
            self._has_shifted or self._out_of_context,
            time.monotonic() - self._phase_started_at,
            self.drafts.n_drafted.total(),
            self.drafts.n_accepted.total(),
            self.drafts.n_drafts,
            self.drafts.counts,
        )

    def _take_prompt_scores(self) -> list[Result]:
        """Score the prompt's new tokens. All the scores are returned at once, after its end."""
        self._prompt_scores += [encode(scorer()) for scorer in self._prompt_scorers]
        self._prompt_scorers = []
        if not self._prompt_scores_due:
            return []
        self._prompt_scores_due = False
        first = Candidate(self._prompt[0], self._vocabulary.piece(self._prompt[0]), 0.0)
        return [PromptScores(self.task.id, (Score(first, ()),), tuple(self._prompt_scores))]

    def _replay(self, tokens: list[int]) -> None:
        """Run a resumed task's tokens through the sampler and the stop matcher again."""
        for token in tokens:
            self.sampler.accept(token)
            self._append_token(token)
            if cut := self.plan_context_shift():
                start, n = cut
                del self.sequence.tokens[start : start + n]
        self.detokenize()
        self._tokens = []
        self._n_detokenized = 0
        self._text = self._text[self.task.resume.delivered :]

    def _is_out_of_time(self) -> bool:
        limit_ms = self.task.params.t_max_predict_ms
        if limit_ms <= 0 or self.sequence.phase is Phase.WAITING:  # a replay takes no time
            return False
        seconds = time.monotonic() - self._phase_started_at
        return self._output.has_new_line and seconds > limit_ms / 1000


def _create_sequence(task: Completion) -> Sequence:
    return Sequence(
        task.id,
        task.slot,
        token_array(task.tokens),
        CacheKey(task.scales, task.salt),
        reuses=(task.params.cache_prompt or bool(task.resume.tokens)) and not task.score_prompt,
        persists=task.params.cache_prompt,
        scores_prompt=task.score_prompt,
        is_batch=task.is_batch,
        spans={span: None for span, _ in sorted_spans(task.media)},
    )
