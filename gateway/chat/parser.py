"""Generated text to events, as it arrives."""

from gateway.chat.conversation import ReasoningFormat
from gateway.chat.cursor import Cursor
from gateway.chat.events import ChatEvent, Text
from gateway.chat.formats.format import Format
from gateway.chat.formats.reader import Reader
from gateway.chat.output import Output
from gateway.chat.reply import Reply


class Parser:
    """The parser of a plain chat, in which everything is text."""

    def feed(self, text: str) -> list[ChatEvent]:
        return [Text(text)] if text else []

    def finish(self) -> list[ChatEvent]:
        return []


class FormatParser(Parser):
    """Drives a format's reader, which runs until it needs more text."""

    def __init__(self, format: Format, reply: Reply, reasoning_format: ReasoningFormat) -> None:
        self._cursor = Cursor()
        self._output = Output(reasoning_format, expect_calls=bool(reply.tools))
        self._reader = Reader(format, reply, self._cursor, self._output).read()

    def feed(self, text: str) -> list[ChatEvent]:
        self._cursor.extend(text)
        next(self._reader, None)
        return self._output.take()

    def finish(self) -> list[ChatEvent]:
        self._cursor.ended = True
        next(self._reader, None)
        self._output.close()
        return self._output.take()
