"""Where a `$ref` points. Nothing outside the schema is ever fetched."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from gateway.chat.schema import MAX_DEPTH, Node, resolve

_HOLD_DATA = ("const", "enum", "default", "examples")


class References:
    def __init__(self, root: Node) -> None:
        self._root = root

    def find(self, reference: Any) -> tuple[str, Node]:
        """The place and the schema, by pointer, `$id` or anchor. Or LookupError."""
        if not isinstance(reference, str):
            raise LookupError
        base, _, fragment = reference.partition("#")
        if fragment[:1] in ("", "/"):
            place = (self._names[base] if base else "#") + unquote(fragment)
        else:
            place = self._names[f"#{fragment}"]
        return place, resolve(self._root, place)

    def followed(self, node: Any) -> dict[str, Any]:
        """`node`, or what it refers to. Empty if that is unknown."""
        try:
            node = self.find(node["$ref"])[1] if isinstance(node, dict) and "$ref" in node else node
        except LookupError:
            return {}
        return node if isinstance(node, dict) else {}

    def leads_nowhere(self, node: Any) -> bool:
        """Whether each reference leads only to the next. No value would ever begin."""
        for _ in range(MAX_DEPTH):
            node = self.followed(node)
            if "$ref" not in node:
                return False
        return True

    @cached_property
    def _names(self) -> dict[str, str]:
        names: dict[str, str] = {}
        for place, node in _objects("#", self._root):
            for key, lead in (("$id", ""), ("id", ""), ("$anchor", "#"), ("$dynamicAnchor", "#")):
                if isinstance(name := node.get(key), str):
                    name = lead + name.removesuffix("#")
                    names.setdefault(name, place)
                    names.setdefault(name.rpartition("/")[2], place)  # as a relative reference
        return names


def within(place: str, *steps: str | int) -> str:
    return "/".join([place, *(str(s).replace("~", "~0").replace("/", "~1") for s in steps)])


def _objects(place: str, value: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(value, dict):
        yield place, value
        for key in value:
            if key not in _HOLD_DATA:
                yield from _objects(within(place, key), value[key])
    elif isinstance(value, list):
        for position, item in enumerate(value):
            yield from _objects(within(place, position), item)
