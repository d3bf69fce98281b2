"""Reading text that has not all arrived.

A reader is a generator, which yields when it must see more text to decide. So it is written as if
it had the whole text, and how that text was split cannot change what it finds.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]

_SPACE = re.compile(r"[ \t\r\n]*")
_WORDS = re.compile(r"\s+|\S+")


class Mismatch(Exception):
    """The text at the cursor is not what the format has there."""


class Cursor:
    def __init__(self) -> None:
        self.ended = False
        self._text = ""
        self._position = 0
        self._taken: list[str] = []

    def extend(self, text: str) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0

    @property
    def exhausted(self) -> bool:
        return self.ended and self._position == len(self._text)

    def release(self) -> str:
        """What was read since the last release and has gone to no sink."""
        taken = "".join(self._taken)
        self._taken.clear()
        return taken

    def peek(self, *options: str) -> Reading[str | None]:
        """The longest of `options` that comes next."""
        while not self.ended and any(
            self._may_become(option, self._position) for option in options
        ):
            yield
        found = (option for option in options if self._text.startswith(option, self._position))
        return max(found, key=len, default=None)

    def accept(self, *options: str) -> Reading[str | None]:
        found = yield from self.peek(*options)
        if found:
            self._take(self._position + len(found))
        return found

    def require(self, *options: str) -> Reading[str]:
        found = yield from self.accept(*options)
        if found is None:
            raise Mismatch
        return found

    def literal(self, text: str) -> Reading[None]:
        """Requires `text`, in which whitespace stands for any whitespace or none."""
        for word in _WORDS.findall(text):
            yield from self.space() if word.isspace() else self.require(word)

    def space(self) -> Reading[str]:
        return self.run(_SPACE)

    def run(self, characters: re.Pattern[str], sink: Sink | None = None) -> Reading[str]:
        """Reads a run of one class of characters, given as `[...]*`, and returns or streams it."""
        parts: list[str] = []
        while True:
            match = characters.match(self._text, self._position)
            end = match.end() if match else self._position
            if sink:
                self._pour(end, sink)
            else:
                parts.append(self._take(end))
            if self.ended or end < len(self._text):
                return "".join(parts)
            yield

    def until(self, marker: str, sink: Sink) -> Reading[bool]:
        """Streams the text before `marker` and takes the marker. False if the text ends first."""
        while (found := self._text.find(marker, self._position)) < 0:
            size = len(self._text)
            if self.ended:
                self._pour(size, sink)
                return False
            starts = range(max(self._position, size - len(marker) + 1), size)
            self._pour(next((at for at in starts if self._may_become(marker, at)), size), sink)
            yield
        self._pour(found, sink)
        self._take(found + len(marker))
        return True

    def rest(self, sink: Sink) -> Reading[None]:
        self._pour(len(self._text), sink)
        while not self.ended:
            yield
            self._pour(len(self._text), sink)

    def _may_become(self, option: str, start: int) -> bool:
        return len(self._text) - start < len(option) and option.startswith(self._text[start:])

    def _take(self, end: int) -> str:
        part = self._text[self._position : end]
        self._position = end
        if part:
            self._taken.append(part)
        return part

    def _pour(self, end: int, sink: Sink) -> None:
        part = self._text[self._position : end]
        self._position = end
        if part:
            sink(part)
