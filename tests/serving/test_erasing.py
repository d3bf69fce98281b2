"""What is erased, or was not to be cached, is left nowhere."""

import sqlite3
from contextlib import closing

import pytest

from protocol.tokens import pack
from tests.projectors import image_part, picture, seeing_model
from tests.server import Server, eventually
from tests.serving.test_cache_tiers import is_stored, text, turn
from tests.serving.test_named_keys import ENDLESS


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("erasing")


@pytest.fixture(scope="module")
def running(folder):
    model, projector = seeing_model(folder, "tiles")
    flags = "--workers", 2, "-np", 2, "-c", 4096, "-kvu", "--cache-dir", folder
    with Server("-m", model, "--mmproj", projector, *flags) as server:
        yield server


@pytest.fixture
def server(running):
    running.send("DELETE", "/cache").ok
    return running


def erase(server, slot):
    server.post(f"/slots/{slot}?action=erase").ok


def entries(folder):
    return [*folder.glob("kv-1/0*")]


def test_no_spare_sequence_and_no_other_worker_keeps_an_erased_prompt(server):
    prompt = text(1, 586)
    for slot in (0, 0, 2, 0):
        turn(server, prompt, id_slot=slot)
    erase(server, 0)
    assert turn(server, prompt, id_slot=2)[1] == 0


def test_the_old_branch_of_an_edited_turn_goes_too_and_other_conversations_stay(server, folder):
    opening, other = text(1, 300), text(4, 300)
    turn(server, other, id_slot=1)
    for branch in (text(2, 400), text(3, 400)):
        turn(server, opening + branch, id_slot=0)
        eventually(lambda: is_stored(folder, branch[-4:]))  # noqa: B023
    erase(server, 0)
    index = b"".join(path.read_bytes() for path in folder.glob("kv-1/index*"))
    pieces = opening[:30], text(2, 30), text(3, 30), other[:30]
    assert [pack(piece) in index for piece in pieces] == [False, False, False, True]
    assert [turn(server, prompt)[1] for prompt in (opening + text(2, 400), other)] == [0, 299]


def test_another_slots_conversation_under_the_same_system_prompt_stays(server):
    server.complete(system := text(1, 300), n_predict=0, id_slot=0).ok
    for slot in (0, 1):
        turn(server, system + text(2 + slot, 100), id_slot=slot)
    erase(server, 0)
    assert turn(server, system + text(3, 100), id_slot=1)[1] == 399


def test_it_waits_for_no_slot_of_another_worker(tiny_path):
    with Server("-m", tiny_path, "--workers", 2, "-np", 1, "-c", 65536) as server:
        turn(server, text(1, 300), id_slot=0)
        next(stream := server.open("/completion", **ENDLESS, stream=True, id_slot=1))
        erase(server, 0)
        server.send("DELETE", "/cache").ok
        assert [slot["id"] for slot in server.busy_slots] == [1]
        stream.close()


def test_its_encoded_images_go_too(server, folder):
    server.chat([image_part(picture(1))], id_slot=0).ok
    eventually(lambda: entries(folder))
    erase(server, 0)
    assert entries(folder) == []


def test_a_prompt_that_is_not_to_be_cached_is_not_written(server, folder):
    turn(server, text(1, 600), cache_prompt=False, id_slot=0)
    server.chat([image_part(picture(1))], cache_prompt=False, id_slot=0).ok
    turn(server, later := text(2, 100), id_slot=0)
    eventually(lambda: is_stored(folder, later[-4:]))
    with closing(sqlite3.connect(folder / "kv-1/index")) as index:
        stored = [tokens for [tokens] in index.execute("SELECT tokens FROM entries")]
    assert [tokens.startswith(pack(later)) for tokens in stored] == [True]
