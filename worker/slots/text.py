"""Turn tokens' bytes into output text: whole characters, cut at a stop string or an indent."""

import codecs
from bisect import bisect_left
from collections.abc import Iterable
from enum import Enum, auto

from protocol.tasks import ReasoningMarkers


class StopMatcher:
    """Cuts a stream of text at the first stop string, and holds back what may begin one.

    The match that ends first wins, and the longest among those, so the result does not depend
    on how the text is split.
    """

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = sorted(set(stops) - {""})
        self._held = ""
        self.matched = ""  # the stop string, once one is found
        self._is_active = True

    def set_active(self, is_active: bool) -> None:
        self._is_active = is_active

    def feed(self, text: str) -> str:
        """Take more text, and return what is sure to come before any stop string."""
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
        """Return the text that was held back."""
        held = self._held
        self._held = ""
        return held

    def _begins_a_stop(self, tail: str) -> bool:
        index = bisect_left(self._stops, tail)
        return index < len(self._stops) and self._stops[index].startswith(tail)


class ReplyStage(Enum):
    """Where a reply's text has got to, relative to its reasoning."""

    START = auto()
    REASONING = auto()
    AFTER_REASONING = auto()
    ANSWER = auto()


class AnswerStopMatcher:
    """A `StopMatcher` that skips the reasoning, its markers, and the whitespace after them.

    A stop string that holds a closing marker is meant to end the reply there, and still does.
    """

    def __init__(self, stops: Iterable[str], markers: ReasoningMarkers) -> None:
        stops = list(stops)
        at_closing = [stop for stop in stops if any(end in stop for end in markers.closings)]
        self._anywhere = StopMatcher([*at_closing, *markers.stops])
        self._in_answer = StopMatcher(stops)
        self._markers = markers
        self.stage = ReplyStage.REASONING if markers.is_open else ReplyStage.START
        self._held = ""  # outside the reasoning: text that may yet be a marker
        self._tail = ""  # inside it: text in which a closing marker may have begun

    @property
    def matched(self) -> str:
        return self._in_answer.matched or self._anywhere.matched

    def set_active(self, is_active: bool) -> None:
        self._anywhere.set_active(is_active)
        self._in_answer.set_active(is_active)

    def feed(self, text: str) -> str:
        text = self._feed_stages(self._anywhere.feed(text))
        if self._anywhere.matched:
            text += self._flush_answer()
        return text

    def flush(self) -> str:
        held = "" if self.matched else self._anywhere.flush()
        return self._feed_stages(held) + self._flush_answer()

    def _flush_answer(self) -> str:
        held = self._held
        self._held = ""
        if self._in_answer.matched:
            return ""
        return self._in_answer.feed(held) + self._in_answer.flush()

    def _feed_stages(self, text: str) -> str:
        """Let the text before the answer through, and give the rest to the answer's matcher."""
        before_answer = ""
        while text and self.stage is not ReplyStage.ANSWER:
            if self.stage is ReplyStage.REASONING:
                skipped, text = self._skip_reasoning(text)
            else:
                skipped, text = self._skip_marker(text)
            before_answer += skipped
        return before_answer + self._in_answer.feed(text)

    def _skip_reasoning(self, text: str) -> tuple[str, str]:
        """Return the text up to the end of the reasoning, and the text after it."""
        closings = self._markers.closings
        seen = self._tail + text
        if ends := [at + len(end) for end in closings if (at := seen.find(end)) >= 0]:
            cut = min(ends) - len(self._tail)
            self.stage = ReplyStage.AFTER_REASONING
            self._tail = ""
            return text[:cut], text[cut:]
        self._tail = seen[-max(map(len, closings), default=1) :]
        return text, ""

    def _skip_marker(self, text: str) -> tuple[str, str]:
        """Return the whitespace and marker to skip, and the rest. Hold part of a marker back."""
        text = self._held + text
        self._held = ""
        body = text.lstrip()
        space = text[: len(text) - len(body)]
        stages = {
            self._markers.opening: ReplyStage.REASONING,
            self._markers.before_answer: ReplyStage.ANSWER,
        }
        for marker, stage in stages.items():
            if marker and body.startswith(marker):
                self.stage = stage
                return space + marker, body[len(marker) :]
        skipped = space if self.stage is ReplyStage.AFTER_REASONING else ""
        if any(marker.startswith(body) for marker in stages):
            self._held = text[len(skipped) :]
            return skipped, ""
        self.stage = ReplyStage.ANSWER
        return skipped, text[len(skipped) :]


class IndentGuard:
    """Ends the text in the first line, after the opening one, that is indented too little."""

    def __init__(self, n_indent: int) -> None:
        self._n_indent = n_indent
        self._indent: int | None = None  # so far on this line; None once it has other text
        self.tripped = False

    def feed(self, text: str) -> str:
        if not self._n_indent:
            return text
        for index, character in enumerate(text):
            if self._indent is not None and character in " \t":
                self._indent += 1
            elif self._indent is not None and self._indent < self._n_indent:
                self.tripped = True
                return text[:index]
            else:
                self._indent = 0 if character == "\n" else None
        return text


def make_utf8_decoder() -> codecs.IncrementalDecoder:
    return codecs.getincrementaldecoder("utf-8")("replace")


class OutputText:
    """The text of one completion: UTF-8 decoding, then the indent guard, then stop strings."""

    def __init__(
        self, stops: Iterable[str], n_indent: int = 0, markers: ReasoningMarkers | None = None
    ) -> None:
        self._decoder = make_utf8_decoder()
        self.stops = AnswerStopMatcher(stops, markers) if markers else StopMatcher(stops)
        self.indent = IndentGuard(n_indent)
        self.has_new_line = False

    def feed(self, piece: bytes, *, last: bool = False) -> str:
        """Take one token's bytes, and return the text that can be sent."""
        text = self.stops.feed(self.indent.feed(self._decoder.decode(piece, last)))
        if "\n" in text:
            self.has_new_line = True
        return text

    def flush(self) -> str:
        """Return the text that was held back, when the generation ends."""
        if self.stops.matched:
            return ""
        rest = "" if self.indent.tripped else self.feed(b"", last=True)
        return rest + self.stops.flush()
