"""The events that a parser makes of generated text."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Text:
    """A piece of the answer."""

    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    """A piece of a thought."""

    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    """The start of a tool call. `index` counts the calls of one reply."""

    index: int
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class CallArguments:
    """A piece of a call's arguments, as JSON text.

    The pieces of a finished call make one object, and no other event comes between them.
    """

    index: int
    text: str


ChatEvent = Text | Reasoning | CallStart | CallArguments
