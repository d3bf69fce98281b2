"""Reads the JSON objects of a history. They come in some eighty types, too many to model."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import orjson

from gateway.http.errors import invalid


@dataclass(frozen=True, slots=True)
class HistoryPart:
    """One JSON object of a history, with its place in the request for errors."""

    data: dict[str, Any]
    field: str  # where it stands in the request

    @property
    def type(self) -> str:
        return self.text("type")

    def get(self, *keys: str) -> Any:
        """Return the first of these members that is neither absent nor null."""
        return next((self.data[key] for key in keys if self.data.get(key) is not None), None)

    def text(self, *keys: str) -> str:
        """Return the first of these members that is not empty. It must be a string."""
        for key in keys:
            value = self.data.get(key)
            if not isinstance(value, str | None):
                raise invalid(f"{self.field}.{key}", "Input should be a valid string")
            if value:
                return value
        return ""

    def required(self, key: str) -> str:
        if not (text := self.text(key)):
            raise invalid(f"{self.field}.{key}", "Field required")
        return text

    def within(self, key: str) -> "HistoryPart":
        """Return the object under a key or, where a dialect does not wrap its members, this one."""
        inner = self.data.get(key)
        return HistoryPart(inner, f"{self.field}.{key}") if isinstance(inner, dict) else self

    def parts(self, key: str) -> Iterator["HistoryPart"]:
        return parts_in(self.data.get(key), f"{self.field}.{key}")


def parts_in(content: Any, field: str) -> Iterator[HistoryPart]:
    """Yield the parts of some content, which is a text, a part, or a list of either."""
    if isinstance(content, list):
        for index, item in enumerate(content):
            yield from parts_in(item, f"{field}[{index}]")
    elif isinstance(content, dict):
        yield HistoryPart(content, field)
    elif content is not None:
        yield HistoryPart({"type": "text", "text": json_text(content)}, field)


def json_text(value: Any) -> str:
    return value if isinstance(value, str) else orjson.dumps(value).decode()
