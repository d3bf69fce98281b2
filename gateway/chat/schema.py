"""JSON schemas, rewritten into what llguidance should enforce."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from gateway.chat.errors import ChatError
from gateway.http.lanes import stop_if_abandoned

Node = dict[str, Any] | bool

MAX_DEPTH = 64
MAX_VALUES = 2**17
# Allowed once between tokens. Left unbounded, a small model indents until its limit.
WHITESPACE = r" |\n[ \t]{0,32}"

# Without the second, a model that begins "\u00" for an accent must end it as a control character.
_OPTIONS = {"whitespace_pattern": WHITESPACE, "json_allow_general_unicode_escapes": True}
_DEFINITIONS = "#/$defs/"
_BRANCHES = ("allOf", "anyOf", "oneOf")
_HOLD_A_MAP = ("properties", "patternProperties")
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalProperties")


@dataclass(frozen=True, slots=True)
class Schema:
    """A schema with closed objects, in which every reference points into `definitions`."""

    root: Node
    definitions: dict[str, Node]

    def target(self, reference: str) -> Node:
        return self.definitions[reference.removeprefix(_DEFINITIONS)]

    def parts(self, node: Node) -> Iterator[dict[str, Any]]:
        """`node`, and all that describes the same value through references and branches."""
        return _parts(node, self.target)

    def answer(self) -> str:
        return self.expression(self.root)

    def expression(self, node: Node) -> str:
        """`node`, which is the root or lies within it, in llguidance's Lark syntax."""
        return f"%json {json.dumps(self.document(node))}"

    def document(self, node: Node) -> dict[str, Any]:
        body: dict[str, Any] = dict(node) if isinstance(node, dict) else {"allOf": [node]}
        if '"$ref"' in json.dumps(body):
            body["$defs"] = self.definitions
        return body | {"x-guidance": _OPTIONS}


def close(relaxed: Node) -> Schema:
    """Where an object names properties, forbids others, unless it speaks of them itself."""
    return _Closer(relaxed).run()


def check_depth(value: Any, field: str) -> None:
    level, n_values = [value], 0
    for _ in range(MAX_DEPTH + 1):
        groups = list(map(_children, level))
        if (n_values := n_values + sum(map(len, groups))) > MAX_VALUES:
            raise ChatError(f"{field} holds more than the limit of {MAX_VALUES} values", field)
        level = [child for group in groups for child in group]
        if not level:
            return
    raise ChatError(f"{field} is nested more than {MAX_DEPTH} levels deep", field)


def resolve(root: Node, reference: str) -> Node:
    """Follows a JSON pointer such as `#/$defs/name`."""
    node: Any = root
    for step in reference.split("/")[1:]:
        if isinstance(node, list):
            node = {str(position): item for position, item in enumerate(node)}
        key = step.replace("~1", "/").replace("~0", "~")
        node = node.get(key) if isinstance(node, dict) else None
    if not isinstance(node, dict | bool):
        raise LookupError(f"$ref {reference!r} points at no schema")
    return node


class _Closer:
    """Where several schemas describe one object, as under `allOf`, closing each would forbid the
    others' properties. Those are `shared`: they stay open, and the whole is closed over them."""

    def __init__(self, root: Node) -> None:
        self._root = root
        self._names: dict[tuple[str, bool], str] = {}
        self._pending: list[tuple[str, Node, bool]] = []

    def run(self) -> Schema:
        root, definitions = self._rewrite(self._root), {}
        while self._pending:
            name, target, shared = self._pending.pop()
            definitions[name] = self._rewrite(target, shared)
        return Schema(root, definitions)

    def _rewrite(self, node: Any, shared: bool = False) -> Any:
        stop_if_abandoned()
        if isinstance(node, list):
            return [self._rewrite(item, shared) for item in node]
        if not isinstance(node, dict):
            return node
        joint = _count_descriptions(node) > 1
        result: dict[str, Any] = {}
        for key, value in node.items():
            if key == "$ref":
                result[key] = self._refer(value, shared or joint)
            elif key in _BRANCHES:
                result[key] = self._rewrite(value, shared or joint)
            elif key in _HOLD_SCHEMAS:
                result[key] = self._rewrite(value)
            elif key in _HOLD_A_MAP:
                result[key] = {name: self._rewrite(item) for name, item in value.items()}
            elif key != "$defs":
                result[key] = value
        if not shared and (joint or "properties" in node):
            return self._closed(node, result)
        return result

    def _closed(self, node: dict[str, Any], result: dict[str, Any]) -> dict[str, Any]:
        parts = list(_parts(node, lambda reference: resolve(self._root, reference)))
        named = [part["properties"] for part in parts if "properties" in part]
        own = result.pop("properties", {})
        if not named:
            return result
        if not any({"type", "anyOf", "oneOf"} & part.keys() for part in parts):
            result["type"] = "object"
        if any("additionalProperties" in part for part in parts):
            return {"properties": own, **result}
        required = [name for part in parts for name in _listed(part, "required")]
        names = [name for group in (*named, required) for name in group]
        properties = dict.fromkeys(names, True) | own
        return {"properties": properties, **result, "additionalProperties": False}

    def _refer(self, reference: Any, shared: bool) -> str:
        target = resolve(self._root, reference)
        if (reference, shared) not in self._names:
            name = self._names[reference, shared] = f"d{len(self._names)}"
            self._pending.append((name, target, shared))
        return _DEFINITIONS + self._names[reference, shared]


def _count_descriptions(node: dict[str, Any]) -> int:
    single = ("properties", "required", "$ref", "anyOf", "oneOf")
    count = len(_listed(node, "allOf")) + sum(key in node for key in single)
    return count - ("properties" in node and "required" in node)


def _parts(node: Node, follow: Callable[[Any], Node]) -> Iterator[dict[str, Any]]:
    seen, stack = set(), [node]
    while stack:
        part = stack.pop()
        if isinstance(part, dict) and id(part) not in seen:
            seen.add(id(part))
            yield part
            stack += reversed([branch for key in _BRANCHES for branch in _listed(part, key)])
            if "$ref" in part:
                stack.append(follow(part["$ref"]))


def _listed(node: dict[str, Any], key: str) -> list[Any]:
    value = node.get(key)
    return value if isinstance(value, list) else []


def _children(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else []
