"""A reply that breaks its schema never ends as a plain success."""

import json

import pytest

from tests.gateway.routes.thinker import TERSE
from tests.server import Server, user

ANY_INTEGERS = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
REPEATS = ANY_INTEGERS | {"minItems": 3, "maxItems": 3}
ONES = {"logit_bias": TERSE["logit_bias"] | {ord("1"): 50, ord(","): 90, ord("]"): 90}}


def requests(schema):
    """The same schema in each dialect, by route."""
    format = {"type": "json_schema", "name": "answer", "schema": schema}
    messages = {"messages": [user("Go")], "max_tokens": 99}
    return {
        "/completion": {"prompt": "Go", "json_schema": schema},
        "/v1/completions": {"prompt": "Go", "guided_json": schema, "max_tokens": 99},
        "/v1/chat/completions": messages
        | {"response_format": {"type": "json_schema", "json_schema": format}},
        "/v1/messages": messages | {"output_config": {"format": format}},
        "/v1/responses": {"input": "Go", "text": {"format": format}},
    }


def ask(server, route, schema, **fields):
    return server.post(route, **requests(schema)[route] | TERSE | ONES | fields)


@pytest.mark.parametrize("route", requests({}))
def test_a_keyword_that_no_grammar_enforces_fails_the_reply(tiny, route):
    reply = ask(tiny, route, REPEATS)
    error = reply.error(422)
    assert (error["generated"], reply.headers["X-Should-Retry"]) == ("[1,1,1]", "true")
    assert '"uniqueItems" fails at $' in error["message"]

    stream = ask(tiny, route, REPEATS, stream=True)
    assert "uniqueItems" in json.dumps(stream.events[-1])
    successes = b'"stop":true', b'"finish_reason":"stop"', b"end_turn", b"response.completed"
    assert not any(mark in stream.raw for mark in successes)


@pytest.mark.parametrize("route", requests({}))
def test_a_reply_that_keeps_to_it_succeeds(tiny, route):
    reply = ask(tiny, route, ANY_INTEGERS | {"minItems": 1, "maxItems": 1})
    assert (reply.status, b"[1]" in reply.raw) == (200, True)


def test_a_reply_that_is_cut_short_says_so_and_is_not_checked(tiny):
    reply = ask(tiny, "/v1/chat/completions", REPEATS, max_tokens=4).ok
    assert reply["choices"][0]["finish_reason"] == "length"


def test_a_whole_value_that_a_stop_string_ends_is_checked_and_a_part_is_not(tiny):
    route = "/v1/chat/completions"
    assert ask(tiny, route, REPEATS, stop=["]"], include_stop_str_in_output=True).status == 422
    assert ask(tiny, route, REPEATS, stop=["]"]).status == 200


def test_a_prefilled_answer_is_checked_with_its_beginning(tiny):
    messages = [user("Go"), {"role": "assistant", "content": "[1,2,"}]
    assert ask(tiny, "/v1/chat/completions", REPEATS, messages=messages).status == 422
    messages[1]["content"] = "[3,2,"
    assert ask(tiny, "/v1/chat/completions", REPEATS, messages=messages).status == 200


def test_a_calls_arguments_are_checked(tiny):
    parameters = {"type": "object", "properties": {"x": REPEATS}, "required": ["x"]}
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    reply = tiny.chat(tools=[tool], tool_choice=tool, max_tokens=200, **TERSE | ONES)
    assert 'the call of "f" does not match' in reply.error(422)["message"]


def test_a_flag_turns_the_check_off(tiny_path):
    with Server("-m", tiny_path, "-c", 256, "--no-schema-check") as server:
        assert ask(server, "/completion", REPEATS).ok["content"] == "[1,1,1]"


def test_a_lark_grammar_holds_in_responses_and_in_a_chat(tiny):
    grammar = {"syntax": "lark", "definition": 'start: "yes" | "no"'}
    tool = {"type": "custom", "name": "vote", "format": {"type": "grammar"} | grammar}
    reply = tiny.post("/v1/responses", input="Go", tools=[tool], tool_choice=tool, **TERSE).ok
    assert reply["output"][0]["input"] in ("yes", "no")

    custom = {"name": "vote", "format": {"type": "grammar", "grammar": grammar}}
    tool = {"type": "custom", "custom": custom}
    reply = tiny.chat(tools=[tool], tool_choice=tool, max_tokens=200, **TERSE).ok
    assert reply["choices"][0]["message"]["tool_calls"][0]["custom"]["input"] in ("yes", "no")


@pytest.mark.parametrize("has_tools", [True, False])
def test_a_model_with_tools_is_told_of_the_schema(tiny, has_tools):
    tools = [{"type": "function", "function": {"name": "clock"}}] * has_tools
    fields = requests({"type": "string", "title": "Marker"})["/v1/chat/completions"]
    prompt = tiny.post("/apply-template", **fields, tools=tools).ok["prompt"]
    assert ("Marker" in prompt.partition("<|im_start|>user")[0]) == has_tools
