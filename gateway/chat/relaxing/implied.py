"""Restate keywords that llguidance lacks, or enforces loosely, in keywords that it enforces."""

from itertools import islice, permutations
from typing import Any

from gateway.chat.relaxing.normalize import normalize, type_names
from gateway.chat.relaxing.references import References

_MAX_ARRAYS = 400  # five values can be arranged in 326 ways

_YEAR = "(?:[0-9]{3}[1-9]|[0-9]{2}[1-9]0|[0-9][1-9]00|[1-9]000)"
_BY_FOUR = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = (
    "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
    "|(?:0[13578]|1[02])-31)"
)
_BEGINS_WITH_A_DATE = f"^(?:{_YEAR}-{_DAY}|(?:[0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_BASE64, _BASE64_URL = "[0-9A-Za-z+/]", "[0-9A-Za-z_-]"
_HEXADECIMAL = "^(?:[0-9A-Fa-f]{2})*$"
ENCODINGS = {
    "base64": f"^(?:{_BASE64}{{4}})*(?:{_BASE64}{{2}}==|{_BASE64}{{3}}=)?$",
    "base64url": f"^(?:{_BASE64_URL}{{4}})*(?:{_BASE64_URL}{{2}}(?:==)?|{_BASE64_URL}{{3}}=?)?$",
    "base32": "^(?:[A-Z2-7]{8})*(?:[A-Z2-7]{2}={6}|[A-Z2-7]{4}={4}|[A-Z2-7]{5}={3}|[A-Z2-7]{7}=)?$",
    "base16": _HEXADECIMAL,
    "hex": _HEXADECIMAL,
}


def take_implied_patterns(kept: dict[str, Any]) -> list[str]:
    """Return the patterns implied by a date format and by `contentEncoding`, which is removed."""
    patterns = []
    if kept.get("format") in ("date", "date-time"):  # llguidance gives each February 29 days
        patterns.append(_BEGINS_WITH_A_DATE)
    if encoding := kept.pop("contentEncoding", None):
        patterns.append(ENCODINGS[encoding])
    return patterns


def arrays_of_unique_items(node: dict[str, Any], references: References) -> list[Any] | None:
    """List every value of an array with `uniqueItems`, if they are few."""
    types = set(type_names(node))
    if types - {"null"} != {"array"} or node.keys() & {"enum", "const", "prefixItems"}:
        return None
    values = _list_values(normalize(references.follow(node.get("items"))))
    least = node.get("minItems", 0)
    most = node.get("maxItems", len(values))
    if not (values and type(least) is int and type(most) is int):
        return None
    lengths = range(max(least, 0), min(most, len(values)) + 1)
    every = (list(array) for length in lengths for array in permutations(values, length))
    arrays: list[Any] = list(islice(every, _MAX_ARRAYS + 1))
    if not 0 < len(arrays) <= _MAX_ARRAYS:
        return None
    return [*arrays, None] if "null" in types else arrays


def _list_values(items: dict[str, Any]) -> list[Any]:
    match items:
        case {"enum": [*values]} if not any(isinstance(each, dict | list) for each in values):
            return list(dict.fromkeys(values))
        case {"type": "boolean"}:
            return [False, True]
        case {"type": "integer", "minimum": int(low), "maximum": int(high)}:
            return list(range(low, high + 1)) if high - low < _MAX_ARRAYS else []
    return []
