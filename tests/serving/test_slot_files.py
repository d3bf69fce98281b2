"""Slot files, and the LoRA adapters that they record."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server import Server, eventually
from tests.tiny import tiny_lora, tiny_model

PROMPT = list(range(30, 130))
FIRST, SECOND = [{"id": 0, "scale": 1}], [{"id": 1, "scale": 1}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("slots")


@pytest.fixture(scope="module")
def server(tiny_path, folder, tmp_path_factory, device):
    first, second = (
        tiny_lora(tmp_path_factory.mktemp("lora") / "a.gguf", seed=seed) for seed in (1, 2)
    )
    flags = ["--lora-scaled", f"{first}:0,{second}:0", "--slot-save-path", folder, "--cache-ram", 0]
    with Server(
        "-m", tiny_path, "--workers", 2, "-np", 2, "-c", 1024, *flags, env=device
    ) as server:
        yield server


def act(server, slot, action, filename="a.slot"):
    return server.post(f"/slots/{slot}?action={action}", filename=filename)


def reply_in(server, slot, **fields):
    reply = server.complete(PROMPT, id_slot=slot, n_predict=8, return_tokens=True, **fields).ok
    return reply["timings"]["prompt_n"], reply["tokens"]


def saved(server, filename, **fields):
    """Save from the first worker, and leave the second empty. Returns the reply to expect."""
    _, tokens = reply_in(server, 0, cache_prompt=False, **fields)
    assert act(server, 0, "save", filename).ok["n_saved"] == 107
    for slot in (2, 3):
        act(server, slot, "erase").ok
    return tokens


def test_a_slot_restored_on_another_worker_skips_the_prompt(server, folder):
    tokens = saved(server, "naïve chat.slot")
    restored = act(server, 3, "restore", "naïve chat.slot").ok
    assert (restored["n_restored"], restored["n_read"]) == (
        107,
        (folder / "naïve chat.slot").stat().st_size,
    )
    assert reply_in(server, 3) == (1, tokens)
    assert act(server, 3, "erase").ok == {"id_slot": 3, "n_erased": 107}
    assert reply_in(server, 3) == (100, tokens)


def test_a_file_keeps_its_adapters(server):
    tokens = saved(server, "adapted", lora=SECOND)
    act(server, 3, "restore", "adapted").ok
    assert reply_in(server, 2)[0] == 100
    assert reply_in(server, 3, lora=SECOND) == (1, tokens)


def test_another_cache_layout_restores_by_prefilling_and_needs_the_adapters(
    server, tiny_path, folder
):
    tokens = saved(server, "plain")
    saved(server, "adapted", lora=FIRST)
    with Server("-m", tiny_path, "-c", 512, "-ctk", "f32", "--slot-save-path", folder) as other:
        assert act(other, 1, "restore", "plain").ok["n_restored"] == 107
        assert (
            "adapter that is not loaded" in act(other, 1, "restore", "adapted").error()["message"]
        )
        assert reply_in(other, 1) == (1, tokens)


def test_a_file_of_another_model_is_refused(server, folder, tmp_path):
    saved(server, "plain")
    with Server(
        "-m", tiny_model(tmp_path / "other.gguf", seed=5), "--slot-save-path", folder
    ) as other:
        assert "another model" in act(other, 0, "restore", "plain").error()["message"]


def test_a_bad_file_is_named_and_leaves_the_slot_as_it_was(server, folder):
    tokens = saved(server, "good")
    (folder / "cut").write_bytes((folder / "good").read_bytes()[:-100])
    (folder / "foreign").write_bytes(b"ggsq" * 100)
    for name, words in {
        "cut": "damaged",
        "foreign": "not a slotpool slot file",
        "absent": "does not exist",
    }.items():
        assert words in act(server, 0, "restore", name).error()["message"]
    assert reply_in(server, 0) == (1, tokens)


@pytest.mark.parametrize("action", ["save", "restore"])
@pytest.mark.parametrize(
    "name", ["../out", "/tmp/out", "a/b", "a\\b", "..", ".", "", "a\0b", "x" * 300, "link"]
)
def test_a_name_that_leaves_the_folder_is_refused(server, folder, action, name):
    if not (folder / "link").is_symlink():
        (folder / "link").symlink_to(folder.parent / "out")
    assert "Invalid filename" in act(server, 0, action, name).error()["message"]
    assert not (folder.parent / "out").exists()


def test_a_save_replaces_only_a_slot_file(server, folder):
    (notes := folder / "notes.txt").write_text("Mine.")
    assert "is no slot file" in act(server, 0, "save", notes.name).error()["message"]
    assert notes.read_text() == "Mine."
    assert [act(server, 0, "save", "twice").status for _ in range(2)] == [200, 200]


def test_slot_files_need_their_flag(tiny):
    assert "--slot-save-path" in act(tiny, 0, "save").error(501)["message"]


def test_adapter_sets_run_side_by_side_as_they_do_alone(server):
    sets = [[], FIRST, SECOND, FIRST + SECOND]
    alone = [reply_in(server, -1, lora=lora, cache_prompt=False)[1] for lora in sets]
    assert len(set(map(tuple, alone))) == 4
    with ThreadPoolExecutor(8) as clients:
        assert (
            list(clients.map(lambda lora: reply_in(server, -1, lora=lora)[1], sets * 3))
            == alone * 3
        )


def test_set_scales_hold_on_every_worker_and_on_a_restarted_one(server):
    _, adapted = reply_in(server, 0, lora=FIRST)
    assert server.send("POST", "/lora-adapters", b'[{"id": 0, "scale": 1}]').ok == {"success": True}
    assert [adapter["scale"] for adapter in server.get("/lora-adapters").ok] == [1, 0]
    os.kill(server.workers[1]["pid"], signal.SIGKILL)
    eventually(lambda: server.workers[1]["restarts"] and server.workers[1]["state"] == "ready")
    assert [reply_in(server, slot)[1] for slot in (0, 2)] == [adapted] * 2
    server.send("POST", "/lora-adapters", b"[]").ok
    assert reply_in(server, 2)[1] != adapted
