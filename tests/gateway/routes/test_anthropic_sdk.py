"""The anthropic SDK, against real processes. The server thinks only when it is asked to."""

from functools import partial

import anthropic
import pytest
from pydantic import BaseModel

from tests.gateway.routes.thinker import (
    FORECAST,
    RELUCTANT,
    TEMPLATE,
    TERSE,
    THOUGHTFUL,
    Weather,
    anthropic_client,
    saying,
)
from tests.server import Server, user

KEY = "sesame"
QUESTION = user("Name a fruit.")
ASKED = {"model": "any", "messages": [QUESTION], "max_tokens": 200}
WEATHER = {"name": "weather", "input_schema": Weather.model_json_schema()}
CLOCK = {"name": "clock", "input_schema": {"type": "object", "properties": {}}}
THINKING = {"type": "enabled", "budget_tokens": 4}


@pytest.fixture(scope="module")
def server(tiny_path):
    flags = ("--chat-template", TEMPLATE, "--reasoning", "off", "--api-key", KEY)
    flags += ("--reasoning-format", "deepseek-legacy")
    with Server("-m", tiny_path, "-c", 1024, "-np", 1, *flags, headers={"x-api-key": KEY}) as it:
        yield it


@pytest.fixture(scope="module")
def client(server):
    with anthropic_client(server, KEY) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client):
    def streamed(**fields):
        with client.messages.stream(**fields) as stream:
            return stream.get_final_message()

    return partial(client.messages.create if request.param == "whole" else streamed, **ASKED)


@pytest.fixture
def assert_same_prompt(client, server):
    """The slot's cache tells whether a request has the very prompt of this chat completion."""

    def check(fields, **chat):
        size = server.chat(max_tokens=1, **chat).ok["usage"]["prompt_tokens"]
        usage = client.messages.create(**ASKED | fields | {"max_tokens": 1}).usage
        assert (usage.cache_read_input_tokens, usage.input_tokens) == (size - 1, 1)

    return check


def test_a_reply_is_a_text_block_and_its_usage_adds_up_to_the_count(ask, client):
    message = ask(extra_body=saying("A pear 🍐"))
    assert [(block.type, block.text) for block in message.content] == [("text", "A pear 🍐")]
    assert (message.role, message.stop_reason) == ("assistant", "end_turn")
    counted = client.messages.count_tokens(model="any", messages=[QUESTION]).input_tokens
    assert message.usage.input_tokens + message.usage.cache_read_input_tokens == counted


def test_the_text_stream_helper_gives_the_text(client):
    with client.messages.stream(**ASKED, extra_body=saying("A pear")) as stream:
        assert "".join(stream.text_stream) == "A pear"


def test_a_stop_sequence_is_named(ask):
    message = ask(stop_sequences=["!", ", "], extra_body=saying("One, two"))
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", ", ")
    assert message.content[0].text == "One"


def test_the_token_limit_and_a_full_context_are_told_apart(ask):
    endless = {"ignore_eos": True}
    message = ask(max_tokens=3, extra_body=endless)
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 3)
    message = ask(messages=[user("x" * 960)], extra_body=endless)
    assert message.stop_reason == "model_context_window_exceeded"


@pytest.mark.parametrize(
    ("tools", "choice"),
    [([WEATHER], {"type": "any"}), ([CLOCK, WEATHER], {"type": "tool", "name": "weather"})],
)
def test_a_forced_tool_is_used(ask, tools, choice):
    message = ask(tools=tools, tool_choice=choice, extra_body=TERSE)
    [block] = message.content
    assert (message.stop_reason, block.name) == ("tool_use", "weather")
    assert Weather(**block.input) == FORECAST


def test_calls_go_on_unless_parallel_use_is_disabled(ask):
    fields = {"tools": [CLOCK], "max_tokens": 100, "extra_body": RELUCTANT}
    assert len(ask(tool_choice={"type": "any"}, **fields).content) > 1
    single = {"type": "any", "disable_parallel_tool_use": True}
    assert [block.input for block in ask(tool_choice=single, **fields).content] == [{}]


def test_a_call_that_is_cut_short_keeps_its_finished_arguments(ask):
    fields = {"tools": [WEATHER], "tool_choice": {"type": "any"}, "extra_body": TERSE}
    limit = ask(**fields).usage.output_tokens - len('s":3}}</tool_call>')
    message = ask(max_tokens=limit, **fields)
    assert (message.stop_reason, message.content[0].input) == ("max_tokens", {"city": "Zürich"})


def test_a_tool_use_and_its_result_make_a_round_trip(client, assert_same_prompt):
    first = client.messages.create(
        **ASKED, tools=[WEATHER], tool_choice={"type": "any"}, extra_body=TERSE
    )
    id = first.content[0].id
    result = {"type": "tool_result", "tool_use_id": id, "content": "No sky", "is_error": True}
    history = [QUESTION, {"role": "assistant", "content": first.content}, user([result])]
    call = {"id": id, "function": {"name": "weather", "arguments": FORECAST.model_dump_json()}}
    assert_same_prompt(
        {"messages": history, "tools": [WEATHER]},
        messages=[
            QUESTION,
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": id, "content": "Error: No sky"},
        ],
        tools=[{"function": {"name": "weather", "parameters": WEATHER["input_schema"]}}],
    )


def test_tool_choice_none_leaves_the_tools_out(assert_same_prompt):
    assert_same_prompt({"tools": [WEATHER], "tool_choice": {"type": "none"}}, messages=[QUESTION])


@pytest.mark.parametrize(("display", "shown"), [("summarized", "Pears, maybe."), ("omitted", "")])
def test_a_thought_is_a_block_that_the_next_turn_gets_back(ask, assert_same_prompt, display, shown):
    message = ask(thinking=THINKING | {"display": display}, extra_body=THOUGHTFUL)
    thought, answer = message.content
    assert (thought.thinking, answer.text) == (shown, "A pear.")
    assert thought.signature
    said = {"role": "assistant", "content": "A pear.", "reasoning_content": "Pears, maybe."}
    assert_same_prompt(
        {"messages": [QUESTION, {"role": "assistant", "content": message.content}, QUESTION]},
        messages=[QUESTION, said, QUESTION],
    )


@pytest.mark.parametrize(
    ("keep", "first"), [("all", "Hm"), ({"type": "thinking_turns", "value": 1}, "")]
)
def test_old_thoughts_are_cleared_when_asked(assert_same_prompt, keep, first):
    def history(*thoughts):
        said = [
            [{"type": "thinking", "thinking": t}, {"type": "text", "text": "A"}] for t in thoughts
        ]
        return [
            QUESTION,
            *(m for s in said for m in ({"role": "assistant", "content": s}, QUESTION)),
        ]

    edits = {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}}
    assert_same_prompt(
        {"messages": history("Hm", "Ah"), "extra_body": edits}, messages=history(first, "Ah")
    )


def test_the_budget_ends_a_thought_and_a_forced_tool_follows(ask):
    message = ask(thinking=THINKING, tools=[WEATHER], tool_choice={"type": "any"}, extra_body=TERSE)
    assert [block.type for block in message.content] == ["thinking", "tool_use"]
    assert len(message.content[0].thinking) <= 4 * THINKING["budget_tokens"]


def test_a_pydantic_model_is_parsed(client):
    class Verdict(BaseModel):
        ripe: bool

    fields = ASKED | {"output_format": Verdict, "extra_body": TERSE}
    assert isinstance(client.messages.parse(**fields).parsed_output, Verdict)
    with client.messages.stream(**fields) as stream:
        assert isinstance(stream.get_final_message().parsed_output, Verdict)


def test_a_last_assistant_message_is_continued(assert_same_prompt):
    begun = [QUESTION, {"role": "assistant", "content": "A pe"}]
    assert_same_prompt({"messages": begun}, messages=begun)


def test_a_request_in_the_shape_of_claude_codes_keeps_its_cached_prefix(assert_same_prompt):
    billing = {"type": "text", "text": "x-anthropic-billing-header: cc_version=2; cch=1a2b3;"}
    system = {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}
    assert_same_prompt(
        {
            "system": [billing, system],
            "messages": [QUESTION, {"role": "system", "content": "Few tokens are left."}],
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "high"},
            "metadata": {"user_id": "someone"},
            "extra_body": {"context_management": {"edits": []}},
            "extra_query": {"beta": "true"},
        },
        messages=[
            {"role": "system", "content": "Be brief."},
            user("Name a fruit.\n\nFew tokens are left."),
        ],
        reasoning_effort="high",
    )


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": [user([{"type": "image"}])]}, "messages[0].content[0]: image input"),
        ({"messages": [user([{"type": "document"}])]}, "file input"),
        ({"messages": [user([{"type": "tool_use"}])]}, "belongs in a message of the assistant"),
        ({"messages": [user("x" * 2000)]}, "prompt is too long"),
        ({"messages": [user("forbidden")]}, "that word is not allowed"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"tools": [CLOCK], "tool_choice": {"type": "tool", "name": "other"}}, "'other'"),
        ({"container": "kept"}, "container: "),
        ({"stop_sequences": ["x" * 2000]}, "stop_sequences: "),
        ({"extra_body": {"n": 2}}, "n: "),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": {"not": {}}}}},
            "output_config.format",
        ),
    ],
)
def test_a_bad_request_is_a_typed_error_in_anthropics_shape(client, fields, words):
    with pytest.raises(anthropic.BadRequestError) as raised:
        client.messages.create(**ASKED | fields)
    body = raised.value.body
    assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")
    assert words in body["error"]["message"]


def test_a_wrong_key_is_an_authentication_error(server):
    with (
        anthropic_client(server) as stranger,
        pytest.raises(anthropic.AuthenticationError) as error,
    ):
        stranger.messages.count_tokens(model="any", messages=[QUESTION])
    assert error.value.body["error"]["type"] == "authentication_error"
