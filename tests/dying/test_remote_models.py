"""Which model a host's workers belong to, when they join and when they are reloaded."""

import shutil
import signal

import pytest

from tests.dying.faults import FORCED, assert_whole, with_faults
from tests.dying.hosts import assert_serves, gateway, host, new_door
from tests.server import eventually
from tests.tiny import tiny_lora, tiny_model


def answer(server, **fields):
    fields |= {"ignore_eos": True, "return_tokens": True, "cache_prompt": False}
    return server.complete(**fields).ok["tokens"]


def ready_pids(server):
    return {worker["pid"] for worker in server.workers if worker["state"] == "ready"}


def adapter(folder, seed):
    """All have one name, so only their contents tell them apart."""
    folder.mkdir()
    return tiny_lora(folder / "style.gguf", seed=seed)


@pytest.fixture(scope="module")
def adapted(keys, tiny_path, tmp_path_factory):
    """A gateway with no model of its own, whose first host has an adapter and calls it `first`."""
    door, lora = new_door(), adapter(tmp_path_factory.mktemp("lora") / "first", 1)
    with (
        host(door, keys, keys, "-m", tiny_path, "-a", "first", "--lora", lora),
        gateway(keys, door) as server,
    ):
        yield server, door, lora


@pytest.mark.parametrize("what", ["adapters", "scales"])
def test_one_name_is_refused_to_other_adapters_or_scales(adapted, keys, tiny_path, tmp_path, what):
    _, door, lora = adapted
    scaled = f"{lora}:0.5" if what == "scales" else f"{adapter(tmp_path / 'other', 2)}:1"
    flags = ["-m", tiny_path, "-a", "first", "--lora-scaled", scaled]
    with host(door, keys, keys, *flags) as refused:
        assert refused.wait() == 1
        assert f"other LoRA {what} than the 'first'" in refused.log.splitlines()[-1]


def test_a_copy_of_the_adapter_is_the_same_model(adapted, keys, tiny_path, tmp_path):
    server, door, lora = adapted
    with host(door, keys, keys, "-m", tiny_path, "--lora", shutil.copy(lora, tmp_path / "b.gguf")):
        eventually(lambda: len(ready_pids(server)) == 2)
        assert [worker["model"] for worker in server.workers].count("first") == 2
        assert answer(server, model="first", id_slot=0) == answer(server, model="first", id_slot=4)


def test_another_adapter_under_another_name_is_another_model(adapted, keys, tiny_path, tmp_path):
    server, door, _ = adapted
    first = answer(server, model="first")
    flags = ["-m", tiny_path, "-a", "second", "--lora", adapter(tmp_path / "second", 2)]
    with host(door, keys, keys, *flags):
        eventually(lambda: server.get("/health?model=second").status == 200)
        assert answer(server, model="first") == first != answer(server, model="second")
        marks = {server.chat(model=name).ok["system_fingerprint"] for name in ("first", "second")}
        assert len(marks) == 2


def reload(server, command):
    """Returns when the gateway has all of the host's new workers."""
    old, n_workers = set(command.children), len(ready_pids(server))
    command.process.send_signal(signal.SIGHUP)

    def is_complete():
        assert command.process.poll() is None, command.log
        ready = ready_pids(server)
        return "reload is complete" in command.log and len(ready - old) == n_workers

    eventually(is_complete)
    eventually(lambda: server.get("/health").status == 200)


@pytest.mark.parametrize(("changed", "n_workers"), [("weights", 1), ("weights", 2), ("adapter", 1)])
def test_a_models_only_host_reloads_new_files(keys, tmp_path, changed, n_workers):
    door, path, lora = new_door(), tiny_model(tmp_path / "m.gguf"), adapter(tmp_path / "lora", 1)
    flags = ["-m", path, "--lora", lora, "--workers", n_workers, "-np", 1]
    with host(door, keys, keys, *flags) as only, gateway(keys, door) as server:
        eventually(lambda: len(ready_pids(server)) == n_workers)
        old = answer(server)
        write, target = (tiny_model, path) if changed == "weights" else (tiny_lora, lora)
        write(tmp_path / "new.gguf", seed=5).replace(target)
        reload(server, only)
        new = [answer(server, id_slot=slot) for slot in range(n_workers)]
        assert old != new[0] == new[-1]
        assert len(server.workers) == n_workers


@pytest.mark.parametrize("drain_timeout", [3600, 0])
def test_a_stream_has_the_drain_timeout_to_end_on_its_weights(keys, tmp_path, drain_timeout):
    door, path = new_door(), tiny_model(tmp_path / "m.gguf")
    flags = ["-m", path, "--worker-timeout", 3600]
    with (
        host(door, keys, keys, *flags, env=with_faults(tmp_path)) as only,
        gateway(keys, door, "--drain-timeout", drain_timeout) as server,
    ):
        (hold := tmp_path / "hold-at").write_text("12")
        stream = server.open("/completion", **FORCED)
        first = next(stream)
        tiny_model(tmp_path / "new.gguf", seed=5).replace(path)
        only.process.send_signal(signal.SIGHUP)
        if drain_timeout:
            eventually(lambda: server.workers[0]["state"] == "draining")
            hold.unlink()
            assert_whole(first, stream)
        else:
            assert "the model was replaced" in list(stream)[-1]["error"]["message"]
            hold.unlink()
        eventually(lambda: "reload is complete" in only.log)
        assert_serves(server)


def test_a_host_reloads_while_its_gateway_is_down(keys, tiny_path):
    with host(new_door(), keys, keys, "-m", tiny_path, "--workers", 2) as alone:
        eventually(lambda: alone.log.count("has loaded") == 2)

        def has_begun():  # a signal during the start is passed over
            return "reloading" in alone.log or alone.process.send_signal(signal.SIGHUP)

        eventually(has_begun)
        eventually(lambda: "reload is complete" in alone.log)


def test_two_hosts_reload_new_weights_in_turn(keys, tmp_path):
    door, path = new_door(), tiny_model(tmp_path / "m.gguf")
    with (
        host(door, keys, keys, "-m", path, "-np", 1) as one,
        host(door, keys, keys, "-m", path, "-np", 1) as other,
        gateway(keys, door) as server,
    ):
        eventually(lambda: len(ready_pids(server)) == 2)
        old = answer(server)
        tiny_model(tmp_path / "new.gguf", seed=5).replace(path)
        reload(server, one)
        reload(server, other)
        assert old != answer(server, id_slot=0) == answer(server, id_slot=1)
        assert server.log.count("answers from two sets of weights") == 1
