"""Requests that could harm other callers are refused by name, or served without harm."""

import json
import os

import pytest

from gateway.http import limits
from tests.server import BIN, Command, Server, eventually, free_port, user

CHATS = ["/v1/chat/completions", "/v1/messages", "/v1/responses"]
GENERATING = [*CHATS, "/completion", "/v1/completions", "/infill"]
VALID = {
    "messages": [user("Go")],
    "input": "Go",
    "input_prefix": "a",
    "input_suffix": "b",
    "max_tokens": 1,
}


def refusal(server, route, **fields):
    prompt = {} if route in CHATS else {"prompt": "Go"}
    return server.post(route, **VALID | prompt | fields).error()["message"]


@pytest.mark.parametrize("route", [*GENERATING, "/v1/embeddings", "/rerank", "/tokenize"])
@pytest.mark.parametrize(
    ("item", "limit"), [([], limits.CONTAINERS), ("", limits.STRINGS), (0, limits.VALUES)]
)
def test_a_body_that_holds_too_much_is_refused_before_its_end_has_come(tiny, route, item, limit):
    begun = b'{"unknown":[' + (json.dumps(item).encode() + b",") * (limit + 1)
    reply = tiny.send("POST", route, begun, {"Content-Length": limits.BODY_BYTES})
    assert f"limit of {limit} " in reply.error()["message"]


def test_a_body_that_announces_too_many_bytes_is_refused_unread(tiny):
    reply = tiny.send("POST", "/tokenize", b"{", {"Content-Length": limits.BODY_BYTES + 1})
    assert "limit of 64 MiB" in reply.error(413)["message"]


def test_json_inside_a_string_is_counted_only_where_it_is_parsed(tiny):
    text = json.dumps([[]] * limits.CONTAINERS)
    call = {"name": "lamp", "arguments": text}
    for route, fields in [
        (CHATS[0], {"messages": [{"role": "assistant", "tool_calls": [{"function": call}]}]}),
        (CHATS[2], {"input": [{"type": "function_call"} | call]}),
        ("/completion", {"logit_bias": text}),
    ]:
        assert f"limit of {limits.CONTAINERS}" in refusal(tiny, route, **fields)
    assert text in tiny.post("/apply-template", messages=[user(text)]).ok["prompt"]


@pytest.mark.parametrize("route", CHATS)
def test_a_million_template_variables_are_refused(tiny, route):
    message = refusal(tiny, route, chat_template_kwargs={"items": [1] * 10**6})
    assert "chat_template_kwargs holds more than the limit" in message


@pytest.mark.parametrize("route", GENERATING)
def test_a_bias_is_counted_in_tokens(tiny, route):
    biases = [["1" * limits.BIASES, 1], [5, 1]]
    assert f"over the limit of {limits.BIASES}" in refusal(tiny, route, logit_bias=biases)


def test_biases_that_every_choice_would_list_are_limited(tiny):
    message = refusal(tiny, "/completion", logit_bias=[["1" * limits.BIASES, 1]], n=limits.CHOICES)
    assert f"limit of {limits.SHOWN_BIASES}" in message


def test_a_text_of_special_tokens_is_tokenized(tiny):
    [token] = tiny.post("/tokenize", content="<|im_end|>").ok["tokens"]
    assert tiny.post("/tokenize", content="<|im_end|>" * 200_000).ok["tokens"] == [token] * 200_000


def test_echoed_scores_are_the_same_in_a_stream_and_have_a_limit(tiny):
    fields = {"prompt": [97] * 300, "echo": True, "logprobs": 256, "max_tokens": 2, "seed": 1}
    whole = tiny.post("/v1/completions", **fields).ok["choices"][0]["logprobs"]
    stream = tiny.post("/v1/completions", **fields, stream=True)
    parts = [part for event in stream.events if (part := event["choices"][0]["logprobs"])]
    assert [token for part in parts for token in part["tokens"]] == whole["tokens"]
    assert [len(top) > 100 for top in whole["top_logprobs"][1:]] == [True] * 301
    assert stream.raw.count(b"[DONE]") == 1
    message = refusal(tiny, "/v1/completions", **fields, n=limits.CHOICES)
    assert f"limit of {limits.PROMPT_SCORES}" in message


class Unread(Server):
    """Its standard error is a pipe that nobody reads."""

    def __init__(self, pipe, *flags):
        os.mkfifo(pipe)
        self.port, self.headers = free_port(), {}
        command = BIN / "slotpool", "--port", self.port, "-t", 1, *flags
        Command.__init__(self, "sh", "-c", 'exec "$@" 2<>"$0"', pipe, *command)


def test_a_log_that_nobody_reads_stops_neither_requests_nor_the_exit(tiny_path, tmp_path):
    with Unread(tmp_path / "log", "-m", tiny_path, "-c", 256) as server:
        eventually(lambda: "slotpool is ready" in server.log)
        for _ in range(1500):
            server.post("/tokenize", content="a").ok
        server.get("/livez").ok
        server.process.terminate()
        assert server.wait() == 0
