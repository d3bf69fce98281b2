"""One completion in progress: its sequence, its sampler, its text, and when it ends.

A token is taken as soon as it is drawn, which settles only what the next launch must know. It is
spelled later, while the device works. So a stop string may be found one step late.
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
from protocol.tasks import Completion, TokenRules
from protocol.tokens import pack, unpack
from worker.drafting.proposer import DraftedStream
from worker.engine.interface import Logits
from worker.engine.vocabulary import Vocabulary
from worker.sampling.draws import SampleRequest
from worker.sampling.gbnf import GbnfHelper
from worker.sampling.guides import Guides
from worker.sampling.sampler import Sampler, Scorer
from worker.sampling.scores import score
from worker.scheduling.sequence import CacheKey, Phase, Sequence, token_array
from worker.slots.spans import spans_of, text_of
from worker.slots.text import OutputText

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class ModelResources:
    """What all of a worker's completions have in common."""

    vocabulary: Vocabulary
    info: ModelInfo
    settings: ModelSettings
    guides: Guides
    gbnf: GbnfHelper


class RequestState:
    """Making one raises ValueError for a task that cannot be carried out. Any thread may do so."""

    def __init__(self, task: Completion, resources: ModelResources) -> None:
        self.task, params = task, task.params
        self._info, self._vocabulary = info, vocabulary = resources.info, resources.vocabulary
        self._shifts = resources.settings.context_shift and not task.media
        self._prompt, replayed = token_array(task.tokens), unpack(task.resume.tokens)
        vocabulary.check(text := text_of(self._prompt, task.media, info.projector))
        if task.media and task.score_prompt:
            raise ValueError("a prompt with images or audio cannot be scored")
        vocabulary.check(replayed)
        if not 0 < len(self._prompt) < info.n_ctx:
            raise ValueError(f"a prompt must have 1 to {info.n_ctx - 1} tokens")
        guide = resources.guides.start(task.guide) if task.guide else None
        judge = resources.gbnf.judge(params.grammar) if params.grammar else None
        self.sampler = Sampler(task, text, vocabulary, info.n_ctx, guide, judge)
        shown = vocabulary.hidden if resources.settings.special else {*unpack(task.keep_tokens)}
        self._hidden = vocabulary.hidden - shown
        self._rules = task.rules or TokenRules()
        self._stop_tokens = frozenset(unpack(self._rules.stop_tokens))
        if self._stop_tokens and not self._rules.keeps_stop:
            self._hidden |= self._stop_tokens
        self._output = OutputText(params.stop, params.n_indent, task.thought)
        self.sequence = Sequence(
            task.id,
            task.slot,
            token_array(task.tokens),
            CacheKey(task.scales, task.salt),
            reuses=(params.cache_prompt or bool(task.resume.tokens)) and not task.score_prompt,
            persists=params.cache_prompt,
            scores_prompt=task.score_prompt,
            spans=dict.fromkeys(span for span, _ in spans_of(task.media)),
        )
        self.drafts = DraftedStream(task, self.sequence)
        vocabulary.check(self.drafts.prediction)
        self._events: list[Result] = []  # these six are not yet reported
        self._prompt_scorers: list[Scorer] = []
        self._prompt_scores: list[bytes] = []
        self._tokens: list[int] = []
        self._scorers: list[Scorer] = []
        self._text = ""
        self._n_detokenized = 0  # of those tokens
        self._mu: float | None = None
        self.n_generated = 0
        self._stop_type = StopType.NONE
        self._failure: Failure | None = None
        self._shifted = self._exhausted = self._prompt_scores_due = False
        self._since = time.monotonic()  # the start of the prefill, and then of the generating
        self._replay(replayed)

    @property
    def ended(self) -> bool:
        return self._stop_type is not StopType.NONE

    @property
    def room(self) -> int:
        """How many more tokens fit before a limit or a context shift."""
        in_context = self._info.n_ctx - len(self.sequence.tokens)
        limit = self.task.params.n_predict
        return in_context if limit < 0 else min(in_context, limit - self.n_generated)

    @property
    def is_urgent(self) -> bool:
        """Clients of llama-server expect one score an event. Only plain later tokens may wait."""
        first = self.n_generated == len(self._tokens)
        return bool(first or self._events or self._scorers)

    def prefilled(self, rows: list[Logits]) -> None:
        """A chunk of the prompt is done. To score it, each row predicts the token after its own."""
        sequence, now = self.sequence, time.monotonic()
        n_top, start = self.task.params.n_probs, sequence.n_computed - len(rows) + 1
        for token, row in zip(self._prompt[start : start + len(rows)], rows, strict=False):
            self._prompt_scorers.append(partial(score, self._vocabulary, token, n_top, row))
        figures = sequence.n_cached, sequence.n_computed, now - self._since
        self._events.append(Progress(self.task.id, *figures, sequence.tier, sequence.changed_at))
        if not sequence.n_pending:
            sequence.phase, self._since = Phase.DECODE, now
            self._prompt_scores_due, sequence.scores_prompt = sequence.scores_prompt, False
            if not self.task.params.n_predict:
                self._end(StopType.LIMIT)

    def take(self, draw: SampleRequest) -> None:
        self.sequence.n_computed += draw.n_accepted
        if draw.draft:
            self.drafts.book(len(draw.draft), draw.n_accepted)
        self._scorers += draw.scorers
        self._mu = draw.sampler.mu
        for token in draw.tokens:
            if not self._take(token):
                break
        if draw.error and not self.ended:
            self._failure = Failure(self.task.id, str(draw.error), bad_input=True)
            self._end(StopType.LIMIT)
        self.sequence.n_computed = min(self.sequence.n_computed, len(self.sequence.tokens))

    def shift(self) -> tuple[int, int] | None:
        """When the context is full and may shift: where tokens must be dropped, and how many."""
        n_ctx, params = self._info.n_ctx, self.task.params
        if self.ended or len(self.sequence.tokens) < n_ctx:
            return None
        keep = (
            len(self._prompt)
            if params.n_keep < 0
            else params.n_keep + self._info.vocabulary.add_bos
        )
        keep = max(min(keep, n_ctx - 4), 0)
        left = n_ctx - 1 - keep
        self._shifted = True
        return keep, max(min(params.n_discard or left // 2, left - 1), 1)

    def detokenize(self) -> None:
        """Turn the new tokens into text, which may end the completion at one of them."""
        output, tokens = self._output, self._tokens
        for place in range(self._n_detokenized, len(tokens)):
            if self._rules.min_tokens:
                n_before = self.n_generated - len(tokens) + place
                output.stops.set_active(n_before >= self._rules.min_tokens)
            if tokens[place] not in self._hidden:
                self._text += output.feed(self._vocabulary.piece(tokens[place]))
            last = place + 1 == len(tokens)
            if output.stops.matched or output.indent.tripped or self._is_late():
                self._exhausted &= last
                if not (last and self.ended):
                    self._end(StopType.LIMIT)
                del tokens[place + 1 :], self._scorers[place + 1 :]
                break
        self._n_detokenized = len(tokens)

    def report(self) -> list[Result]:
        """What is new. The last tokens and the end go together, so a resumed task has not ended."""
        self.detokenize()
        id, results, self._events = self.task.id, self._events, []
        if self.task.score_prompt:
            results += self._scores_of_prompt()
        if self.ended:
            self._text += self._output.flush()
            if self._rules.keeps_stop:
                self._text += self._output.stops.matched
        if self._tokens or self._text:
            scores = tuple([scorer() for scorer in self._scorers])
            results.append(Partial(id, pack(self._tokens), self._text, scores, self._mu))
            self._tokens, self._text, self._scorers, self._n_detokenized = [], "", [], 0
        if self.ended:
            results.append(self._failure or self._final())
        return results

    def _take(self, token: int) -> bool:
        """Returns whether more may follow."""
        info, limit = self._info, self.task.params.n_predict
        self.sequence.tokens.append(token)
        self._tokens.append(token)
        self.n_generated += 1
        if token in self._vocabulary.ending or token in self._stop_tokens:
            self._end(StopType.EOS)
            return False
        if self._shifts:
            self._exhausted = limit < 0 and self.n_generated >= (info.n_ctx_train or info.n_ctx)
        else:
            self._exhausted = len(self.sequence.tokens) >= info.n_ctx
        if self._exhausted or self.n_generated == limit:
            self._end(StopType.LIMIT)
            return False
        return True

    def _end(self, stop_type: StopType) -> None:
        self._stop_type = stop_type
        if self.sequence.phase is Phase.DECODE:
            self.sequence.phase = Phase.ENDED

    def _final(self) -> Final:
        if self._exhausted:
            log.warning(
                "task %d ran out of context after %d tokens, and is truncated",
                self.task.id,
                self.n_generated,
            )
        word = self._output.stops.matched
        return Final(
            self.task.id,
            StopType.WORD if word else self._stop_type,
            word,
            self._shifted or self._exhausted,
            time.monotonic() - self._since,
            self.drafts.n_drafted.total(),
            self.drafts.n_accepted.total(),
            self.drafts.n_drafts,
            self.drafts.counts,
        )

    def _scores_of_prompt(self) -> list[Result]:
        """They leave together, after the last chunk."""
        self._prompt_scores += [encode(scorer()) for scorer in self._prompt_scorers]
        self._prompt_scorers = []
        if not self._prompt_scores_due:
            return []
        first = Candidate(self._prompt[0], self._vocabulary.piece(self._prompt[0]), 0.0)
        self._prompt_scores_due = False
        return [PromptScores(self.task.id, (Score(first, ()),), tuple(self._prompt_scores))]

    def _replay(self, tokens: list[int]) -> None:
        for token in tokens:
            self.sampler.accept(token)
            self._take(token)
            if span := self.shift():
                del self.sequence.tokens[span[0] : sum(span)]
        self.detokenize()
        self._tokens, self._n_detokenized = [], 0
        self._text, self._mu = self._text[self.task.resume.delivered :], self.task.resume.mu

    def _is_late(self) -> bool:
        limit = self.task.params.t_max_predict_ms
        if limit <= 0 or self.sequence.phase is Phase.WAITING:  # a replay takes no time
            return False
        return self._output.has_new_line and time.monotonic() - self._since > limit / 1000
