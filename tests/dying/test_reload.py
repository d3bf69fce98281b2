"""SIGHUP."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.dying.faults import FaultyServer, assert_whole
from tests.server import eventually
from tests.tiny import tiny_lora, tiny_model


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("reload") / "m.gguf")


@pytest.fixture(scope="module")
def server(path):
    with FaultyServer("-m", path, "--workers", 2, "-np", 1, "--worker-timeout", 120) as server:
        yield server


def reload(server, words):
    """Returns a condition that holds once the log has the words once more."""
    before = server.log.count(words)
    server.process.send_signal(signal.SIGHUP)
    return lambda: server.log.count(words) > before


def pids(server):
    return [worker["pid"] for worker in server.workers]


def test_a_reload_under_load_replaces_every_process_and_drops_nothing(server):
    old, done = set(server.children), reload(server, "reload is complete")

    def keep_asking(_):
        while not done():
            assert_whole(*server.begun())
            assert server.get("/health").status == 200

    with server.fault("seconds-a-token", 0.002), ThreadPoolExecutor(3) as clients:
        list(clients.map(keep_asking, range(3)))
    assert old.isdisjoint(server.children)
    assert (
        server.metric("slotpool_failovers_total"),
        server.metric("slotpool_pauses_total"),
        server.metric("slotpool_worker_restarts_total"),
    ) == (0, 0, 0)


def test_a_replacement_that_fails_to_load_stops_the_roll(server):
    server.wait_for_workers()
    before = pids(server)
    server.arm("die-loading")
    eventually(reload(server, "reload stopped"))
    assert pids(server) == before
    assert_whole(*server.begun())


def test_a_stream_ends_on_the_weights_that_it_began_with(server, path):
    def tokens(events):
        return [token for event in events for token in event["tokens"]]

    free = {"grammar": "", "temperature": 0, "n_predict": 30, "id_slot": 0, "cache_prompt": False}
    first, rest = server.begun(**free)
    old = tokens([first, *rest])
    with server.fault("hold-at", 12):
        first, rest = server.begun(**free)
        tiny_model(path.with_name("new.gguf"), seed=1).replace(path)
        done = reload(server, "reload is complete")
        eventually(lambda: server.workers[0]["state"] == "draining")
    assert tokens([first, *rest]) == old
    eventually(done)
    first, rest = server.begun(**free)
    assert tokens([first, *rest]) != old


@pytest.mark.parametrize(
    "change", [{"n_ctx_train": 128}, {"metadata": {"tokenizer.ggml.eos_token_id": 265}}]
)
def test_a_file_that_the_pool_cannot_take_is_refused_before_any_worker_stops(server, path, change):
    before = server.children
    tiny_model(path.with_name("new.gguf"), **change).replace(path)
    eventually(reload(server, "needs a restart"))
    assert server.children == before
    assert_whole(*server.begun())


def test_a_lone_workers_streams_move_to_its_replacement(tiny_path):
    flags = ["--drain-timeout", 3600, "--worker-timeout", 3600]
    with FaultyServer("-m", tiny_path, "-c", 256, *flags) as server:
        with server.fault("hold-at", 12):
            stream = server.begun()
            eventually(reload(server, "reload is complete"))
        assert_whole(*stream)


def test_a_lone_worker_finishes_its_streams_before_another_adapter_comes(tiny_path, tmp_path):
    flags = ["--lora", tiny_lora(tmp_path / "lora.gguf", seed=1), "--worker-timeout", 3600]
    with FaultyServer("-m", tiny_path, "-c", 256, *flags) as server:
        with server.fault("hold-at", 12):
            stream = server.begun()
            tiny_lora(tmp_path / "new.gguf", seed=2).replace(tmp_path / "lora.gguf")
            done = reload(server, "reload is complete")
            eventually(lambda: server.workers[0]["state"] == "draining")
        assert_whole(*stream)
        eventually(done)
