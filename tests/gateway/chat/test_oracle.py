"""Real templates as the oracle: what one writes for a call is what its model generates."""

from itertools import product

import pytest

from gateway.chat.conversation import Message, NamedTool, Tool
from tests.gateway.chat.families import (
    FAMILIES,
    ONE_OF_EACH,
    PLAN,
    TOOLS,
    TRIP,
    USER,
    Call,
    asking,
    decoded,
    ending,
)
from tests.gateway.chat.models import (
    MARKER_KINDS,
    Markers,
    byte_model,
    parse,
    parse_in_every_split,
    real_model,
)

CALL = (PLAN.name, TRIP)
SHORT = (PLAN.name, {"city": "Bern", "days": 2})
EMPTY: Call = ("ping", {})
SINGLE = ("llama-3", "harmony")


@pytest.mark.parametrize("template", FAMILIES)
def test_a_rendered_call_parses_back_in_every_split(template: str) -> None:
    model = byte_model(template)
    assert model.chat.format == FAMILIES[template]
    folded = parse_in_every_split(model.turn(tools=TOOLS, thinking=False), ending(model, CALL))
    assert (folded.text, folded.reasoning, decoded(folded.calls)) == ("", "", [CALL])


@pytest.mark.parametrize(
    ("template", "markers"),
    sorted({*product(FAMILIES, ["control"]), *product(ONE_OF_EACH, MARKER_KINDS)}),
)
def test_the_grammar_accepts_a_rendered_call(template: str, markers: Markers) -> None:
    model = byte_model(template, markers)
    for choice in ("auto", "required", NamedTool(PLAN.name)):
        grammar = model.turn(tools=TOOLS, tool_choice=choice, thinking=False).grammar
        assert model.accepts(grammar, ending(model, CALL)), choice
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


@pytest.mark.parametrize("template", [t for t, f in FAMILIES.items() if f not in SINGLE])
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
    lead = "<|channel|>final<|message|>" if FAMILIES[template] == "harmony" else ""
    assert model.accepts(grammar, lead + '{"name": "Ann"} is 1 < 2, [or] <tool')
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
        assert folded.text == ("" if folded.calls else text[:cut])
        assert [name for name, _ in folded.calls] in ([], [PLAN.name])


@pytest.mark.parametrize("template", ONE_OF_EACH)
def test_a_long_string_streams_before_it_ends(template: str) -> None:
    model = byte_model(template)
    text = ending(model, (PLAN.name, {"city": "ab" * 50, "days": 1}))
    events = model.turn(tools=TOOLS, thinking=False).parser().feed(text[: text.index("abab") + 60])
    assert getattr(events[-1], "text", "").endswith("ab" * 30)


@pytest.mark.parametrize("template", FAMILIES)
def test_tools_calls_and_results_all_reach_the_prompt(template: str) -> None:
    results = [Message("tool", f"result {n}", tool_call_id=f"call_{n}") for n in range(2)]
    other = (PLAN.name, {"city": "Chur", "days": 3})
    history = (Message("system", "Be brief"), USER, asking(SHORT, other), *results)
    text = byte_model(template).turn(*history, Message("assistant", "Done"), USER, tools=TOOLS).text
    for wanted in ("Be brief", "Plans a trip", "Bern", "Chur", "result 0", "result 1", "Done"):
        assert wanted in text
