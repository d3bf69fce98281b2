"""The sandbox, and how a conversation is fitted to what a template can do."""

from dataclasses import replace
from datetime import datetime
from typing import Any

import pytest
from jinja2 import Environment

from gateway.chat import template as limits
from gateway.chat.chat import Chat
from gateway.chat.conversation import Conversation, Message, NamedTool, Tool, ToolCall
from gateway.chat.errors import ChatError
from gateway.chat.template import Template
from tests.gateway.chat.families import PING, TOOLS, USER, asking
from tests.gateway.chat.models import byte_model, source


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{{ {'b': '<é>', 'a': 1} | tojson }}", '{"b": "<é>", "a": 1}'),
        ("{{ ['é'] | tojson(ensure_ascii=True, indent=1) }}", '[\n "\\u00e9"\n]'),
        ("  {% if true %}\nx\n  {% endif %}\n", "x\n"),
        ("{% for i in range(9) %}{% if i > 1 %}{% break %}{% endif %}{{ i }}{% endfor %}", "01"),
        ("{% generation %}a{{ 1 ~ 2 }}{% endgeneration %}", "a12"),
        ("{% for x in 'abc' if x != 'b' %}{{ x }}{{ loop.length }}{% endfor %}", "a2c2"),
        ("{{ strftime_now('%Y') | int >= " + str(datetime.now().year) + " }}", "True"),
    ],
)
def test_the_options_filters_and_globals_of_transformers(text: str, expected: str) -> None:
    assert Template(text).render({}) == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{{ raise_exception('No\nsystem') }}", "No system"),
        ("{{ items['app' ~ 'end'](1) }}", "unsafe"),
        ("{{ items.nonsense() }}", "nonsense"),
        ("{{ nonsense() }}", "nonsense"),
        ("{{ 'a' + {} }}", "concatenate"),
        ("{% set a = [1] %}{% for i in range(99) %}{{ a.extend(a) }}{% endfor %}", "characters"),
        ("{{ items.__class__.__mro__ }}", "unsafe"),
        ("{{ 1 // 0 }}", "zero"),
        ("{{ 'ab' * 10**10 }}", "characters"),
        ("{{ 9 ** 99999999 }}", "bits"),
        ("{% for i in range(300) %}abcde{% endfor %}", "characters"),
        (
            "{% set n = namespace(s='a') %}"
            "{% for i in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
            "characters",
        ),
        (
            "{% set r = range(999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
            "steps",
        ),
        ("{% macro f(n) %}{{ f(n-1) ~ f(n-1) if n else '' }}{% endmacro %}{{ f(40) }}", "steps"),
    ],
)
def test_a_failing_or_endless_template_is_an_error(
    text: str, words: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(limits, "MAX_STEPS", 5000)
    monkeypatch.setattr(limits, "MAX_PROMPT_CHARACTERS", 1000)
    with pytest.raises(ChatError, match=words):
        Template(text).render({"items": []})


@pytest.mark.parametrize("text", ["{% if %}", "{{ x | nonsense }}", "{% break %}"])
def test_an_invalid_template_is_refused_at_once(text: str) -> None:
    with pytest.raises(ChatError) as caught:
        Template(text)
    assert caught.value.field == "chat_template"


def test_a_plain_chat_has_no_grammar_and_no_stops() -> None:
    model = byte_model("chatml")
    turn = model.turn()
    start, end = (model.pieces.index(text) for text in (b"<|im_start|>", b"<|im_end|>"))
    assert turn.pieces == (start, "user\nHello", end, "\n", start, "assistant\n")
    assert (turn.grammar, turn.keep_tokens, turn.stops) == ("", (), ())
    assert Chat("", model.info).source == model.chat.source


def test_chatml_stops_at_its_spelled_ending_in_a_vocabulary_without_it() -> None:
    info = replace(byte_model("chatml").info, special=())
    assert Chat("chatml", info).prepare(Conversation((USER,))).stops == ("<|im_end|>",)


def test_capabilities_are_those_of_the_template() -> None:
    def lacks(template: str) -> set[str]:
        found = byte_model(template).chat.capabilities
        wanted = ("system_role", "tools", "tool_calls", "parallel_tool_calls")
        return {name for name in wanted if not found[f"supports_{name}"]}

    assert lacks("Qwen-Qwen3-0.6B") == set()
    assert lacks("meta-llama-Llama-3.1-8B-Instruct") == {"parallel_tool_calls"}
    assert lacks("deepseek-ai-DeepSeek-V3.1") == {"tools"}
    assert len(lacks("google-gemma-2-2b-it")) == 4


def test_a_system_message_joins_the_user_where_the_template_has_none() -> None:
    turn = byte_model("google-gemma-2-2b-it").turn(Message("system", "Be brief"), USER)
    assert "<start_of_turn>user\nBe brief\n\nHello<end_of_turn>" in turn.text


def test_the_tool_template_serves_only_chats_with_tools() -> None:
    chat = Chat("plain", byte_model("chatml").info, source("Qwen3-Coder"))
    assert chat.prepare(Conversation((USER,))).text == "plain"
    assert "<name>ping</name>" in chat.prepare(Conversation((USER,), TOOLS)).text


def test_the_generic_format_writes_tool_history_as_messages() -> None:
    result = Message("tool", "pong", tool_call_id="call_0")
    turn = byte_model("chatml").turn(USER, asking(("ping", {}), content="Wait."), result, USER)
    assert turn.text.endswith(
        'Wait.\n<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call><|im_end|>\n'
        "<|im_start|>user\n<tool_response>\npong\n</tool_response>\nHello<|im_end|>\n"
        "<|im_start|>assistant\n"
    )


def test_tool_choice_none_offers_nothing() -> None:
    model = byte_model("Qwen-Qwen2.5-7B-Instruct")
    turn = model.turn(tools=TOOLS, tool_choice="none")
    assert (turn.text, turn.grammar) == (model.turn().text, "")


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"messages": ()}, "messages"),
        (
            {"messages": (Message("assistant", tool_calls=(ToolCall("c", "f", "7"),)),)},
            "messages",
        ),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": (PING,), "tool_choice": NamedTool("other")}, "tool_choice"),
        ({"tools": (PING, Tool(PING.name, "", {}, strict=True))}, "tools"),
        ({"tools": (Tool('a"b'),), "tool_choice": "required"}, "tools"),
        ({"template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"schema": False}, "response_format"),
    ],
)
def test_a_bad_request_names_its_field(fields: dict[str, Any], field: str) -> None:
    with pytest.raises(ChatError, match=field) as caught:
        byte_model("chatml").chat.prepare(Conversation(**{"messages": (USER,), **fields}))
    assert caught.value.field == field


def test_a_template_that_searches_the_history_for_each_message_takes_linear_work(
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    text = source("google-gemma-4-31B-it")
    call = {"id": "1", "function": {"name": "ping", "arguments": {}}}
    turns = [
        {"role": "user", "content": "Go"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "ok", "tool_call_id": "1"},
        {"role": "assistant", "content": "Done"},
    ]
    variables = {"messages": turns * 100}
    plain = Environment(trim_blocks=True, lstrip_blocks=True).from_string(text)
    monkeypatch.setattr(limits, "MAX_STEPS", 30 * len(variables["messages"]))
    assert Template(text).render(variables) == plain.render(variables)
