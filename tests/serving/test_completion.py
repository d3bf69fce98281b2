"""The native routes for text."""

import json
import math
import re

import pytest

from tests.server import Server, eventually, literal
from tests.tiny import tiny_model

COLD = {"cache_prompt": False}


def test_a_prompt_is_text_token_ids_or_a_mix(tiny):
    replies = [
        tiny.complete(prompt, **COLD).ok
        for prompt in ("123", [49, 50, 51], [49, "2", 51], {"prompt_string": "123"})
    ]
    assert len({(reply["prompt"], reply["content"]) for reply in replies}) == 1


def test_several_prompts_and_choices_come_back_by_index(tiny):
    replies = tiny.complete(["1", [50], "3"], n_cmpl=2, temperature=2, top_k=0, min_p=0, seed=1).ok
    assert [(reply["index"], reply["prompt"]) for reply in replies] == list(enumerate("112233"))
    assert len({reply["content"] for reply in replies}) == 6


def test_a_list_of_prompts_is_spread_over_the_workers(smol):
    assert {reply["id_slot"] for reply in smol.complete(list("abcd"), n_predict=1).ok} == {
        0,
        1,
        2,
        3,
    }


def test_a_slot_reuses_its_prefix_unless_told_not_to(tiny):
    def counts(prompt, **fields):
        reply = tiny.complete(prompt, id_slot=2, n_predict=1, **fields).ok
        return reply["id_slot"], reply["timings"]["cache_n"], reply["timings"]["prompt_n"]

    assert counts("0123456789", **COLD) == (2, 0, 10)
    assert counts("01234xx") == (2, 5, 2)
    assert counts("01234xx") == (2, 6, 1)


def test_probabilities_are_the_models_own_or_what_the_samplers_left(tiny):
    request = {
        "n_predict": 3,
        "n_probs": 5,
        "temperature": 1,
        "top_k": 2,
        "top_p": 1,
        "min_p": 0,
        "seed": 1,
        "return_tokens": True,
        **COLD,
    }
    raw, sampled = (
        tiny.complete(**request).ok,
        tiny.complete(post_sampling_probs=True, **request).ok,
    )
    assert (
        [entry["id"] for entry in raw["completion_probabilities"]]
        == raw["tokens"]
        == sampled["tokens"]
    )
    for before, after in zip(
        raw["completion_probabilities"], sampled["completion_probabilities"], strict=True
    ):
        odds = [math.exp(entry["logprob"]) for entry in before["top_logprobs"]]
        assert len(odds) == 5
        assert [entry["prob"] for entry in after["top_probs"]] == pytest.approx(
            [p / sum(odds[:2]) for p in odds[:2]], abs=1e-4
        )


def test_a_stream_can_show_progress_and_timings(tiny):
    events = tiny.complete(
        [65] * 1500, stream=True, return_progress=True, timings_per_token=True, **COLD
    ).events
    done = [event["prompt_progress"]["processed"] for event in events if "prompt_progress" in event]
    assert done == sorted(set(done))
    assert done[-1] == events[0]["prompt_progress"]["total"] == 1500
    assert all("timings" in event for event in events)
    assert (
        events[-1]["timings"]["predicted_n"],
        sum(len(event["tokens"]) for event in events),
    ) == (16, 16)


def test_response_fields_picks_and_unnests(tiny):
    reply = tiny.complete(
        grammar=literal("ok"),
        response_fields=["content", "generation_settings/n_predict", "no/such"],
    )
    assert reply.raw == b'{"content":"ok","generation_settings/n_predict":16}'


def test_tokenize_has_pieces_and_a_choice_about_special_tokens(tiny):
    pieces = tiny.post("/tokenize", content="é<|im_end|>", with_pieces=True).ok["tokens"]
    assert pieces == [
        {"id": 195, "piece": [195]},
        {"id": 169, "piece": [169]},
        {"id": 266, "piece": "<|im_end|>"},
    ]
    assert 266 not in tiny.post("/tokenize", content="<|im_end|>", parse_special=False).ok["tokens"]


def test_gbnf_has_llama_cpps_meaning(tiny):
    grammar = 'root ::= n "0" "." <[265]> "!"\nn ::= [1-2]{2} [0-9]?'
    reply = tiny.complete(grammar=grammar, return_tokens=True, logit_bias=[["0", 50]]).ok
    assert re.fullmatch(r"[12]{2}00\.!", reply["content"])
    assert 265 in reply["tokens"]


def test_a_schema_is_enforced(tiny):
    properties = {
        "n": {"type": "integer", "minimum": 3, "maximum": 5},
        "s": {"type": "string", "pattern": "^[xy]{2}$"},
    }
    schema = {"type": "object", "properties": properties, "required": ["n", "s"]}
    value = json.loads(
        tiny.complete(json_schema=schema, n_predict=300, temperature=1).ok["content"]
    )
    assert value["n"] in (3, 4, 5)
    assert re.fullmatch("[xy]{2}", value["s"])


def test_a_slot_shows_its_task_and_hides_its_prompt(tiny):
    tiny.complete(
        "private words", id_slot=1, top_k=5, grammar=literal("private\nend"), stop="end"
    ).ok
    slot = tiny.get("/slots").ok[1]
    assert slot["next_token"] == {
        "has_next_token": False,
        "has_new_line": True,
        "n_remain": 16 - slot["next_token"]["n_decoded"],
        "n_decoded": slot["next_token"]["n_decoded"],
        "stopping_word": "end",
    }
    assert (
        slot["is_processing"],
        slot["non_causal"],
        slot["speculative"],
        slot["params"]["top_k"],
    ) == (False, False, True, 5)
    assert {
        "samplers",
        "grammar",
        "speculative.n_max",
        "speculative.n_min",
        "speculative.p_min",
    } <= slot["params"].keys()
    assert "private" not in json.dumps(slot) + tiny.log + tiny.get("/metrics").raw.decode()


INFILL = {"input_prefix": "def f(", "input_suffix": "):<|im_end|>", "prompt": "x", "n_predict": 4}


def test_infill_lays_out_other_files_prefix_and_suffix(tiny):
    reply = tiny.post("/infill", input_extra=[{"filename": "a.py", "text": "A = 1"}], **INFILL).ok
    files = "<|repo_name|>myproject\n<|file_sep|>a.py\nA = 1<|file_sep|>filename\n"
    assert (
        reply["prompt"] == files + "<|fim_prefix|>def f(x<|fim_suffix|>):<|im_end|><|fim_middle|>"
    )
    assert reply["tokens_evaluated"] > len(
        tiny.post("/tokenize", content=reply["prompt"]).ok["tokens"]
    )


def test_infill_cuts_a_large_file_to_fit(tiny):
    large = {
        "input_prefix": "1" * 9000 + "(",
        "input_suffix": ")" + "2" * 9000,
        "input_extra": [{"text": "3" * 9000}],
    }
    reply = tiny.post("/infill", n_predict=64, **large).ok
    assert "(<|fim_suffix|>)" in reply["prompt"]
    assert (reply["tokens_predicted"], reply["truncated"]) == (64, False)


def test_a_model_without_fill_in_tokens_says_so(smol):
    assert "no fill-in tokens" in smol.post("/infill", **INFILL).error(501)["message"]


def test_editors_do_not_queue_for_slot_0_and_flags_shape_infill_and_slots(tiny_path):
    with Server("-m", tiny_path, "-np", 2, "--spm-infill", "--slots-show-prompts") as server:
        streams = [server.open("/completion", prompt="hold", id_slot=0)]
        eventually(lambda: server.busy_slots)
        reply = server.post("/infill", id_slot=0, t_max_prompt_ms=500, **INFILL).ok
        assert reply["id_slot"] == 1
        assert reply["prompt"].endswith(
            "<|fim_suffix|>):<|im_end|><|fim_prefix|>def f(x<|fim_middle|>"
        )
        assert server.get("/slots?fail_on_no_slot=1").ok[0]["prompt"] == "hold"
        streams.append(server.open("/completion", prompt="hold"))
        eventually(lambda: len(server.busy_slots) == 2)
        assert server.get("/slots?fail_on_no_slot=1").error(503)["type"] == "unavailable_error"
        for stream in streams:
            stream.close()


@pytest.mark.parametrize("layout", ["-kvu", "-no-kvu"])
def test_a_context_shift_keeps_going_and_still_ends(tmp_path, layout):
    path = tiny_model(tmp_path / "m.gguf", n_ctx_train=256)
    with Server(
        "-m", path, "-c", 1024, "-np", 2, layout, "--context-shift", "--no-slots"
    ) as server:
        prompt = list(range(200))

        def first_odds(slot):
            reply = server.complete(prompt, id_slot=slot, n_predict=1, n_probs=3).ok
            return reply["timings"]["cache_n"], [
                e["logprob"] for e in reply["completion_probabilities"][0]["top_logprobs"]
            ]

        _, before = first_odds(0)
        reply = server.complete(prompt, id_slot=1, n_predict=600, n_keep=50).ok
        assert (reply["timings"]["cache_n"], reply["tokens_predicted"], reply["truncated"]) == (
            199,
            600,
            True,
        )
        assert first_odds(0) == (199, pytest.approx(before, abs=0.05))  # it shared those cells
        server.post("/slots/0?action=erase").ok
        once = {"id_slot": 1, "n_predict": 60, "n_keep": 50, "n_discard": 100}
        server.complete(prompt, **once).ok
        kept = server.complete(prompt[:50] + prompt[150:], id_slot=1, n_predict=-1).ok
        assert (kept["timings"]["cache_n"], kept["tokens_predicted"], kept["stop_type"]) == (
            50,
            256,
            "limit",
        )
        assert server.get("/slots").error(501)["type"] == "not_supported_error"
