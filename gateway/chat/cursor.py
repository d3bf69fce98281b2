"""A cursor for parsing text that is still arriving.

A reader is a generator, which yields when it needs more text to decide. So it is written as if it
had the whole text, and how that text was split cannot change what it finds.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]  # run it with `yield from`, which gives its result
Sink = Callable[[str], None]

_SPACE = re.compile(r"[ \t\r\n]*")
_WORDS = re.compile(r"\s+|\S+")


class Mismatch(Exception):
    """The text at the cursor is not what the format has there."""


class Cursor:
    """A position in generated text.

    Text that is read is either streamed to a sink, or held so that the cursor can rewind over it.
    """

    def __init__(self) -> None:
        self.ended = False
        self._text = ""
        self._position = 0
        self._held: list[str] = []

    def extend(self, text: str) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0

    @property
    def exhausted(self) -> bool:
        return self.ended and self._position == len(self._text)

    def release(self) -> str:
        """Return the held text and forget it. The cursor can no longer rewind over it."""
        held = "".join(self._held)
        self._held.clear()
        return held

    @property
    def checkpoint(self) -> int:
        """A position for `rewind`, which is valid until the next release."""
        return len(self._held)

    def rewind(self, checkpoint: int) -> None:
        if unread := "".join(self._held[checkpoint:]):
            del self._held[checkpoint:]
            self._text = unread + self._text[self._position :]
            self._position = 0

    def attempt(self, reading: Reading[T]) -> Reading[T | None]:
        """Run `reading`, which must not stream or release. On Mismatch, rewind and return None."""
        checkpoint = self.checkpoint
        try:
            return (yield from reading)
        except Mismatch:
            self.rewind(checkpoint)
            return None

    def wait_for_text(self) -> Reading[bool]:
        """Wait for more text, and return False if there will be none."""
        while self._position == len(self._text) and not self.ended:
            yield
        return not self.exhausted

    def stream_character(self, sink: Sink) -> None:
        """Stream one character, which must have arrived."""
        self._stream(self._position + 1, sink)

    def peek(self, *options: str) -> Reading[str | None]:
        """Return the longest of `options` that comes next, without reading it."""
        while not self.ended and any(
            self._may_become(option, self._position) for option in options
        ):
            yield
        found = (option for option in options if self._text.startswith(option, self._position))
        return max(found, key=len, default=None)

    def accept(self, *options: str) -> Reading[str | None]:
        """Read the longest of `options` that comes next. Return None if none does."""
        found = yield from self.peek(*options)
        if found:
            self._hold(self._position + len(found))
        return found

    def require(self, *options: str) -> Reading[str]:
        """Read the longest of `options` that comes next, or raise Mismatch."""
        found = yield from self.accept(*options)
        if found is None:
            raise Mismatch
        return found

    def literal(self, text: str) -> Reading[None]:
        """Require `text`, in which whitespace stands for any whitespace or none."""
        for word in _WORDS.findall(text):
            if word.isspace():
                yield from self.read_space()
            else:
                yield from self.require(word)

    def read_space(self) -> Reading[str]:
        return self.read_run(_SPACE)

    def read_run(self, characters: re.Pattern[str], sink: Sink | None = None) -> Reading[str]:
        """Read a run of one class of characters, given as `[...]*`, and return or stream it."""
        parts: list[str] = []
        while True:
            match = characters.match(self._text, self._position)
            end = match.end() if match else self._position
            if sink:
                self._stream(end, sink)
            else:
                parts.append(self._hold(end))
            if self.ended or end < len(self._text):
                return "".join(parts)
            yield

    def scan(self, markers: tuple[str, ...], sink: Sink) -> Reading[bool]:
        """Stream the text before the first of `markers`. Return False if the text ends first."""
        firsts = re.compile("|".join(re.escape(marker[0]) for marker in markers) or "(?!)")
        while True:
            for found in firsts.finditer(self._text, self._position):
                at = found.start()
                if self._text.startswith(markers, at):
                    self._stream(at, sink)
                    return True
                if not self.ended and any(self._may_become(marker, at) for marker in markers):
                    break
            else:
                at = len(self._text)
            self._stream(at, sink)
            if self.ended:
                return False
            yield

    def until(self, marker: str, sink: Sink) -> Reading[bool]:
        """Stream the text before `marker`, and read the marker. Return False if there is none."""
        found = yield from self.scan((marker,), sink)
        if found:
            self._hold(self._position + len(marker))
        return found

    def stream_rest(self, sink: Sink) -> Reading[None]:
        """Stream all the remaining text."""
        self._stream(len(self._text), sink)
        while not self.ended:
            yield
            self._stream(len(self._text), sink)

    def _may_become(self, option: str, start: int) -> bool:
        return len(self._text) - start < len(option) and option.startswith(self._text[start:])

    def _hold(self, end: int) -> str:
        part = self._text[self._position : end]
        self._position = end
        if part:
            self._held.append(part)
        return part

    def _stream(self, end: int, sink: Sink) -> None:
        part = self._text[self._position : end]
        self._position = end
        if part:
            sink(part)
