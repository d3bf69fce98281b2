"""Rewrite old drafts, OpenAPI and the habits of libraries as JSON Schema draft 2020-12."""

import re
from typing import Any

JSON_TYPES = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})

_TYPE_ALIASES = {
    other: name
    for name, others in {
        "string": "str text char",
        "integer": "int long short int32 int64 uint bigint",
        "number": "float double decimal float32 float64",
        "boolean": "bool",
        "null": "none nonetype",
        "array": "list tuple set arraylist",
        "object": "dict map hashmap",
    }.items()
    for other in others.split()
}
# For each keyword, the values with which it has no effect.
_NO_EFFECT: dict[str, tuple[Any, ...]] = {
    "uniqueItems": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
    "properties": ({}, []),
    "patternProperties": ({},),
    "required": ([], True, False),  # a boolean is read by the object that has the property
    "enum": ([],),
    "format": ("",),
    "not": (False,),
    **dict.fromkeys(("allOf", "anyOf", "oneOf"), ([],)),
    **dict.fromkeys(("minProperties", "minItems", "minLength"), (0,)),
}
_SIZED_INTEGER = re.compile(r"(u?)int(8|16|32|64)")
_BEYOND_ANY_REPLY = 2**24  # characters or items; Java writes its largest int for "no limit"


def normalize(given: dict[str, Any], widest_integer: int = 32) -> dict[str, Any]:
    """Return one level of a schema, with the same meaning, as draft 2020-12 writes it.

    A format such as int32 becomes bounds, if it has at most `widest_integer` bits.
    """
    node = {
        key: value
        for key, value in given.items()
        if (value is not None or key == "const") and value not in _NO_EFFECT.get(key, ())
    }
    if "$dynamicRef" in node:
        node.setdefault("$ref", node.pop("$dynamicRef"))
    _normalize_types(node)
    _normalize_bounds(node)
    _normalize_array(node)
    _normalize_object(node)
    _normalize_nullable(node)
    _add_integer_bounds(given, node, widest_integer)
    return node


def type_names(node: dict[str, Any]) -> list[Any]:
    """Return a schema's `type` as a list."""
    value = node.get("type", [])
    return value if isinstance(value, list) else [value]


def listed_values(node: dict[str, Any]) -> list[Any]:
    """Return the values that a schema's `const` or `enum` lists."""
    values = [node["const"]] if "const" in node else node.get("enum")
    return values if isinstance(values, list) else []


def type_of(value: Any) -> str:
    """Return a value's JSON type. An integer is a number."""
    names = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}
    return names.get(type(value), "number")


def _normalize_types(node: dict[str, Any]) -> None:
    names = ["null" if name is None else str(name).strip().lower() for name in type_names(node)]
    if not names or {"any", ""} & {*names}:
        node.pop("type", None)
        return
    names = list(dict.fromkeys(_TYPE_ALIASES.get(name, name) for name in names))
    node["type"] = names if len(names) > 1 else names[0]
    if "string" not in names:
        node.pop("format", None)  # such as int32


def _normalize_bounds(node: dict[str, Any]) -> None:
    for bound, flag in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(flag), bool):  # as in draft 4
            is_exclusive = node.pop(flag)
            if is_exclusive and bound in node:
                node[flag] = node.pop(bound)
    for kind in ("Length", "Items", "Properties"):
        for key in (f"min{kind}", f"max{kind}"):
            value = node.get(key)
            if isinstance(value, float) and value.is_integer():
                node[key] = int(value)
        most = node.get(f"max{kind}")
        if isinstance(most, int) and most >= _BEYOND_ANY_REPLY:
            del node[f"max{kind}"]


def _add_integer_bounds(given: dict[str, Any], node: dict[str, Any], widest: int) -> None:
    if not {"integer", "number"} & set(type_names(node)):
        return
    for name in (given.get("format"), given.get("type")):
        sized = _SIZED_INTEGER.fullmatch(str(name))
        if sized is None:
            continue
        n_bits = int(sized[2])
        low = 0 if sized[1] == "u" else -(2 ** (n_bits - 1))
        high = low + 2**n_bits - 1
        for key, bound, tighter in (("minimum", low, max), ("maximum", high, min)):
            declared = node.get(key, bound)
            if type(declared) in (int, float) and (n_bits <= widest or bound == 0):
                node[key] = tighter(declared, bound)


def _normalize_array(node: dict[str, Any]) -> None:
    if isinstance(node.get("items"), list):
        node["prefixItems"] = node["items"]
        node["items"] = node.get("additionalItems", True)
    if node.get("maxItems") in (0, 1):
        node.pop("uniqueItems", None)
    # An array's `enum` of scalars is meant for its items.
    values = node.get("enum")
    items = node.get("items", {})
    misplaced = isinstance(values, list) and not any(isinstance(v, list | None) for v in values)
    if node.get("type") == "array" and misplaced and isinstance(items, dict):
        node["items"] = {"enum": node.pop("enum")} | items


def _normalize_object(node: dict[str, Any]) -> None:
    properties = node.get("properties")
    required = node.get("required", [])
    required = [required] if isinstance(required, str) else required
    if isinstance(properties, dict) and isinstance(required, list):
        marked = (n for n, p in properties.items() if isinstance(p, dict) and "required" in p)
        required = required + [name for name in marked if properties[name]["required"] is True]
    if required:
        node["required"] = required
    composed = {"allOf", "anyOf", "oneOf", "$ref"} & node.keys()
    if "unevaluatedProperties" in node and not composed:
        node.setdefault("additionalProperties", node.pop("unevaluatedProperties"))
    elif node.get("unevaluatedProperties") is False:  # as objects are closed anyway
        del node["unevaluatedProperties"]
    names = node.get("propertyNames")
    if not isinstance(names, dict) or {"properties", "patternProperties"} & node.keys():
        return
    values = node.get("additionalProperties", True)
    match {key: value for key, value in names.items() if key not in ("type", "description")}:
        case {"enum": [*keys], **others} if not others:
            node["properties"] = dict.fromkeys(map(str, keys), values)
        case {"pattern": str(pattern), **others} if not others:
            node["patternProperties"] = {pattern: values}
        case _:
            return
    node["additionalProperties"] = False
    del node["propertyNames"]


def _normalize_nullable(node: dict[str, Any]) -> None:
    if node.get("nullable") is not True:
        return
    if "type" in node:
        node["type"] = list(dict.fromkeys([*type_names(node), "null"]))
    if isinstance(node.get("enum"), list) and None not in node["enum"]:
        node["enum"] = [*node["enum"], None]
