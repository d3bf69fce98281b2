"""The keywords that narrow a value, and when each can be enforced."""

from collections.abc import Callable
from decimal import Decimal
from itertools import combinations
from typing import Any

from gateway.chat.relaxing.references import References
from gateway.chat.relaxing.spellings import respelled, type_names, type_of
from gateway.http.lanes import stop_if_abandoned

FORMATS = (
    *("date-time", "date", "time", "duration", "email"),
    *("hostname", "ipv4", "ipv6", "uri", "uuid"),
)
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
    """llguidance keeps a state for each remainder."""
    if not _is_bound(value) or value <= 0:
        return False
    digits = format(Decimal(str(value)), "f").removesuffix(".0").replace(".", "")
    return len(digits) <= 10 and int(digits) <= 100_000


USABLE: dict[str, Callable[[Any], bool]] = {
    "const": lambda _: True,
    "enum": lambda value: isinstance(value, list),
    "format": lambda value: value in FORMATS,
    "multipleOf": _is_step,
    **{key: _is_bound for pair in _RANGES for key in pair},
    **{low: lambda value: type(value) is int and 0 <= value < 2**16 for low, _ in _COUNTS},
    **{high: lambda value: type(value) is int and value >= 0 for _, high in _COUNTS},
}


def contradictions(node: dict[str, Any]) -> list[str]:
    """Keywords that no value can meet beside the others. llguidance would just ban the value."""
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
    """Whether no value can match two, so that `oneOf` is the same as `anyOf`."""

    def read(node: Any) -> dict[str, Any]:
        return respelled(references.followed(node))

    def apart(one: dict[str, Any], other: dict[str, Any], depth: int) -> bool:
        stop_if_abandoned()
        if (a := _types(one)) and (b := _types(other)) and not a & b:
            return True
        if (few := _values(one)) and (others := _values(other)):
            return not any(value in others for value in few)
        if not depth or "object" not in (one.get("type"), other.get("type")):
            return False
        return any(
            apart(read(_properties(x).get(name)), read(_properties(y)[name]), depth - 1)
            if name in _properties(y)
            else _is_closed(y)
            for x, y in ((one, other), (other, one))
            for name in map(str, x["required"] if isinstance(x.get("required"), list) else ())
        )

    return all(apart(*pair, 2) for pair in combinations(map(read, branches), 2))


def _values(node: dict[str, Any]) -> list[Any]:
    values = [node["const"]] if "const" in node else node.get("enum")
    return values if isinstance(values, list) else []


def _types(node: dict[str, Any]) -> set[str]:
    """Empty where the schema does not say."""
    named = {name.replace("integer", "number") for name in type_names(node)}
    return named or set(map(type_of, _values(node)))


def _properties(node: dict[str, Any]) -> dict[str, Any]:
    return node["properties"] if isinstance(node.get("properties"), dict) else {}


def _is_closed(node: dict[str, Any]) -> bool:
    composed = {"patternProperties", "allOf", "anyOf", "oneOf"} & node.keys()
    return not composed and node.get("additionalProperties", not _properties(node)) is False
