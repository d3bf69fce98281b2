"""Conversion by llama.cpp's converter, here a stand-in. tests/models runs the real one."""

import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest
from gguf import LlamaFileType

from protocol.launch.engine import FORMAT, MANIFEST
from protocol.launch.model import ModelSettings
from tests.projectors import tiny_projector
from tests.server import eventually, is_running
from tests.tiny import tiny_model
from tests.worker.models.standin import Hub
from tests.worker.models.synthetic import BYTE_LEVEL, edit_json, write_checkpoint, write_json
from worker.engine import native
from worker.models.cache import cache_file_name
from worker.models.errors import ModelError
from worker.models.gguf_file import read_part
from worker.models.projectors import resolve_projector
from worker.models.resolve import resolve
from worker.models.source import open_folder

pytestmark = pytest.mark.usefixtures("cache", "engine")
EXTRA = ("torch", "transformers", "sentencepiece")


@pytest.fixture
def engine(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    """An engine that has only the stand-in, and hollow modules in place of the extra."""
    native.start()  # The quantizer comes from the installed engine.
    engine = tmp_path / "engine"
    (engine / "converter").mkdir(parents=True)
    script = Path(__file__).with_name("fake_converter.py")
    shutil.copy(script, engine / "converter/convert_hf_to_gguf.py")
    write_manifest(engine, "one")
    tiny_model(engine / "model.gguf")
    tiny_projector(engine / "projector.gguf")
    (tmp_path / "extra").mkdir()
    for module in EXTRA:
        (tmp_path / f"extra/{module}.py").touch()
    (tmp_path / "extra/transformers.py").write_text("class AutoConfig: from_pretrained = None")
    monkeypatch.syspath_prepend(tmp_path / "extra")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path / 'extra'}:{Path(__file__).parents[3]}")
    monkeypatch.setenv("SLOTPOOL_ENGINE", str(engine))
    return engine


@pytest.fixture
def folder(tmp_path: Path) -> Path:
    """A checkpoint that only the stand-in converts. The `hub` fixture serves it as me/new."""
    folder = write_checkpoint(tmp_path / "hub/me/new")
    edit_json(folder / "config.json", architectures=["Known"])
    return folder


def write_manifest(engine: Path, source: str) -> None:
    (engine / MANIFEST).write_text(f'format={FORMAT}\ncommit="abc"\nsource="{source}"\n[sizes]')


def runs(engine: Path) -> list[dict[str, Any]]:
    log = engine / "runs.jsonl"
    return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


def refusal(**where: Any) -> str:
    with pytest.raises(ModelError) as caught:
        resolve(**where)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_a_repository_is_converted_once_with_progress(hub: Hub, folder, engine, cache, capsys):
    for name in ("modeling.py", "pytorch_model.bin", "consolidated.safetensors"):
        (folder / name).write_text("unwanted")
    path = resolve(repo="me/new")
    assert path.parent == cache and path.read_bytes() == (engine / "model.gguf").read_bytes()
    assert "Converting with llama.cpp: 100%" in capsys.readouterr().err
    assert sorted(hub.downloads) == ["config.json", "model.safetensors", "tokenizer.json"]
    assert resolve(repo="me/new") == resolve(repo="me/new", offline=True) == path
    assert [run["outtype"] for run in runs(engine)] == [None, "q8_0"]


def test_other_quants_come_from_the_quantizer(folder, engine):
    path = resolve(path=f"{folder}:q4_0")
    assert read_part(path).metadata["general.file_type"] == LlamaFileType.MOSTLY_Q4_0
    assert [run["outtype"] for run in runs(engine)] == ["auto"]
    assert "choose one of Q8_0" in refusal(path=f"{folder}:Q9")


def test_each_engine_and_each_vocabulary_has_its_own_conversion(folder, engine):
    first = resolve(path=str(folder))
    write_manifest(engine, "two")
    assert resolve(path=str(folder)) != first
    write_manifest(engine, "one")
    assert resolve(path=str(folder)) == first and len(runs(engine)) == 2
    (folder / "merges.txt").write_text("a b")
    assert resolve(path=str(folder)) != first


def test_the_built_in_converter_keeps_its_models_and_their_keys(tmp_path, engine):
    llama = write_checkpoint(tmp_path / "llama")
    name = cache_file_name("llama-Q8_0", open_folder(llama).revision, "Q8_0")
    assert resolve(path=str(llama)).name == name and not runs(engine)


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("config.json", {"quantization_config": {"quant_method": "fp8"}}),
        ("tokenizer.json", {"pre_tokenizer": None}),
        ("tokenizer.json", {"pre_tokenizer": BYTE_LEVEL | {"add_prefix_space": True}}),
    ],
)
def test_a_llama_beyond_the_built_in_converter_is_passed_on(tmp_path, engine, file, changes):
    llama = write_checkpoint(tmp_path / "llama")
    edit_json(llama / file, **changes)
    assert "the converter of llama.cpp" in refusal(path=str(llama))
    assert len(runs(engine)) == 1


def test_without_the_extra_only_a_converted_model_is_served(hub: Hub, folder, monkeypatch):
    converted = resolve(path=str(folder))
    monkeypatch.setitem(sys.modules, "torch", None)
    assert resolve(path=str(folder)) == converted
    message = refusal(repo="me/new")
    assert message.endswith("[convert]'") and f"{sys.executable} -m pip install" in message
    assert hub.downloads == ["config.json"]


def test_an_unknown_architecture_is_refused_before_the_download(hub: Hub, folder):
    edit_json(folder / "config.json", architectures=["Tomorrow"])
    message = refusal(repo="me/new")
    assert "not know the Tomorrow architecture" in message and "slotpool-engine" in message
    assert "model.safetensors" not in hub.downloads


def test_an_engine_without_a_converter(folder, engine):
    shutil.rmtree(engine / "converter")
    assert f"which the engine {engine} lacks" in refusal(path=str(folder))


def test_a_dense_module_that_the_converter_drops_is_refused(folder):
    (folder / "2_Dense").mkdir()
    write_json(folder / "2_Dense/config.json", {})
    assert "drops the Dense module" in refusal(path=str(folder))


@pytest.mark.parametrize(
    ("then", "message"),
    [
        ("raise ValueError('odd tensor\\nand more')", "ValueError: odd tensor; use a GGUF"),
        ("raise OSError(28, 'No space left on device')", "set SLOTPOOL_CACHE"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "lack of memory"),
        ("os.truncate(outfile, 9000)", "wrote no complete file"),
    ],
)
def test_a_failure_leaves_only_the_working_conversion(folder, cache, then, message):
    working = resolve(path=str(folder))
    edit_json(folder / "config.json", then=then)
    assert message in refusal(path=str(folder))
    assert [path for path in cache.iterdir() if path.suffix != ".lock"] == [working]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_the_converter_ends_with_its_parent(folder, engine, cache, ending):
    edit_json(folder / "config.json", then="signal.pause()")
    program = (
        "import signal, sys; from worker.models.resolve import resolve;"
        "signal.signal(signal.SIGINT, signal.default_int_handler); resolve(path=sys.argv[1])"
    )
    with subprocess.Popen([sys.executable, "-c", program, folder]) as parent:
        try:
            eventually(lambda: list(cache.glob("*.partial/*.gguf")))
        finally:
            parent.send_signal(ending)
    (run,) = runs(engine)
    eventually(lambda: not is_running(run["pid"]))
    assert not list(cache.glob("*.gguf"))


@pytest.mark.parametrize(("architecture", "has_one"), [("Seeing", True), ("Known", False)])
def test_a_projector_is_tried_once(folder, engine, architecture, has_one):
    edit_json(folder / "config.json", architectures=[architecture], vision_config={})
    model = resolve(path=str(folder))
    for _ in range(2):
        projector = resolve_projector(ModelSettings(model=str(folder)), model)
        assert (projector is not None) == has_one
    assert [run["outtype"] for run in runs(engine)] == ["q8_0", "f16"]


def test_the_converter_sees_only_data(folder, engine):
    for name in ("code.py", "code.so", "pytorch_model.bin", "head.pt", "tokenizer.model"):
        (folder / name).touch()
    edit_json(folder / "config.json", auto_map={"AutoConfig": "code.Config"})
    resolve(path=str(folder))
    (run,) = runs(engine)
    assert run["files"] == ["config.json", "model.safetensors", "tokenizer.json", "tokenizer.model"]
    assert not run["config"]["auto_map"]


class MakesFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize(
    "then",
    [
        "import sys; sys.path.append('{folder}'); import custom",
        "exec(open('{folder}/custom.py').read())",
        "import runpy; runpy.run_path('{folder}/vocab.txt')",
        "import pickle; pickle.load(open('{folder}/head.pt', 'rb'))",
        "import torch; torch.load('{folder}/head.pt')",
        "import subprocess, sys; subprocess.run([sys.executable, '{folder}/custom.py'])",
    ],
)
def test_a_converter_that_finds_the_checkpoints_code_cannot_run_it(tmp_path, folder, then):
    folder = folder.rename(tmp_path / "extra/model")  # even below a folder of sys.path
    marker = tmp_path / "marker"
    for name in ("custom.py", "vocab.txt"):
        (folder / name).write_text(f"open('{marker}', 'w').close()")
    (folder / "head.pt").write_bytes(pickle.dumps(MakesFolder(marker)))
    edit_json(folder / "config.json", then=then.format(folder=folder))
    assert "slotpool does not let the converter" in refusal(path=str(folder))
    assert not marker.exists()
