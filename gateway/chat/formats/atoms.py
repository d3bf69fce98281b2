"""Comparing what a template wrote, in pieces that are never cut: markers, words, and characters."""

import re
from itertools import takewhile

from gateway.chat.pattern import Blank, Pattern

# While texts are compared, a private-use character stands for each blank.
BLANKS = {Blank.NAME: "\ue000", Blank.ID: "\ue001", Blank.INDEX: "\ue002"}
_ANY_BLANK = "".join(BLANKS.values())
MARKER = re.compile(rf"<[^<>\s{_ANY_BLANK}]+>|\[/?[A-Z_]+\]")
_ATOM = re.compile(rf"{MARKER.pattern}|\w+|.", re.DOTALL)


def atoms(text: str) -> list[str]:
    return _ATOM.findall(text)


def common_start(one: str, other: str) -> str:
    return "".join(_common(atoms(one), atoms(other)))


def common_end(one: str, other: str) -> str:
    return "".join(_common(atoms(one)[::-1], atoms(other)[::-1])[::-1])


def first_marker(text: str) -> str:
    """The marker that `text` begins with, whitespace apart."""
    return found[0] if (found := MARKER.match(text.lstrip())) else ""


def last_marker(text: str) -> str:
    return first_marker("".join(atoms(text.rstrip())[-1:]))


def with_indexes(text: str) -> str:
    """Numbers between the parts of a call count the calls."""
    return "".join(BLANKS[Blank.INDEX] if atom.isdigit() else atom for atom in atoms(text))


def as_pattern(text: str) -> Pattern:
    blanks = {character: blank for blank, character in BLANKS.items()}
    return tuple(blanks.get(part, part) for part in re.split(f"([{_ANY_BLANK}])", text) if part)


def _common(one: list[str], other: list[str]) -> list[str]:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    return [atom for atom, _ in pairs]
