"""Compare texts that a template wrote, atom by atom. An atom is a marker, word or character."""

import re
from itertools import takewhile

from gateway.chat.pattern import Pattern, Placeholder

# While texts are compared, a private-use character stands for each placeholder.
PLACEHOLDERS = {Placeholder.NAME: "\ue000", Placeholder.ID: "\ue001", Placeholder.INDEX: "\ue002"}
_ANY_PLACEHOLDER = "".join(PLACEHOLDERS.values())
MARKER = re.compile(rf"<[^<>\s{_ANY_PLACEHOLDER}]+>|\[/?[A-Z_]+\]")
_ATOM = re.compile(rf"{MARKER.pattern}|\w+|.", re.DOTALL)


def atoms(text: str) -> list[str]:
    return _ATOM.findall(text)


def common_start(one: str, other: str) -> str:
    return "".join(_common_prefix(atoms(one), atoms(other)))


def common_end(one: str, other: str) -> str:
    return "".join(_common_prefix(atoms(one)[::-1], atoms(other)[::-1])[::-1])


def first_marker(text: str) -> str:
    """Return the marker that `text` begins with, after any whitespace, or an empty string."""
    found = MARKER.match(text.lstrip())
    return found[0] if found else ""


def last_marker(text: str) -> str:
    return first_marker("".join(atoms(text.rstrip())[-1:]))


def with_indexes(text: str) -> str:
    """Replace each number with the placeholder for a call's index."""
    index = PLACEHOLDERS[Placeholder.INDEX]
    return "".join(index if atom.isdigit() else atom for atom in atoms(text))


def as_pattern(text: str) -> Pattern:
    """Turn text with placeholder characters into a pattern."""
    by_character = {character: placeholder for placeholder, character in PLACEHOLDERS.items()}
    parts = re.split(f"([{_ANY_PLACEHOLDER}])", text)
    return tuple(by_character.get(part, part) for part in parts if part)


def _common_prefix(one: list[str], other: list[str]) -> list[str]:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    return [atom for atom, _ in pairs]
