"""Grammars and readers of calls, with one template for each way of writing them."""

import json

import pytest

from gateway.chat.conversation import Message, NamedTool, Tool
from gateway.chat.errors import ChatError
from gateway.routes.blocks import close_partial_json
from tests.gateway.chat.families import (
    ONE_OF_EACH,
    PLAN,
    TOOLS,
    TRIP,
    Call,
    decoded,
    ending,
    written,
)
from tests.gateway.chat.models import MARKER_KINDS, Markers, byte_model, parse, real_model

SHORT = (PLAN.name, {"city": "Bern", "days": 2})
EMPTY: Call = ("ping", {})
PARALLEL = [name for name in ONE_OF_EACH if not name.startswith(("meta", "openai"))]


@pytest.mark.parametrize("markers", MARKER_KINDS)
@pytest.mark.parametrize("template", ONE_OF_EACH)
def test_a_named_tool_is_the_only_one_that_can_be_called(template: str, markers: Markers) -> None:
    model = byte_model(template, markers)
    for choice in ("auto", "required", NamedTool(PLAN.name)):
        grammar = model.turn(tools=TOOLS, tool_choice=choice, thinking=False).grammar
        assert model.accepts(grammar, ending(model, SHORT)), choice
        assert model.accepts(grammar, ending(model, EMPTY)) == isinstance(choice, str), choice


@pytest.mark.parametrize(
    ("template", "vocabulary"),
    [
        ("Qwen3.5-4B", "qwen35"),
        ("google-gemma-4-31B-it", "gemma-4"),
        ("chatml", "llama-spm"),
    ],
)
def test_the_grammar_accepts_a_call_in_a_real_vocabulary(template: str, vocabulary: str) -> None:
    model = real_model(template, vocabulary)
    text = ending(model, SHORT, EMPTY)
    for choice, lead in (("auto", "I will look.\n"), ("required", "")):
        grammar = model.turn(tools=TOOLS, tool_choice=choice, thinking=False).grammar
        assert model.accepts(grammar, lead + text)
        assert not model.accepts(grammar, lead + text.replace("2", "99"))


@pytest.mark.parametrize("template", PARALLEL)
def test_parallel_calls_parse_and_can_be_forbidden(template: str) -> None:
    model = byte_model(template)
    text = ending(model, SHORT, EMPTY, SHORT)
    turn = model.turn(tools=TOOLS, thinking=False)
    folded = parse(turn, text)
    assert (folded.text, decoded(folded.calls)) == ("", [SHORT, EMPTY, SHORT])
    assert model.accepts(turn.grammar, text)
    single = model.turn(tools=TOOLS, thinking=False, parallel_tool_calls=False)
    assert not model.accepts(single.grammar, text)


@pytest.mark.parametrize("markers", MARKER_KINDS)
@pytest.mark.parametrize("template", ONE_OF_EACH)
def test_under_auto_the_grammar_takes_over_once_a_call_begins(
    template: str, markers: Markers
) -> None:
    model = byte_model(template, markers)
    grammar = model.turn(tools=TOOLS, thinking=False).grammar
    said = Message("assistant", '{"name": "Ann"} is 1 < 2, [or] >>> <functional> <tool')
    assert model.accepts(grammar, written(model, said, tools=TOOLS, thinking=False))
    for wrong in ({"city": "Bern"}, {"city": "Bern", "days": 31}, {**TRIP, "mode": "air"}):
        assert not model.accepts(grammar, ending(model, (PLAN.name, wrong)))
    assert not model.accepts(grammar, ending(model, ("ping", {"unknown": 1})))


@pytest.mark.parametrize("markers", MARKER_KINDS)
@pytest.mark.parametrize("template", ONE_OF_EACH)
def test_whatever_the_grammar_allows_is_read_as_valid_calls(
    template: str, markers: Markers
) -> None:
    model = byte_model(template, markers)
    beds = {"type": "object", "properties": {"beds": {"type": "integer"}}, "required": ["beds"]}
    properties = {"a": {"type": "boolean"}, "b": {"enum": ["x", 3, None]}, "c": beds}
    tool = Tool("stay", "", {"properties": properties, "required": ["b"]})
    turn = model.turn(tools=(tool,), tool_choice="required", reasoning_budget=3)
    texts = [text for seed in range(5) if (text := model.babble(turn, seed)) is not None]
    assert texts
    for text in texts:
        folded = parse(turn, text)
        assert folded.calls and not folded.text, text
        for _, given in decoded(folded.calls):
            assert given["b"] in ("x", 3, None) and given.keys() <= properties.keys(), text
            assert type(given.get("a", True)) is bool, text
            assert type(given.get("c", {"beds": 0})["beds"]) is int, text


@pytest.mark.parametrize("template", ONE_OF_EACH)
def test_a_call_cut_short_is_a_beginning_of_the_whole_or_text(template: str) -> None:
    model = byte_model(template)
    turn, text = model.turn(tools=TOOLS, thinking=False), ending(model, SHORT)
    for cut in range(len(text)):
        folded = parse(turn, [text[:cut]])
        assert text[:cut].endswith(folded.text) and not (folded.calls and folded.text)
        assert [name for name, _ in folded.calls] in ([], [PLAN.name])


@pytest.mark.parametrize("template", ONE_OF_EACH)
def test_a_call_cut_short_can_be_sent_back_with_the_values_that_it_finished(template: str) -> None:
    model, given = byte_model(template), {"days": 1, "fast": True, "tags": ["x"]}
    turn, text = model.turn(tools=TOOLS, thinking=False), ending(model, (PLAN.name, given))
    for cut in range(len(text)):
        for _, arguments in parse(turn, [text[:cut]]).calls:
            finished = json.loads(close_partial_json(arguments))
            assert all(value in (given[key], []) for key, value in finished.items())


@pytest.mark.parametrize("template", ONE_OF_EACH)
def test_a_long_string_streams_before_it_ends(template: str) -> None:
    model = byte_model(template)
    text = ending(model, (PLAN.name, {"city": "ab" * 50, "days": 1}))
    events = model.turn(tools=TOOLS, thinking=False).parser().feed(text[: text.index("abab") + 60])
    assert getattr(events[-1], "text", "").endswith("ab" * 30)


def _object(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


TEXT = {"type": "string"}
EDIT = _object(old=TEXT, new=TEXT)
PET = {"anyOf": [_object(kind={"const": "cat"}, purr=TEXT), _object(kind={"const": "dog"}, n=EDIT)]}
EDITS = {"type": "array", "items": {"$ref": "#/$defs/edit"}, "minItems": 1, "maxItems": 2}
ONE = {"new": "a", "old": "b"}
VALUES = [
    (EDITS, [[ONE], [ONE, {"old": "c", "new": "d"}]], [[], [ONE] * 3, [{"new": "a"}]]),
    (PET, [{"purr": "x", "kind": "cat"}, {"n": ONE, "kind": "dog"}], [{"kind": "cat", "n": ONE}]),
    (TEXT | {"pattern": "^a/[0-9]+$|zz"}, ["a/12", "xzzy"], ["a/", "ba/1"]),
    (TEXT | {"minLength": 2, "maxLength": 3}, ["ab", "abc"], ["a", "abcd"]),
    ({"anyOf": [TEXT | {"minLength": 6}, {"type": "boolean"}]}, ["abcdef", True], ["abc"]),
    (TEXT | {"format": "date"}, ["2026-02-01"], ["soon"]),
    ({"type": "object", "additionalProperties": {"type": "integer"}}, [{"p": 1}], [{"p": "x"}]),
]


@pytest.mark.parametrize("template", ONE_OF_EACH)
def test_nested_values_come_in_any_order_and_are_held_to_their_schema(template: str) -> None:
    model = byte_model(template)
    for schema, right, wrong in VALUES:
        tools = (Tool("f", "", _object(x=schema) | {"$defs": {"edit": EDIT}}),)
        turn = model.turn(tools=tools, thinking=False)
        for value in right:
            text = ending(model, ("f", {"x": value}), tools=tools)
            assert model.refused(turn.grammar, text) is None, value
            assert decoded(parse(turn, [text]).calls) == [("f", {"x": value})]
        for value in wrong:
            text = ending(model, ("f", {"x": value}), tools=tools)
            assert not model.accepts(turn.grammar, text), value


@pytest.mark.parametrize("template", ONE_OF_EACH)
def test_a_call_takes_one_branch_of_a_union(template: str) -> None:
    model, tools = byte_model(template), (Tool("f", "", PET),)
    grammar = model.turn(tools=tools, thinking=False).grammar
    for kind in ("cat", "dog"):
        text = ending(model, ("f", {"purr": "x", "kind": kind}), tools=tools)
        assert model.accepts(grammar, text) == (kind == "cat")


def test_what_a_syntax_cannot_enforce_is_logged_or_refused(caplog) -> None:
    model, schema = byte_model("Qwen3-Coder"), _object(x=TEXT | {"pattern": "(^a|b)c"})
    model.turn(tools=(Tool("f", "", schema),))
    assert '"f" is relaxed' in caplog.text
    with pytest.raises(ChatError, match=r'"f" is strict.*pattern'):
        model.turn(tools=(Tool("f", "", schema, strict=True),))


def test_a_tool_may_have_more_arguments_than_can_be_counted() -> None:
    model = byte_model("chatml")
    properties = {f"p{n}": {"type": "integer"} for n in range(100)}
    tools = (Tool("f", "", {"properties": properties, "required": ["p99"]}),)
    grammar = model.turn(tools=tools).grammar
    assert model.accepts(grammar, ending(model, ("f", {"p98": 1, "p99": 2, "p0": 3}), tools=tools))
    assert not model.accepts(grammar, ending(model, ("f", {"p98": 1}), tools=tools))
