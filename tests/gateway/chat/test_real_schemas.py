"""Schemas as pydantic, zod and MCP servers write them, as an answer's and as a tool's."""

import json
from datetime import date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal
from uuid import UUID

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import AnyUrl, BaseModel, ConfigDict, Field, create_model

from gateway.chat.answer import enforceable_schema, grammar_of
from gateway.chat.conversation import Tool
from gateway.chat.errors import ChatError
from gateway.chat.parameters import Parameters
from gateway.chat.relaxing.relax import Relaxed
from tests.gateway.chat.models import byte_model

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]
    pups: "list[Dog]" = []


def of(annotation):
    config = ConfigDict(regex_engine="python-re")
    return create_model("M", __config__=config, x=(annotation, ...)).model_json_schema()


def holding(schema, **more):
    return {"type": "object", "properties": {"x": schema}, "required": ["x"], **more}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


PET = Annotated[Cat | Dog, Field(discriminator="kind")]
# The schema, values of x that it takes, values that it does not, and the keywords left out.
CASES = {
    "set": (of(set[int]), [[1, 2]], [["a"]], ["uniqueItems"]),
    "tuple": (of(tuple[int, str]), [[1, "a"]], [[1], ["a", 1]], []),
    "decimal": (of(Decimal), [1.5, "1.50"], [None], None),
    "date": (of(date), ["2020-02-03"], ["soon"], []),
    "datetime": (of(datetime), ["2020-02-03T04:05:06Z"], ["soon"], []),
    "timedelta": (of(timedelta), ["P1D"], ["soon"], []),
    "uuid": (of(UUID), ["123e4567-e89b-42d3-a456-426614174000"], ["1"], []),
    "url": (of(AnyUrl), ["https://a.example/b"], [""], []),
    "path": (of(Path), ["a/b"], [1], ["format"]),
    "lookahead": (
        of(Annotated[str, Field(pattern=r"^(?=.*\d)\w+$", max_length=3)]),
        ["a1"],
        ["abc1"],
        ["pattern"],
    ),
    "union": (of(PET), [{"kind": "dog", "pups": [{"kind": "dog"}]}], [{"kind": "eel"}], []),
    "dict": (of(dict[str, int]), [{}, {"a": 1}], [{"a": ""}], []),
    "keyed dict": (of(dict[Literal["a", "b"], int]), [{"b": 1}], [{"c": 1}], []),
    "any": (of(Any), [1, {"a": [None]}], [], []),
    "cents": (of(Annotated[float, Field(multiple_of=0.01)]), [1.25], [1.255], []),
    "draft-07 tuple": (
        holding({"type": "array", "items": [TEXT], "additionalItems": WHOLE}),
        [["a", 1]],
        [["a", "b"], [1]],
        [],
    ),
    "zod's optional": (holding({"anyOf": [{"not": {}}, TEXT]}), ["a"], [1], []),
    "zod's record": (
        holding({"type": "object", "propertyNames": TEXT, "additionalProperties": WHOLE}),
        [{"a": 1}],
        [{"a": ""}],
        [],
    ),
    "zod's format": (holding(TEXT | {"format": "cuid", "pattern": "^c"}), ["ca"], ["a"], []),
    "ASCII classes": (holding(TEXT | {"pattern": r"^[\w-.]\d$"}), ["-1"], ["é1", "a١"], []),
    "JavaScript's syntax": (holding(TEXT | {"pattern": "^[[][^]{a}$"}), ["[\n{a}"], ["a"], []),
    "required on a property": (
        holding({"properties": {"a": TEXT | {"required": True}, "b": TEXT | {"required": False}}}),
        [{"a": ""}],
        [{"b": ""}],
        [],
    ),
    "nulls": (
        holding({"type": "object", "properties": None, "required": None}),
        [{"a": 1}],
        [],
        [],
    ),
    "type names": (holding({"type": "ARRAY", "items": {"type": "int"}}), [[1]], [["a"]], []),
    "draft-04": (holding(WHOLE | {"minimum": 0, "exclusiveMinimum": True}), [1], [0], []),
    "nullable": (holding(TEXT | {"enum": ["a"], "nullable": True}), ["a", None], ["b"], []),
    "Java's bounds": (
        holding(WHOLE | {"format": "int64", "minimum": 0, "maximum": 2**63 - 1}),
        [2**60],
        [-1],
        ["maximum"],
    ),
    "Java's length": (holding(TEXT | {"maxLength": 2**31 - 1}), ["a"], [1], []),
    "a huge step": (holding(WHOLE | {"multipleOf": 2**31}), [0], [""], ["multipleOf"]),
    "misplaced enum": (holding({"type": "array", "enum": ["a"]}), [["a"]], [["b"], "a"], []),
    "enum of another type": (holding(WHOLE | {"enum": ["1"]}), [1], ["1"], ["enum"]),
    "empty range": (holding(WHOLE | {"minimum": 2, "maximum": 1}), [1], [], ["minimum", "maximum"]),
    "overlapping oneOf": (holding({"oneOf": [WHOLE, {"type": "number"}]}), [1], [""], ["oneOf"]),
    "anchor": (holding({"$ref": "#n"}, definitions={"a": WHOLE | {"$anchor": "n"}}), [1], [""], []),
    "id": (
        holding({"$ref": "n.json"}, definitions={"a": WHOLE | {"$id": "n.json"}}),
        [1],
        [""],
        [],
    ),
    "type beside a cycle": (
        holding(
            {"type": "object", "properties": {"up": {"$ref": "#/properties/x", "type": "object"}}}
        ),
        [{"up": {"up": {}}}],
        [{"up": 1}],
        [],
    ),
    "conditional": (
        holding(record(a=WHOLE) | {"if": record(a={"const": 1}), "then": record(b=TEXT)}),
        [{"a": 1, "b": ""}],
        [{}],
        ["if", "then"],
    ),
    "no properties": (holding({"type": "object", "properties": {}}), [{"a": [1]}], [1], []),
    "no items": (holding({"type": "array"}), [[1, "a", {"b": 1}]], [1], []),
    "listed properties": (holding(record(a=WHOLE)), [{"a": 1}], [{"a": 1, "b": 1}], []),
}


@pytest.mark.parametrize("name", CASES)
def test_what_can_be_enforced_is_and_the_rest_is_named(name):
    schema, good, bad, left_out = CASES[name]
    model = byte_model("chatml")
    for constraint in (
        enforceable_schema(schema, "json_schema"),
        Parameters(Tool("f", "", schema)).schema,
    ):
        texts = [json.dumps({"x": value}, ensure_ascii=False) for value in good + bad]
        taken = [text for text in texts if model.accepts(grammar_of(constraint), text)]
        assert taken == texts[: len(good)]
    if left_out is not None:
        omissions = Relaxed(schema, (), of_tool=False).omissions
        assert [omission.place.rpartition("/")[2] for omission in omissions] == left_out


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case[3]])
def test_a_strict_schema_is_refused_with_the_keyword_and_its_place(name):
    schema, _, _, [keyword, *_] = CASES[name]
    where = f'"{keyword}" at "#/properties/x"'
    with pytest.raises(ChatError, match=f"json_schema is strict.*{where}"):
        enforceable_schema(schema, "json_schema", strict=True)
    with pytest.raises(ChatError, match=f'"paint" is strict.*{where}'):
        Parameters(Tool("paint", "", schema, strict=True))


@pytest.mark.parametrize(
    ("parameters", "is_open"),
    [
        ({}, True),
        ({"type": "object", "properties": {}}, True),
        ({"type": "object", "properties": []}, True),
        ({"$ref": "#/nowhere"}, True),
        ({"$ref": "#"}, True),
        ({"type": "object", "properties": {}, "additionalProperties": False}, False),
        (None, False),
    ],
)
def test_a_tool_takes_any_arguments_unless_it_says_otherwise(parameters, is_open):
    found = Parameters(Tool("f", "", parameters))
    assert byte_model("chatml").accepts(grammar_of(found.schema), '{"a": 1}') == is_open
    assert bool(found.value_types(found.shape(found.schema.root).others).types) == is_open


KEYWORDS = st.sampled_from(
    [
        *("type", "properties", "required", "items", "prefixItems", "additionalProperties"),
        *("enum", "const", "$ref", "anyOf", "oneOf", "allOf", "not", "pattern", "format"),
        *("minimum", "exclusiveMinimum", "maxItems", "propertyNames", "nullable"),
    ]
)
SCALARS = st.sampled_from([None, True, False, 0, 1.5, "", "#", "(", "object", "array", "type"])
JUNK = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYWORDS, inner, max_size=4),
)


@given(st.dictionaries(KEYWORDS, JUNK, max_size=5))
def test_any_json_makes_parameters(schema):
    found = Parameters(Tool("f", "", schema))
    assert found.value_types(found.schema.root).types <= {"object"}
    assert all(
        found.value_types(node).types for node in found.shape(found.schema.root).properties.values()
    )
