"""Gathers what a reader finds into events, and settles the whitespace between them."""

import secrets
from dataclasses import replace
from itertools import groupby

from gateway.chat.conversation import ReasoningFormat
from gateway.chat.cursor import Sink
from gateway.chat.events import CallArguments, CallStart, ChatEvent, Reasoning, Text


class Output:
    def __init__(self, reasoning_format: ReasoningFormat, expect_calls: bool) -> None:
        self._events: list[ChatEvent] = []
        self.n_calls = 0
        self._inline = reasoning_format in ("none", "deepseek-legacy")
        self._extract = reasoning_format != "none"
        self._expect_calls = expect_calls
        self._text = _TrailingSpace(lambda text: self._events.append(Text(text)))
        self._thought = _TrailingSpace(lambda text: self._events.append(Reasoning(text)))

    def text(self, text: str) -> None:
        self._text.write(text)
        if not self._expect_calls:
            self._text.flush()

    def markup(self, text: str) -> None:
        """The tags and whitespace around a thought, which only some clients want."""
        self._thought.drop()
        if self._inline:
            self.text(text)

    def thought(self, text: str) -> None:
        if self._extract:
            self._thought.write(text)
        if self._inline:
            self.text(text)

    def start_call(self, name: str) -> None:
        self._text.drop()
        self._thought.drop()
        self._events.append(CallStart(self.n_calls, f"call_{secrets.token_hex(12)}", name))
        self.n_calls += 1

    def arguments(self, text: str) -> None:
        self._events.append(CallArguments(self.n_calls - 1, text))

    def close(self) -> None:
        self._thought.flush()  # of a thought cut short, which the client may send back to continue
        self._text.flush()

    def take(self) -> list[ChatEvent]:
        """The events since the last time, with neighbours of one kind joined."""
        events, self._events = self._events, []
        if len(events) < 2:
            return events
        joined: list[ChatEvent] = []
        for _, group in groupby(events, key=type):
            run = list(group)
            pieces = [event for event in run if not isinstance(event, CallStart)]
            joined += [replace(pieces[0], text="".join(e.text for e in pieces))] if pieces else run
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
