"""Each field of vLLM and SGLang that changes a reply works, or is refused."""

import pytest

from tests.server import literal, user
from tests.serving.test_guards import GENERATING, VALID, refusal

A, B, C, SPACE = b"abc "


def completion(server, **fields):
    asked = {"prompt": "The river", "max_tokens": 24, "temperature": 0} | fields
    return server.post("/v1/completions", **asked).ok["choices"][0]


@pytest.mark.parametrize("route", GENERATING)
def test_allowed_tokens_hold_on_every_route(tiny, route):
    fields = VALID | {"max_tokens": 9, "max_output_tokens": 9, "allowed_token_ids": [ord("~")]}
    prompt = {"prompt": "Go"} if route in ("/completion", "/v1/completions") else {}
    assert b'"~~~~~~~~~"' in tiny.post(route, **fields | prompt).raw


@pytest.mark.parametrize(("keeps", "text"), [(False, "ab"), (True, "abc")])
@pytest.mark.parametrize("stop", [{"stop_token_ids": [C]}, {"stop": ["c"]}])
def test_a_stop_token_or_string_ends_the_reply_and_may_stay_in_it(tiny, stop, keeps, text):
    choice = completion(tiny, grammar=literal("abcd"), include_stop_str_in_output=keeps, **stop)
    assert (choice["text"], choice["finish_reason"]) == (text, "stop")


def test_nothing_ends_a_reply_before_its_min_tokens(tiny):
    eager = {"logit_bias": {C: 100, A: 50}, "stop_token_ids": [C]}
    assert completion(tiny, **eager, min_tokens=5)["text"] == "aaaaa"
    assert completion(tiny, logit_bias={A: 100}, stop=["a"], min_tokens=3)["text"] == "aaa"
    assert "at most" in refusal(tiny, "/v1/completions", min_tokens=2)


def test_a_bad_word_is_never_finished(tiny):
    fields = {"allowed_token_ids": [A, B], "logit_bias": {A: 100}, "max_tokens": 9}
    assert completion(tiny, **fields, bad_words=["aaa"])["text"] == "aabaabaab"


def test_repetition_penalty_is_repeat_penalty_over_all_tokens(tiny):
    prompt = {"prompt": list(range(32, 127)) + [1] * 80, "ignore_eos": True}
    penalized = completion(tiny, **prompt, repetition_penalty=5)["text"]
    assert penalized == completion(tiny, **prompt, repeat_penalty=5, repeat_last_n=-1)["text"]
    assert penalized != completion(tiny, **prompt)["text"]


def test_special_tokens_are_shown_on_request(tiny):
    [token] = tiny.post("/tokenize", content="<|im_start|>").ok["tokens"]
    fields = {"allowed_token_ids": [token], "max_tokens": 1}
    assert completion(tiny, **fields)["text"] == ""
    assert completion(tiny, **fields, skip_special_tokens=False)["text"] == "<|im_start|>"


def test_an_extra_key_keeps_caches_apart(tiny):
    def n_cached(key):
        return tiny.complete("x" * 100, extra_key=key).ok["timings"]["cache_n"]

    assert [n_cached(key) for key in ("a", "a", "b")] == [0, 99, 0]


@pytest.mark.parametrize("route", GENERATING)
@pytest.mark.parametrize(
    "field",
    [
        {"use_beam_search": True},
        {"prompt_logprobs": 0},
        {"stop_regex": "a+"},
        {"stop_token_ids": [10**6]},
        {"allowed_token_ids": [-1]},
    ],
    ids=lambda field: next(iter(field)),
)
def test_what_cannot_work_is_refused_by_name(tiny, route, field):
    assert refusal(tiny, route, **field).startswith(f"{next(iter(field))}: ")


def test_their_defaults_are_not_refused(tiny):
    defaults = {"use_beam_search": False, "prompt_logprobs": None, "bad_words": [], "echo": False}
    assert tiny.chat(**defaults).ok["choices"] == tiny.chat().ok["choices"]


def test_documents_need_a_template_with_a_place_for_them(tiny):
    reply = tiny.post("/apply-template", messages=[user("Go")], documents=[{"text": "a"}])
    assert reply.error()["param"] == "documents"


def test_tokenize_and_detokenize_take_vllms_names(tiny):
    reply = tiny.post("/tokenize", prompt="abc", add_special_tokens=False).ok
    assert reply == {"tokens": [A, B, C], "count": 3, "max_model_len": 2048}
    with_special = tiny.post("/tokenize", content="abc", add_special=True).ok["tokens"]
    assert tiny.post("/tokenize", prompt="abc").ok["tokens"] == with_special
    assert tiny.post("/detokenize", tokens=[A, B, C]).ok["prompt"] == "abc"


def test_tokenize_refuses_messages_instead_of_counting_none(tiny):
    assert "/apply-template" in tiny.post("/tokenize", messages=[user("abc")]).error()["message"]


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions"])
def test_continuous_usage_counts_each_choices_tokens_in_every_chunk(tiny, route):
    prompt = {"messages": [user("Go")]} if "chat" in route else {"prompt": "Go"}
    options = {"include_usage": True, "continuous_usage_stats": True}
    fields = {"allowed_token_ids": [A], "max_tokens": 9, "n": 2, "stream_options": options}
    *chunks, last = tiny.post(route, stream=True, **prompt, **fields).events
    n_received = [0, 0]
    for chunk in chunks:
        [choice] = chunk["choices"]
        if text := choice.get("delta", {}).get("content") or choice.get("text"):
            n_received[choice["index"]] += len(text)
            assert chunk["usage"]["completion_tokens"] == n_received[choice["index"]]
            assert chunk["usage"]["prompt_tokens"] == last["usage"]["prompt_tokens"]
    assert n_received == [9, 9]
    assert last["usage"]["completion_tokens"] == 18


def test_a_chat_stream_with_no_text_still_has_a_chunk_of_content(tiny):
    [token] = tiny.post("/tokenize", content="<|im_start|>").ok["tokens"]
    events = tiny.chat(stream=True, allowed_token_ids=[token], max_tokens=1).events
    assert [event["choices"][0]["delta"] for event in events[1:]] == [{"content": ""}, {}]
