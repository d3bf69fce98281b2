"""The parsers on output that no grammar has shaped."""

import json
import re
from typing import Any

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.chat.conversation import Tool
from gateway.chat.events import CallStart, Text
from tests.gateway.chat.families import LOSSLESS, ONE_OF_EACH, PLAN, TOOLS, TRIP, decoded, ending
from tests.gateway.chat.models import Folded, byte_model, parse, parse_in_every_split

QUICK = settings(derandomize=True, deadline=None, database=None, max_examples=20)
HERMES, LLAMA = "Qwen-Qwen2.5-7B-Instruct", "meta-llama-Llama-3.1-8B-Instruct"
PING = '<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>'
THOUGHTS = ["<think>", "</think>", "[THINK]", "<|channel>thought", "<channel|>", "<|end|>"]
THOUGHTS += ["<|channel|>analysis<|message|>", "<|start|>assistant"]

words = st.text(st.sampled_from('ab é🦩"\\\n\t<>{}[],:1'), max_size=12)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**53), 2**53) | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("xyz"), inner),
    max_leaves=6,
)


@pytest.mark.parametrize("template", ONE_OF_EACH)
@QUICK
@given(data=st.data())
def test_marker_soup_reads_the_same_in_any_split(template: str, data: st.DataObject) -> None:
    model = byte_model(template)
    call = ending(model, (PLAN.name, TRIP))
    fragments = re.findall(r"<[^<>]+>|\[[A-Z_]+\]|\w+|\W", call)
    beginnings = st.integers(0, len(call)).map(lambda size: call[:size])
    soup = data.draw(st.lists(st.sampled_from(fragments + THOUGHTS) | beginnings, max_size=12))
    format = data.draw(st.sampled_from(["auto", "none", "deepseek-legacy"]))
    turn = model.turn(tools=TOOLS, thinking=data.draw(st.booleans()), reasoning_format=format)
    text = "".join(soup)
    whole = parse(turn, [text])
    assert parse(turn, text) == parse(turn, soup) == whole
    if format == "none" and not whole.calls:
        assert whole.text.endswith(text)


@pytest.mark.parametrize("template", LOSSLESS)
@QUICK
@given(text=words, items=st.lists(values, max_size=3))
def test_any_arguments_come_back(template: str, text: str, items: list[Any]) -> None:
    model = byte_model(template)
    properties = {"items": {"type": "array"}, "text": {"type": "string"}}
    tools = (Tool("f", "", {"type": "object", "properties": properties}),)
    call = ("f", {"items": items, "text": text})
    turn = model.turn(tools=tools, thinking=False)
    assert decoded(parse(turn, ending(model, call, tools=tools)).calls) == [call]


def test_a_plain_chat_passes_text_straight_through() -> None:
    parser = byte_model("chatml").turn().parser()
    assert [parser.feed(text) for text in ("<tool", "", " ")] == [[Text("<tool")], [], [Text(" ")]]
    assert parser.finish() == []


def test_text_around_calls_is_kept_without_the_space_between() -> None:
    folded = parse_in_every_split(byte_model(HERMES).turn(tools=TOOLS), f" A\n{PING}\nB {PING}\n")
    assert folded == Folded(" AB", "", [("ping", "{}")] * 2)


def test_each_call_has_its_own_id() -> None:
    turn = byte_model(HERMES).turn(tools=TOOLS)
    events = turn.parser().feed(PING * 2) + turn.parser().feed(PING)
    assert len({event.id for event in events if isinstance(event, CallStart)}) == 3


@pytest.mark.parametrize(
    ("template", "text"),
    [
        (HERMES, "Use \n<tool_call> tags. "),
        (HERMES, PING.replace("ping", "pong")),
        (HERMES, PING.replace("{}", "7")),
        (LLAMA, ' {"name": "Ann", "age": 3}'),
        (LLAMA, 'See {"name": "ping", "parameters": {}}'),
        ("GLM-4.6", "<tool_call>ping_pong</tool_call>"),
        ("openai-gpt-oss-120b", "No header at all"),
        ("openai-gpt-oss-120b", "<|channel|>commentary to=browser.open<|message|>{}"),
    ],
)
def test_what_does_not_parse_is_text(template: str, text: str) -> None:
    assert parse_in_every_split(byte_model(template).turn(tools=TOOLS), text) == Folded(text)


def test_arguments_that_go_wrong_end_the_call_and_the_rest_is_text() -> None:
    turn = byte_model(HERMES).turn(tools=TOOLS)
    folded = parse_in_every_split(turn, PING.replace("{}", '{"a": oops}'))
    assert folded == Folded("oops}}\n</tool_call>", "", [("ping", '{"a": ')])
    deep = parse(turn, [PING.replace("{}", '{"a":' + "[" * 5000)])
    assert (deep.calls[0][1] + deep.text).count("[") == 5000


def test_llama_may_begin_a_call_with_its_tag_and_a_type() -> None:
    model = byte_model(LLAMA)
    turn = model.turn(tools=TOOLS)
    text = '<|python_tag|>{"type": "function", "name": "ping", "parameters": {}}'
    assert model.accepts(turn.grammar, text)
    assert parse_in_every_split(turn, text) == Folded(calls=[("ping", "{}")])


def test_a_long_call_is_read_a_character_at_a_time() -> None:
    model = byte_model("Qwen3-Coder")
    given = {"city": "<\n " * 10_000, "days": 1, "tags": ["a"] * 5_000}
    folded = parse(model.turn(tools=TOOLS), " " * 20_000 + ending(model, (PLAN.name, given)))
    assert json.loads(folded.calls[0][1]) == given
