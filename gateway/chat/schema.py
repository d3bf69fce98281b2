"""Prepare a relaxed JSON schema for llguidance: close its objects, and gather its definitions."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from gateway.chat.errors import ChatError
from gateway.http.fair_limiter import stop_if_abandoned

Node = dict[str, Any] | bool

MAX_DEPTH = 64
MAX_VALUES = 2**17
# Allowed once between tokens. Left unbounded, a small model indents until its limit.
WHITESPACE = r" |\n[ \t]{0,32}"

# Without general escapes, a model that begins "\u00" for an accent must write a control code.
_OPTIONS = {"whitespace_pattern": WHITESPACE, "json_allow_general_unicode_escapes": True}
_DEFINITIONS = "#/$defs/"
BRANCH_KEYWORDS = ("allOf", "anyOf", "oneOf")
_HOLD_A_MAP = ("properties", "patternProperties")
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalProperties")


@dataclass(frozen=True, slots=True)
class Schema:
    """A schema with closed objects, in which every reference points into `definitions`."""

    root: Node
    definitions: dict[str, Node]

    def target(self, reference: str) -> Node:
        """Return the definition that a `$ref` points at."""
        return self.definitions[reference.removeprefix(_DEFINITIONS)]

    def parts(self, node: Node) -> Iterator[dict[str, Any]]:
        """Yield `node`, and each schema that it reaches through references and branches."""
        return _walk_parts(node, self.target)

    def answer(self) -> str:
        return self.expression(self.root)

    def expression(self, node: Node) -> str:
        """Return a Lark expression for `node`, which is the root or lies within it."""
        return f"%json {json.dumps(self.document(node))}"

    def document(self, node: Node) -> dict[str, Any]:
        """Return `node` as a schema that stands alone, with llguidance's options."""
        body: dict[str, Any] = dict(node) if isinstance(node, dict) else {"allOf": [node]}
        if '"$ref"' in json.dumps(body):
            body["$defs"] = self.definitions
        return body | {"x-guidance": _OPTIONS}


def close_objects(relaxed: Node) -> Schema:
    """Forbid other properties in each object that names some and has no `additionalProperties`."""
    return _Closer(relaxed).run()


def check_depth(value: Any, field: str) -> None:
    """Raise ChatError if a JSON value is nested too deeply or holds too many values."""
    level = [value]
    n_values = 0
    for _ in range(MAX_DEPTH + 1):
        groups = list(map(_children, level))
        n_values += sum(map(len, groups))
        if n_values > MAX_VALUES:
            raise ChatError(f"{field} holds more than the limit of {MAX_VALUES} values", field)
        level = [child for group in groups for child in group]
        if not level:
            return
    raise ChatError(f"{field} is nested more than {MAX_DEPTH} levels deep", field)


def resolve(root: Node, reference: str) -> Node:
    """Follow a JSON pointer such as `#/$defs/name`, or raise LookupError."""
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
    """Closes the objects of one schema.

    Where several schemas describe one object, as under `allOf`, closing each would forbid the
    others' properties. Those are `shared`: they stay open, and their parent is closed instead.
    """

    def __init__(self, root: Node) -> None:
        self._root = root
        self._names: dict[tuple[str, bool], str] = {}
        self._pending: list[tuple[str, Node, bool]] = []

    def run(self) -> Schema:
        root = self._rewrite(self._root)
        definitions = {}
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
                result[key] = self._rewrite_reference(value, shared or joint)
            elif key in BRANCH_KEYWORDS:
                result[key] = self._rewrite(value, shared or joint)
            elif key in _HOLD_SCHEMAS:
                result[key] = self._rewrite(value)
            elif key in _HOLD_A_MAP:
                result[key] = {name: self._rewrite(item) for name, item in value.items()}
            elif key != "$defs":
                result[key] = value
        if not shared and (joint or "properties" in node):
            return self._close_object(node, result)
        return result

    def _close_object(self, node: dict[str, Any], result: dict[str, Any]) -> dict[str, Any]:
        """Close `result`, the rewritten `node`, over the properties of all its parts."""
        parts = list(_walk_parts(node, lambda reference: resolve(self._root, reference)))
        named = [part["properties"] for part in parts if "properties" in part]
        properties_here = result.pop("properties", {})
        if not named:
            return result
        if not any({"type", "anyOf", "oneOf"} & part.keys() for part in parts):
            result["type"] = "object"
        if any("additionalProperties" in part for part in parts):
            return {"properties": properties_here, **result}
        required = [name for part in parts for name in _listed(part, "required")]
        names = [name for group in (*named, required) for name in group]
        properties = dict.fromkeys(names, True) | properties_here
        return {"properties": properties, **result, "additionalProperties": False}

    def _rewrite_reference(self, reference: Any, shared: bool) -> str:
        """Return a reference to the target's rewritten copy, and queue the target if it is new."""
        target = resolve(self._root, reference)
        if (reference, shared) not in self._names:
            name = f"d{len(self._names)}"
            self._names[reference, shared] = name
            self._pending.append((name, target, shared))
        return _DEFINITIONS + self._names[reference, shared]


def _count_descriptions(node: dict[str, Any]) -> int:
    """Count the schemas within `node` that describe the same value."""
    count = len(_listed(node, "allOf")) + len(node.keys() & {"$ref", "anyOf", "oneOf"})
    if "properties" in node or "required" in node:
        count += 1
    return count


def _walk_parts(node: Node, follow: Callable[[Any], Node]) -> Iterator[dict[str, Any]]:
    seen = set()
    stack = [node]
    while stack:
        part = stack.pop()
        if isinstance(part, dict) and id(part) not in seen:
            seen.add(id(part))
            yield part
            stack += reversed([branch for key in BRANCH_KEYWORDS for branch in _listed(part, key)])
            if "$ref" in part:
                stack.append(follow(part["$ref"]))


def _listed(node: dict[str, Any], key: str) -> list[Any]:
    value = node.get(key)
    return value if isinstance(value, list) else []


def _children(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else []
