"""Cuts log-probabilities down to the text that a client gets.

A worker scores every token that it samples. But the client gets no stop strings, end tokens or
reasoning markers. So each score is held until it is known how much of its token the client gets.
Tool calls are scored as the model wrote them, since some formats' arguments are rewritten.
"""

import codecs
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from gateway.chat.events import CallStart, ChatEvent, Reasoning, Text
from gateway.chat.parser import Parser
from gateway.generation.scores import StoredScore, load_scores, store_score
from protocol.results import Score


@dataclass(frozen=True, slots=True)
class _Token:
    score: StoredScore
    start: int  # `start` and `end` are offsets into the generated text
    end: int
    text: str  # the characters that it completes
    n_carried: int  # how many bytes of its first character came from earlier tokens


class Coverage:
    """Matches one choice's scored tokens with the parts of its text that reach the client."""

    def __init__(self, parser: Parser, control: Collection[int]) -> None:
        """Take a parser that nothing else feeds, and the tokens that the text may leave out."""
        self._parser = parser
        self._control = control
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._generated = ""
        self._spans: deque[tuple[int, int]] = deque()  # of `_generated`, that the client gets
        self._covered = 0  # the end of the last span
        self._last_type: type | None = None  # the type of the last span's event
        self._in_call = False
        self._unplaced: deque[Score] = deque()  # not yet found in `_generated`
        self._placed: deque[_Token] = deque()
        self._n_decoded = 0
        parser.feed("")  # drop what the parser emits before any text, such as an opening tag

    def take(self, text: str, scores: Sequence[Score], *, ended: bool) -> list[Score]:
        """Add new text and scores, and return the scores whose part in the text is known."""
        self._parse_text(text, ended)
        self._unplaced += scores
        while self._unplaced and self._place_token(self._unplaced[0], ended):
            self._unplaced.popleft()
        ready: list[Score] = []
        while self._placed and (ended or self._placed[0].end <= self._covered):
            ready += self._trim_score(self._placed.popleft())
        return ready

    def _parse_text(self, text: str, ended: bool) -> None:
        n_fed = len(self._generated)
        self._generated += text
        # Fed a character at a time, a parser emits text at or near the end of what it was fed.
        pieces = [text] if type(self._parser) is Parser else text
        for piece in pieces:
            n_fed += len(piece)
            self._cover_events(self._parser.feed(piece), n_fed)
        if ended:
            self._cover_events(self._parser.finish(), n_fed)

    def _cover_events(self, events: list[ChatEvent], n_fed: int) -> None:
        for event in events:
            if isinstance(event, CallStart):
                self._in_call = True
            if isinstance(event, Text | Reasoning) and not self._in_call:
                self._cover_text(event, n_fed)
        if self._in_call:
            self._add_span(self._covered, n_fed)

    def _cover_text(self, event: Text | Reasoning, n_fed: int) -> None:
        generated = self._generated
        text = event.text
        after = self._covered
        goes_on = type(event) is self._last_type and generated.startswith(text, after, n_fed)
        start = after if goes_on else generated.rfind(text, after, n_fed)
        if start >= 0:
            if generated.endswith(text, after, start):
                start -= len(text)  # of "<<", the second is held back as the start of a marker
            self._last_type = type(event)
            self._add_span(start, start + len(text))

    def _add_span(self, start: int, end: int) -> None:
        if self._spans and start == self._covered:
            start = self._spans.pop()[0]
        self._spans.append((start, end))
        self._covered = end

    def _place_token(self, score: Score, ended: bool) -> bool:
        """Find a token's place in the text. Return False if that needs more of the text."""
        piece = score.chosen.piece
        start = self._n_decoded
        if score.chosen.token in self._control:
            token_text = piece.decode(errors="replace")
            there = self._generated[start : start + len(token_text)]
            if there != token_text:
                return ended or not token_text.startswith(there)
        n_carried = len(self._decoder.getstate()[0])
        text = self._decoder.decode(piece)
        self._n_decoded += len(text)
        end = self._n_decoded
        if self._decoder.getstate()[0]:  # the token also begins the next character
            end += 1
        if piece:
            self._placed.append(_Token(store_score(score), start, end, text, n_carried))
        return True

    def _trim_score(self, token: _Token) -> list[Score]:
        """Return a token's score, cut to the bytes that the client gets, unless there are none."""
        while self._spans and self._spans[0][1] <= token.start:
            self._spans.popleft()
        spans = list(takewhile(lambda span: span[0] < token.end, self._spans))
        if not spans:
            return []
        [score] = load_scores([token.score])
        whole = score.chosen.piece

        def offset(place: int) -> int:
            if place >= token.end:
                return len(whole)
            before = token.text[: max(place - token.start, 0)]
            return max(len(before.encode()) - token.n_carried, 0)

        piece = b"".join(whole[offset(start) : offset(end)] for start, end in spans)
        return [with_piece(score, piece)] if piece else []


def with_piece(score: Score, piece: bytes) -> Score:
    return replace(score, chosen=replace(score.chosen, piece=piece))
