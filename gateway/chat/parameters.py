"""A tool's parameters: what of its schema can be enforced, and what that says of each value.

An agent sends dozens of tools written by others. A keyword that cannot be enforced is left out of
the grammar, since refusing it would refuse the whole agent. The model still reads it in the prompt.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from operator import and_, or_
from typing import Any

from gateway.chat.conversation import Tool
from gateway.chat.schema import Node, check_depth, close, resolve

TYPES = frozenset({"string", "number", "boolean", "null", "array", "object"})
MAX_PATTERN = 2000  # characters

_NOT_PORTABLE = re.compile(
    r"""
    \(\?(?!:|i\)|P<)                    # lookarounds, and most flags
    | \\[0-9bBZ<>] | \\u[dD][89a-fA-F]  # back references, boundaries, surrogates
    | \[\^?\] | \[[^\]]*\[              # empty and nested classes
    | && | -- | ~~ | \|\|               # operators on classes
    | \{(?![0-9]+,?[0-9]*\})            # a brace that is no repetition
    """,
    re.VERBOSE,
)


@dataclass(frozen=True, slots=True)
class Kind:
    """The JSON types that a value can have and, if it is one of a few, the strings it can be."""

    types: frozenset[str] = TYPES
    strings: frozenset[str] | None = None

    def __and__(self, other: "Kind") -> "Kind":
        known = [kind.strings for kind in (self, other) if kind.strings is not None]
        return Kind(self.types & other.types, frozenset.intersection(*known) if known else None)

    def __or__(self, other: "Kind") -> "Kind":
        sets = [kind.strings for kind in (self, other) if "string" in kind.types]
        known = [strings for strings in sets if strings is not None]
        strings = frozenset[str]().union(*known) if len(known) == len(sets) else None
        return Kind(self.types | other.types, strings)


@dataclass(frozen=True, slots=True)
class Shape:
    """An object's properties, for the formats that do not write it as JSON."""

    properties: dict[str, Node]
    required: frozenset[str]
    others: Node  # the schema of the properties not named; False if there can be none


class Parameters:
    def __init__(self, tool: Tool) -> None:
        declared = {"properties": {}} if not tool.parameters else tool.parameters
        check_depth(declared, "tools")
        relaxed = _relax(declared, declared) | {"type": "object"}
        self.schema = replace(close(relaxed, "tools"), lenient=True)
        self._kinds: dict[int, tuple[Node, Kind]] = {}

    def kind(self, node: Node) -> Kind:
        if isinstance(node, bool):
            return Kind() if node else Kind(frozenset())
        if id(node) not in self._kinds:
            self._kinds[id(node)] = node, Kind()  # the answer for a schema that refers to itself
            self._kinds[id(node)] = node, self._find_kind(node)
        return self._kinds[id(node)][1]

    def shape(self, node: Node) -> Shape:
        parts = list(self.schema.parts(node))
        branched = any("anyOf" in part or "oneOf" in part for part in parts)
        found: dict[str, list[Node]] = {}
        for part in parts:
            for name, value in part.get("properties", {}).items():
                found.setdefault(name, []).extend([] if value is True else [value])
        properties = {name: _join(values, branched) for name, values in found.items()}
        others = [part["additionalProperties"] for part in parts if "additionalProperties" in part]
        return Shape(
            {name: value for name, value in properties.items() if self.kind(value).types},
            self._required(node, {}),
            others[0] if others else True,
        )

    def _required(self, node: Node, known: dict[int, frozenset[str]]) -> frozenset[str]:
        """The properties that an object has whichever branch it takes."""
        if isinstance(node, bool) or id(node) in known:
            return known.get(id(node), frozenset())
        known[id(node)] = frozenset()
        names = frozenset(node.get("required", ()))
        targets = [self.schema.target(node["$ref"])] if "$ref" in node else []
        for part in (*targets, *node.get("allOf", ())):
            names |= self._required(part, known)
        for key in ("anyOf", "oneOf"):
            if branches := [b for b in node.get(key, ()) if "object" in self.kind(b).types]:
                names |= reduce(and_, (self._required(branch, known) for branch in branches))
        known[id(node)] = names
        return names

    def _find_kind(self, node: dict[str, Any]) -> Kind:
        kind = Kind()
        if "type" in node:
            kind &= Kind(frozenset(n.replace("integer", "number") for n in _names(node["type"])))
        if values := [node["const"]] if "const" in node else node.get("enum"):
            strings = frozenset(value for value in values if isinstance(value, str))
            kind &= Kind(frozenset(map(type_of, values)), strings)
        if "$ref" in node:
            kind &= self.kind(self.schema.target(node["$ref"]))
        for part in node.get("allOf", ()):
            kind &= self.kind(part)
        for key in {"anyOf", "oneOf"} & node.keys():
            kind &= reduce(or_, map(self.kind, node[key]))
        return kind


def type_of(value: Any) -> str:
    names = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}
    return names.get(type(value), "number")


def _join(nodes: list[Node], branched: bool) -> Node:
    if len(nodes) > 1:
        return {"anyOf" if branched else "allOf": nodes}
    return nodes[0] if nodes else True


def _relax(node: Any, root: Node) -> Any:
    if not isinstance(node, dict):
        return node is not False
    result: dict[str, Any] = {}
    for key, value in node.items():
        if not _USABLE.get(key, lambda _: True)(value):
            continue
        if key in ("properties", "$defs", "definitions"):
            result[key] = {name: _relax(item, root) for name, item in value.items()}
        elif key in ("allOf", "anyOf", "oneOf", "prefixItems"):
            result[key] = [_relax(item, root) for item in value]
        elif key in ("items", "additionalProperties"):
            result[key] = _relax(value, root)
        elif key != "$ref" or _resolves(root, value):
            result[key] = value
    if "patternProperties" in node:
        result["additionalProperties"] = True
    if node.get("nullable") is True and "type" in result:  # OpenAPI's way to admit null
        result["type"] = list(dict.fromkeys([*_names(result["type"]), "null"]))
    return result


def _resolves(root: Node, reference: Any) -> bool:
    try:
        resolve(root, reference)
    except LookupError:
        return False
    return True


def _names(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_type(value: Any) -> bool:
    return value != [] and all(name in (*TYPES, "integer") for name in _names(value))


def _is_pattern(value: Any) -> bool:
    """Whether llguidance, which has Rust's regular expressions, should take it."""
    if not isinstance(value, str) or len(value) > MAX_PATTERN or _NOT_PORTABLE.search(value):
        return False
    try:
        re.compile(value)
    except (re.error, OverflowError, RecursionError):
        return False
    return True


def _is_a(*types: type) -> Callable[[Any], bool]:
    return lambda value: type(value) in types


_USABLE: dict[str, Callable[[Any], bool]] = {
    "type": _is_type,
    "pattern": _is_pattern,
    "format": _is_a(str),
    "required": lambda value: isinstance(value, list) and all(isinstance(n, str) for n in value),
    "multipleOf": lambda value: type(value) is int and 0 < value < 2**16,
    **dict.fromkeys(("properties", "$defs", "definitions"), _is_a(dict)),
    **dict.fromkeys(("items", "additionalProperties"), _is_a(dict, bool)),
    **dict.fromkeys(
        ("enum", "allOf", "anyOf", "oneOf", "prefixItems"),
        lambda value: isinstance(value, list) and value != [],
    ),
    **dict.fromkeys(
        ("minLength", "maxLength", "minItems", "maxItems"),
        lambda value: type(value) is int and 0 <= value < 2**16,
    ),
    **dict.fromkeys(
        ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
        lambda value: type(value) in (int, float) and abs(value) <= 2**53,
    ),
    **dict.fromkeys(
        ("patternProperties", "minProperties", "maxProperties", "additionalItems"), lambda _: False
    ),
}
