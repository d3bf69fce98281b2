"""Grammar rules for values that nest as JSON does, with an object's members in any order.

llguidance's own compiler holds properties to the schema's order. A model that prefers another would
lose an optional argument, or give one argument the value of the next.
"""

import json
from collections.abc import Callable, Collection, Iterator
from typing import Any

from gateway.chat.lark import MAX_TRACKED, LarkBuilder, either, quote
from gateway.chat.parameters import Parameters
from gateway.chat.schema import WHITESPACE, Node

Part = dict[str, Any]  # one of several schemas that a value must all match

_UNIONS = ("anyOf", "oneOf")
_IGNORED_KEYWORDS = frozenset({"$ref", "allOf", "description", "title", "default", "examples"})
# An object or array with one of these is left to llguidance, where the notation allows it.
_COMPLEX_KEYWORDS = {*_UNIONS, "const", "enum", "prefixItems"}
_COMPLEX_KEYWORDS |= {"patternProperties", "minProperties", "maxProperties"}


class ValueRules:
    """Builds the rules for one tool's values in JSON. Other notations override its spelling."""

    key_regex = r'/"([^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u[0-9a-fA-F]{4})*"/'
    is_json = True  # only then can llguidance's compiler take over an object or an array

    def __init__(self, lark: LarkBuilder, parameters: Parameters) -> None:
        self.lark = lark
        self.parameters = parameters
        self.space = lark.lexeme(f"/{WHITESPACE}/") + "?"

    def value(self, node: Node, types: Collection[str] | None = None) -> str:
        """Return a rule for the values that `node` allows, or only for those of `types`."""
        parts = conjuncts(self.parameters, node)
        node = {"allOf": parts} if parts else True
        allowed = sorted(
            t for t in self.parameters.value_types(node).types if not types or t in types
        )
        name, is_new = self.lark.declare((type(self), self.parameters, json.dumps(parts), *allowed))
        if is_new:
            self.lark.define(name, either(self._alternatives(parts, allowed)))
        return name

    def members(self, node: Node, member: Callable[[str, Node], str], separator: str) -> str:
        """Match an object's members. `member` makes one's rule from its key's rule and schema."""
        parts = conjuncts(self.parameters, node)
        if alternatives := branches(self.parameters, parts, {"object"}):
            return either(self.members(each, member, separator) or '""' for each in alternatives)
        self._relax(parts)
        shape = self.parameters.shape(node)
        is_open = bool(self.parameters.value_types(shape.others).types)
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
            member(self.other_key(properties), shape.others) if is_open else None,
            separator,
        )

    def key(self, key: str) -> str:
        return quote(quote(key))

    def other_key(self, named: Collection[str]) -> str:
        """Match any key that is not among `named`."""
        return self.lark.lexeme(self.key_regex + "".join(f" & ~{self.key(key)}" for key in named))

    def scalars(self, node: Node, types: list[str]) -> Iterator[str]:
        """Yield expressions for the values of `types`, none of which is a container."""
        grammar = self.parameters.grammar
        yield grammar.as_json_string(self.lark) if grammar else self.compiled(node, types)

    def compiled(self, node: Node, types: list[str]) -> str:
        """Leave `node`, limited to `types`, to llguidance's JSON compiler."""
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
        """Match an array's items. `item` makes the rule for one from its schema."""
        parts = conjuncts(self.parameters, node)
        self._relax(parts)
        schema = item_schema(self.parameters, node)
        least = max((part.get("minItems", 0) for part in parts), default=0)
        most = min((part["maxItems"] for part in parts if "maxItems" in part), default=None)
        if most == 0 or not self.parameters.value_types(schema).types:
            return ""
        times = f"{max(least - 1, 0)},{'' if most is None else most - 1}"
        more = "" if most == 1 else f"({separator} {item(schema)}){{{times}}}"
        return f"({item(schema)} {more}){'' if least else '?'}"

    def _alternatives(self, parts: list[Part], types: list[str]) -> Iterator[str]:
        if alternatives := branches(self.parameters, parts, types):
            yield from (self.value(each, types) for each in alternatives)
            return
        node: Node = {"allOf": parts} if parts else True
        is_complex = any(_COMPLEX_KEYWORDS & part.keys() for part in parts)
        for name, rule in (("object", self.object), ("array", self.array)):
            if name in types:
                yield self.compiled(node, [name]) if is_complex and self.is_json else rule(node)
        if scalars := [name for name in types if name not in ("object", "array")]:
            yield from self.scalars(node, scalars)

    def _relax(self, parts: list[Part]) -> None:
        """Report the keywords that these rules do not enforce."""
        for keyword in sorted(_COMPLEX_KEYWORDS & {key for part in parts for key in part}):
            self.parameters.relax(f'"{keyword}" in this model\'s syntax')


def branches(parameters: Parameters, parts: list[Part], types: Collection[str]) -> list[Node]:
    """Return the branches of `types` of the one union in `parts`, each joined with the rest.

    Several unions would multiply, so for them, as for none, the list is empty.
    """
    unions = [(part, key) for part in parts for key in _UNIONS if key in part]
    if len(unions) != 1:
        return []
    [(union, key)] = unions
    rest = [part for part in parts if part is not union]
    rest.append({name: value for name, value in union.items() if name != key})
    joined: list[Node] = [{"allOf": [*rest, branch]} for branch in union[key]]
    return [node for node in joined if parameters.value_types(node).types & set(types)]


def conjuncts(parameters: Parameters, node: Node) -> list[Part]:
    """Flatten `$ref` and `allOf` into the parts that a value must match, without annotations."""
    found: list[Part] = []
    seen = set()
    stack = [node]
    while stack:
        part = stack.pop()
        if part is False:
            return [{"allOf": [False]}]
        if part is True or id(part) in seen:
            continue
        seen.add(id(part))
        stack += reversed(part.get("allOf", ()))
        if "$ref" in part:
            stack.append(parameters.schema.target(part["$ref"]))
        keywords = {key: value for key, value in part.items() if key not in _IGNORED_KEYWORDS}
        if keywords and keywords not in found:
            found.append(keywords)
    return found


def item_schema(parameters: Parameters, node: Node) -> Node:
    """Return a schema that allows every item of an array, at whatever position."""
    parts = list(parameters.schema.parts(node))
    items = [item for part in parts for item in part.get("prefixItems", ())]
    items += [part["items"] for part in parts if "items" in part]
    return {"anyOf": items} if len(items) > 1 else next(iter(items), True)
