"""The keywords that narrow a value, and when each can be enforced."""

from collections.abc import Callable
from decimal import Decimal
from itertools import combinations
from typing import Any

from gateway.chat.relaxing.normalize import listed_values, normalize, type_names, type_of
from gateway.chat.relaxing.references import References
from gateway.http.fair_limiter import stop_if_abandoned

_TIME_FORMATS = ("date-time", "date", "time", "duration")
_FORMATS = (*_TIME_FORMATS, "email", "hostname", "ipv4", "ipv6", "uri", "uuid")
_COUNTS = [(f"min{kind}", f"max{kind}") for kind in ("Length", "Items", "Properties")]
_RANGES = [
    (low, high)
    for low in ("minimum", "exclusiveMinimum")
    for high in ("maximum", "exclusiveMaximum")
]
NUMERIC = frozenset({"multipleOf", *(key for pair in (*_COUNTS, *_RANGES) for key in pair)})


def _is_bound(value: Any) -> bool:
    return type(value) in (int, float) and (value == 0 or 1e-15 <= abs(value) <= 2**53)


def _is_step(value: Any) -> bool:
    """Return whether a `multipleOf` is usable. llguidance keeps a state for each remainder."""
    if not _is_bound(value) or value <= 0:
        return False
    digits = format(Decimal(str(value)), "f").removesuffix(".0").replace(".", "")
    return len(digits) <= 10 and int(digits) <= 100_000


# For each keyword, a test of whether llguidance takes its value.
IS_ENFORCEABLE: dict[str, Callable[[Any], bool]] = {
    "const": lambda _: True,
    "enum": lambda value: isinstance(value, list),
    "format": lambda value: value in _FORMATS,
    "multipleOf": _is_step,
    **{key: _is_bound for pair in _RANGES for key in pair},
    **{low: lambda value: type(value) is int and 0 <= value < 2**16 for low, _ in _COUNTS},
    **{high: lambda value: type(value) is int and value >= 0 for _, high in _COUNTS},
}


def find_contradictions(node: dict[str, Any]) -> list[str]:
    """Return the keywords that no value can meet together. llguidance would ban every value."""
    found = []
    for low, high in (*_COUNTS, *_RANGES):
        if low in node and high in node:
            exclusive = "exclusive" in low + high
            if node[low] > node[high] or (exclusive and node[low] == node[high]):
                found += [low, high]
    if types := _types({"type": type_names(node)}):
        found += [k for k in ("enum", "const") if k in node and not types & _types({k: node[k]})]
    return list(dict.fromkeys(found))


def are_exclusive(branches: list[Any], references: References) -> bool:
    """Return whether no value can match two branches, so that `oneOf` is the same as `anyOf`."""

    def read(node: Any) -> dict[str, Any]:
        return normalize(references.follow(node))

    def disjoint(one: dict[str, Any], other: dict[str, Any], depth: int) -> bool:
        stop_if_abandoned()
        types, other_types = _types(one), _types(other)
        if types and other_types and types.isdisjoint(other_types):
            return True
        values, other_values = listed_values(one), listed_values(other)
        if values and other_values:
            return not any(value in other_values for value in values)
        if not depth or "object" not in (one.get("type"), other.get("type")):
            return False
        return excludes(one, other, depth) or excludes(other, one, depth)

    def excludes(one: dict[str, Any], other: dict[str, Any], depth: int) -> bool:
        """Return whether `one` requires a property that `other` forbids, or types otherwise."""
        required = one.get("required")
        if not isinstance(required, list):
            return False
        for name in map(str, required):
            if name not in _properties(other):
                if _is_closed(other):
                    return True
            elif disjoint(
                read(_properties(one).get(name)), read(_properties(other)[name]), depth - 1
            ):
                return True
        return False

    return all(disjoint(*pair, 2) for pair in combinations(map(read, branches), 2))


def _types(node: dict[str, Any]) -> set[str]:
    """Return the types that a schema allows. The set is empty if the schema does not say."""
    named = {name.replace("integer", "number") for name in type_names(node)}
    return named or set(map(type_of, listed_values(node)))


def _properties(node: dict[str, Any]) -> dict[str, Any]:
    return node["properties"] if isinstance(node.get("properties"), dict) else {}


def _is_closed(node: dict[str, Any]) -> bool:
    composed = {"patternProperties", "allOf", "anyOf", "oneOf"} & node.keys()
    return not composed and node.get("additionalProperties", not _properties(node)) is False
