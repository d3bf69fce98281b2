"""Bytes from tokens in, final text out: whole characters, cut at a stop string or an indent."""

import codecs
from bisect import bisect_left
from collections.abc import Iterable


class StopMatcher:
    """Holds back text that may begin a stop string.

    The match that ends first wins, and the longest among those, so the result does not depend
    on how the text is split.
    """

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = sorted(set(stops) - {""})
        self._held = ""
        self.matched = ""

    def feed(self, text: str) -> str:
        if not self._stops:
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
    def __init__(self, stops: Iterable[str], n_indent: int = 0) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.stops = StopMatcher(stops)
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
