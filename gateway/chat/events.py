"""What a parser makes of generated text."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    index: int
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class CallArguments:
    """A piece of JSON text. The pieces of a finished call make one object, and are never
    interleaved with other events."""

    index: int
    text: str


ChatEvent = Text | Reasoning | CallStart | CallArguments
