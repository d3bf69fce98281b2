"""The openai SDK's Responses, against real processes."""

from functools import partial

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.gateway.routes.thinker import (
    FORECAST,
    RELUCTANT,
    TEMPLATE,
    TERSE,
    THOUGHTFUL,
    Weather,
    openai_client,
    saying,
)
from tests.server import Server, user

QUESTION = user("Name a fruit.")
ASKED = {"model": "any", "input": QUESTION["content"], "reasoning": {"effort": "none"}}
SCHEMA = Weather.model_json_schema()
WEATHER = {"type": "function", "name": "weather", "parameters": SCHEMA, "strict": True}
CLOCK = {"type": "function", "name": "clock", "parameters": None, "strict": False}
PATCH = {"type": "custom", "name": "patch"}


@pytest.fixture(scope="module")
def server(tiny_path):
    with Server("-m", tiny_path, "-c", 1024, "-np", 1, "--chat-template", TEMPLATE) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with openai_client(server) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client):
    def streamed(**fields):
        with client.responses.stream(**fields) as stream:
            *_, last = stream
        assert last.type == f"response.{last.response.status}"
        return last.response

    return partial(client.responses.create if request.param == "whole" else streamed, **ASKED)


@pytest.fixture
def assert_same_prompt(client, server):
    """The slot's cache tells whether a request has the very prompt of this chat completion."""

    def check(fields, **chat):
        size = server.chat(max_tokens=1, **chat).ok["usage"]["prompt_tokens"]
        usage = client.responses.create(model="any", max_output_tokens=1, **fields).usage
        assert (usage.input_tokens, usage.input_tokens_details.cached_tokens) == (size, size - 1)

    return check


def test_a_reply_has_its_text_and_the_counted_input(ask, client):
    response = ask(metadata={"for": "lunch"}, extra_body=saying("A pear 🍐"))
    assert (response.output_text, response.status) == ("A pear 🍐", "completed")
    assert response.metadata == {"for": "lunch"}
    assert response.usage.input_tokens == client.responses.input_tokens.count(**ASKED).input_tokens


def test_every_event_and_response_fits_the_sdks_own_types(server):
    events = TypeAdapter(ResponseStreamEvent)
    calling = TERSE | {"tools": [WEATHER], "tool_choice": "required", "reasoning_budget": 2}
    for fields in (THOUGHTFUL, calling, calling | {"tools": [PATCH], "max_output_tokens": 90}):
        assert Response.model_validate(server.post("/responses", input="Hi", **fields).ok).output
        streamed = server.post("/responses", input="Hi", stream=True, **fields).events
        numbers = [events.validate_python(event).sequence_number for event in streamed]
        assert numbers == list(range(len(streamed)))


def test_the_token_limit_leaves_a_response_incomplete(ask):
    response = ask(max_output_tokens=3, extra_body=saying("A long answer"))
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"
    assert response.usage.output_tokens == 3


def test_a_thought_is_an_item_that_the_next_turn_gets_back(ask, assert_same_prompt):
    response = ask(reasoning={"effort": "low"}, extra_body=THOUGHTFUL)
    assert (response.output[0].content[0].text, response.output_text) == (
        "Pears, maybe.",
        "A pear.",
    )
    usage = response.usage
    assert 0 < usage.output_tokens_details.reasoning_tokens < usage.output_tokens
    said = {"role": "assistant", "content": "A pear.", "reasoning_content": "Pears, maybe."}
    assert_same_prompt(
        {"input": [QUESTION, *response.output, QUESTION], "reasoning": {"effort": "low"}},
        messages=[QUESTION, said, QUESTION],
        reasoning_effort="low",
    )


@pytest.mark.parametrize(
    ("tools", "choice"),
    [
        ([WEATHER], "required"),
        ([CLOCK, WEATHER], {"type": "function", "name": "weather"}),
        ([CLOCK, WEATHER], {"type": "allowed_tools", "mode": "required", "tools": [WEATHER]}),
    ],
)
def test_a_forced_tool_is_called(ask, tools, choice):
    [call] = ask(tools=tools, tool_choice=choice, extra_body=TERSE).output
    assert (call.type, call.name, call.status) == ("function_call", "weather", "completed")
    assert Weather.model_validate_json(call.arguments) == FORECAST


def test_calls_go_on_unless_they_may_not_be_parallel(ask):
    fields = {"tools": [WEATHER], "tool_choice": "required", "max_output_tokens": 130}
    assert len(ask(**fields, extra_body=RELUCTANT).output) > 1
    assert len(ask(**fields, extra_body=RELUCTANT, parallel_tool_calls=False).output) == 1


def test_an_update_in_the_history_sets_the_effort(assert_same_prompt):
    update = {"type": "configuration_update", "reasoning": {"effort": "high"}}
    fields = {"input": [update, QUESTION], "reasoning": {"effort": "low"}}
    assert_same_prompt(fields, messages=[QUESTION], reasoning_effort="high")


def round_trip(call, arguments, name):
    """A history with this call and its result: as Responses items, and as chat messages."""
    result = {"type": f"{call.type}_output", "call_id": call.call_id, "output": "Done"}
    called = {"id": call.call_id, "function": {"name": name, "arguments": arguments}}
    return [QUESTION, call, result], [
        QUESTION,
        {"role": "assistant", "tool_calls": [called]},
        {"role": "tool", "tool_call_id": call.call_id, "content": "Done"},
    ]


def test_a_call_in_a_namespace_and_its_result_make_a_round_trip(ask, assert_same_prompt):
    tools = [{"type": "namespace", "name": "sky", "description": "", "tools": [WEATHER]}]
    [call] = ask(tools=tools, tool_choice="required", extra_body=TERSE).output
    assert (call.namespace, call.name) == ("sky", "weather")
    items, messages = round_trip(call, call.arguments, "sky.weather")
    function = {"name": "sky.weather", "parameters": SCHEMA}
    assert_same_prompt(
        {"input": items, "tools": tools}, messages=messages, tools=[{"function": function}]
    )


def test_a_custom_tool_is_called_with_plain_text(ask, assert_same_prompt):
    quick = TERSE | {"logit_bias": TERSE["logit_bias"] | {ord("+"): 50}}
    [call] = ask(tools=[PATCH], tool_choice=PATCH, max_output_tokens=70, extra_body=quick).output
    assert (call.type, call.name, set(call.input)) == ("custom_tool_call", "patch", {"+"})
    items, messages = round_trip(call, {"input": call.input}, "patch")
    assert_same_prompt({"input": items}, messages=messages)


def test_a_call_that_is_cut_short_is_incomplete_and_can_be_sent_back(ask, assert_same_prompt):
    fields = {"tools": [WEATHER], "tool_choice": "required", "extra_body": TERSE}
    limit = ask(**fields).usage.output_tokens - len('s":3}}</tool_call>')
    response = ask(max_output_tokens=limit, **fields)
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    items, messages = round_trip(response.output[0], {"city": "Zürich"}, "weather")
    assert_same_prompt({"input": items}, messages=messages)


def test_a_pydantic_model_is_parsed_whole_and_from_a_stream(client):
    fields = ASKED | {"text_format": Weather, "extra_body": TERSE}
    assert client.responses.parse(**fields).output_parsed == FORECAST
    with client.responses.stream(**fields) as stream:
        assert stream.get_final_response().output_parsed == FORECAST


def test_a_request_in_the_shape_of_codexs_is_one_system_and_one_user_turn(assert_same_prompt):
    def item(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    assert_same_prompt(
        {
            "instructions": "Be brief.",
            "input": [item("developer", "Ask first."), item("user", "In /src"), item("user", "Go")],
            "tools": [PATCH],
            "tool_choice": "none",
            "store": False,
            "include": ["reasoning.encrypted_content"],
            "prompt_cache_key": "thread",
            "reasoning": {"summary": "auto"},
            "text": {"verbosity": "low"},
        },
        messages=[{"role": "system", "content": "Be brief.\n\nAsk first."}, user("In /src\n\nGo")],
    )


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1", "conversation": "conv_1"}, "conversation", "combined"),
        ({"background": True, "store": False}, "store", "must be stored"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt", "templates"),
        ({"input": [{"type": "item_reference"}]}, "input[0].id", "stored item"),
        ({"input": [{"type": "hologram"}]}, "input[0]", "hologram"),
        ({"input": [user([{"type": "input_image"}])]}, "input[0].content[0]", "image"),
        ({"input": [user([{"type": "input_audio"}])]}, "input[0].content[0]", "audio"),
        ({"input": [user([{"type": "input_file"}])]}, "input[0].content[0]", "file"),
        ({"input": []}, "input", "at least one"),
        ({"input": "x" * 2000}, "input", "prompt is too long.*exceeds the available context"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]", "web_search"),
        ({"tools": [CLOCK], "tool_choice": {"type": "file_search"}}, "tool_choice", "file_search"),
        ({"tools": [CLOCK], "tool_choice": PATCH}, "tool_choice", "'patch'"),
        ({"top_logprobs": 2}, "top_logprobs", "chat/completions"),
        (
            {"text": {"format": {"type": "json_schema", "schema": {"not": {}}}}},
            "text.format",
            "not",
        ),
    ],
)
def test_a_bad_request_is_a_typed_error_that_names_its_field(client, fields, param, words):
    with pytest.raises(openai.BadRequestError, match=words) as raised:
        client.responses.create(**ASKED | fields)
    assert raised.value.param == param
