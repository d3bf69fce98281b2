"""Bytes from tokens in, final text out: whole characters, cut at a stop string or an indent."""

import codecs
from bisect import bisect_left
from collections.abc import Iterable
from enum import Enum, auto

from protocol.tasks import ReasoningMarkers


class StopMatcher:
    """Holds back text that may begin a stop string.

    The match that ends first wins, and the longest among those, so the result does not depend
    on how the text is split.
    """

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = sorted(set(stops) - {""})
        self._held = ""
        self.matched = ""
        self._is_active = True

    def set_active(self, is_active: bool) -> None:
        self._is_active = is_active

    def feed(self, text: str) -> str:
        if not (self._stops and self._is_active):
            return text
        text = self._held + text
        matches = [
            (at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0
        ]
        if matches:
            _, start, self.matched = min(matches)
            self._held = ""
            return text[:start]
        start = next((at for at in range(len(text)) if self._begins_a_stop(text[at:])), len(text))
        self._held = text[start:]
        return text[:start]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _begins_a_stop(self, tail: str) -> bool:
        place = bisect_left(self._stops, tail)
        return place < len(self._stops) and self._stops[place].startswith(tail)


class _Stage(Enum):
    START = auto()
    THINKING = auto()
    CLOSED = auto()
    ANSWERING = auto()


class AnswerStops:
    """A `StopMatcher` that passes over a thought, its markers, and the whitespace after them.

    A stop string that holds a closing marker is meant to end the reply there, and still does.
    """

    def __init__(self, stops: Iterable[str], thought: ReasoningMarkers) -> None:
        stops = list(stops)
        at_closing = [stop for stop in stops if any(end in stop for end in thought.closings)]
        self._anywhere = StopMatcher([*at_closing, *thought.stops])
        self._in_answer, self._thought = StopMatcher(stops), thought
        self._stage = _Stage.THINKING if thought.is_open else _Stage.START
        self._held = ""  # outside a thought, what may yet be a marker
        self._tail = ""  # inside one, what a closing marker may have begun in

    @property
    def matched(self) -> str:
        return self._in_answer.matched or self._anywhere.matched

    def set_active(self, is_active: bool) -> None:
        self._anywhere.set_active(is_active)
        self._in_answer.set_active(is_active)

    def feed(self, text: str) -> str:
        passed = self._pass(self._anywhere.feed(text))
        return passed + self._rest() if self._anywhere.matched else passed

    def flush(self) -> str:
        held = "" if self.matched else self._anywhere.flush()
        return self._pass(held) + self._rest()

    def _rest(self) -> str:
        held, self._held = self._held, ""
        if self._in_answer.matched:
            return ""
        return self._in_answer.feed(held) + self._in_answer.flush()

    def _pass(self, text: str) -> str:
        passed = ""
        while text and self._stage is not _Stage.ANSWERING:
            step = self._inside if self._stage is _Stage.THINKING else self._outside
            spared, text = step(text)
            passed += spared
        return passed + self._in_answer.feed(text)

    def _inside(self, text: str) -> tuple[str, str]:
        """What is spared of `text`, and what is yet to be read."""
        closings, seen = self._thought.closings, self._tail + text
        if ends := [at + len(end) for end in closings if (at := seen.find(end)) >= 0]:
            cut = min(ends) - len(self._tail)
            self._stage, self._tail = _Stage.CLOSED, ""
            return text[:cut], text[cut:]
        self._tail = seen[-max(map(len, closings), default=1) :]
        return text, ""

    def _outside(self, text: str) -> tuple[str, str]:
        text, self._held = self._held + text, ""
        body, thought = text.lstrip(), self._thought
        space = text[: len(text) - len(body)]
        markers = {thought.opening: _Stage.THINKING, thought.before_answer: _Stage.ANSWERING}
        for marker, stage in markers.items():
            if marker and body.startswith(marker):
                self._stage = stage
                return space + marker, body[len(marker) :]
        spared = space if self._stage is _Stage.CLOSED else ""
        if any(marker.startswith(body) for marker in markers):
            self._held = text[len(spared) :]
            return spared, ""
        self._stage = _Stage.ANSWERING
        return spared, text[len(spared) :]


class IndentGuard:
    """Ends the text in the first line, after the opening one, that is indented too little."""

    def __init__(self, n_indent: int) -> None:
        self._n_indent = n_indent
        self._indent: int | None = None  # so far on this line; None once it has other text
        self.tripped = False

    def feed(self, text: str) -> str:
        if not self._n_indent:
            return text
        for place, character in enumerate(text):
            if self._indent is not None and character in " \t":
                self._indent += 1
            elif self._indent is not None and self._indent < self._n_indent:
                self.tripped = True
                return text[:place]
            else:
                self._indent = 0 if character == "\n" else None
        return text


class OutputText:
    def __init__(
        self, stops: Iterable[str], n_indent: int = 0, thought: ReasoningMarkers | None = None
    ) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.stops = AnswerStops(stops, thought) if thought else StopMatcher(stops)
        self.indent = IndentGuard(n_indent)
        self.has_new_line = False

    def feed(self, piece: bytes, *, last: bool = False) -> str:
        text = self.stops.feed(self.indent.feed(self._decoder.decode(piece, last)))
        self.has_new_line = self.has_new_line or "\n" in text
        return text

    def flush(self) -> str:
        """What was held back, when the generation ends."""
        if self.stops.matched:
            return ""
        rest = "" if self.indent.tripped else self.feed(b"", last=True)
        return rest + self.stops.flush()
