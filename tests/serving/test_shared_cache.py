"""A worker on its defaults: one cache for all slots, spare sequences, gathered tokens."""

import pytest

from tests.server import Server, literal
from tests.serving.test_shortcuts import logprobs, run, text


@pytest.fixture(scope="module")
def server(tiny_path, tmp_path_factory, device):
    """It has 512 cells, 256 for each slot, and six spare sequences."""
    flags = "-np", 2, "-c", 512, "--slot-save-path", tmp_path_factory.mktemp("slots")
    with Server("-m", tiny_path, *flags, "-t", 2, "--stream-interval", 1000, env=device) as server:
        yield server


def cached_and_right(server, prompt, **fields):
    """Flash attention rounds to 16 bits, and a wrong cell would change far more than that does."""
    warm = run(server, prompt, n_predict=1, **fields)
    cold = run(server, prompt, n_predict=1, cache_prompt=False, cache_salt="cold")
    assert logprobs(warm) == pytest.approx(logprobs(cold), abs=0.05)
    return warm["timings"]["cache_n"]


def test_a_slot_has_only_its_part_of_the_cache_and_is_never_preempted(server):
    assert server.complete(text(0, 256)).error()["n_ctx"] == 256
    replies = run(server, [text(1, 230), text(2, 230), text(3, 230)], n_predict=-1, n_probs=0)
    assert [reply["tokens_predicted"] for reply in replies] == [26] * 3
    assert server.metric("slotpool_preemptions_total") == 0
    assert "overflow" not in server.log


@pytest.mark.parametrize(
    ("n_chats", "length"),
    [(4, 40), (12, 33), (6, 160)],
    ids=["all on the device", "too few spare sequences", "too few cells"],
)
def test_conversations_that_lost_their_slots_come_back(server, n_chats, length):
    chats = [text(n_chats, 20) + text(100 * n_chats + n, length) for n in range(n_chats)]
    run(server, chats, n_predict=1)
    for turn in range(2):
        for chat in chats:
            n_before = len(chat)
            chat += text(turn, 10)
            assert cached_and_right(server, chat) == n_before


def test_kept_conversations_make_room_for_a_slot_file(server):
    run(server, text(50, 200), id_slot=0, n_predict=1)
    assert server.post("/slots/0?action=save", filename="long").ok["n_saved"] == 200
    for seed in range(51, 59):
        run(server, text(seed, 60), id_slot=seed % 2, n_predict=1)
    n_prefilled = server.metric("llamacpp:prompt_tokens_total")
    assert server.post("/slots/1?action=restore", filename="long").ok["n_restored"] == 200
    assert server.metric("llamacpp:prompt_tokens_total") == n_prefilled
    assert cached_and_right(server, [*text(50, 200), 1], id_slot=1) == 200


def test_gathered_tokens_are_all_delivered_and_their_steps_all_counted(server):
    if server.workers[0]["device"] != "CPU":
        pytest.skip("a GPU's worker gathers only when the gateway asks")
    wanted, n_steps = "Größe: 🦩 0123456789", server.metric("llamacpp:n_decode_total")
    fields = {"grammar": literal(wanted), "n_predict": 99, "speculative.n_max": 0}
    *partials, final = server.complete("a", stream=True, **fields).events
    assert "".join(partial["content"] for partial in partials) == wanted
    assert len(partials[0]["tokens"]) == 1
    assert len(partials) < final["tokens_predicted"] == sum(len(p["tokens"]) for p in partials)
    assert server.metric("llamacpp:n_decode_total") - n_steps == final["tokens_predicted"]
