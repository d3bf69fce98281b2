"""A conversion happens once, whole or not at all."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.worker.models.synthetic import write_checkpoint
from worker.models.cache import models_folder
from worker.models.errors import ModelError
from worker.models.header import read_header
from worker.models.resolve import resolve

ROOT = Path(__file__).parents[3]
# Stops after writing its file and before publishing it, until a line arrives on stdin.
PAUSING_START = """
import sys
from worker.models.convert import convert
from worker.models.resolve import resolve

def pausing(*arguments, real=convert.convert):
    real(*arguments)
    print("converted", flush=True)
    sys.stdin.readline()

convert.convert = pausing
print(resolve(path=sys.argv[1]))
"""


@pytest.fixture
def folder(tmp_path: Path) -> Path:
    return write_checkpoint(tmp_path / "model")


def start(folder: Path) -> subprocess.Popen[str]:
    command, pipe = [sys.executable, "-c", PAUSING_START, str(folder)], subprocess.PIPE
    return subprocess.Popen(command, cwd=ROOT, stdin=pipe, stdout=pipe, stderr=pipe, text=True)


def test_of_two_starts_at_once_one_converts_and_the_other_waits(folder: Path, cache: Path) -> None:
    with start(folder) as first:
        assert first.stdout and first.stdout.readline() == "converted\n"
        second = start(folder)
        assert second.stderr and "waiting for another process" in second.stderr.readline()
        assert not list(cache.glob("*.gguf"))
        outputs = [process.communicate("\n")[0] for process in (first, second)]
    (path,) = cache.glob("*.gguf")
    assert outputs == [f"{path}\n"] * 2


def test_a_killed_conversion_is_cleared_away_by_the_next(folder: Path, cache: Path) -> None:
    with start(folder) as doomed:
        assert doomed.stdout and doomed.stdout.readline() == "converted\n"
        doomed.kill()
    assert list(cache.glob("*.partial")) and not list(cache.glob("*.gguf"))
    assert read_header(resolve(path=str(folder))).n_layer == 2
    assert not list(cache.glob("*.partial"))


@pytest.mark.usefixtures("cache")
def test_a_file_is_reused_until_the_source_or_the_quant_changes(folder: Path) -> None:
    first = resolve(path=str(folder))
    inode = first.stat().st_ino
    assert resolve(path=f"{folder}:q8_0").stat().st_ino == inode
    assert resolve(path=f"{folder}:F16") != first
    with (folder / "model.safetensors").open("r+b") as weights:
        weights.seek(-2, 2)
        weights.write(b"\0\0")
    assert resolve(path=str(folder)) != first


@pytest.mark.usefixtures("cache")
def test_a_damaged_file_is_converted_again(folder: Path) -> None:
    path = resolve(path=str(folder))
    whole = path.read_bytes()
    path.write_bytes(whole[:-1000])
    assert resolve(path=str(folder)).read_bytes() == whole


def test_a_cache_that_cannot_be_made(folder: Path, cache: Path) -> None:
    cache.parent.write_text("a file in the way")
    with pytest.raises(ModelError, match=r"cannot write to .*cache/models.*SLOTPOOL_CACHE"):
        resolve(path=str(folder))


def test_running_out_of_room_leaves_nothing_behind(folder: Path, cache: Path) -> None:
    program = "import sys; from worker.models.resolve import resolve; resolve(path=sys.argv[1])"
    limited = f"import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (50_000, 50_000)); {program}"
    command = [sys.executable, "-B", "-c", limited, str(folder)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert f"ModelError: cannot write to {cache}: File too large" in result.stderr
    assert {path.suffix for path in cache.iterdir()} <= {".lock"}


def test_where_the_cache_is(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.setenv("SLOTPOOL_CACHE", "")
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert models_folder() == Path("/home/me/.cache/slotpool/models")
    monkeypatch.setenv("XDG_CACHE_HOME", "/xdg")
    assert models_folder() == Path("/xdg/slotpool/models")
    monkeypatch.setenv("SLOTPOOL_CACHE", "~/pool")
    assert models_folder() == Path("/home/me/pool/models")
