import gzip
import json
import logging

import pytest

from gateway.config.settings import ServerSettings
from gateway.generation.catalog import Catalog, ModelConfig
from gateway.http import limits
from gateway.http.app import make_app
from gateway.http.exchange import Route
from gateway.pool.admission import QueueLimits
from gateway.pool.pool import Pool
from gateway.routes.call import Service
from tests.server import literal, user

CHAT = "/v1/chat/completions"
GENERATING = ["/completion", "/v1/completions", CHAT, "/infill"]
VALID = {
    "prompt": "Go",
    "messages": [user("Go")],
    "input_prefix": "a",
    "input_suffix": "b",
    "max_tokens": 2,
}


@pytest.mark.parametrize("route", GENERATING)
@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        ("temperature", "hot", 'not "hot"'),
        ("seed", 10**23, ""),
        ("max_tokens", -5, "at least"),
        ("stop", [1], "string"),
        ("stop", list(map(str, range(limits.STOPS + 1))), f"limit is {limits.STOPS}"),
        ("n", limits.CHOICES + 1, f"limit is {limits.CHOICES}"),
        ("n_probs", 10**6, "at most"),
        ("samplers", ["top_z"], "top_z"),
        ("logit_bias", {"9000000": 1}, "outside the vocabulary"),
        ("logit_bias", [[1]], "each entry"),
        ("logit_bias", [[True, 1]], "each entry"),
        ("image_data", [{"data": ""}], "image input"),
        ("multimodal_data", ["AAAA"], "prompt_string"),
        ("lora", [{"id": 0, "scale": 1}], "no adapter 0"),
        ("grammar_lazy", True, "not supported"),
        ("grammar", "root ::= missing", "missing"),
        ("grammar", "root ::= root 'x'", "GBNF"),
        ("grammar", "root ::= " + "(" * 30000 + '"x"' + ")" * 30000, "limit of 200"),
        ("grammar", "#" * (limits.GRAMMAR_BYTES + 1), f"limit of {limits.GRAMMAR_BYTES}"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_bad_field_is_named_before_any_stream(tiny, route, field, value, words):
    error = tiny.post(route, **VALID | {field: value}, stream=True).error()
    assert error["param"].startswith(field)
    assert error["type"] == "invalid_request_error"
    assert field in error["message"]
    assert words in error["message"]


@pytest.mark.parametrize(
    ("route", "body", "field"),
    [
        (CHAT, {}, "messages"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "wizard", "content": ""}]}, "messages[0].role"),
        (CHAT, {"messages": [user("a"), {"role": "user"}]}, "messages[1].content"),
        (CHAT, {"messages": [user([{"type": "text", "text": 5}])]}, "messages[0].content[0].text"),
        (CHAT, {"messages": [user([{"image_url": {"url": ""}}])]}, "messages[0].content[0]"),
        (CHAT, {"messages": [user("a") | {"images": ["AA"]}]}, "messages[0].images"),
        (
            CHAT,
            VALID | {"response_format": {"json_schema": {"schema": {}}}},
            "response_format.type",
        ),
        (CHAT, VALID | {"response_format": {"type": "text", "schema": {}}}, "response_format.type"),
        (
            CHAT,
            VALID | {"response_format": {"type": "json_object", "json_schema": {"const": 1}}},
            "response_format.json_schema.schema",
        ),
        (CHAT, VALID | {"json_schema": {"not": {}}}, "json_schema"),
        (CHAT, VALID | {"json_schema": {}, "ignore_eos": True, "stream": True}, "ignore_eos"),
        ("/v1/responses", {"input": "a", "text": {"format": {"schema": {}}}}, "text.format.type"),
        (
            "/v1/responses",
            {"input": "a", "response_format": {"type": "json_object"}},
            "response_format",
        ),
        ("/completion", {}, "prompt"),
        ("/completion", {"prompt": ""}, "prompt"),
        ("/completion", {"prompt": [5, -7]}, "prompt"),
        ("/completion", {"prompt": ["a", [9_000_000]]}, "prompt[1]"),
        ("/completion", {"prompt": ["a"] * (limits.INPUTS + 1)}, "prompt"),
        ("/completion", {"prompt": "a", "id_slot": 4}, "id_slot"),
        (
            "/completion",
            {"prompt": "a", "json_schema": {"type": "string", "pattern": "^[a-$"}},
            "json_schema",
        ),
        ("/v1/completions", {"prompt": "a", "suffix": "b", "echo": True, "logprobs": 1}, "suffix"),
        ("/v1/completions", {"prompt": "a", "truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ("/v1/responses", {"input": "a", "truncation": "middle"}, "truncation"),
        ("/detokenize", {"tokens": [2**40]}, "tokens"),
        ("/tokenize", {"content": 5}, "content"),
    ],
)
def test_a_bad_shape_is_named(tiny, route, body, field):
    assert tiny.post(route, **body).error()["param"] == field


@pytest.mark.parametrize(
    "body", [b'{"messages":', b"", b"[]", b"null", b'{"top_p": NaN}', b"\xff\xfe"]
)
def test_a_body_that_is_no_json_object_is_refused(tiny, body):
    assert "JSON" in tiny.send("POST", CHAT, body).error()["message"]


@pytest.mark.parametrize("depth", [limits.NESTING + 1, 5000])
def test_deep_nesting_names_its_limit(tiny, depth):
    body = b'{"prompt":"a","unknown":' + b"[" * depth + b"]" * depth + b"}"
    assert f"limit of {limits.NESTING}" in tiny.send("POST", "/completion", body).error()["message"]


def test_the_size_of_a_body_is_counted_after_decompression(tiny):
    def zipped(padding):
        body = gzip.compress(b'{"content":"a"}' + b" " * padding, 1)
        return tiny.send("POST", "/tokenize", body, {"Content-Encoding": "gzip"})

    assert zipped(2_000_000).ok == {"tokens": [97]}
    assert "limit of 64 MiB" in zipped(limits.BODY_BYTES).error(413)["message"]


def test_a_grammar_that_explodes_names_the_time_limit_and_stays_out_of_the_log(tiny):
    rules = [f'secret{n} ::= secret{n + 1} "a" | secret{n + 1} "b"' for n in range(40)]
    grammar = "\n".join(["root ::= secret0", *rules, 'secret40 ::= "c"'])
    assert "limit of 2 s" in tiny.complete(grammar=grammar).error()["message"]
    assert "secret" in tiny.complete(grammar="root ::= secret").error()["message"]
    assert "secret" not in tiny.log


@pytest.mark.parametrize("route", GENERATING[:3])
@pytest.mark.parametrize("n", [2048, limits.TEXT_CHARACTERS + 1])
def test_a_prompt_over_the_context_is_refused_in_the_words_that_clients_match(tiny, route, n):
    error = tiny.post(route, prompt="0" * n, messages=[user("0" * n)], stream=True).error()
    assert (error["type"], error["n_ctx"]) == ("exceed_context_size_error", 2048)
    assert "exceeds the available context size" in error["message"]
    assert n > limits.TEXT_CHARACTERS or error["n_prompt_tokens"] >= n


def test_a_call_that_was_cut_short_does_not_fail_the_next_turn(tiny):
    call = {"id": "1", "function": {"name": "lamp", "arguments": '{"on": true, "colour":'}}
    messages = [user("Go"), {"role": "assistant", "tool_calls": [call]}, user("Again")]
    assert '"on": true' in tiny.post("/apply-template", messages=messages).ok["prompt"]


def test_input_as_people_send_it_works_as_clean_input_does(tiny):
    clean = tiny.complete("cut \ufffd \\ud83c 🦩", cache_prompt=False).ok
    untidy = {
        "prompt": "cut \ud83c \\ud83c 🦩",
        "n_predict": "16",
        "temperature": -1,
        "cache_prompt": False,
        "top_k": 2**40,
        "seed": None,
        "stop": [""],
        "grammar": "",
        "logit_bias": [],
        "api_type": "llamacpp",
        "dry_sequence_breakers": '["#"]',
        "samplers": '["top-k", "tfs_z", "Temperature"]',
    }
    reply = tiny.send(
        "POST",
        "/completion",
        b"\xef\xbb\xbf" + json.dumps(untidy).encode(),
        {"Content-Type": "text/plain"},
    ).ok
    assert (reply["prompt"], reply["content"]) == (clean["prompt"], clean["content"])


def test_a_grammar_that_leaves_no_token_fails_that_request_alone(tiny):
    assert (
        "no token is left"
        in tiny.complete(grammar=literal("a"), ignore_eos=True).error()["message"]
    )
    assert (
        "no token is left"
        in tiny.complete(grammar=literal("a"), ignore_eos=True, stream=True).events[-1]["error"][
            "message"
        ]
    )


def test_an_ambiguous_grammar_fails_its_request_before_it_hangs_the_worker(tiny):
    grammar = 'root ::= "1" root "b" | "1" root "c" | "1" root "d"'
    assert "limit of 1 s a token" in tiny.complete(grammar=grammar, n_predict=40).error()["message"]


def test_unknown_routes_and_methods_get_json(tiny):
    assert tiny.get("/nothing").error(404)["type"] == "not_found_error"
    assert "takes POST" in tiny.get("/completion").error(405)["message"]
    assert json.loads(tiny.get("/v1/messages").raw)["type"] == "error"


async def test_an_unexpected_exception_is_a_json_500_and_a_logged_traceback(aiohttp_client, caplog):
    async def broken(_):
        raise KeyError("oops")

    pool = Pool([], QueueLimits(1, 1), 1)
    service = Service(ServerSettings(), pool, Catalog(pool, {}, ModelConfig(), {}))
    client = await aiohttp_client(make_app(service, [Route("GET", ("/broken",), broken)]))
    response = await client.get("/broken")
    assert (response.status, (await response.json())["error"]["type"]) == (500, "server_error")
    assert [record.exc_info[0] for record in caplog.records if record.levelno == logging.ERROR] == [
        KeyError
    ]
