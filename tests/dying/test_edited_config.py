"""Models that fail alone, a config that changes, and a second server on the port."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.dying.faults import FaultyServer, assert_whole
from tests.dying.test_reload import reload
from tests.server import Server, eventually
from tests.serving.test_router import entries, pids, wait_for
from tests.tiny import tiny_model


def table(name, *lines):
    return "\n".join(["[[models]]", f'model = "{name}.gguf"', f'alias = "{name}"', *lines, ""])


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("edited")
    whole = tiny_model(folder / "good.gguf").read_bytes()
    (folder / "cut.gguf").write_bytes(whole[:-5000])
    (folder / "pool.toml").write_text(table("good") + table("cut"))
    return folder / "pool.toml"


@pytest.fixture(scope="module")
def server(config):
    with FaultyServer("--config", config, "-c", 256, "--worker-timeout", 600) as server:
        yield server


def test_a_truncated_model_fails_alone_and_loads_once_it_is_whole(server, config):
    assert (server.get("/health").status, server.complete(model="good").status) == (200, 200)
    assert "cut.gguf" in entries(server)["cut"]["status"]["error"]
    assert "failed to load" in server.complete(model="cut").error(500)["message"]
    with server.fault("hold-load"):
        tiny_model(config.with_name("new"), seed=1).replace(config.with_name("cut.gguf"))
        eventually(lambda: "cut" in pids(server))  # it is being tried again
        assert server.get("/health").ok["models"] == {"good": "ready", "cut": "failed"}
    wait_for(server, "cut", "loaded")
    assert server.complete(model="cut").status == 200


def test_an_edit_touches_only_its_models_and_names_what_needs_a_restart(server, config):
    before = pids(server)
    tiny_model(config.with_name("added.gguf"), seed=2, n_ctx_train=512)
    aliased = table("good").replace('"good"', '["good", "fine"]')
    config.write_text(f'api-prefix = "/x"\nno-slots = true\n{aliased}{table("added")}')
    with server.fault("hold-at", 12):
        stream = server.begun(model="cut")
        done = reload(server, "reload is complete")
        eventually(lambda: "cut" not in entries(server))
        assert server.complete(model="cut").status == 404
    assert_whole(*stream)
    eventually(done)
    assert "a change to --api-prefix needs a restart" in server.log
    eventually(lambda: pids(server).keys() == {"good", "added"})
    eventually(lambda: "loading added on" in server.log and "loaded added on" in server.log)
    assert (server.complete(model="fine").status, server.get("/slots").status) == (200, 501)
    assert pids(server)["good"] == before["good"]


def test_changed_settings_and_changed_files_get_new_workers(server, config):
    before = pids(server)
    config.write_text(table("good") + table("added", "c = 512"))
    tiny_model(config.with_name("new"), seed=3).replace(config.with_name("good.gguf"))
    eventually(reload(server, "reload is complete"))
    assert server.complete([40] * 300, model="added").status == 200
    assert {*pids(server).values()}.isdisjoint(before.values())


@pytest.mark.parametrize(
    ("edited", "cause"),
    [
        (table("added").replace("added.gguf", "typo.gguf"), "typo.gguf does not exist"),
        (table("added", "c = 2000000000", "np = 1", "rope-scale = 10000000"), "does not fit"),
    ],
    ids=["no file", "no room"],
)
def test_a_model_that_could_not_load_as_edited_serves_on(server, config, edited, cause):
    before = pids(server)
    config.write_text(table("good") + edited)
    eventually(reload(server, "the reload stopped: added"))
    assert cause in server.log.splitlines()[-1]
    assert (pids(server), server.complete(model="added").status) == (before, 200)


def test_a_port_is_shared_only_while_a_server_can_serve(tiny_path):
    flags = "-m", tiny_path, "-c", 256, "--reuse-port"
    with Server(*flags) as old, Server(*flags, port=old.port, wait=False) as new:

        def probe(_):
            statuses = set()
            while old.process.poll() is None:
                statuses |= {old.get("/health").status, old.complete(n_predict=1).status}
            return statuses

        with ThreadPoolExecutor(1) as clients:
            probing = clients.submit(probe, None)
            new.wait_until_ready()
            old.process.send_signal(signal.SIGTERM)
            assert probing.result() == {200}
