"""Forces the tokens that end a reply's reasoning, once its client has asked for that."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from protocol.tasks import ReasoningEnd
from worker.engine.vocabulary import Vocabulary
from worker.slots.text import AnswerStopMatcher, ReplyStage, make_utf8_decoder


class ReasoningEnder:
    """Ends the first reasoning that is open at the order's position, or that opens after it.

    It works only from the order and the reply's tokens. So a resumed task goes on exactly where
    the last one stopped, even in the middle of the forced text.
    """

    def __init__(self, order: ReasoningEnd, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._message = vocabulary.tokenize(order.message)
        self._closing = vocabulary.tokenize(order.closing, parse_special=True)
        self._decoder = make_utf8_decoder()
        self._reply = AnswerStopMatcher((), replace(order.markers, stops=()))
        self._n_read = 0  # of the reply's tokens
        self._position = order.position
        self._has_ended = False  # whether the reasoning has, since that position
        self._forced: deque[int] = deque()

    @property
    def is_active(self) -> bool:
        """Whether it may yet force a token."""
        if self._forced:
            return True
        return not self._has_ended and self._reply.stage is not ReplyStage.ANSWER

    def repeat(self, position: int) -> None:
        """Take another order, since some models reason more than once."""
        if not self.is_active:
            self._position = position
            self._has_ended = False

    def next_token(self, generated: Sequence[int]) -> int | None:
        """Return the token that must follow the reply's tokens, or None if any may."""
        self._read(generated[self._n_read : self._position])
        while self._n_read < len(generated):
            self._plan_ending(generated)
            self._advance(generated[self._n_read])
        self._plan_ending(generated)
        return self._forced[0] if self._forced else None

    def _read(self, tokens: Sequence[int]) -> None:
        self._reply.feed(self._decoder.decode(b"".join(map(self._vocabulary.piece, tokens))))
        self._n_read += len(tokens)

    def _advance(self, token: int) -> None:
        if self._forced and self._forced.popleft() != token:  # it was sampled before the order came
            self._forced.clear()
        was_reasoning = self._reply.stage is ReplyStage.REASONING
        self._read([token])
        if was_reasoning and self._reply.stage is not ReplyStage.REASONING:
            self._has_ended = True

    def _plan_ending(self, generated: Sequence[int]) -> None:
        """Choose the tokens to force after those read, if the reasoning can end there."""
        if self._forced or self._has_ended or self._reply.stage is not ReplyStage.REASONING:
            return
        partial_character, _ = self._decoder.getstate()
        if partial_character:
            return
        end = self._n_read
        for n_written in range(min(len(self._closing) - 1, end), 0, -1):
            if list(generated[end - n_written : end]) == self._closing[:n_written]:
                self._forced.extend(self._closing[n_written:])  # the model has begun the closing
                return
        self._forced.extend(self._message + self._closing)
