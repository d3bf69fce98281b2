"""A reply about an image outlives its worker, and the image's cache outlives its slot."""

import pytest

from tests.dying.faults import FaultyServer
from tests.projectors import b64, picture, seeing_model
from tests.server import EXACT


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model, projector = seeing_model(folder := tmp_path_factory.mktemp("media"), "m-rope")
    flags = "--workers", 2, "-np", 1, "-c", 1024, "--worker-timeout", 8, "--slot-save-path", folder
    with FaultyServer("-m", model, "-mm", projector, *flags, *EXACT) as server:
        yield server


def ask(server, seed, before="See", **fields):
    """The image has 120 cells."""
    prompt = {
        "prompt_string": f"{before} <__media__>?",
        "multimodal_data": [b64(picture(seed, 96, 80))],
    }
    return server.complete(prompt, n_predict=40, ignore_eos=True, **fields).ok


@pytest.mark.parametrize(
    ("fault", "position"),
    [("die-encoding", 0), ("die-at", 100), ("die-at", 170)],
    ids=["encoding", "in the image", "in the reply"],
)
def test_the_reply_goes_on_after_a_death(server, fault, position):
    server.wait_for_workers()
    before = server.metric("slotpool_failovers_total")
    server.arm(fault, position)
    reply = ask(server, position)
    assert server.metric("slotpool_failovers_total") == before + 1
    assert reply["content"] == ask(server, position, cache_prompt=False)["content"]


def test_a_long_encoding_is_no_hang(server):
    server.wait_for_workers()
    restarts = [worker["restarts"] for worker in server.workers]
    with server.fault("seconds-an-encoding", 10):
        assert ask(server, 1)["timings"]["prompt_ms"] > 10_000
    assert [worker["restarts"] for worker in server.workers] == restarts


def test_a_file_that_crashes_its_decoder_ends_no_process(server):
    server.wait_for_workers()
    pids = server.children
    with server.fault("poison-file"):
        prompt = {"prompt_string": "<__media__>", "multimodal_data": [b64(picture(2))]}
        assert "[0]: the file crashes its decoder" in server.complete(prompt).error()["message"]
    assert ask(server, 2) and server.children == pids


def test_a_prompt_goes_to_the_worker_that_has_its_image(server):
    server.wait_for_workers()
    slots = [ask(server, seed)["id_slot"] for seed in (3, 4)]
    again = [ask(server, seed) for seed in (4, 3)]
    assert [reply["id_slot"] for reply in again] == slots[::-1]
    assert all(reply["timings"]["cache_n"] > 120 for reply in again)


def test_no_worker_encodes_what_another_has(server):
    server.wait_for_workers()
    first, pids = ask(server, 5, "First", id_slot=0), server.children
    with server.fault("die-encoding"):
        assert ask(server, 5, "Second", id_slot=1)["timings"]["cache_n"] == 0
        again = ask(server, 5, "First", id_slot=1, cache_prompt=False)
    assert (again["content"], server.children) == (first["content"], pids)


def test_a_slot_file_holds_the_image(server):
    server.wait_for_workers()
    first = ask(server, 6, id_slot=0)
    server.post("/slots/0?action=save", filename="seen").ok
    server.post("/slots/1?action=restore", filename="seen").ok
    again = ask(server, 6, id_slot=1)
    assert again["content"] == first["content"] and again["timings"]["cache_n"] > 120
    assert len(server.get("/slots").ok) == 2
