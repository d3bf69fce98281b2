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

    @property
    def place(self) -> int:
        """Somewhere to rewind to, until the next release."""
        return len(self._taken)

    def rewind(self, place: int) -> None:
        if unread := "".join(self._taken[place:]):
            del self._taken[place:]
            self._text, self._position = unread + self._text[self._position :], 0

    def attempt(self, reading: Reading[T]) -> Reading[T | None]:
        """None, with nothing read, if it mismatches. It must neither stream nor release."""
        place = self.place
        try:
            return (yield from reading)
        except Mismatch:
            self.rewind(place)
            return None

    def more(self) -> Reading[bool]:
        while self._position == len(self._text) and not self.ended:
            yield
        return not self.exhausted

    def skip(self, sink: Sink) -> None:
        """Streams one character, which must have arrived."""
        self._pour(self._position + 1, sink)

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

    def scan(self, markers: tuple[str, ...], sink: Sink) -> Reading[bool]:
        """Streams the text before the first of `markers`. False if the text ends first."""
        firsts = re.compile("|".join(re.escape(marker[0]) for marker in markers) or "(?!)")
        while True:
            for found in firsts.finditer(self._text, self._position):
                at = found.start()
                if self._text.startswith(markers, at):
                    self._pour(at, sink)
                    return True
                if not self.ended and any(self._may_become(marker, at) for marker in markers):
                    break
            else:
                at = len(self._text)
            self._pour(at, sink)
            if self.ended:
                return False
            yield

    def until(self, marker: str, sink: Sink) -> Reading[bool]:
        """As `scan`, and takes the marker."""
        if found := (yield from self.scan((marker,), sink)):
            self._take(self._position + len(marker))
        return found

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
