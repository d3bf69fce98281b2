"""The fixed text around a call or a section. One pattern is written, enforced and read.

In a pattern's text, whitespace stands for any whitespace or none.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum

from gateway.chat.cursor import Cursor, Mismatch, Reading
from gateway.chat.lark import either


class Blank(Enum):
    """What varies from call to call, with the characters that it may have."""

    NAME = ""
    ID = "[0-9A-Za-z_-]"
    INDEX = "[0-9]"
    SPACE = "[ ]"
    LINE_BREAK = "[\\n]"


_LONGEST = {Blank.ID: 40, Blank.INDEX: 5, Blank.SPACE: 1, Blank.LINE_BREAK: 1}
_RUNS = {blank: re.compile(f"{blank.value}*") for blank in _LONGEST}


@dataclass(frozen=True, slots=True)
class OneOf:
    """The first is the one that is written, and the first that matches is the one that is read."""

    ways: tuple["Pattern", ...]


Pattern = tuple[str | Blank | OneOf, ...]


def one_of(*ways: Pattern) -> OneOf:
    return OneOf(ways)


def maybe(*parts: str | Blank | OneOf) -> OneOf:
    return OneOf((parts, ()))


def flat(pattern: Pattern) -> Iterator[str | Blank]:
    for part in pattern:
        yield from flat(part.ways[0]) if isinstance(part, OneOf) else (part,)


def write(pattern: Pattern, blanks: Mapping[Blank, str]) -> str:
    return "".join(blanks[part] if isinstance(part, Blank) else part for part in flat(pattern))


def texts(pattern: Pattern) -> Iterator[str]:
    for part in pattern:
        if isinstance(part, OneOf):
            yield from (text for way in part.ways for text in texts(way))
        elif isinstance(part, str):
            yield part


def rule(pattern: Pattern, literal: Callable[[str], str], name: str = "") -> str:
    rules, text = [], ""
    for part in pattern:
        if isinstance(part, str) or part is Blank.NAME:
            text += part if isinstance(part, str) else name
            continue
        if isinstance(part, OneOf):
            ways = either(rule(way, literal, name) for way in part.ways if way)
            other = ways if all(part.ways) else f"{ways}?"
        else:
            other = f"/{part.value}{{1,{_LONGEST[part]}}}/"
        rules += [literal(_loose(text)), other]
        text = ""
    return " ".join([*rules, literal(_loose(text))])


def read(pattern: Pattern, cursor: Cursor, names: Collection[str] = ()) -> Reading[str]:
    """Returns the name that it held, if any."""
    name = ""
    for part in pattern:
        match part:
            case str():
                yield from cursor.literal(_loose(part))
            case OneOf(ways):
                name = (yield from _read_one(ways, cursor, names)) or name
            case Blank.NAME:
                name = yield from cursor.require(*names)
            case _:
                if not (yield from cursor.run(_RUNS[part])):
                    raise Mismatch
    return name


def _loose(text: str) -> str:
    """Models indent JSON that their template writes on one line."""
    return re.sub(r"(?<={)(?!\s)|(?<!\s)(?=})", " ", text)


def _read_one(ways: tuple[Pattern, ...], cursor: Cursor, names: Collection[str]) -> Reading[str]:
    for way in ways:
        if (name := (yield from cursor.attempt(read(way, cursor, names)))) is not None:
            return name
    raise Mismatch
