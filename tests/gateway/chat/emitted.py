"""The `parameters` of tools, in the shapes that pydantic, zod and MCP servers emit."""

from typing import Any

_POINT = {"type": "object", "properties": {"x": {"type": "number"}}, "required": ["x"]}
_PROPERTIES: dict[str, Any] = {
    "no description": {"type": "string"},
    "null description": {"type": "string", "description": None},
    "no type": {"description": "Anything"},
    "empty": {},
    "true": True,
    "false": False,
    "null type": {"type": "null"},
    "type list": {"type": ["string", "null"]},
    "type list of one": {"type": ["integer"]},
    "nullable array": {"type": ["array", "null"], "items": {"type": ["string", "integer"]}},
    "nullable object": {**_POINT, "type": ["object", "null"]},
    "nullable": {"type": "string", "nullable": True},
    "anyOf": {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None, "title": "It"},
    "anyOf of objects": {"anyOf": [_POINT, {"$ref": "#/$defs/Point"}, {"type": "null"}]},
    "anyOf with not": {"anyOf": [{"not": {}}, {"type": "string"}, True]},
    "oneOf": {"oneOf": [{"type": "integer", "default": 3}, {"type": "string"}], "default": 1},
    "allOf": {"allOf": [{"$ref": "#/$defs/Point"}], "default": {"x": 1}},
    "ref": {"$ref": "#/$defs/Point"},
    "recursive ref": {"type": "array", "items": {"$ref": "#"}},
    "const": {"const": 1},
    "integer enum": {"type": "integer", "enum": [1, 2], "default": 1},
    "boolean enum": {"type": "boolean", "enum": [True], "default": True},
    "mixed enum": {"enum": ["a", 1.5, None, False], "default": None},
    "enum with null": {"type": "string", "enum": ["a", None], "default": None},
    "list default": {"type": "array", "items": {"enum": [1, 2]}, "default": [1]},
    "no items": {"type": "array"},
    "empty items": {"type": "array", "items": {}},
    "true items": {"type": "array", "items": True},
    "tuple": {"type": "array", "items": [{"type": "string"}, {"type": "number"}]},
    "prefixItems": {"type": "array", "prefixItems": [{"type": "string"}], "items": False},
    "array of objects": {"type": "array", "items": {**_POINT, "properties": {"x": True}}},
    "no properties": {"type": "object"},
    "open object": {"type": "object", "additionalProperties": True},
    "closed object": {**_POINT, "additionalProperties": False},
    "record": {"type": "object", "additionalProperties": {"type": ["number", "null"]}},
    "record of anything": {"type": "object", "additionalProperties": {}},
    "keywords as names": {
        "type": "object",
        "properties": {name: {"type": "string"} for name in ("type", "items", "properties", "get")},
    },
}


def _holding(schema: Any, **keywords: Any) -> dict[str, Any]:
    return {"type": "object", "properties": {"it": schema}, "$defs": {"Point": _POINT}, **keywords}


PARAMETERS: dict[str, Any] = {
    **{name: _holding(schema) for name, schema in _PROPERTIES.items()},
    **{f"required {name}": _holding(s, required=["it"]) for name, s in _PROPERTIES.items()},
    "top: empty": {},
    "top: no properties": {"type": "object"},
    "top: empty properties": {"type": "object", "properties": {}, "required": []},
    "top: null required": _holding({"type": "string"}, required=None),
    "top: no type": {"properties": {"it": {"type": "string"}}},
    "top: ref": {"$ref": "#/$defs/Point", "$defs": {"Point": _POINT}},
    "top: anyOf": {"anyOf": [_POINT, {"type": "object"}]},
    "top: keywords as names": _PROPERTIES["keywords as names"],
}
