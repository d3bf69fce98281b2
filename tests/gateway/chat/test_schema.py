"""Schemas are enforced as far as they can be."""

import json
from typing import Any

import pytest

from gateway.chat.answer import enforceable_schema, grammar_of
from gateway.chat.conversation import Message, Tool
from gateway.chat.errors import ChatError
from gateway.chat.schema import Node
from tests.gateway.chat.families import LOSSLESS, ONE_OF_EACH, TOOLS, decoded, ending, written
from tests.gateway.chat.models import byte_model, parse, parse_in_every_split


def schema_grammar(schema: Node, field: str) -> str:
    return grammar_of(enforceable_schema(schema, field))


def having(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


INTEGER = {"type": "integer"}
TREE = {"$defs": {"n": having(kids={"type": "array", "items": {"$ref": "#/$defs/n"}})}}
BASE = {"definitions": {"base": having(a=INTEGER)}}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (True, [1, "a", {"x": [None]}], []),
        ({}, [1, {"x": 1}], []),
        ({"type": "object"}, [{}, {"x": {"y": 1}}], [1]),
        (having(a=INTEGER), [{"a": 1}], [{}, {"a": 1, "b": 2}]),
        ({"properties": {"a": INTEGER}, "required": ["b"]}, [{"b": 1}], [1, {"b": 1, "c": 1}]),
        (
            having(a=True) | {"additionalProperties": INTEGER},
            [{"a": 1, "b": 2}],
            [{"a": 1, "b": ""}],
        ),
        (having(properties=having(x=True)), [{"properties": {"x": 1}}], [{"properties": {"y": 1}}]),
        ({"const": {"properties": {}}}, [{"properties": {}}], [{}]),
        (TREE | {"$ref": "#/$defs/n"}, [{"kids": [{"kids": []}]}], [{"kids": [], "x": 1}]),
        (having(a=INTEGER, b={"$ref": "#/properties/a"}), [{"a": 1, "b": 2}], [{"a": 1, "b": ""}]),
        (
            BASE | {"allOf": [{"$ref": "#/definitions/base"}, having(b=INTEGER)]},
            [{"a": 1, "b": 2}],
            [{"a": 1}, {"a": 1, "b": 2, "c": 3}],
        ),
        (
            {"anyOf": [having(a=INTEGER), having(b=INTEGER), {"type": "null"}]},
            [{"a": 1}, {"b": 1}, None],
            [{"a": 1, "b": 1}],
        ),
        (
            {"oneOf": [having(kind={"const": "x"}), having(kind={"const": "y"}, n=INTEGER)]},
            [{"kind": "x"}, {"kind": "y", "n": 1}],
            [{"kind": "y"}],
        ),
        ({"type": "string", "pattern": "^[a-c]+$", "maxLength": 3}, ["abc"], ["abd", "abca"]),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 2}, [0.5, 2], [0, 2.5]),
        ({"type": "integer", "format": "int32"}, [2**31 - 1, -(2**31)], [2**31]),
        (
            {"type": "string", "format": "date"},
            ["2024-02-29", "2000-02-29", "2023-12-31"],
            ["2023-02-29", "1900-02-29", "2023-04-31"],
        ),
        (
            {"type": "string", "format": "date-time"},
            ["2024-02-29T10:00:00Z"],
            ["2023-02-29T10:00:00Z", "2024-02-29"],
        ),
        ({"type": "string", "contentEncoding": "base64"}, ["", "YQ==", "YWJj"], ["YQ", "a b="]),
        (
            {"type": "array", "items": {"enum": [1, 2, 3]}, "uniqueItems": True},
            [[], [3, 1], [1, 2, 3]],
            [[1, 1], [1, 2, 1], [4]],
        ),
    ],
)
def test_a_schema_is_enforced(schema: Node, good: list[Any], bad: list[Any]) -> None:
    model, grammar = byte_model("chatml"), schema_grammar(schema, "json_schema")
    assert [value for value in good + bad if model.accepts(grammar, json.dumps(value))] == good


def test_whitespace_is_bounded_whatever_the_schema_asks() -> None:
    model = byte_model("chatml")
    loose = having(a=having(b=INTEGER)) | {"x-guidance": {"whitespace_pattern": r"\s+"}}
    grammar = schema_grammar(loose, "json_schema")
    assert model.accepts(grammar, json.dumps({"a": {"b": 1}}, indent=4))
    assert not model.accepts(grammar, '{\n\n"a": {"b": 1}}')


@pytest.mark.parametrize(
    "schema",
    [
        False,
        {"$ref": "#/$defs/missing"},
        {"$ref": "other.json"},
        {"properties": ["a"]},
        {"type": "string", "pattern": "^[a-$"},
        {"type": "fruit"},
        having(a={"$ref": "#/properties/a"}),
        json.loads('{"items":' * 100 + "{}" + "}" * 100),
    ],
)
def test_a_malformed_schema_is_refused(schema: Node) -> None:
    with pytest.raises(ChatError, match="json_schema"):
        schema_grammar(schema, "json_schema")


AGENT_TOOL = Tool(
    "mcp__files.edit-v2",
    "Edits a file",
    {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "object",
        "additionalProperties": False,
        "$defs": {"edit": having(new={"type": "string"}, old={"type": "string", "minLength": 1})},
        "required": ["edits", "path"],
        "properties": {
            "edits": {"type": "array", "items": {"$ref": "#/$defs/edit"}, "uniqueItems": True},
            "env": {"type": "object", "propertyNames": {"type": "string"}},
            "glob": {"type": "string", "pattern": "^(?!/)\\S+$", "default": "*"},
            "limit": {"type": "integer", "minimum": 0, "exclusiveMinimum": True, "nullable": True},
            "lost": {"$ref": "#/components/nowhere", "required": False},
            "mode": {"anyOf": [{"enum": ["null", "1"], "type": "string"}, {"type": "boolean"}]},
            "path": {"type": "string", "format": "file-path", "title": "Path"},
            "size": {"oneOf": [INTEGER, {"type": "number"}]},
            "text": {"type": ["string", "null"]},
            "when": {"type": "datetime", "enum": []},
        },
    },
)
AGENT_CALL = {
    "edits": [{"new": "b", "old": "a"}],
    "env": {"HOME": "/", "N": [1, {"deep": None}]},
    "glob": "*.py",
    "limit": None,
    "mode": "1",
    "path": "true",
    "size": 1.5,
    "text": "42",
}


@pytest.mark.parametrize("template", LOSSLESS)
def test_a_tool_as_agents_send_it_is_served(template: str) -> None:
    model, tools = byte_model(template), (AGENT_TOOL,)
    turn = model.turn(tools=tools, thinking=False)
    text = ending(model, (AGENT_TOOL.name, AGENT_CALL), tools=tools)
    assert model.accepts(turn.grammar, text)
    assert decoded(parse(turn, text).calls) == [(AGENT_TOOL.name, AGENT_CALL)]
    wrong = AGENT_CALL | {"edits": [{"old": "a"}]}
    assert not model.accepts(turn.grammar, ending(model, (AGENT_TOOL.name, wrong), tools=tools))


@pytest.mark.parametrize("template", ONE_OF_EACH)
def test_a_tool_with_open_parameters_takes_any(template: str) -> None:
    model, tools = byte_model(template), (Tool("any", "", {"type": "object"}),)
    call = ("any", {"a": "text", "b": [1, 2]})
    turn, text = model.turn(tools=tools, thinking=False), ending(model, call, tools=tools)
    assert model.accepts(turn.grammar, text)
    assert decoded(parse(turn, text).calls) == [call]


@pytest.mark.parametrize("template", ONE_OF_EACH)
def test_with_tools_and_a_schema_a_reply_is_either(template: str) -> None:
    model = byte_model(template)
    turn = model.turn(tools=TOOLS, schema=having(name={"type": "string"}), thinking=False)
    lead = written(model, Message("assistant", "Ann"), thinking=False).partition("Ann")[0]
    assert model.accepts(turn.grammar, ending(model, ("ping", {})))
    assert model.accepts(turn.grammar, lead + '{"name": "Ann"}')
    assert not model.accepts(turn.grammar, lead + "Ann")
    answer = json.dumps({"name": "<tool_call>"})
    assert parse_in_every_split(turn, lead + answer).text == answer


@pytest.mark.parametrize(
    ("pattern", "holds"),
    [
        (r"^[\w.-]+@x$", True),
        ("(?m)^a$", False),
        (r"(a)\1", False),
        ("^[a&&b]@x$", True),
        ("(", False),
    ],
)
def test_a_tools_pattern_is_enforced_where_it_can_be(pattern: str, holds: bool) -> None:
    model = byte_model("chatml")
    tools = (Tool("f", "", having(to={"type": "string", "pattern": pattern})),)
    grammar = model.turn(tools=tools).grammar
    assert model.accepts(grammar, ending(model, ("f", {"to": "a@x"}), tools=tools))
    assert model.accepts(grammar, ending(model, ("f", {"to": "?"}), tools=tools)) != holds
