"""Generated text to events, as it arrives."""

from gateway.chat.events import ChatEvent, Text


class Parser:
    """The parser of a plain chat, in which everything is text."""

    def feed(self, text: str) -> list[ChatEvent]:
        return [Text(text)] if text else []

    def finish(self) -> list[ChatEvent]:
        return []
