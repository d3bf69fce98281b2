"""Streaming parsers, which turn generated text into events."""

from gateway.chat.conversation import ReasoningFormat
from gateway.chat.cursor import Cursor
from gateway.chat.events import ChatEvent, Text
from gateway.chat.formats.format import Format
from gateway.chat.formats.reader import ReplyReader
from gateway.chat.output import EventBuilder
from gateway.chat.reply import ReplySpec


class Parser:
    """The parser of a plain chat, in which everything is text."""

    def feed(self, text: str) -> list[ChatEvent]:
        """Take the next piece of generated text, and return the events that it completes."""
        return [Text(text)] if text else []

    def finish(self) -> list[ChatEvent]:
        """End the text, and return the remaining events."""
        return []


class FormatParser(Parser):
    """The parser of a reply with markers. It runs the reader until that needs more text."""

    def __init__(self, format: Format, reply: ReplySpec, reasoning_format: ReasoningFormat) -> None:
        self._cursor = Cursor()
        self._output = EventBuilder(reasoning_format, expect_calls=bool(reply.tools))
        self._reader = ReplyReader(format, reply, self._cursor, self._output).read()

    def feed(self, text: str) -> list[ChatEvent]:
        self._cursor.extend(text)
        next(self._reader, None)
        return self._output.take()

    def finish(self) -> list[ChatEvent]:
        self._cursor.ended = True
        next(self._reader, None)
        self._output.close()
        return self._output.take()
