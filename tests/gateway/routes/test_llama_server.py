"""Behaviour that was read from a running llama-server, on the same tiny model."""

import os
import signal

import pytest

from tests.projectors import image_part, picture
from tests.server import Server, literal, user

LONG = "This is a test. " * 8


def test_logprobs_is_another_name_for_n_probs(tiny):
    reply = tiny.complete(n_predict=2, logprobs=3).ok
    assert reply["generation_settings"]["n_probs"] == 3
    assert [len(token["top_logprobs"]) for token in reply["completion_probabilities"]] == [3, 3]
    assert tiny.complete(logprobs=3, n_probs=1).ok["generation_settings"]["n_probs"] == 1


def test_the_settings_of_a_reply_can_be_sent_back_to_repeat_it(tiny):
    bias = [[ord("a"), 100], [ord("b"), False]]
    first = tiny.complete(n_predict=4, temperature=1, logit_bias=bias).ok
    again = tiny.complete(**first["generation_settings"]).ok
    assert again["content"] == first["content"] == "aaaa"
    assert again["generation_settings"] == first["generation_settings"]


def test_a_dry_base_below_one_gives_way_to_the_default(tiny):
    assert tiny.complete(dry_base=0.5).ok["generation_settings"]["dry_base"] == 1.75


def test_settings_show_the_adaptive_sampler_as_off(tiny):
    settings = tiny.complete().ok["generation_settings"]
    assert (settings["adaptive_target"], settings["adaptive_decay"]) == (-1, 0.9)


@pytest.mark.parametrize(
    ("extra", "files"),
    [([], ""), ([{"filename": "a.py", "text": "hi"}], "<|file_sep|>a.py\nhi")],
)
def test_an_infill_prompt_has_the_repository_layout(tiny, extra, files):
    reply = tiny.post(
        "/infill",
        input_prefix="def ",
        prompt="f",
        input_suffix="end",
        input_extra=extra,
        n_predict=1,
    )
    assert reply.ok["prompt"] == (
        f"<|repo_name|>myproject\n{files}<|file_sep|>filename\n"
        "<|fim_prefix|>def f<|fim_suffix|>end<|fim_middle|>"
    )


def test_text_parts_are_read_as_one_text_and_an_image_is_refused(tiny):
    parts = [{"type": "text", "text": "t"}, {"type": "text", "text": "he"}]
    tokens = tiny.post("/tokenize", content="the").ok
    assert tiny.post("/tokenize", content={"content": parts}).ok == tokens
    for image, words in (image_part(picture(0)), "mmproj"), ({"type": "image_url"}, "give"):
        error = tiny.complete([{"content": [*parts, image]}]).error()
        assert (error["param"], words in error["message"]) == ("prompt[0].content[2]", True)


@pytest.mark.parametrize("shape", [{"grammar": 'root ::= "a"'}, {"json_schema": {"const": 1}}])
def test_a_constrained_reply_cannot_ignore_the_end_of_the_text(tiny, shape):
    assert "ignore_eos" in tiny.complete(ignore_eos=True, **shape).error()["message"]


def test_metrics_say_when_the_server_started(tiny):
    started = int(tiny.get("/metrics").headers["Process-Start-Time-Unix"])
    assert started == tiny.get("/v1/models").ok["data"][0]["created"]


def test_adaptive_p_acts_once_it_is_among_the_samplers(tiny):
    def text(**fields):
        return tiny.complete(n_predict=32, temperature=1, seed=1, **fields).ok["content"]

    plain = text(samplers=["top_k"])
    assert text(samplers=["top_k"], adaptive_target=0.05) == plain
    assert text(samplers=["top_k", "adaptive_p"], adaptive_target=-0.01) == plain
    assert text(samplers=["adaptive-p", "top_k"], adaptive_target=0.05) != plain
    assert tiny.complete(adaptive_decay=1).error()["param"] == "adaptive_decay"


def test_ignore_eos_shows_as_biases_that_can_be_sent_back(tiny):
    settings = tiny.complete(ignore_eos=True).ok["generation_settings"]
    [end] = tiny.post("/tokenize", content="<|im_end|>").ok["tokens"]
    assert {"token": end, "bias": None} in settings["logit_bias"]
    assert tiny.complete(**settings).ok["generation_settings"] == settings


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("/completion", {"prompt": LONG}),
        ("/v1/completions", {"prompt": LONG}),
        ("/v1/chat/completions", {"messages": [user(LONG)]}),
        ("/v1/responses", {"input": LONG}),
    ],
)
def test_progress_begins_with_what_was_cached(tiny, route, fields):
    fields = fields | {"max_tokens": 2, "stream": True, "cache_salt": route}
    assert not any("prompt_progress" in event for event in tiny.post(route, **fields).events)
    events = tiny.post(route, **fields, return_progress=True, timings_per_token=True).events
    first, *_, last = [event for event in events if "prompt_progress" in event]
    begun, done = first["prompt_progress"], last["prompt_progress"]
    assert 0 < begun["cache"] == begun["processed"] < done["processed"] == done["total"]
    assert [event["timings"]["prompt_n"] for event in (first, last)] == [
        0,
        done["total"] - done["cache"],
    ]


def test_a_responses_stream_has_timings(tiny):
    fields = {"input": "Hi", "grammar": literal("ok"), "stream": True}
    *events, last = tiny.post("/v1/responses", **fields, timings_per_token=True).events
    timed = {event["type"] for event in events if "timings" in event}
    assert timed == {"response.output_text.delta"}
    assert last["timings"]["predicted_n"] == last["response"]["usage"]["output_tokens"]
    assert last["response"]["completed_at"] >= last["response"]["created_at"]
    assert not any("timings" in event for event in tiny.post("/v1/responses", **fields).events[:-1])


def test_verbose_adds_the_prompt_and_the_settings(tiny):
    prompt = tiny.post("/apply-template", messages=[user("Hi")]).ok["prompt"]
    whole = tiny.chat("Hi", verbose=True, top_k=3).ok["__verbose"]
    assert (whole["prompt"], whole["generation_settings"]["top_k"]) == (prompt, 3)
    events = tiny.post(
        "/v1/completions", prompt="Hi", max_tokens=2, verbose=True, stream=True
    ).events
    assert [event["__verbose"]["prompt"] for event in events if "__verbose" in event] == ["Hi"]
    assert "__verbose" not in tiny.chat().ok


def test_the_models_states_stream_and_flags_set_defaults(tiny_path):
    flags = ["-v", "--sampler-seq", "ka", "--adaptive-target", 0.25, "--adaptive-decay", 0.5]
    with Server("-m", tiny_path, "-c", 512, *flags) as server:
        settings = server.chat().ok["__verbose"]["generation_settings"]
        assert (settings["samplers"], settings["adaptive_target"]) == (
            ["top_k", "adaptive_p"],
            0.25,
        )
        assert "__verbose" not in server.chat(verbose=False).ok
        states = server.begin("GET", "/models/sse")
        first = next(states)
        assert (first["model"], first["event"]) == ("tiny.gguf", "status_change")
        assert first["data"] == {"status": "loaded", "info": server.get("/models").ok["data"][0]}
        os.kill(server.workers[0]["pid"], signal.SIGKILL)
        assert [next(states)["data"]["status"] for _ in range(2)] == ["unloaded", "loaded"]
        states.close()


def test_the_file_type_and_the_drafts_are_told(tiny):
    assert "F32" in tiny.get("/props").ok["model_ftype"]
    tiny.complete("abcd" * 20, grammar=literal("abcd" * 20), n_predict=80)
    drafts, tokens = (
        tiny.metric(f"llamacpp:spec_decode_num_{n}_total") for n in ("drafts", "draft_tokens")
    )
    assert 0 < drafts <= tokens


def test_each_event_has_one_score_though_drafted_tokens_come_together(tiny):
    text = "abcd" * 20
    *events, _ = tiny.complete(
        text, grammar=literal(text), n_predict=40, n_probs=2, stream=True
    ).events
    assert [len(event["completion_probabilities"]) for event in events] == [1] * 40
    assert [event["tokens_predicted"] for event in events] == list(range(1, 41))
    assert [event["content"] for event in events] == list(text[:40])


def test_the_parts_of_a_reply_to_continue_are_paragraphs(tiny):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [user(parts), {"role": "assistant", "content": parts}]
    prompt = tiny.post("/apply-template", messages=messages).ok["prompt"]
    assert prompt.endswith("user\na\nb<|im_end|>\n<|im_start|>assistant\na\n\nb")


def test_the_wrapped_schema_wins_over_one_beside_it(tiny):
    both = {"type": "json_schema", "json_schema": {"schema": {"const": 1}}, "schema": {"const": 2}}
    assert tiny.chat(response_format=both).ok["choices"][0]["message"]["content"].strip() == "1"
