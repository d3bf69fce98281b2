"""A tool's parameters: what of its schema is enforced, and what that says of each value."""

import logging
from dataclasses import dataclass
from functools import lru_cache, reduce
from operator import and_, or_
from typing import Any

from gateway.chat.conversation import Tool
from gateway.chat.errors import ChatError
from gateway.chat.inputs.grammar import InputGrammar
from gateway.chat.relaxing.relax import WHOLE, Omission, Relaxed, shown
from gateway.chat.relaxing.spellings import type_names, type_of
from gateway.chat.schema import Node, close

log = logging.getLogger(__name__)

TYPES = frozenset({"string", "number", "boolean", "null", "array", "object"})

_NO_PARAMETERS = {"additionalProperties": False}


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
        relaxed = relaxed_parameters(tool)
        self._tool = tool
        if tool.strict and relaxed.omissions:
            self.relax(str(relaxed.omissions[0]))
        self.schema = close(relaxed.root)
        self.grammar = InputGrammar(tool.name, tool.grammar) if tool.grammar else None
        self._kinds: dict[int, tuple[Node, Kind]] = {}

    def relax(self, what: str) -> None:
        """Say that the grammar leaves something out, which a strict tool does not allow."""
        name = shown(self._tool.name)
        if self._tool.strict:
            problem = f"the tool {name} is strict, but the grammar cannot enforce {what}"
            raise ChatError(f"{problem}; take that out, or leave out strict", "tools")
        warn_relaxed(name, what)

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
            kind &= Kind(frozenset(n.replace("integer", "number") for n in type_names(node)))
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


@lru_cache(1024)
def warn_relaxed(name: str, what: str) -> None:
    log.warning("the tool %s is relaxed: the grammar does not enforce %s", name, what)


def _join(nodes: list[Node], branched: bool) -> Node:
    if len(nodes) > 1:
        return {"anyOf" if branched else "allOf": nodes}
    return nodes[0] if nodes else True


def relaxed_parameters(tool: Tool) -> Relaxed:
    """Arguments are an object, whatever the schema says."""
    declared = _NO_PARAMETERS if tool.parameters is None else tool.parameters
    relaxed = Relaxed(declared, tool.skipped, of_tool=True)
    root = relaxed.root
    if not isinstance(root, dict) or "object" not in (type_names(root) or ["object"]):
        relaxed.omissions.append(
            Omission(f"{WHOLE}/type", "arguments are always an object", contradicts=True)
        )
    relaxed.root = (root if isinstance(root, dict) else {}) | {"type": "object"}
    return relaxed
