"""Caches, forced tokens and speculation save work, and change no result."""

import json
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

from tests.server import CHEAP_DRAFTS, EXACT, Server, eventually, literal
from tests.tiny import tiny_model


def text(seed, n=200):
    return Random(seed).choices(range(256), k=n)


def run(server, prompt, **fields):
    request = {"n_predict": 6, "n_probs": 3, "return_tokens": True} | fields
    return server.complete(prompt, **request).ok


def logprobs(reply):
    return [
        top["logprob"]
        for entry in reply["completion_probabilities"]
        for top in entry["top_logprobs"]
    ]


def assert_same(reply, other):
    assert reply["tokens"] == other["tokens"]
    assert logprobs(reply) == pytest.approx(logprobs(other), abs=2e-3)


def cached_and_right(server, prompt, **fields):
    """How much of the prompt was cached, given that the reply is that of a cold run."""
    warm = run(server, prompt, **fields)
    assert_same(warm, run(server, prompt, cache_prompt=False, id_slot=3, cache_salt="cold"))
    return warm["timings"]["cache_n"]


@pytest.fixture(scope="module", params=["-kvu", "-no-kvu"])
def server(request, tiny_path, device):
    with Server("-m", tiny_path, "-np", 4, "-c", 4096, request.param, *EXACT, env=device) as server:
        yield server


def test_a_slot_copies_the_prefix_that_another_holds(server):
    run(server, text(1) + text(2), id_slot=0)
    assert cached_and_right(server, text(1) + text(3), id_slot=1) == 200


def test_requests_that_arrive_together_compute_their_prefix_once(server):
    prompts = [text(4) + text(n, 10) for n in (5, 6, 7)]
    replies = run(server, prompts)
    assert sum(reply["timings"]["prompt_n"] for reply in replies) == 230
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_same(reply, run(server, prompt, cache_prompt=False))
    assert sum(reply["timings"]["prompt_n"] for reply in run(server, text(8), n_cmpl=4)) == 203


def test_a_conversation_that_lost_its_slot_comes_back_from_memory(server):
    first = run(server, text(10), id_slot=0)
    for seed in (11, 12):
        run(server, text(seed), id_slot=0)
    assert cached_and_right(server, text(10) + first["tokens"] + text(13, 20), id_slot=1) == 205


def test_any_mix_of_copies_and_restores_in_one_step_is_right(server):
    random, stems = Random(0), [text(seed, 60) for seed in range(30, 36)]
    for _ in range(8):
        prompts = [random.choice(stems) + text(random.randrange(3), 40) for _ in range(4)]
        for prompt, reply in zip(prompts, run(server, prompts), strict=True):
            assert_same(reply, run(server, prompt, cache_prompt=False, cache_salt="cold"))


def test_a_tail_of_nearly_a_tile_is_right_however_much_of_the_cache_it_takes(server):
    run(server, text(15, 400))
    assert cached_and_right(server, text(15, 400) + text(16, 60)) == (
        400 if server.workers[0]["device"] != "CPU" else 396
    )


def test_a_salt_keeps_caches_apart(server):
    run(server, text(14), cache_salt="ann")
    assert [
        run(server, text(14), cache_salt=salt)["timings"]["cache_n"] for salt in ("bob", "", "ann")
    ] == [0, 0, 199]


def test_streams_that_end_at_different_times_are_each_as_they_are_alone(server):
    def stream(n, **fields):
        return run(server, text(20 + n, 40), n_predict=10 + 37 * n % 90, **fields)

    with ThreadPoolExecutor(4) as clients:
        together = list(clients.map(stream, range(12)))
    for n, reply in enumerate(together):
        assert_same(reply, stream(n, cache_prompt=False))


def test_lookup_speculation_changes_no_token_and_no_probability(server):
    copying = {
        "grammar": literal("0123456789;" * 20),
        "n_predict": 230,
        "temperature": 1,
        "seed": 1,
    }
    fast, plain = (
        run(server, "a", **copying),
        run(server, "a", **copying, **{"speculative.n_max": 0}),
    )
    assert fast["timings"]["draft_n_accepted"] > 100
    assert "draft_n" not in plain["timings"]
    assert_same(fast, plain)
    assert run(server, "a", **copying | {"n_predict": 100})["tokens"] == plain["tokens"][:100]


def test_a_draft_model_changes_no_token_and_no_probability(tiny_path, device):
    """It costs as much as the model, so only a least length makes it run."""
    flags = "--spec-type", "draft-simple", "--draft-min", 4, "--draft-p-min", 0
    with Server(
        "-m", tiny_path, "-md", tiny_path, "-c", 1024, *flags, *EXACT, env=device | CHEAP_DRAFTS
    ) as server:
        sampled = {"n_predict": 80, "temperature": 0.8, "seed": 2, "repeat_penalty": 1.1}
        fast, plain = (
            run(server, "a", **sampled),
            run(server, "a", speculative={"n_max": 0}, **sampled),
        )
        assert 0 < fast["timings"]["draft_n_accepted"] < fast["timings"]["draft_n"]
        assert_same(fast, plain)
        greedy = run(server, "b", n_predict=40)["timings"]
        assert greedy["draft_n_accepted"] == greedy["draft_n"] >= 4
        for unsure in ({"p_min": 1}, {"n_min": 17}):
            assert (
                run(server, "b", n_predict=40, speculative=unsure)["timings"].get("draft_n", 0) == 0
            )


KEYS = ["a_long_and_fixed_first_key", "a_long_and_fixed_second_key"]
SCHEMA = {
    "type": "object",
    "properties": {key: {"enum": [1, 2, 3]} for key in KEYS},
    "required": KEYS,
}


def test_forced_tokens_take_few_steps_and_are_those_that_sampling_gives(server):
    steps = server.metric("llamacpp:n_decode_total")
    forced = run(server, "a", json_schema=SCHEMA, n_predict=200, n_probs=0)
    assert server.metric("llamacpp:n_decode_total") - steps < forced["tokens_predicted"] / 2
    assert list(json.loads(forced["content"])) == KEYS
    sampled = run(
        server, "a", json_schema=SCHEMA, n_predict=200
    )  # scores need every token's logits
    assert forced["tokens"] == sampled["tokens"]
    assert cached_and_right(server, [97, *forced["tokens"]], id_slot=forced["id_slot"]) == len(
        forced["tokens"]
    )


def test_limits_and_stops_cut_forced_tokens_exactly(server):
    whole = run(server, "a", json_schema=SCHEMA, n_predict=200, n_probs=0)
    assert (
        run(server, "a", json_schema=SCHEMA, n_predict=12, n_probs=0)["tokens"]
        == whole["tokens"][:12]
    )
    stopped = run(server, "a", json_schema=SCHEMA, n_predict=200, n_probs=0, stop="fixed")
    assert stopped["content"] == whole["content"].partition("fixed")[0]


@pytest.mark.parametrize("layout", ["-kvu", "-no-kvu"])
@pytest.mark.parametrize("architecture", ["lfm2", "gemma2"])
def test_hybrid_and_sliding_window_models_reuse_prefixes_through_checkpoints(
    tmp_path, architecture, layout, device
):
    path = tiny_model(tmp_path / "m.gguf", n_ctx_train=4096, architecture=architecture)
    with Server("-m", path, "-np", 4, "-c", 8192, "-ub", 64, layout, *EXACT, env=device) as server:
        system = text(1, 600)
        first = run(server, system + text(2, 600), id_slot=0)
        assert (
            cached_and_right(server, system + text(2, 600) + first["tokens"] + [1], id_slot=0)
            == 1205
        )
        assert cached_and_right(server, system + text(2, 600)[:-3] + [1, 2, 3], id_slot=1) >= 1192
        assert cached_and_right(server, system + text(3, 600), id_slot=1) == 0  # it forks here
        assert cached_and_right(server, system + text(4, 50), id_slot=2) == 600
        assert cached_and_right(server, system + text(3, 600), id_slot=2) >= 1192
        assert [reply["timings"]["cache_n"] for reply in run(server, text(5), n_cmpl=3)] == [
            0,
            192,
            192,
        ]
        assert {slot["speculative"] for slot in server.get("/slots").ok} == {True}


@pytest.mark.parametrize("flags", [["-kvu", "-ub", 64], ["-no-kvu", "--swa-full"]], ids=str)
def test_sliding_window_conversations_side_by_side_are_as_they_are_cold(tmp_path, flags):
    path = tiny_model(tmp_path / "m.gguf", n_ctx_train=4096, architecture="gemma2")
    with Server("-m", path, "-np", 4, "-c", 8192, *flags, *EXACT) as server:
        chats = [text(0, 100) + text(seed, 150) for seed in range(8)]
        for turn in range(3):
            replies = run(server, chats)
            for chat, reply in zip(chats, replies, strict=True):
                assert_same(reply, run(server, chat, cache_prompt=False, cache_salt="cold"))
            chats = [chat[: -20 * turn or None] + text(turn, 300) for chat in chats]


def test_conversations_that_outnumber_the_slots_and_the_cells_all_stay_cached(tmp_path, device):
    with Server("-m", tiny_model(tmp_path / "m.gguf", n_ctx_train=4096), env=device) as server:
        chats, cached = [text(seed, 1100) for seed in range(6)], []
        for turn in range(3):
            for chat in chats:
                cached.append(run(server, chat, n_predict=1)["timings"]["cache_n"])
                chat += text(turn, 10)
        assert cached == [0] * 6 + [1100] * 6 + [1110] * 6


def test_a_cancelled_request_that_is_sent_again_finds_its_cache(tiny_path, device):
    with Server("-m", tiny_path, "--workers", 2, "-np", 2, "-c", 32768, env=device) as server:
        for seed in range(4):
            stream = server.open("/completion", prompt=text(seed, 1500), stream=True)
            next(stream)
            stream.close()
            eventually(lambda: not server.busy_slots)
            assert run(server, text(seed, 1500))["timings"]["cache_n"] == 1499


def test_a_full_shared_cache_delays_tasks_and_fails_none(tiny_path, device):
    with Server("-m", tiny_path, "-np", 4, "-c", 512, "-kvu", *EXACT, env=device) as server:
        prompts, sampled = (
            [text(seed, 100) for seed in range(6)],
            {"n_predict": 250, "temperature": 1, "seed": 3},
        )
        replies = run(server, prompts, **sampled)
        assert eventually(lambda: server.metric("slotpool_preemptions_total"))
        for prompt, reply in zip(prompts, replies, strict=True):
            assert_same(reply, run(server, prompt, **sampled))
