"""No reply and no cached state comes from other weights than those that are served."""

import os
import shutil

import pytest

from tests.dying.test_reload import reload
from tests.server import EXACT, Server, eventually
from tests.tiny import tiny_model, with_rows_swapped
from worker.models.header import read_header

PROMPT = [97, 98, 99] * 100


@pytest.fixture
def files(tmp_path):
    """The served file, a copy of it, and other weights that have its fingerprint."""
    original = tiny_model(tmp_path / "original.gguf", n_ctx_train=1024)
    other = with_rows_swapped(original, tmp_path / "other.gguf", 97, 98)
    assert read_header(other).fingerprint == read_header(original).fingerprint
    return shutil.copy(original, tmp_path / "served.gguf"), original, other


def serve(path):
    folders = "--cache-dir", path.parent / "kv", "--slot-save-path", path.parent
    return Server("-m", path, "-c", 1024, "-np", 1, *folders, *EXACT)


def answer(server, **fields):
    """The reply's tokens, and how many of the prompt's were cached."""
    reply = server.complete(PROMPT, n_predict=8, ignore_eos=True, return_tokens=True, **fields).ok
    return reply["tokens"], reply["timings"]["cache_n"]


def rename_in(source, served):
    shutil.copy(source, served.with_suffix(".part")).replace(served)


def test_a_change_that_the_fingerprint_misses_gets_no_old_state(files):
    served, original, other = files
    with serve(served) as server:
        before, _ = answer(server)
        server.post("/slots/0?action=save", filename="a.slot").ok
        rename_in(other, served)
        eventually(reload(server, "reload is complete"))
        after, n_cached = answer(server)
        assert (after != before, n_cached) == (True, 0)
        server.post("/slots/0?action=restore", filename="a.slot").ok
        assert answer(server)[0] == after

    rename_in(original, served)
    with serve(served) as server:
        assert answer(server) == (before, len(PROMPT) - 1)


def test_a_change_of_the_files_times_or_owner_alone_keeps_its_worker(files):
    served, _, _ = files
    with serve(served) as server:
        (before, _), workers = answer(server), server.workers
        for change in (served.touch, lambda: os.chown(served, os.getuid(), os.getgid())):
            change()
            assert answer(server) == (before, len(PROMPT) - 1)
        assert server.workers == workers


@pytest.mark.parametrize("keeps_times", [False, True], ids=["cp", "cp -p"])
def test_a_file_that_is_overwritten_makes_no_reply_and_no_entry(files, keeps_times):
    served, original, other = files
    with serve(served) as server:
        before, _ = answer(server, cache_prompt=False)
        times = served.stat().st_atime_ns, served.stat().st_mtime_ns
        with served.open("r+b") as file:
            file.write(other.read_bytes())
        if keeps_times:
            os.utime(served, ns=times)
        during, _ = answer(server)
        assert "overwritten in place" in server.log
        assert during == answer(server, cache_prompt=False)[0] != before

    rename_in(original, served)
    with serve(served) as server:
        assert answer(server) == (before, 0)
