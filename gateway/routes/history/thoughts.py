"""Reads the reasoning of past turns, under all the names that clients give it."""

from collections.abc import Iterable

from gateway.routes.history.part import HistoryPart
from gateway.routes.history.signature import thought_in

_TYPES = ("thinking", "reasoning", "reasoning_content", "reasoning_text", "summary_text")
_ENCRYPTED_TYPES = ("redacted_thinking", "redacted-reasoning")
_TEXT_KEYS = ("text", "thinking", "reasoning", "reasoning_content", "content", "summary")


def is_thought(part: HistoryPart) -> bool:
    return part.type in _TYPES + _ENCRYPTED_TYPES or part.type.startswith("reasoning.")


def thought_of(part: HistoryPart) -> str:
    """Return a part's reasoning, or else its summary, or "" if another server encrypted it."""
    for key in _TEXT_KEYS:
        value = part.data.get(key)
        text = value if isinstance(value, str) else thoughts_of(part.parts(key))
        if text:
            return text
    return thought_in(part.text("signature"))


def thoughts_of(parts: Iterable[HistoryPart], separator: str = "\n") -> str:
    return separator.join(filter(None, map(thought_of, parts)))
