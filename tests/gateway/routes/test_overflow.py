"""Prompts that do not fit the 2,048 tokens of a slot. To this model, a digit is a token."""

import json

import pytest

from tests.gateway.routes.test_histories import CHAT, COUNTERS, MESSAGES, RESPONSES, assistant
from tests.server import user

LONG = "1" * 1500 + "2" * 1500
SHORT = {"max_tokens": 1, "max_output_tokens": 1}
ASKED = SHORT | {"messages": [user(LONG)], "input": LONG}
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", [CHAT, MESSAGES, RESPONSES, "/v1/completions"])
def test_the_error_has_the_words_of_every_agent(tiny, route, stream):
    raw = {"prompt": LONG} if route == "/v1/completions" else {}
    error = tiny.post(route, stream=stream, **ASKED, **raw).error()
    assert "exceeds the available context size" in error["message"]
    assert "maximum context length is 2048 tokens" in error["message"]
    sizes = f"prompt is too long: {error['n_prompt_tokens']} tokens > {error['n_ctx']} maximum"
    assert raw or error["message"].startswith(sizes)


@pytest.mark.parametrize("headers", [{"originator": "codex_exec"}, {"x-codex-window-id": "1"}])
@pytest.mark.parametrize("text", [LONG, "1" * 1990], ids=["prompt", "reply"])
def test_codex_is_told_by_a_stream_that_fails(tiny, text, headers):
    body = json.dumps({"input": text, "stream": True, "ignore_eos": True})
    first, *_, last = tiny.send("POST", RESPONSES, body, headers).events
    assert (first["type"], last["type"]) == ("response.created", "response.failed")
    assert last["response"]["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"truncate_prompt_tokens": 5}, "22222"),
        ({"truncate_prompt_tokens": 5, "truncation_side": "right"}, "11111"),
        ({"truncate_prompt_tokens": -1}, LONG[-2044:]),
        ({"truncate_prompt_tokens": 9000}, LONG[-2044:]),
    ],
    ids=["left", "right", "to fit", "over the context"],
)
def test_a_raw_prompt_is_cut_to_so_many_tokens(tiny, fields, kept):
    reply = tiny.post("/v1/completions", prompt=LONG, max_tokens=4, echo=True, **fields).ok
    assert reply["choices"][0]["text"].startswith(kept)
    assert reply["usage"]["prompt_tokens"] == len(kept)
    assert tiny.complete(LONG, n_predict=4, **fields).ok["prompt"] == kept


@pytest.mark.parametrize(
    ("route", "counter"), list(zip([CHAT, MESSAGES, RESPONSES], COUNTERS, strict=True))
)
def test_so_is_a_chats_and_it_is_counted_so(tiny, route, counter):
    assert tiny.post(route, truncate_prompt_tokens=-1, **ASKED).ok
    assert tiny.post(counter, truncate_prompt_tokens=-1, **ASKED).ok["input_tokens"] == 2047


def assert_same_prompt(tiny, route, fields, wanted):
    """The cache tells whether two requests have the very same prompt."""
    counter = COUNTERS[1 if route == MESSAGES else 2]
    size = tiny.post(counter, **wanted).ok["input_tokens"]
    assert tiny.post(counter, **SHORT, **fields).ok["input_tokens"] == size
    tiny.post(route, id_slot=0, **SHORT, **wanted)
    usage = tiny.post(route, id_slot=0, **SHORT, **fields).ok["usage"]
    cached = usage.get("cache_read_input_tokens") or usage["input_tokens_details"]["cached_tokens"]
    assert cached == size - 1


def test_truncation_drops_old_turns_in_steps_so_that_the_prefix_stays(tiny):
    turns = [(assistant if n % 2 else user)(str(n) * 260) for n in range(10)] + [user("3")]
    for end, start in ((5, 0), (9, 4), (11, 4)):
        asked = {"input": [SYSTEM, *turns[:end]], "truncation": "auto"}
        assert_same_prompt(tiny, RESPONSES, asked, {"input": [SYSTEM, *turns[start:end]]})


def test_it_keeps_the_question_and_never_parts_a_call_from_its_result(tiny):
    def exchange(id):
        result = {"type": "function_call_output", "call_id": id, "output": id * 1100}
        return [{"type": "function_call", "call_id": id, "name": "f"}, result]

    asked = {"input": [user("Go."), *exchange("1"), *exchange("2")], "truncation": "auto"}
    assert_same_prompt(tiny, RESPONSES, asked, {"input": [user("Go."), *exchange("2")]})


def test_one_text_that_is_too_long_loses_its_middle_but_instructions_never_do(tiny):
    usage = tiny.post(RESPONSES, truncation="auto", **ASKED).ok["usage"]
    assert 1800 < usage["input_tokens"] < 2048
    reply = tiny.post(RESPONSES, truncation="auto", input="Hi", instructions=LONG)
    assert reply.error()["type"] == "exceed_context_size_error"


def agents_history(results, thoughts):
    messages = []
    for id, result, thought in zip("abc", results, thoughts, strict=True):
        blocks = [
            {"type": "thinking", "thinking": thought},
            {"type": "tool_use", "id": id, "name": id},
        ]
        answer = {"type": "tool_result", "tool_use_id": id, "content": result}
        messages += [user("Go."), assistant(blocks), user([answer])]
    return messages


CLEAR = {"type": "clear_tool_uses_20250919", "keep": {"type": "tool_uses", "value": 1}}
GONE = "[cleared, to save context]"


@pytest.mark.parametrize(
    ("edit", "given", "kept"),
    [
        (CLEAR, "123", "123"),
        (CLEAR, [LONG, "2", "3"], [GONE, GONE, "3"]),
        (CLEAR | {"trigger": {"type": "input_tokens", "value": 9}}, "123", [GONE, GONE, "3"]),
        (
            CLEAR | {"trigger": {"type": "tool_uses", "value": 2}, "exclude_tools": ["a"]},
            "123",
            ["1", GONE, "3"],
        ),
    ],
)
def test_anthropics_context_management_clears_old_results(tiny, edit, given, kept):
    asked = {"messages": agents_history(given, "456"), "context_management": {"edits": [edit]}}
    assert_same_prompt(tiny, MESSAGES, asked, {"messages": agents_history(kept, "456")})


def test_a_suffix_makes_a_fill_in_prompt_and_is_cut_far_from_the_gap(tiny):
    for fields, laid_out in (
        ({"prompt": "12", "suffix": "34"}, "<|fim_prefix|>12<|fim_suffix|>34<|fim_middle|>"),
        (
            {"prompt": LONG, "suffix": LONG, "truncate_prompt_tokens": 9},
            "<|fim_prefix|>222<|fim_suffix|>111<|fim_middle|>",
        ),
    ):
        size = tiny.complete(laid_out, id_slot=0, n_predict=1).ok["tokens_evaluated"]
        usage = tiny.post("/v1/completions", id_slot=0, max_tokens=1, **fields).ok["usage"]
        assert (usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]) == (
            size,
            size - 1,
        )
