"""Constraints, prefills, stop strings and scores, in every dialect, through the real processes."""

import json
import re

import pytest

from tests.gateway.routes.thinker import TEMPLATE, TERSE
from tests.server import Server, literal, user

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
CHATS = (CHAT, RESPONSES, MESSAGES)
PROMPTS = ("/v1/completions", "/completion", "/infill")
NO_THOUGHT = {"chat_template_kwargs": {"enable_thinking": False}}
RIPE = {"type": "object", "properties": {"ripe": {"const": True}}, "required": ["ripe"]}
FIGS = {"type": "array", "items": {"const": "fig"}, "minItems": 2, "maxItems": 2}


@pytest.fixture(scope="module")
def server(tiny_path):
    with Server("-m", tiny_path, "-c", 8192, "-np", 1, "--chat-template", TEMPLATE) as server:
        yield server
        assert server.workers[0]["restarts"] == 0


def ask(server, route, *, begun="", **fields):
    messages = [user("Hi"), *([{"role": "assistant", "content": begun}] if begun else [])]
    given = {
        CHAT: {"messages": messages},
        MESSAGES: {"messages": messages},
        RESPONSES: {"input": messages},
        "/infill": {"input_prefix": "a", "input_suffix": "b"},
    }.get(route, {"prompt": "Hi"})
    return server.post(route, **given | {"max_tokens": 120} | TERSE | NO_THOUGHT | fields)


def text_of(reply):
    match reply.ok:
        case {"choices": [{"message": {"content": text}} | {"text": text}]}:
            return text
        case {"output": [*_, {"content": [{"text": text}]}]} | {"content": [*_, {"text": text}]}:
            return text
    return reply.ok["content"]


def holding(schema):
    return {"type": "object", "properties": {"x": schema}, "required": ["x"]}


def as_format(route, schema, **more):
    format = {"type": "json_schema", "schema": schema, **more}
    return {
        RESPONSES: {"text": {"format": format}},
        MESSAGES: {"output_config": {"format": format}},
    }.get(route, {"response_format": {"type": "json_schema", "json_schema": format}})


def as_tool(route, name, schema, **more):
    function = {"name": name, "input_schema" if route == MESSAGES else "parameters": schema, **more}
    return {"type": "function", "function": function} if route == CHAT else function


def called(server, tools, name):
    choice = {"type": "function", "function": {"name": name}}
    reply = ask(server, CHAT, tools=tools, tool_choice=choice).ok
    return reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"]


GUIDES = [
    ({"guided_choice": ["r/é d.", "r/é d.!"]}, r"r/é d\."),
    ({"guided_regex": r"^\d{3}/x$"}, "[0-9]{3}/x"),
    ({"guided_json": json.dumps(RIPE)}, '{"ripe": ?true}'),
    ({"guided_grammar": 'root ::= w "b!"\nw ::= [a-b]{1,2}'}, "[ab]{1,2}b!"),
    ({"guided_grammar": 'root ::= "(" in ")"\nin ::= "x" | "[" root "]"'}, r"\(.*"),
    ({"guided_grammar": '?start: "a" N\nN: /[0-9]/'}, "a[0-9]"),
    ({"structured_outputs": {"choice": [7]}}, "7"),
    ({"structured_outputs": {"json": RIPE}, "guided_json": RIPE}, '{"ripe": ?true}'),
    ({"regex": "ab"}, "ab"),
    ({"ebnf": 'root ::= "ab"'}, "ab"),
]


@pytest.mark.parametrize("route", CHATS + PROMPTS)
def test_guided_fields_are_enforced(server, route):
    for fields, pattern in GUIDES:
        assert re.fullmatch(pattern, text_of(ask(server, route, **fields))), fields


def test_a_constraint_applies_after_the_thought(server):
    reply = ask(server, CHAT, guided_choice=["red"], chat_template_kwargs={}, reasoning_budget=2)
    assert reply.ok["choices"][0]["message"]["reasoning_content"] and text_of(reply) == "red"


def test_a_structural_tag_holds_what_follows_its_trigger(server):
    structures = [{"begin": "<f>", "schema": RIPE, "end": "</f>"}]
    format = {"type": "structural_tag", "structures": structures, "triggers": ["<f"]}
    reply = ask(server, CHAT, begun="So <f", response_format=format)
    assert text_of(reply) == '>{"ripe":true}</f>'


@pytest.mark.parametrize("route", CHATS + PROMPTS)
def test_a_constraint_that_cannot_hold_is_refused_by_name(server, route):
    for fields, name in [
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_regex": "(?=a)b"}, "guided_regex"),
        ({"guided_regex": "*"}, "guided_regex"),
        ({"guided_grammar": "root ::= missing"}, "guided_grammar"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_regex": "a", "grammar": literal("b")}, "guided_regex"),
        ({"structured_outputs": {"regex": "a", "choice": ["b"]}}, "structured_outputs.regex"),
        ({"guided_choice": ["a"], **as_format(route, RIPE)}, "guided_choice"),
        ({"structural_tag": {"format": {}}}, "structural_tag"),
    ]:
        assert name in ask(server, route, stream=True, **fields).error()["message"]


@pytest.mark.parametrize("route", CHATS + PROMPTS)
def test_a_keyword_is_relaxed_and_logged_once_unless_strict(server, route):
    name = f"in {route}\n"
    schema = {"properties": {name: FIGS | {"uniqueItems": True}}, "required": [name]}
    for _ in range(2):
        broken = ask(server, route, **as_format(route, schema)).error(422)
        assert json.loads(broken["generated"])[name] == ["fig", "fig"]
    place = json.dumps(f"#/properties/{name.replace('/', '~1')}")
    assert server.log.count(f'"uniqueItems" at {place}') == 1
    refusal = ask(server, route, **as_format(route, schema, strict=True)).error()
    assert f'"uniqueItems" at {place}' in refusal["message"]


@pytest.mark.parametrize("route", CHATS)
def test_sloppy_tools_refuse_the_chat_only_if_strict(server, route):
    odd = holding({"type": "string", "minLength": 1, "pattern": r"\p{Pears}"})
    tools = [
        as_tool(route, "clock", RIPE, strict=True),
        as_tool(route, "twin", RIPE),
        as_tool(route, "twin", holding(FIGS)),
        as_tool(route, "<odd>", RIPE),
        as_tool(route, "php", []),
        as_tool(route, "void", holding({"allOf": [{"type": "string"}, {"type": "null"}]})),
    ]
    assert ask(server, route, tools=[*tools, as_tool(route, "paint", odd)], max_tokens=1).ok
    refusal = ask(server, route, tools=[*tools, as_tool(route, "paint", odd, strict=True)]).error()
    assert re.search('"paint".*"pattern" at "#/properties/x"', refusal["message"])


def test_only_what_the_compiler_refuses_is_left_out(server):
    picky = holding(FIGS | {"items": {"const": "fig", "pattern": "[z-a]"}})
    void = holding({"allOf": [{"type": "string"}, {"type": "null"}]})
    schemas = {"ripe pears": RIPE, "picky": picky, "empty": void}
    tools = [as_tool(CHAT, name, schema) for name, schema in schemas.items()]
    assert called(server, tools, "ripe pears") == '{"ripe":true}'
    assert called(server, tools, "picky") == '{"x":["fig","fig"]}'
    impossible = ask(server, CHAT, tools=tools, tool_choice=tools[2]).error(422)
    assert 'the call of "empty"' in impossible["message"]
    assert server.log.count('"picky" is relaxed') == server.log.count('"empty" is relaxed') == 1
    assert text_of(ask(server, "/completion", json_schema=picky)) == '{"x":["fig","fig"]}'


def test_an_object_may_have_a_thousand_optional_properties(server):
    properties = {f"key{n}": {"const": n} for n in range(1000)}
    schema = holding({"properties": properties, "required": ["key900"]})
    assert '"key' in text_of(ask(server, "/completion", json_schema=schema, max_tokens=20))


@pytest.mark.parametrize("route", CHATS)
def test_a_prefilled_answer_is_finished_under_its_constraint(server, route):
    rest = text_of(ask(server, route, begun='{"ri', **as_format(route, RIPE)))
    assert json.loads('{"ri' + rest) == {"ripe": True}
    assert text_of(ask(server, route, begun="gr", guided_choice=["red", "green"])) == "een"
    assert text_of(ask(server, route, begun="It is", guided_choice=["red"])) == "red"
    refusal = ask(server, route, begun="Sure", stream=True, **as_format(route, RIPE)).error()
    assert "last assistant message" in refusal["message"]


@pytest.mark.parametrize("route", CHATS)
def test_stop_strings_act_only_on_the_answer(server, route):
    stops = {"stop_sequences" if route == MESSAGES else "stop": ["Q:", "\n"]}
    said = literal("Q: which?\n</think>\n\nA pear. Q: more?")
    reply = ask(server, route, grammar=said, chat_template_kwargs={}, **stops)
    assert text_of(reply) == "A pear. " and b"Q: which?" in reply.raw


def scored(reply, stream):
    """The text, and the bytes that its scores spell."""
    text, entries = "", []
    for body in reply.events if stream else [reply.ok]:
        part = body["choices"][0] if "choices" in body else body
        said = part.get("delta", part.get("message", part))
        text += said.get("content", said.get("text")) or ""
        entries += (part.get("logprobs") or {}).get(
            "content", part.get("completion_probabilities", [])
        )
    return text, b"".join(bytes(entry["bytes"]) for entry in entries)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", [CHAT, *PROMPTS])
def test_scores_cover_exactly_the_text(server, route, stream):
    fields = {"grammar": literal("one 🦩 the end"), "logprobs": 1, "stream": stream}
    for stop, text in [(None, "one 🦩 the end"), ("he e", "one 🦩 t"), ("🦩", "one "), ("on", "")]:
        assert scored(ask(server, route, stop=stop, **fields), stream) == (text, text.encode())


@pytest.mark.parametrize("stream", [False, True])
def test_in_a_chat_scores_cover_the_thought_and_the_content(server, stream):
    fields = {"logprobs": True, "stream": stream, "chat_template_kwargs": {}}
    reply = ask(server, CHAT, grammar=literal("think</think>\n\nthink"), **fields)
    assert scored(reply, stream) == ("think", b"thinkthink")


def test_a_prompt_scored_with_one_token_more_has_an_entry_for_it(server):
    reply = ask(server, "/v1/completions", echo=True, logprobs=1, max_tokens=1).ok
    tokens = reply["choices"][0]["logprobs"]["tokens"]
    assert (len(tokens), tokens[-1]) == (reply["usage"]["total_tokens"], "")
