"""A tool's parameters: the enforced part of its schema, and the types that it allows."""

import logging
from dataclasses import dataclass
from functools import lru_cache, reduce
from operator import and_, or_
from typing import Any

from gateway.chat.conversation import Tool
from gateway.chat.errors import ChatError
from gateway.chat.inputs.grammar import InputGrammar
from gateway.chat.relaxing.normalize import listed_values, type_names, type_of
from gateway.chat.relaxing.relax import WHOLE, Omission, Relaxed, quote_for_message
from gateway.chat.schema import Node, close_objects

log = logging.getLogger(__name__)

TYPES = frozenset({"string", "number", "boolean", "null", "array", "object"})

_NO_PARAMETERS = {"additionalProperties": False}


@dataclass(frozen=True, slots=True)
class ValueTypes:
    """The JSON types that a value can have and, for an enum, the strings that it can be."""

    types: frozenset[str] = TYPES
    strings: frozenset[str] | None = None

    def __and__(self, other: "ValueTypes") -> "ValueTypes":
        known = [kind.strings for kind in (self, other) if kind.strings is not None]
        return ValueTypes(
            self.types & other.types, frozenset.intersection(*known) if known else None
        )

    def __or__(self, other: "ValueTypes") -> "ValueTypes":
        sets = [kind.strings for kind in (self, other) if "string" in kind.types]
        known = [strings for strings in sets if strings is not None]
        strings = frozenset[str]().union(*known) if len(known) == len(sets) else None
        return ValueTypes(self.types | other.types, strings)


@dataclass(frozen=True, slots=True)
class ObjectShape:
    """An object's properties, gathered from all the parts and branches of its schema."""

    properties: dict[str, Node]
    required: frozenset[str]
    others: Node  # the schema of the properties not named; False if there can be none


class Parameters:
    """A tool's relaxed schema, with the queries that grammars and readers make of it."""

    def __init__(self, tool: Tool) -> None:
        relaxed = relaxed_parameters(tool)
        self._tool = tool
        if tool.strict and relaxed.omissions:
            self.relax(str(relaxed.omissions[0]))
        self.schema = close_objects(relaxed.root)
        self.grammar = InputGrammar(tool.name, tool.grammar) if tool.grammar else None
        self._types_by_node: dict[int, tuple[Node, ValueTypes]] = {}

    def relax(self, what: str) -> None:
        """Warn that the grammar leaves `what` out. For a strict tool, raise ChatError."""
        name = quote_for_message(self._tool.name)
        if self._tool.strict:
            problem = f"the tool {name} is strict, but the grammar cannot enforce {what}"
            raise ChatError(f"{problem}; take that out, or leave out strict", "tools")
        _warn_relaxed(name, what)

    def value_types(self, node: Node) -> ValueTypes:
        """Return the types that `node` allows."""
        if isinstance(node, bool):
            return ValueTypes() if node else ValueTypes(frozenset())
        if id(node) not in self._types_by_node:
            # The first entry is the answer for a schema that refers to itself.
            self._types_by_node[id(node)] = node, ValueTypes()
            self._types_by_node[id(node)] = node, self._find_types(node)
        return self._types_by_node[id(node)][1]

    def shape(self, node: Node) -> ObjectShape:
        """Return the properties of the object that `node` describes."""
        parts = list(self.schema.parts(node))
        branched = any("anyOf" in part or "oneOf" in part for part in parts)
        found: dict[str, list[Node]] = {}
        for part in parts:
            for name, value in part.get("properties", {}).items():
                schemas = found.setdefault(name, [])
                if value is not True:
                    schemas.append(value)
        properties = {name: _join_schemas(values, branched) for name, values in found.items()}
        others = [part["additionalProperties"] for part in parts if "additionalProperties" in part]
        return ObjectShape(
            {name: value for name, value in properties.items() if self.value_types(value).types},
            self._required(node, {}),
            others[0] if others else True,
        )

    def _required(self, node: Node, known: dict[int, frozenset[str]]) -> frozenset[str]:
        """Return the properties that an object has whichever branch it takes."""
        if isinstance(node, bool) or id(node) in known:
            return known.get(id(node), frozenset())
        known[id(node)] = frozenset()
        names = frozenset(node.get("required", ()))
        if "$ref" in node:
            names |= self._required(self.schema.target(node["$ref"]), known)
        for part in node.get("allOf", ()):
            names |= self._required(part, known)
        for key in ("anyOf", "oneOf"):
            if branches := [b for b in node.get(key, ()) if "object" in self.value_types(b).types]:
                names |= reduce(and_, (self._required(branch, known) for branch in branches))
        known[id(node)] = names
        return names

    def _find_types(self, node: dict[str, Any]) -> ValueTypes:
        kind = ValueTypes()
        if "type" in node:
            kind &= ValueTypes(frozenset(n.replace("integer", "number") for n in type_names(node)))
        if values := listed_values(node):
            strings = frozenset(value for value in values if isinstance(value, str))
            kind &= ValueTypes(frozenset(map(type_of, values)), strings)
        if "$ref" in node:
            kind &= self.value_types(self.schema.target(node["$ref"]))
        for part in node.get("allOf", ()):
            kind &= self.value_types(part)
        for key in {"anyOf", "oneOf"} & node.keys():
            kind &= reduce(or_, map(self.value_types, node[key]))
        return kind


@lru_cache(1024)
def _warn_relaxed(name: str, what: str) -> None:
    """Log an omission. The cache keeps it from being logged for every request."""
    log.warning("the tool %s is relaxed: the grammar does not enforce %s", name, what)


def _join_schemas(nodes: list[Node], branched: bool) -> Node:
    if len(nodes) > 1:
        return {"anyOf" if branched else "allOf": nodes}
    return nodes[0] if nodes else True


def relaxed_parameters(tool: Tool) -> Relaxed:
    """Relax a tool's schema. The result describes an object, whatever the schema says."""
    declared = _NO_PARAMETERS if tool.parameters is None else tool.parameters
    relaxed = Relaxed(declared, tool.skipped, of_tool=True)
    root = relaxed.root
    if not isinstance(root, dict) or "object" not in (type_names(root) or ["object"]):
        relaxed.omissions.append(
            Omission(f"{WHOLE}/type", "arguments are always an object", contradicts=True)
        )
    relaxed.root = (root if isinstance(root, dict) else {}) | {"type": "object"}
    return relaxed
