"""Log-probabilities for just the text that a client gets.

A worker scores every token that it draws. But stop strings, end tokens and the markup of a thought
are not part of that text. So a score waits until it is known how much of its token is. Calls are
covered as the model wrote them, since not every format's arguments come back as they were written.
"""

import codecs
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from gateway.chat.events import CallStart, ChatEvent, Reasoning, Text
from gateway.chat.parser import Parser
from gateway.generation.scores import Kept, kept, opened
from protocol.results import Score


@dataclass(frozen=True, slots=True)
class _Token:
    score: Kept
    start: int  # these two count the characters of all that was generated
    end: int
    text: str  # the characters that it completes
    n_carried: int  # bytes of the first of those that earlier tokens wrote


class Coverage:
    def __init__(self, parser: Parser, control: Collection[int]) -> None:
        """`parser` is its own, and `control` are the tokens that the text may leave out."""
        self._parser, self._control = parser, control
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._generated = ""
        self._spans: deque[tuple[int, int]] = deque()  # of it, that came back as text
        self._covered = 0  # the end of the last
        self._last: type | None = None  # the kind of its event
        self._calling = False
        self._unplaced: deque[Score] = deque()
        self._placed: deque[_Token] = deque()
        self._n_spelled = 0
        parser.feed("")  # what it writes unprompted, such as an opening tag, was not generated

    def take(self, text: str, scores: Sequence[Score], *, ended: bool) -> list[Score]:
        self._read(text, ended)
        self._unplaced += scores
        while self._unplaced and self._place(self._unplaced[0], ended):
            self._unplaced.popleft()
        settled: list[Score] = []
        while self._placed and (ended or self._placed[0].end <= self._covered):
            settled += self._returned(self._placed.popleft())
        return settled

    def _read(self, text: str, ended: bool) -> None:
        n_fed = len(self._generated)
        self._generated += text
        # A character at a time, a parser's text is at or near the end of what it has been fed.
        for piece in [text] if type(self._parser) is Parser else text:
            n_fed += len(piece)
            self._locate(self._parser.feed(piece), n_fed)
        if ended:
            self._locate(self._parser.finish(), n_fed)

    def _locate(self, events: list[ChatEvent], n_fed: int) -> None:
        for event in events:
            self._calling = self._calling or isinstance(event, CallStart)
            if isinstance(event, Text | Reasoning) and not self._calling:
                self._find(event, n_fed)
        if self._calling:
            self._cover(self._covered, n_fed)

    def _find(self, event: Text | Reasoning, n_fed: int) -> None:
        generated, text, after = self._generated, event.text, self._covered
        goes_on = type(event) is self._last and generated.startswith(text, after, n_fed)
        start = after if goes_on else generated.rfind(text, after, n_fed)
        if start >= 0:
            if generated.endswith(text, after, start):
                start -= len(text)  # of "<<", the second is held back as the start of a marker
            self._last = type(event)
            self._cover(start, start + len(text))

    def _cover(self, start: int, end: int) -> None:
        if self._spans and start == self._covered:
            start = self._spans.pop()[0]
        self._spans.append((start, end))
        self._covered = end

    def _place(self, score: Score, ended: bool) -> bool:
        piece, start = score.chosen.piece, self._n_spelled
        if score.chosen.token in self._control:
            spelling = piece.decode(errors="replace")
            there = self._generated[start : start + len(spelling)]
            if there != spelling:
                return ended or not spelling.startswith(there)
        n_carried = len(self._decoder.getstate()[0])
        text = self._decoder.decode(piece)
        self._n_spelled += len(text)
        end = self._n_spelled + bool(self._decoder.getstate()[0])
        if piece:
            self._placed.append(_Token(kept(score), start, end, text, n_carried))
        return True

    def _returned(self, token: _Token) -> list[Score]:
        """Its score, with its piece cut down to what came back of it, if anything did."""
        while self._spans and self._spans[0][1] <= token.start:
            self._spans.popleft()
        spans = list(takewhile(lambda span: span[0] < token.end, self._spans))
        if not spans:
            return []
        [score] = opened([token.score])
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
