"""Patterns: the fixed text around a tool call or a section, with placeholders and alternatives.

One pattern serves three purposes: `write` gives its text, `rule` its grammar, and `read` parses it.
In a pattern's text, whitespace stands for any whitespace or none.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum

from gateway.chat.cursor import Cursor, Mismatch, Reading
from gateway.chat.lark import either


class Placeholder(Enum):
    """A part of a pattern that varies. Its value is the class of characters that it may have."""

    NAME = ""  # the name of one of the tools
    ID = "[0-9A-Za-z_-]"
    INDEX = "[0-9]"
    SPACE = "[ ]"
    LINE_BREAK = "[\\n]"


_MAX_LENGTHS = {
    Placeholder.ID: 40,
    Placeholder.INDEX: 5,
    Placeholder.SPACE: 1,
    Placeholder.LINE_BREAK: 1,
}
_RUNS = {placeholder: re.compile(f"{placeholder.value}*") for placeholder in _MAX_LENGTHS}


@dataclass(frozen=True, slots=True)
class OneOf:
    """Alternative patterns. Writing uses the first, and reading takes the first that matches."""

    options: tuple["Pattern", ...]


Pattern = tuple[str | Placeholder | OneOf, ...]


def one_of(*options: Pattern) -> OneOf:
    return OneOf(options)


def maybe(*parts: str | Placeholder | OneOf) -> OneOf:
    return OneOf((parts, ()))


def flatten(pattern: Pattern) -> Iterator[str | Placeholder]:
    """Yield the pattern's parts, with the first of each set of alternatives."""
    for part in pattern:
        if isinstance(part, OneOf):
            yield from flatten(part.options[0])
        else:
            yield part


def write(pattern: Pattern, values: Mapping[Placeholder, str]) -> str:
    """Return the pattern's text, with its placeholders filled in."""
    return "".join(
        values[part] if isinstance(part, Placeholder) else part for part in flatten(pattern)
    )


def texts(pattern: Pattern) -> Iterator[str]:
    """Yield every fixed text in the pattern, in all its alternatives."""
    for part in pattern:
        if isinstance(part, OneOf):
            yield from (text for option in part.options for text in texts(option))
        elif isinstance(part, str):
            yield part


def rule(pattern: Pattern, literal: Callable[[str], str], name: str = "") -> str:
    """Return a Lark expression for the pattern. `literal` makes the expression of a fixed text."""
    rules = []
    text = ""
    for part in pattern:
        if isinstance(part, str) or part is Placeholder.NAME:
            text += part if isinstance(part, str) else name
            continue
        if isinstance(part, OneOf):
            options = either(rule(option, literal, name) for option in part.options if option)
            other = options if all(part.options) else f"{options}?"
        else:
            other = f"/{part.value}{{1,{_MAX_LENGTHS[part]}}}/"
        rules += [literal(_allow_indent(text)), other]
        text = ""
    return " ".join([*rules, literal(_allow_indent(text))])


def read(pattern: Pattern, cursor: Cursor, names: Collection[str] = ()) -> Reading[str]:
    """Read the pattern, or raise Mismatch. Return which of the tool `names` it held, if any."""
    name = ""
    for part in pattern:
        match part:
            case str():
                yield from cursor.literal(_allow_indent(part))
            case OneOf(options):
                name = (yield from _read_one(options, cursor, names)) or name
            case Placeholder.NAME:
                name = yield from cursor.require(*names)
            case _:
                if not (yield from cursor.read_run(_RUNS[part])):
                    raise Mismatch
    return name


def _allow_indent(text: str) -> str:
    """Allow whitespace inside braces: models indent JSON that templates write on one line."""
    return re.sub(r"(?<={)(?!\s)|(?<!\s)(?=})", " ", text)


def _read_one(options: tuple[Pattern, ...], cursor: Cursor, names: Collection[str]) -> Reading[str]:
    for option in options:
        name = yield from cursor.attempt(read(option, cursor, names))
        if name is not None:
            return name
    raise Mismatch
