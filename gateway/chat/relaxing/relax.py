"""Leaves out of a schema what cannot be enforced, and keeps a list of it.

The model still reads all of a tool's schema in the prompt.
"""

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from gateway.chat.errors import ChatError
from gateway.chat.relaxing.implied import ENCODINGS, arrays_of_unique_items, take_implied_patterns
from gateway.chat.relaxing.patterns import NotRegular, translated
from gateway.chat.relaxing.references import References, within
from gateway.chat.relaxing.spellings import JSON_TYPES, respelled, type_names
from gateway.chat.relaxing.values import USABLE, are_exclusive, contradictions
from gateway.chat.schema import Node, check_depth
from gateway.http.lanes import stop_if_abandoned

WHOLE = "#"  # the place of a schema's root

_NO_GRAMMAR = "no grammar can check it"
_NOT_COMPILED = "the grammar compiler does not take it"
# An object that loses one of these may have lost the names of some of its properties.
_NAME_PROPERTIES = (
    *("then", "else", "dependencies", "dependentSchemas", "unevaluatedProperties"),
    *("$recursiveRef", "$ref", "patternProperties"),
)
_BEYOND_GRAMMARS = (
    *("not", "if", "uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    *("propertyNames", "dependentRequired", *_NAME_PROPERTIES[:-2]),
)
_ONLY_IN_JSON = ("patternProperties", "minProperties", "maxProperties")
_BRANCHES = ("allOf", "anyOf", "oneOf")


@dataclass(frozen=True, slots=True)
class Omission:
    place: str  # a JSON pointer, which ends with the keyword
    reason: str
    malformed: bool = False
    contradicts: bool = False

    @property
    def is_mistake(self) -> bool:
        """Whether the schema is at fault, so that a reply is not held to this keyword either."""
        return self.malformed or self.contradicts

    def __str__(self) -> str:
        parent, _, keyword = self.place.rpartition("/")
        what = f"{shown(keyword)} at {shown(parent)}" if parent else "the whole schema"
        return f"{what} ({self.reason})"


def shown(text: str) -> str:
    """A client's text, short and on one line."""
    return json.dumps(text if len(text) <= 160 else f"{text[:80]}...{text[-80:]}")


class Relaxed:
    """`root` has only keywords that llguidance knows, and all its references lead to its `$defs`.

    `skipped` are places to leave out whatever they hold. They come from `narrowing`, or are WHOLE.
    """

    def __init__(self, schema: Node, skipped: Collection[str], *, of_tool: bool) -> None:
        self.omissions: list[Omission] = []
        self.narrowing: list[str] = []  # the places of kept keywords that only narrow a value
        self._skipped, self._of_tool = frozenset(skipped), of_tool
        self._references = References(schema)
        self._names: dict[str, str] = {}
        self._pending: list[tuple[str, Node]] = []
        self.root = self._run(schema)
        self.omissions = list(dict.fromkeys(self.omissions))
        self.narrowing = list(dict.fromkeys(self.narrowing))

    def _run(self, schema: Node) -> Node:
        try:
            check_depth(schema, "it")
        except ChatError as error:
            self._omit(WHOLE, str(error), malformed=True)
            return {}
        if WHOLE in self._skipped:
            self._omit(WHOLE, _NOT_COMPILED)
            return {}
        root, definitions = self._node(schema, WHOLE), {}
        while self._pending:
            place, target = self._pending.pop()
            definitions[self._names[place]] = self._node(target, place)
        return root | {"$defs": definitions} if isinstance(root, dict) else root

    def _node(self, given: Any, place: str) -> Node:
        stop_if_abandoned()
        if isinstance(given, bool):
            return given
        if given is None or given == []:
            return True
        if not isinstance(given, dict | str):
            self._omit(place, "it is no schema", malformed=True)
            return True
        node = self._respelled({"type": given} if isinstance(given, str) else given)
        if node.get("not") in ({}, True):
            return False
        kept: dict[str, Any] = {}
        for key, value in node.items():
            try:
                kept |= self._keyword(node, key, value, within(place, key))
            except (NotRegular, _Unenforceable) as error:
                self._omit(within(place, key), str(error))
            except ValueError as error:
                self._omit(within(place, key), str(error), malformed=True)
        self._settle(node, kept, place)
        if node.get("nullable") is True and kept.keys() & {"$ref", "const", *_BRANCHES}:
            return {"anyOf": [kept, {"type": "null"}]}
        return kept

    def _respelled(self, given: dict[str, Any]) -> dict[str, Any]:
        return respelled(given)

    def _keyword(self, node: dict[str, Any], key: str, value: Any, place: str) -> dict[str, Any]:
        """What takes its place. Raises ValueError if it is malformed."""
        if place in self._skipped:
            raise _Unenforceable(_NOT_COMPILED)
        if key == "uniqueItems" and (arrays := arrays_of_unique_items(node, self._references)):
            self.narrowing.append(place)
            return {"enum": arrays}
        if key in _BEYOND_GRAMMARS or (self._of_tool and key in _ONLY_IN_JSON):
            raise _Unenforceable(_NO_GRAMMAR)
        if key in USABLE:
            if USABLE[key](value):
                self.narrowing.append(place)
                return {key: value}
            if key == "format" and "pattern" in node:  # zod names what its pattern checks
                return {}
            raise _Unenforceable("the grammar compiler does not take this value")
        match key, value:
            case "type", _ if JSON_TYPES.issuperset(type_names(node)):
                return {key: value}
            case "required", list() if all(isinstance(name, str) for name in value):
                return {key: list(dict.fromkeys(value))}
            case "pattern", str():
                pattern = translated(value)
                self.narrowing.append(place)
                return {key: pattern}
            case "contentEncoding", str() if value.lower() in ENCODINGS:
                self.narrowing.append(place)
                return {key: value.lower()}
            case "patternProperties", dict():
                inner = {translated(p): self._node(v, within(place, p)) for p, v in value.items()}
                self.narrowing.append(place)
                return {key: inner}
            case "properties", dict():
                return {key: {n: self._node(v, within(place, n)) for n, v in value.items()}}
            case "items" | "additionalProperties", _:
                return {key: self._node(value, place)}
            case "prefixItems" | "allOf" | "anyOf" | "oneOf", list():
                return {key: [self._node(v, within(place, at)) for at, v in enumerate(value)]}
            case "$ref", _:
                return {key: self._refer(value)}
            case "type", _:
                raise ValueError(f"it must be among {', '.join(sorted(JSON_TYPES))}")
            case "required" | "pattern" | "patternProperties" | "properties" | "prefixItems", _:
                raise ValueError("its value is of the wrong type")
            case _ if key in _BRANCHES:
                raise ValueError("it must be a list")
        return {}  # an annotation

    def _settle(self, node: dict[str, Any], kept: dict[str, Any], place: str) -> None:
        """What depends on several keywords."""
        for key in contradictions(kept):
            self._omit(
                within(place, key), "it contradicts the keywords beside it", contradicts=True
            )
            del kept[key]
        for pattern in take_implied_patterns(kept):
            kept.setdefault("pattern", pattern)  # any other is left to the check of the reply
        if "oneOf" in kept:
            if not are_exclusive(node["oneOf"], self._references):
                self._omit(within(place, "oneOf"), "a value may match several of its branches")
            branches = {"anyOf": kept.pop("oneOf")}
            kept |= {"allOf": [*kept.get("allOf", ()), branches]} if "anyOf" in kept else branches
        if "patternProperties" in node and "patternProperties" not in kept:
            kept["additionalProperties"] = True
        if any(key in node and key not in kept for key in _NAME_PROPERTIES):
            kept.setdefault("additionalProperties", True)
        properties = kept.get("properties", {})
        closed = kept.get("additionalProperties") is False and "patternProperties" not in kept
        for name in kept.get("required", ()):
            if properties.get(name, not closed) is False:
                self._omit(
                    within(place, "required"),
                    "it names a property that is not allowed",
                    contradicts=True,
                )
                kept["properties"] = properties = properties | {name: True}
        # llguidance refuses any keyword beside a reference that leads back to itself.
        if "$ref" in kept and kept.get("type") == self._references.followed(node).get("type"):
            kept.pop("type", None)

    def _refer(self, reference: Any) -> str:
        try:
            place, target = self._references.find(reference)
        except LookupError:
            raise ValueError(f"{shown(str(reference))} is nowhere in this schema") from None
        if place not in self._names:
            if self._references.leads_nowhere(target):
                raise ValueError("it leads only to more references")
            self._names[place] = str(len(self._names))
            self._pending.append((place, target))
        return f"#/$defs/{self._names[place]}"

    def _omit(
        self, place: str, reason: str, *, malformed: bool = False, contradicts: bool = False
    ) -> None:
        self.omissions.append(Omission(place, reason, malformed, contradicts))


class _Unenforceable(Exception):
    pass
