"""Every template of the engine's as an oracle: what it writes for a turn is what its model does."""

import pytest

from gateway.chat.conversation import Message, NamedTool
from tests.gateway.chat.families import (
    FAMILIES,
    LOSSY,
    PLAN,
    TOOLS,
    TRIP,
    USER,
    asking,
    decoded,
    written,
)
from tests.gateway.chat.models import Folded, byte_model, parse_in_every_split

THOUGHT = "Is 1 < 2?\n\nYes."
THINKING = {"thinking": True, "reasoning_effort": "high"}


def trip(template):
    return TRIP | {"city": "Zürich\n<b>"} if template in LOSSY else TRIP


@pytest.mark.parametrize("template", FAMILIES)
def test_a_turn_with_a_thought_and_two_calls_comes_back_whole(template):
    model = byte_model(template)
    assert model.chat.format != "generic"
    calls = [(PLAN.name, trip(template)), ("ping", {})]
    if not model.chat.capabilities["supports_parallel_tool_calls"]:
        calls.pop()
    text = written(model, asking(*calls, reasoning=THOUGHT), tools=TOOLS, **THINKING)
    turn = model.turn(tools=TOOLS, **THINKING)
    folded = parse_in_every_split(turn, text)
    assert decoded(folded.calls) == calls
    assert (folded.text, folded.reasoning) == ("", THOUGHT if THOUGHT in text else "")
    for markers in ("control", "text"):
        model = byte_model(template, markers)
        for choice in ("auto", "required"):
            grammar = model.turn(tools=TOOLS, tool_choice=choice, **THINKING).grammar
            assert model.accepts(grammar, text), (markers, choice)
            assert not model.accepts(grammar, text.replace("12", "99")), (markers, choice)


@pytest.mark.parametrize("template", FAMILIES)
def test_an_answer_comes_back_without_markup(template):
    model = byte_model(template)
    message = Message("assistant", "It is <b>so</b>.", THOUGHT)
    for tools in ((), TOOLS):
        text = written(model, message, tools=tools, **THINKING)
        turn = model.turn(tools=tools, **THINKING)
        folded = parse_in_every_split(turn, text)
        folded.text = folded.text.strip()
        assert folded == Folded(message.content, THOUGHT if THOUGHT in text else "")
        assert not turn.grammar or model.accepts(turn.grammar, text)


@pytest.mark.parametrize("template", FAMILIES)
def test_arguments_come_in_any_order_and_only_once(template):
    model = byte_model(template)
    given = dict(reversed(trip(template).items())) | {"stay": {"name": "a", "beds": 2}}
    settings = {"tools": TOOLS, "thinking": False}
    grammar = model.turn(tool_choice=NamedTool(PLAN.name), **settings).grammar
    text = written(model, asking((PLAN.name, given)), **settings)
    assert model.accepts(grammar, text)
    assert not model.accepts(grammar, text.replace("zip", "city"))
    del given["days"]
    assert not model.accepts(grammar, written(model, asking((PLAN.name, given)), **settings))


@pytest.mark.parametrize("template", FAMILIES)
def test_tools_calls_and_results_all_reach_the_prompt(template):
    results = [Message("tool", f"result {n}", tool_call_id=f"call_{n}") for n in range(2)]
    calls = [(PLAN.name, {"city": city, "days": 3}) for city in ("Bern", "Chur")]
    history = (Message("system", "Be brief"), USER, asking(*calls, content="Wait"), *results)
    text = byte_model(template).turn(*history, Message("assistant", "Done"), USER, tools=TOOLS).text
    for wanted in ("Be brief", "Plans a trip", "Bern", "Chur", "result 0", "result 1", "Done"):
        assert wanted in text
