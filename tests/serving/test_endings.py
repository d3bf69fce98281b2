"""How a generation ends, on every route and either way of replying."""

import pytest

from tests.server import Server, eventually, literal, user
from tests.tiny import tiny_model

ROUTES = ["/completion", "/v1/completions", "/v1/chat/completions"]
REASONS = {"eos": "stop", "word": "stop", "limit": "length"}


def ending(server, route, stream, **fields):
    reply = server.post(
        route, prompt="Go", messages=[user("Go")], stream=stream, temperature=0, **fields
    )
    bodies = reply.events if stream else [reply.ok]
    if route == "/completion":
        assert not [name for name in bodies[-1] if name.startswith("stopped_")]
        return "".join(body["content"] for body in bodies), bodies[-1]["stop_type"]
    choices = [choice for body in bodies for choice in body["choices"]]
    parts = [
        c.get("text") or (c.get("delta") or c.get("message") or {}).get("content") for c in choices
    ]
    [reason] = [choice["finish_reason"] for choice in choices if choice["finish_reason"]]
    return "".join(filter(None, parts)), reason


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("output", "fields", "text", "stop_type"),
    [
        ("Pear.", {"max_tokens": 10**6}, "Pear.", "eos"),
        ("red green blue", {"stop": "en bl"}, "red gre", "word"),
        ("in the end", {"stop": ["h", ""]}, "in t", "word"),
        ("red green", {"stop": ["green tea"]}, "red green", "eos"),
        ("1234567", {"stop": ["345!"], "max_tokens": 4}, "1234", "limit"),
        ("🦩鷲", {}, "🦩鷲", "eos"),
        ("1🦩", {"max_tokens": 3}, "1\ufffd", "limit"),
        ("1", {"max_tokens": 0}, "", "limit"),
    ],
)
def test_text_and_reason_are_exact(tiny, route, stream, output, fields, text, stop_type):
    reason = stop_type if route == "/completion" else REASONS[stop_type]
    assert ending(tiny, route, stream, grammar=literal(output), **fields) == (text, reason)


def test_a_call_that_a_stop_string_cuts_is_not_reported_as_made(tiny):
    parameters = {"type": "object", "properties": {"days": {"const": 1}}, "required": ["days"]}
    tool = {"type": "function", "function": {"name": "wait", "parameters": parameters}}
    replies = (
        tiny.chat(tools=[tool], tool_choice=tool, max_tokens=200, stop=stop).ok
        for stop in ("days", "weeks")
    )
    assert [reply["choices"][0]["finish_reason"] for reply in replies] == ["stop", "tool_calls"]


def test_invalid_utf8_never_breaks_the_json(tiny):
    assert tiny.complete(logit_bias=[[0xFF, 100]], n_predict=3).ok["content"] == "\ufffd" * 3


def test_ignore_eos_outweighs_a_bias_towards_it(tiny):
    biased = {"logit_bias": {"266": 100}}
    assert tiny.complete(**biased).ok["tokens_predicted"] == 1
    assert tiny.complete(ignore_eos=True, **biased).ok["tokens_predicted"] == 16


def test_an_endless_generation_ends_at_the_context_with_one_warning(tiny):
    before = tiny.log.count("truncated")
    reply = tiny.complete([65] * 2040, n_predict=-1).ok
    assert (reply["stop_type"], reply["truncated"], reply["tokens_predicted"]) == ("limit", True, 8)
    assert eventually(lambda: tiny.log.count("truncated") - before) == 1


def test_it_also_ends_at_the_training_context_or_at_the_servers_own_limit(tmp_path):
    with Server(
        "-m",
        tiny_model(tmp_path / "short.gguf", n_ctx_train=100),
        "-c",
        1024,
        "-np",
        1,
        "-n",
        30,
        "-r",
        "zz",
    ) as server:
        reply = server.complete([65] * 90, n_predict=-1).ok
        assert (reply["truncated"], reply["tokens_predicted"]) == (True, 10)
        assert server.complete(n_predict=-1).ok["tokens_predicted"] == 30
        assert server.complete(grammar=literal("buzzer")).ok["content"] == "bu"


def test_n_indent_stops_at_a_shallow_line(tiny):
    reply = tiny.complete(grammar=literal("x:\n    y\n  z\n"), n_indent=4, n_predict=50).ok
    assert (reply["content"], reply["stop_type"], reply["has_new_line"]) == (
        "x:\n    y\n  ",
        "limit",
        True,
    )


def test_a_time_limit_waits_for_a_new_line(tiny):
    line = "0" * 500 + "\n"
    assert (
        tiny.complete(grammar=literal(line + "more"), t_max_predict_ms=1, n_predict=900).ok[
            "content"
        ]
        == line
    )
