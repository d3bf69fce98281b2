"""Input that kills whichever process reads it."""

import pytest

from gateway.pool.tracker import MAX_CRASHES
from tests.dying.faults import FaultyServer, assert_whole
from tests.server import eventually


@pytest.fixture(scope="module")
def server(tiny_path):
    faults = {"poison": 267, "poison-text": "hemlock"}
    with FaultyServer("-m", tiny_path, "-c", 1024, faults=faults) as server:
        yield server


def test_a_poisonous_request_fails_after_a_few_tries_and_its_batch_mates_finish(server):
    with server.fault("hold-at", 12):
        innocent = server.begun()
        poison = server.open("/completion", prompt=[1, 267], stream=True)
        eventually(lambda: len(server.busy_slots) == 2)
    assert_whole(*innocent)
    reply = poison.reply()  # an error event, if a keep-alive has already begun the stream
    error = reply.events[-1]["error"] if reply.status == 200 else reply.error(500)
    assert error["message"] == f"a worker died {MAX_CRASHES} times while running this request"
    assert server.workers[0]["restarts"] == MAX_CRASHES


def test_the_tokenizer_is_restarted_in_the_same_way(server):
    poison = server.open("/tokenize", content="hemlock")
    eventually(lambda: "tokenizer of tiny.gguf is down" in server.log)
    assert server.post("/tokenize", content="1").ok == {"tokens": [49]}
    assert "ended the tokenizer 3 times" in poison.reply().error(500)["message"]
