"""The grammar of values that nest as JSON does. An object's members may come in any order.

llguidance's own compiler holds properties to the schema's order. A model that prefers another
would lose an optional argument, or give one argument the value of the next.
"""

import json
from collections.abc import Callable, Collection, Iterator
from typing import Any

from gateway.chat.lark import MAX_TRACKED, Lark, either, quote
from gateway.chat.parameters import Parameters
from gateway.chat.schema import WHITESPACE, Node

Part = dict[str, Any]

_UNIONS = ("anyOf", "oneOf")
_NOT_OF_THE_PART = frozenset({"$ref", "allOf", "description", "title", "default", "examples"})
# An object or array with one of these is left to llguidance, where the notation allows it.
_INTRICATE = {*_UNIONS, "const", "enum", "prefixItems"}
_INTRICATE |= {"patternProperties", "minProperties", "maxProperties"}
_STRING = r'/"([^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u[0-9a-fA-F]{4})*"/'


class Values:
    """Writes rules for JSON. Another notation overrides how keys and scalars are spelled."""

    def __init__(self, lark: Lark, parameters: Parameters) -> None:
        self.lark, self.parameters = lark, parameters
        self.space = lark.lexeme(f"/{WHITESPACE}/") + "?"

    def value(self, node: Node, types: Collection[str] | None = None) -> str:
        parts = conjuncts(self.parameters, node)
        node = {"allOf": parts} if parts else True
        allowed = sorted(t for t in self.parameters.kind(node).types if not types or t in types)
        name, new = self.lark.declare((type(self), self.parameters, json.dumps(parts), *allowed))
        if new:
            self.lark.define(name, either(self._ways(parts, allowed)))
        return name

    def members(self, node: Node, member: Callable[[str, Node], str], separator: str) -> str:
        """`member` makes the rule for one, from those for its key and from its schema."""
        parts = conjuncts(self.parameters, node)
        if alternatives := branches(self.parameters, parts, {"object"}):
            return either(self.members(each, member, separator) or '""' for each in alternatives)
        self._relax(parts)
        shape = self.parameters.shape(node)
        is_open = bool(self.parameters.kind(shape.others).types)
        unlisted = sorted(shape.required - shape.properties.keys()) if is_open else []
        properties = shape.properties | dict.fromkeys(unlisted, shape.others)
        if shape.required - properties.keys():  # no object fits, and the compiler will say why
            return self.compiled(node, ["object"])
        if len(shape.required) > MAX_TRACKED:
            self.parameters.relax(f"more than {MAX_TRACKED} required properties")
        rules = {key: member(self.key(key), value) for key, value in properties.items()}
        return self.lark.any_order(
            [rule for key, rule in rules.items() if key in shape.required],
            [rule for key, rule in rules.items() if key not in shape.required],
            member(self.other_key(properties), shape.others) if is_open else "",
            separator,
        )

    def key(self, key: str) -> str:
        return quote(quote(key))

    def other_key(self, named: Collection[str]) -> str:
        return self.lark.lexeme(_STRING + "".join(f" & ~{self.key(key)}" for key in named))

    def scalars(self, node: Node, types: list[str]) -> Iterator[str]:
        grammar = self.parameters.grammar
        yield grammar.as_json_string(self.lark) if grammar else self.compiled(node, types)

    def intricate(self, node: Node, name: str) -> str:
        return self.compiled(node, [name])

    def compiled(self, node: Node, types: list[str]) -> str:
        return self.lark.rule(self.parameters.schema.expression({"allOf": [node], "type": types}))

    def object(self, node: Node) -> str:
        def member(key: str, value: Node) -> str:
            return f'{key} ":" {self.space} {self.value(value)}'

        members = self.members(node, member, f'"," {self.space}')
        return f'"{{" {self.space} {members} {self.space} "}}"'

    def array(self, node: Node) -> str:
        items = self.items(node, self.value, f'"," {self.space}')
        return f'"[" {self.space} {items} {self.space} "]"'

    def items(self, node: Node, item: Callable[[Node], str], separator: str) -> str:
        parts = conjuncts(self.parameters, node)
        self._relax(parts)
        schema = item_schema(self.parameters, node)
        least = max((part.get("minItems", 0) for part in parts), default=0)
        most = min((part["maxItems"] for part in parts if "maxItems" in part), default=None)
        if most == 0 or not self.parameters.kind(schema).types:
            return ""
        times = f"{max(least - 1, 0)},{'' if most is None else most - 1}"
        more = "" if most == 1 else f"({separator} {item(schema)}){{{times}}}"
        return f"({item(schema)} {more}){'' if least else '?'}"

    def _ways(self, parts: list[Part], types: list[str]) -> Iterator[str]:
        if alternatives := branches(self.parameters, parts, types):
            yield from (self.value(each, types) for each in alternatives)
            return
        node: Node = {"allOf": parts} if parts else True
        intricate = any(_INTRICATE & part.keys() for part in parts)
        for name, rule in (("object", self.object), ("array", self.array)):
            if name in types:
                yield (self.intricate(node, name) if intricate else "") or rule(node)
        if scalars := [name for name in types if name not in ("object", "array")]:
            yield from self.scalars(node, scalars)

    def _relax(self, parts: list[Part]) -> None:
        for keyword in sorted(_INTRICATE & {key for part in parts for key in part}):
            self.parameters.relax(f'"{keyword}" in this model\'s syntax')


def branches(parameters: Parameters, parts: list[Part], types: Collection[str]) -> list[Node]:
    """Where `parts` hold one union, its branches of these types, each joined with the rest.

    Several unions would multiply, and are left whole.
    """
    unions = [(part, key) for part in parts for key in _UNIONS if key in part]
    if len(unions) != 1:
        return []
    [(union, key)] = unions
    rest = [part for part in parts if part is not union]
    rest.append({name: value for name, value in union.items() if name != key})
    joined: list[Node] = [{"allOf": [*rest, branch]} for branch in union[key]]
    return [node for node in joined if parameters.kind(node).types & set(types)]


def conjuncts(parameters: Parameters, node: Node) -> list[Part]:
    """All that holds of `node` whichever branch it takes, with no reference or annotation."""
    found: list[Part] = []
    seen, stack = set(), [node]
    while stack:
        part = stack.pop()
        if part is False:
            return [{"allOf": [False]}]
        if part is True or id(part) in seen:
            continue
        seen.add(id(part))
        stack += reversed(part.get("allOf", ()))
        stack += [parameters.schema.target(part["$ref"])] if "$ref" in part else []
        own = {key: value for key, value in part.items() if key not in _NOT_OF_THE_PART}
        if own and own not in found:
            found.append(own)
    return found


def item_schema(parameters: Parameters, node: Node) -> Node:
    """What any item of an array may be, wherever it stands."""
    parts = list(parameters.schema.parts(node))
    items = [item for part in parts for item in part.get("prefixItems", ())]
    items += [part["items"] for part in parts if "items" in part]
    return {"anyOf": items} if len(items) > 1 else next(iter(items), True)
