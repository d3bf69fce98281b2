"""One completion in progress: its sampler, its text, and when it ends."""

import logging
import time

from protocol.model import ModelInfo
from protocol.results import Candidate, Final, Partial, Result, Score, StopType
from protocol.tasks import Completion
from protocol.tokens import pack, unpack
from worker.engine.candidates import Logits
from worker.engine.engine import Engine
from worker.engine.sampler import Sampler
from worker.engine.scores import score
from worker.settings.model import ModelSettings
from worker.slots.text import OutputText

log = logging.getLogger(__name__)


class Generation:
    """Raises ValueError for a task that cannot be carried out."""

    def __init__(
        self, task: Completion, engine: Engine, info: ModelInfo, settings: ModelSettings
    ) -> None:
        self.task = task
        self._info, self._vocabulary, self._shifts = info, engine.vocabulary, settings.context_shift
        self.prompt, replayed = unpack(task.tokens), unpack(task.resume.tokens)
        self._vocabulary.check(self.prompt + replayed)
        if not 0 < len(self.prompt) < info.n_ctx:
            raise ValueError(f"a prompt must have 1 to {info.n_ctx - 1} tokens")
        self.sampler = Sampler(task, self.prompt, engine.vocabulary, engine.candidates, info.n_ctx)
        self._hidden = (
            frozenset()
            if settings.special
            else engine.vocabulary.hidden - {*unpack(task.keep_tokens)}
        )
        self._output = OutputText(task.params.stop, task.params.n_indent)
        self._tokens: list[int] = []  # these three are not yet reported
        self._text = ""
        self._scores: list[Score] = []
        self.prompt_scores: list[Score] = []
        self.length = len(self.prompt)  # of the context, the newest token included
        self.n_generated = self.n_cached = self.n_drafted = self.n_accepted = 0
        self.stop_type = StopType.NONE
        self.truncated = False
        self.since = time.monotonic()  # the start of the prefill, and then of the generating
        self.opening = self._replay(replayed)
        """The tokens to prefill."""

    @property
    def ended(self) -> bool:
        return self.stop_type is not StopType.NONE

    @property
    def room(self) -> int:
        """How many more tokens fit before a limit or a context shift."""
        in_context = self._info.n_ctx - self.length
        limit = self.task.params.n_predict
        return in_context if limit < 0 else min(in_context, limit - self.n_generated)

    def take(self, token: int, scored: Score | None = None) -> None:
        self.sampler.accept(token)
        self._tokens.append(token)
        if scored:
            self._scores.append(scored)
        self.n_generated += 1
        self.length += 1
        if token not in self._hidden:
            self._text += self._output.feed(self._vocabulary.piece(token))
        if (stop_type := self._verdict(token)) is not StopType.NONE:
            self.end(stop_type)

    def end(self, stop_type: StopType) -> None:
        self._text += self._output.flush()
        self.stop_type = StopType.WORD if self._output.stops.matched else stop_type

    def shift(self) -> tuple[int, int] | None:
        """When the context is full and may shift: where tokens must be dropped, and how many."""
        n_ctx, params = self._info.n_ctx, self.task.params
        if self.ended or self.length < n_ctx:
            return None
        keep = (
            len(self.prompt) if params.n_keep < 0 else params.n_keep + self._info.vocabulary.add_bos
        )
        keep = max(min(keep, n_ctx - 4), 0)
        left = n_ctx - 1 - keep
        n = max(min(params.n_discard or left // 2, left - 1), 1)
        self.length -= n
        self.truncated = True
        return keep, n

    def score_prompt(self, position: int, rows: Logits) -> None:
        """Each row predicts the prompt token after its own."""
        if position == 0:
            first = self.prompt[0]
            self.prompt_scores = [Score(Candidate(first, self._vocabulary.piece(first), 0.0), ())]
        for token, row in zip(
            self.prompt[position + 1 : position + 1 + len(rows)], rows, strict=False
        ):
            self.prompt_scores.append(score(self._vocabulary, token, self.task.params.n_probs, row))

    def report(self) -> list[Result]:
        """What is new. The last tokens and the end go together, so a resumed task has not ended."""
        id = self.task.id
        results: list[Result] = []
        if self._tokens or self._text:
            results.append(
                Partial(id, pack(self._tokens), self._text, tuple(self._scores), self.sampler.mu)
            )
            self._tokens, self._text, self._scores = [], "", []
        if self.ended:
            word, seconds = self._output.stops.matched, time.monotonic() - self.since
            results.append(
                Final(
                    id,
                    self.stop_type,
                    word,
                    self.truncated,
                    seconds,
                    self.n_drafted,
                    self.n_accepted,
                )
            )
        return results

    def _replay(self, tokens: list[int]) -> list[int]:
        context = self.prompt.copy()
        for token in tokens:
            self.take(token)
            context.append(token)
            if span := self.shift():
                del context[span[0] : sum(span)]
        self._tokens, self._text = [], self._text[self.task.resume.delivered :]
        self.stop_type = StopType.NONE  # only the clock could have ended it
        return context

    def _verdict(self, token: int) -> StopType:
        params, info = self.task.params, self._info
        if self._output.stops.matched:
            return StopType.WORD
        if token in self._vocabulary.ending:
            return StopType.EOS
        if self._shifts:
            exhausted = params.n_predict < 0 and self.n_generated >= (
                info.n_ctx_train or info.n_ctx
            )
        else:
            exhausted = self.length >= info.n_ctx
        if exhausted:
            self.truncated = True
            log.warning(
                "task %d ran out of context after %d tokens, and is truncated",
                self.task.id,
                self.n_generated,
            )
        if (
            exhausted
            or self.n_generated == params.n_predict
            or self._output.indent.tripped
            or self._is_late()
        ):
            return StopType.LIMIT
        return StopType.NONE

    def _is_late(self) -> bool:
        limit = self.task.params.t_max_predict_ms
        return (
            limit > 0 and self._output.has_new_line and time.monotonic() - self.since > limit / 1000
        )
