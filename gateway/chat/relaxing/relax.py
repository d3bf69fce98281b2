"""Leave out of a schema what a grammar cannot enforce, and list those omissions.

A place is a JSON pointer into the schema. A tool's whole schema still goes into the prompt.
"""

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from gateway.chat.errors import ChatError
from gateway.chat.relaxing.implied import ENCODINGS, arrays_of_unique_items, take_implied_patterns
from gateway.chat.relaxing.normalize import JSON_TYPES, normalize, type_names
from gateway.chat.relaxing.patterns import NotRegular, translate_pattern
from gateway.chat.relaxing.references import References, child_place
from gateway.chat.relaxing.values import IS_ENFORCEABLE, are_exclusive, find_contradictions
from gateway.chat.schema import BRANCH_KEYWORDS, Node, check_depth
from gateway.http.fair_limiter import stop_if_abandoned

WHOLE = "#"  # the place of a schema's root

_NO_GRAMMAR = "no grammar can check it"
_NOT_COMPILED = "the grammar compiler does not take it"
_CONDITIONS = {"then", "else", "dependencies", "dependentSchemas", "unevaluatedProperties"}
# An object that loses one of these may have lost the names of some of its properties.
_NAME_PROPERTIES = _CONDITIONS | {"$recursiveRef", "$ref", "patternProperties"}
_BEYOND_GRAMMARS = _CONDITIONS | {"$recursiveRef", "not", "if"}
_BEYOND_GRAMMARS |= {"uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"}
_BEYOND_GRAMMARS |= {"propertyNames", "dependentRequired"}
_ONLY_IN_JSON = ("patternProperties", "minProperties", "maxProperties")


@dataclass(frozen=True, slots=True)
class Omission:
    """A keyword that was left out of a schema, and the reason."""

    place: str  # a JSON pointer, which ends with the keyword
    reason: str
    malformed: bool = False  # its value is not valid for the keyword
    contradicts: bool = False  # no value could match it and its neighbours

    @property
    def is_mistake(self) -> bool:
        """Whether the schema is at fault, so that a reply is not held to this keyword either."""
        return self.malformed or self.contradicts

    def __str__(self) -> str:
        parent, _, keyword = self.place.rpartition("/")
        what = (
            f"{quote_for_message(keyword)} at {quote_for_message(parent)}"
            if parent
            else "the whole schema"
        )
        return f"{what} ({self.reason})"


def quote_for_message(text: str) -> str:
    """Quote a client's text for a message, short and on one line."""
    return json.dumps(text if len(text) <= 160 else f"{text[:80]}...{text[-80:]}")


class Relaxed:
    """A schema reduced to the keywords that llguidance enforces.

    `root` is the result, in which every reference leads to its own `$defs`. `skipped` are places to
    leave out whatever they hold. They come from `narrowing`, or are WHOLE.
    """

    _widest_integer = 32  # in bits; a wider integer format gives no bounds

    def __init__(self, schema: Node, skipped: Collection[str], *, of_tool: bool) -> None:
        self.omissions: list[Omission] = []
        self.narrowing: list[str] = []  # the places of kept keywords that only narrow a value
        self._skipped = frozenset(skipped)
        self._of_tool = of_tool
        self._references = References(schema)
        self._names: dict[str, str] = {}
        self._pending: list[tuple[str, Node]] = []
        self.root = self._convert_root(schema)
        self.omissions = list(dict.fromkeys(self.omissions))
        self.narrowing = list(dict.fromkeys(self.narrowing))

    def _convert_root(self, schema: Node) -> Node:
        try:
            check_depth(schema, "it")
        except ChatError as error:
            self._omit(WHOLE, str(error), malformed=True)
            return {}
        if WHOLE in self._skipped:
            self._omit(WHOLE, _NOT_COMPILED)
            return {}
        root = self._convert_node(schema, WHOLE)
        definitions = {}
        while self._pending:
            place, target = self._pending.pop()
            definitions[self._names[place]] = self._convert_node(target, place)
        return root | {"$defs": definitions} if isinstance(root, dict) else root

    def _convert_node(self, given: Any, place: str) -> Node:
        stop_if_abandoned()
        if isinstance(given, bool):
            return given
        if given is None or given == []:
            return True
        if not isinstance(given, dict | str):
            self._omit(place, "it is no schema", malformed=True)
            return True
        if isinstance(given, str):
            given = {"type": given}
        node = normalize(given, self._widest_integer)
        if node.get("not") in ({}, True):
            return False
        kept: dict[str, Any] = {}
        for key, value in node.items():
            try:
                kept |= self._convert_keyword(node, key, value, child_place(place, key))
            except (NotRegular, _Unenforceable) as error:
                self._omit(child_place(place, key), str(error))
            except ValueError as error:
                self._omit(child_place(place, key), str(error), malformed=True)
        self._combine_keywords(node, kept, place)
        if node.get("nullable") is True and kept.keys() & {"$ref", "const", *BRANCH_KEYWORDS}:
            return {"anyOf": [kept, {"type": "null"}]}
        return kept

    def _convert_nodes(self, schemas: dict[Any, Any], place: str) -> dict[Any, Node]:
        return {
            key: self._convert_node(each, child_place(place, key)) for key, each in schemas.items()
        }

    def _convert_keyword(
        self, node: dict[str, Any], key: str, value: Any, place: str
    ) -> dict[str, Any]:
        """Return what replaces one keyword. Raise ValueError if it is malformed."""
        if place in self._skipped:
            raise _Unenforceable(_NOT_COMPILED)
        if key == "uniqueItems" and (arrays := arrays_of_unique_items(node, self._references)):
            self.narrowing.append(place)
            return {"enum": arrays}
        if key in _BEYOND_GRAMMARS or (self._of_tool and key in _ONLY_IN_JSON):
            raise _Unenforceable(_NO_GRAMMAR)
        if key in IS_ENFORCEABLE:
            if IS_ENFORCEABLE[key](value):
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
                pattern = translate_pattern(value)
                self.narrowing.append(place)
                return {key: pattern}
            case "contentEncoding", str() if value.lower() in ENCODINGS:
                self.narrowing.append(place)
                return {key: value.lower()}
            case "patternProperties", dict():
                inner = {
                    translate_pattern(p): self._convert_node(v, child_place(place, p))
                    for p, v in value.items()
                }
                self.narrowing.append(place)
                return {key: inner}
            case "properties", dict():
                return {key: self._convert_nodes(value, place)}
            case "items" | "additionalProperties", _:
                return {key: self._convert_node(value, place)}
            case "prefixItems" | "allOf" | "anyOf" | "oneOf", list():
                converted = self._convert_nodes(dict(enumerate(value)), place)
                return {key: list(converted.values())}
            case "$ref", _:
                return {key: self._convert_reference(value)}
            case "type", _:
                raise ValueError(f"it must be among {', '.join(sorted(JSON_TYPES))}")
            case "required" | "pattern" | "patternProperties" | "properties" | "prefixItems", _:
                raise ValueError("its value is of the wrong type")
            case _ if key in BRANCH_KEYWORDS:
                raise ValueError("it must be a list")
        return {}  # an annotation

    def _combine_keywords(self, node: dict[str, Any], kept: dict[str, Any], place: str) -> None:
        """Apply to `kept` the rules that involve several keywords."""
        for key in find_contradictions(kept):
            self._omit(
                child_place(place, key), "it contradicts the keywords beside it", contradicts=True
            )
            del kept[key]
        for pattern in take_implied_patterns(kept):
            kept.setdefault("pattern", pattern)  # any other is left to the check of the reply
        if "oneOf" in kept:
            if not are_exclusive(node["oneOf"], self._references):
                self._omit(child_place(place, "oneOf"), "a value may match several of its branches")
            branches = {"anyOf": kept.pop("oneOf")}
            if "anyOf" in kept:
                kept["allOf"] = [*kept.get("allOf", ()), branches]
            else:
                kept |= branches
        if "patternProperties" in node and "patternProperties" not in kept:
            kept["additionalProperties"] = True
        if any(key in node and key not in kept for key in _NAME_PROPERTIES):
            kept.setdefault("additionalProperties", True)
        properties = kept.get("properties", {})
        closed = kept.get("additionalProperties") is False and "patternProperties" not in kept
        for name in kept.get("required", ()):
            if properties.get(name, not closed) is False:
                self._omit(
                    child_place(place, "required"),
                    "it names a property that is not allowed",
                    contradicts=True,
                )
                properties = properties | {name: True}
                kept["properties"] = properties
        # llguidance refuses any keyword beside a reference that leads back to itself.
        if "$ref" in kept and kept.get("type") == self._references.follow(node).get("type"):
            kept.pop("type", None)

    def _convert_reference(self, reference: Any) -> str:
        """Return a reference into the new `$defs`, and queue its target if that is new."""
        try:
            place, target = self._references.find(reference)
        except LookupError:
            raise ValueError(
                f"{quote_for_message(str(reference))} is nowhere in this schema"
            ) from None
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
    """A keyword is valid, but no grammar enforces it."""
