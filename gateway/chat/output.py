"""Turn what a reader finds into events, and drop the whitespace between sections."""

import secrets
from dataclasses import replace
from itertools import groupby

from gateway.chat.conversation import ReasoningFormat
from gateway.chat.cursor import Sink
from gateway.chat.events import CallArguments, CallStart, ChatEvent, Reasoning, Text


class EventBuilder:
    """Collects one reply's text, reasoning and tool calls as events."""

    def __init__(self, reasoning_format: ReasoningFormat, expect_calls: bool) -> None:
        self._events: list[ChatEvent] = []
        self.n_calls = 0
        self._reasoning_in_content = reasoning_format in ("none", "deepseek-legacy")
        self._reasoning_as_events = reasoning_format != "none"
        self._expect_calls = expect_calls
        self._text = _TrailingSpace(lambda text: self._events.append(Text(text)))
        self._thought = _TrailingSpace(lambda text: self._events.append(Reasoning(text)))

    def add_text(self, text: str) -> None:
        self._text.write(text)
        if not self._expect_calls:
            self._text.flush()

    def add_markup(self, text: str) -> None:
        """Add the tags and whitespace around a thought, if reasoning stays in the content."""
        self._thought.drop()
        if self._reasoning_in_content:
            self.add_text(text)

    def add_thought(self, text: str) -> None:
        if self._reasoning_as_events:
            self._thought.write(text)
        if self._reasoning_in_content:
            self.add_text(text)

    def start_call(self, name: str) -> None:
        self._text.drop()
        self._thought.drop()
        self._events.append(CallStart(self.n_calls, f"call_{secrets.token_hex(12)}", name))
        self.n_calls += 1

    def add_arguments(self, text: str) -> None:
        self._events.append(CallArguments(self.n_calls - 1, text))

    def close(self) -> None:
        """Emit the whitespace that is still held back."""
        self._thought.flush()  # of a thought cut short, which the client may send back to continue
        self._text.flush()

    def take(self) -> list[ChatEvent]:
        """Return the events since the last call, with neighbours of one kind joined."""
        events, self._events = self._events, []
        if len(events) < 2:
            return events
        joined: list[ChatEvent] = []
        for _, group in groupby(events, key=type):
            run = list(group)
            if pieces := [event for event in run if not isinstance(event, CallStart)]:
                joined.append(replace(pieces[0], text="".join(piece.text for piece in pieces)))
            else:
                joined += run
        return joined


class _TrailingSpace:
    """Holds whitespace back until it is known whether text or a marker follows it."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._held: list[str] = []

    def write(self, text: str) -> None:
        if body := text.rstrip():
            self._held.append(body)
            self.flush()
        if space := text[len(body) :]:
            self._held.append(space)

    def flush(self) -> None:
        if self._held:
            self._sink("".join(self._held))
            self.drop()

    def drop(self) -> None:
        self._held.clear()
