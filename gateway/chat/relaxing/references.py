"""Resolve a schema's `$ref`s. Nothing outside the schema is ever fetched."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from gateway.chat.schema import MAX_DEPTH, Node, resolve

_HOLD_DATA = ("const", "enum", "default", "examples")


class References:
    """Looks up references within one schema."""

    def __init__(self, root: Node) -> None:
        self._root = root

    def find(self, reference: Any) -> tuple[str, Node]:
        """Return a reference's place and schema, by pointer, `$id` or anchor. Raise LookupError."""
        if not isinstance(reference, str):
            raise LookupError
        base, _, fragment = reference.partition("#")
        if fragment[:1] in ("", "/"):
            place = (self._places_by_name[base] if base else "#") + unquote(fragment)
        else:
            place = self._places_by_name[f"#{fragment}"]
        return place, resolve(self._root, place)

    def follow(self, node: Any) -> dict[str, Any]:
        """Return `node`, or what it refers to. Return an empty schema if that is unknown."""
        try:
            if isinstance(node, dict) and "$ref" in node:
                _, node = self.find(node["$ref"])
        except LookupError:
            return {}
        return node if isinstance(node, dict) else {}

    def leads_nowhere(self, node: Any) -> bool:
        """Return whether each reference leads only to another, so that no value would begin."""
        for _ in range(MAX_DEPTH):
            node = self.follow(node)
            if "$ref" not in node:
                return False
        return True

    @cached_property
    def _places_by_name(self) -> dict[str, str]:
        names: dict[str, str] = {}
        for place, node in _walk_objects("#", self._root):
            for key, lead in (("$id", ""), ("id", ""), ("$anchor", "#"), ("$dynamicAnchor", "#")):
                name = node.get(key)
                if isinstance(name, str):
                    name = lead + name.removesuffix("#")
                    names.setdefault(name, place)
                    names.setdefault(name.rpartition("/")[2], place)  # as a relative reference
        return names


def child_place(place: str, key: str | int) -> str:
    """Append `key` to the JSON pointer `place`."""
    return f"{place}/{str(key).replace('~', '~0').replace('/', '~1')}"


def _walk_objects(place: str, value: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(value, dict):
        yield place, value
        for key in value:
            if key not in _HOLD_DATA:
                yield from _walk_objects(child_place(place, key), value[key])
    elif isinstance(value, list):
        for position, item in enumerate(value):
            yield from _walk_objects(child_place(place, position), item)
