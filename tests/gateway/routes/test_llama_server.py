"""Behaviour that was read from a running llama-server, on the same tiny model."""

import pytest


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
    error = tiny.complete([{"content": [*parts, {"type": "image_url"}]}]).error()
    assert error["param"] == "prompt[0].content[2]"
    assert "reads only text" in error["message"]


@pytest.mark.parametrize("shape", [{"grammar": 'root ::= "a"'}, {"json_schema": {"const": 1}}])
def test_a_constrained_reply_cannot_ignore_the_end_of_the_text(tiny, shape):
    assert "ignore_eos" in tiny.complete(ignore_eos=True, **shape).error()["message"]


def test_metrics_say_when_the_server_started(tiny):
    started = int(tiny.get("/metrics").headers["Process-Start-Time-Unix"])
    assert started == tiny.get("/v1/models").ok["data"][0]["created"]
