"""Past reasoning, under all its names."""

from collections.abc import Iterable

from gateway.routes.history.part import HistoryPart
from gateway.routes.history.signature import thought_in

_TYPES = ("thinking", "reasoning", "reasoning_content", "reasoning_text", "summary_text")
_SEALED_TYPES = ("redacted_thinking", "redacted-reasoning")
_PLACES = ("text", "thinking", "reasoning", "reasoning_content", "content", "summary")


def is_thought(part: HistoryPart) -> bool:
    return part.type in _TYPES + _SEALED_TYPES or part.type.startswith("reasoning.")


def thought_of(part: HistoryPart) -> str:
    """The thought itself, or else its summary. Empty if another server has encrypted it."""
    for key in _PLACES:
        value = part.data.get(key)
        if text := value if isinstance(value, str) else thoughts_of(part.parts(key)):
            return text
    return thought_in(part.text("signature"))


def thoughts_of(parts: Iterable[HistoryPart], separator: str = "\n") -> str:
    return separator.join(filter(None, map(thought_of, parts)))
