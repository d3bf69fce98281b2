"""A restart loads the files that were accepted, whatever has their paths by then."""

import os
import signal
from contextlib import suppress

import psutil
import pytest

from tests.dying.test_reload import reload
from tests.server import Server, eventually
from tests.tiny import tiny_lora, tiny_model


def answer(server):
    reply = server.complete("the other then", return_tokens=True, cache_prompt=False).ok
    return reply["tokens_evaluated"], reply["tokens"], reply["content"]


def kill_all(server):
    for pid in (old := server.children):
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: not set(old) & set(server.children))


def other_vocabulary(path):
    merges = {"tokenizer.ggml.merges": ["l l"]}
    tiny_model(path.with_name("new"), metadata=merges).replace(path)


def truncated(path):
    path.with_name("new").write_bytes(path.read_bytes()[:-5000])
    path.with_name("new").replace(path)


def other_weights(path):
    tiny_model(path.with_name("new"), seed=1).replace(path)
    tiny_lora(path.with_name("new"), seed=2).replace(path.with_name("lora.gguf"))


def deleted(path):
    for each in path.parent.iterdir():
        each.unlink()


def test_restarts_answer_as_before(tmp_path):
    path, lora = tiny_model(tmp_path / "m.gguf"), tiny_lora(tmp_path / "lora.gguf", seed=1)
    with Server("-m", path, "--lora", lora, "-md", path, "-c", 256) as server:
        wanted = answer(server)
        for change in (other_vocabulary, truncated, other_weights, deleted):
            change(path)
            if change is not other_weights:
                eventually(reload(server, "reload stopped"))
            kill_all(server)
            assert answer(server) == wanted


def test_the_parts_of_a_split_model_are_all_kept(tmp_path):
    tiny_model(tmp_path / "m.gguf", tensors_a_part=8)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3
    with Server("-m", parts[0], "-c", 256) as server:
        wanted = answer(server)
        deleted(parts[0])
        kill_all(server)
        assert answer(server) == wanted


def test_a_file_that_was_overwritten_is_loaded_anew_once_a_process_needs_it(tmp_path):
    path, other = tiny_model(tmp_path / "m.gguf"), tiny_model(tmp_path / "other.gguf", seed=1)
    with Server("-m", path, "-c", 256, "--no-mmap") as server:
        before = answer(server)
        path.write_bytes(other.read_bytes())
        assert answer(server) == before
        kill_all(server)
        eventually(lambda: "overwritten in place; loading it anew" in server.log)
        assert answer(server) != before


def test_a_reload_lets_go_of_the_old_file(tmp_path):
    with Server("-m", path := tiny_model(tmp_path / "m.gguf"), "-c", 256) as server:
        other_weights(path)
        eventually(reload(server, "reload is complete"))
        folder = f"/proc/{server.process.pid}/fd"
        held = [os.path.realpath(f"{folder}/{n}") for n in os.listdir(folder)]  # noqa: PTH208
        assert [name for name in held if "m.gguf" in name] == [str(path)]


@pytest.mark.parametrize("topic", ["model", "layout"])
def test_a_stopped_probe_ends_the_start(tiny_path, topic):
    def probes():
        with suppress(psutil.NoSuchProcess):
            children = psutil.Process(server.process.pid).children()
            return [child for child in children if child.cmdline()[-2:] == ["worker.probe", topic]]

    with Server("-m", tiny_path, "--worker-timeout", 1, wait=False) as server:
        eventually(probes)[0].suspend()
        assert server.wait() == 1
        assert f"looking for the {topic} failed: it hung" in server.log
