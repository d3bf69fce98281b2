"""A schema with all its keywords, in draft 2020-12, against which to check a finished reply."""

from collections.abc import Collection
from typing import Any

from gateway.chat.lark import MAX_TRACKED
from gateway.chat.relaxing.implied import take_implied_patterns
from gateway.chat.relaxing.relax import Relaxed
from gateway.chat.relaxing.values import NUMERIC
from gateway.chat.schema import Node

_HOLD_A_SCHEMA = {"not", "if", "then", "else", "contains", "propertyNames"}
_HOLD_A_SCHEMA |= {"unevaluatedItems", "unevaluatedProperties"}
# Every model's syntax enforces these, unless they are among a schema's omissions.
_ALWAYS_ENFORCED = {"type", "properties", "required", "additionalProperties", "items"}
_ALWAYS_ENFORCED |= {"$ref", "anyOf", "enum", "minItems", "maxItems", "multipleOf"}
_ALWAYS_ENFORCED |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}


class WholeSchema(Relaxed):
    """A schema with only its `mistakes` left out. It refers to nothing but its own `$defs`."""

    _widest_integer = 64

    def __init__(self, schema: Node, mistakes: Collection[str]) -> None:
        self.exceeds_grammars = False  # whether some grammar enforces a keyword only in part
        super().__init__(schema, mistakes, of_tool=False)

    def _convert_keyword(
        self, node: dict[str, Any], key: str, value: Any, place: str
    ) -> dict[str, Any]:
        if place in self._skipped:
            return {}
        match key, value:
            case _ if key in _HOLD_A_SCHEMA:
                return {key: self._convert_node(value, place)}
            case "uniqueItems", True:
                return {key: value}
            case "pattern" | "format", str():
                return {key: value}
            case "minContains" | "maxContains", int():
                return {key: value}
            case _, int() | float() if key in NUMERIC and not (key == "multipleOf" and value <= 0):
                return {key: value}
            case "patternProperties", dict():
                return {key: self._convert_nodes(value, place)}
            case "dependencies" | "dependentRequired" | "dependentSchemas", dict():
                as_schemas = {
                    name: {"required": need} if isinstance(need, list) else need
                    for name, need in value.items()
                }
                return {key: self._convert_nodes(as_schemas, place)}
            case "$recursiveRef", _:
                return {"$ref": self._convert_reference(value)}
        return super()._convert_keyword(node, key, value, place)

    def _combine_keywords(self, node: dict[str, Any], kept: dict[str, Any], place: str) -> None:
        if _exceeds_grammars(kept):
            self.exceeds_grammars = True
        parts: list[Node] = [{"pattern": each} for each in take_implied_patterns(kept)]
        for key in ("dependencies", "dependentRequired"):
            if key in kept:
                parts.append({"dependentSchemas": kept.pop(key)})
        if parts:
            kept["allOf"] = [*kept.get("allOf", ()), *parts]


def _exceeds_grammars(kept: dict[str, Any]) -> bool:
    if kept.keys() - _ALWAYS_ENFORCED or len(kept.get("required", ())) > MAX_TRACKED:
        return True
    if any(isinstance(value, dict | list) for value in kept.get("enum", ())):
        return True
    return any(abs(kept[key]) > 2**53 for key in kept.keys() & NUMERIC)
