"""Drafts from earlier requests, predictions and MTP heads, through the real processes."""

import json
from random import Random

import pytest
from openai import OpenAI

from tests.dying.faults import FaultyServer
from tests.server import CHEAP_DRAFTS, EXACT, Server, user
from tests.tiny import tiny_model

KEYS = """version = 1
keys = [{name = "ann", key = "ann-secret", admin = true}, {name = "bob", key = "bob-secret"}]"""
PLAIN = {"speculative.n_max": 0}
VARIED = {"repeat_penalty": 3, "repeat_last_n": 128, "ignore_eos": True}  # so that no reply loops
SOURCE_TOKENS = "slotpool_draft_source_tokens_total"
SOURCE_ACCEPTED = "slotpool_draft_source_accepted_tokens_total"


def text(seed, n=40):
    return Random(seed).choices(range(256), k=n)


def bearer(name):
    return {"Authorization": f"Bearer {name}-secret"}


def run(server, prompt, key="ann", **fields):
    body = {"prompt": prompt, "n_predict": 100, "temperature": 0, "return_tokens": True}
    return server.send("POST", "/completion", json.dumps(body | VARIED | fields), bearer(key)).ok


def n_accepted(reply):
    return reply["timings"].get("draft_n_accepted", 0)


@pytest.fixture(
    scope="module", params=["llama", "gemma2", "lfm2"], ids=["dense", "window", "hybrid"]
)
def pool(request, tmp_path_factory):
    """Two workers of one slot each."""
    folder = tmp_path_factory.mktemp("speculation")
    path = tiny_model(folder / "m.gguf", n_ctx_train=4096, architecture=request.param)
    (keys := folder / "keys.toml").write_text(KEYS)
    flags = "--workers", 2, "-np", 1, "-c", 1024, "--config", keys, "--slot-save-path", folder
    with FaultyServer("-m", path, *flags, *EXACT, headers=bearer("ann")) as server:
        yield server


def test_a_request_that_is_sent_again_is_drafted_by_any_worker_and_for_no_other_caller(pool):
    first = run(pool, text(1), id_slot=0, **PLAIN)
    before = pool.metric(SOURCE_TOKENS, source="replies")
    for stranger in ({"cache_salt": "other"}, {"key": "bob"}):
        reply = run(pool, text(1), **stranger)
        assert reply["tokens"] == first["tokens"]
        assert n_accepted(reply) < 10
    assert pool.metric(SOURCE_TOKENS, source="replies") == before
    for slot in (0, 1):
        again = run(pool, text(1), id_slot=slot)
        assert again["tokens"] == first["tokens"]
        assert n_accepted(again) > 60
    assert pool.metric(SOURCE_ACCEPTED, source="replies") > 120
    assert pool.metric(SOURCE_TOKENS) == pool.metric("slotpool_draft_tokens_total")
    assert pool.metric(SOURCE_ACCEPTED) == pool.metric("slotpool_draft_accepted_tokens_total")


@pytest.mark.parametrize("erase", [("DELETE", "/cache"), ("POST", "/slots/0?action=erase")])
def test_erasing_a_cache_erases_the_replies_from_every_worker(pool, erase):
    for slot in (0, 1):
        last = run(pool, text(erase[0]), id_slot=slot)
    assert n_accepted(last) > 60
    assert pool.send(*erase).ok
    assert n_accepted(run(pool, text(erase[0]), id_slot=1)) < 10


def test_drafts_change_no_seeded_reply_under_a_grammar_or_through_a_failover(pool):
    for n, fields in enumerate([{}, {"top_k": 0}, {"regex": "([a-m]{5}, then )+"}]):
        fields |= {"temperature": 0.7, "seed": n, "ignore_eos": "regex" not in fields}
        run(pool, text(n + 10), **fields | {"seed": 99})  # a near miss, to draft wrongly from
        plain = run(pool, text(n + 10), **fields, **PLAIN)
        assert run(pool, text(n + 10), **fields)["tokens"] == plain["tokens"]
    gbnf = {"grammar": "root ::= [a-z ]+", "temperature": 0.7, "seed": 1}
    assert run(pool, "a", **gbnf, **PLAIN)["tokens"] == run(pool, "a", **gbnf)["tokens"]
    plain = run(pool, text(20), temperature=1, seed=1, **PLAIN)
    pool.arm("die-at", 80)
    resumed = run(pool, text(20), temperature=1, seed=1)
    assert pool.metric("slotpool_failovers_total") == 1
    assert resumed["tokens"] == plain["tokens"]
    assert n_accepted(resumed) > 30


def predicted(server, prediction, salt, **fields):
    with OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        reply = client.chat.completions.create(
            model="tiny",
            messages=[user("Edit this.")],
            prediction={"type": "content", "content": prediction},
            max_tokens=120,
            temperature=0,
            extra_body=VARIED | {"cache_salt": salt, "grammar": "root ::= [A-Z0-9]+"},
            **fields,
        )
        return list(reply) if fields else reply


def test_a_prediction_is_followed_through_edits_and_is_counted_in_usage(tiny):
    blind = predicted(tiny, "", "1")
    wanted = blind.choices[0].message.content
    edited = wanted[:30] + "put in" + wanted[30:60] + "?" + wanted[75:]
    reply = predicted(tiny, edited, "2")
    details = reply.usage.completion_tokens_details
    assert reply.choices[0].message.content == wanted
    assert 75 < details.accepted_prediction_tokens <= (n_kept := reply.timings["draft_n_accepted"])
    assert 0 < details.rejected_prediction_tokens <= reply.timings["draft_n"] - n_kept
    assert blind.usage.completion_tokens_details.accepted_prediction_tokens == 0
    parts = [{"type": "text", "text": part} for part in (wanted[:50], wanted[50:])]
    *_, last = predicted(tiny, parts, "3", stream=True, stream_options={"include_usage": True})
    assert last.usage.completion_tokens_details.accepted_prediction_tokens > 100


def test_a_wrong_and_huge_prediction_is_hardly_drafted_from(tiny):
    reply = predicted(tiny, "nothing like it " * 200_000, "4")
    assert reply.usage.completion_tokens == 120
    assert reply.usage.completion_tokens_details.rejected_prediction_tokens < 120 / 5


@pytest.mark.parametrize(
    "prediction",
    [5, {"type": "file", "content": "a"}, {"type": "content"}, {"content": [5]}],
    ids=str,
)
def test_a_malformed_prediction_is_refused_by_name(tiny, prediction):
    assert "prediction" in tiny.chat(prediction=prediction).error()["message"]


def test_an_mtp_head_drafts_and_changes_no_reply(tmp_path, device):
    path = tiny_model(tmp_path / "m.gguf", n_ctx_train=4096, architecture="qwen35")
    flags = "--spec-type", "draft-mtp", "--spec-draft-n-min", 2, "-c", 1024, "-np", 2
    with Server("-m", path, *flags, *EXACT, env=device | CHEAP_DRAFTS) as server:
        for fields in ({}, {"temperature": 0.3, "seed": 1}):
            fields |= {"repeat_penalty": 1}
            fast, plain = (run(server, text(1), **fields, **own) for own in ({}, PLAIN))
            assert fast["tokens"] == plain["tokens"]
            assert 0 < n_accepted(fast) < fast["timings"]["draft_n"]
        assert server.metric(SOURCE_TOKENS, source="mtp") == server.metric(SOURCE_TOKENS)


@pytest.mark.parametrize(
    ("architecture", "flags", "cause", "speculates"),
    [
        ("qwen35", ["--spec-type", "draft-mtp"], "has no nextn tensors", True),
        ("mamba", ["-md", "DRAFT"], "cannot take tokens back", False),
    ],
    ids=["no head", "no way back"],
)
def test_a_source_that_cannot_work_is_warned_of(
    tmp_path, tiny_path, architecture, flags, cause, speculates
):
    path = tiny_model(tmp_path / "m.gguf", architecture=architecture, only="trunk")
    with Server("-m", path, *(tiny_path if f == "DRAFT" else f for f in flags)) as server:
        assert server.complete().ok["tokens_predicted"] == 16
        assert cause in server.log
        assert server.get("/slots").ok[0]["speculative"] is speculates
