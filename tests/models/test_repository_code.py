"""llama.cpp's converter runs a checkpoint's code when it is run by hand, but not under slotpool."""

import os
import shutil
import subprocess
import sys

import pytest
from huggingface_hub import hf_hub_download

from protocol.launch.engine import find_engine
from tests.checkpoints import CHAT
from tests.worker.models.synthetic import edit_json, write_checkpoint, write_json
from worker.models.errors import ModelError
from worker.models.gguf_file import read_part
from worker.models.resolve import resolve
from worker.models.upstream.process import run_converter


@pytest.fixture
def marker(tmp_path):
    return tmp_path / "marker"


@pytest.fixture
def checkpoint(tmp_path, marker):
    """A checkpoint whose tokenizer the converter loads with trust_remote_code=True."""
    folder = write_checkpoint(tmp_path / "model")
    shutil.copy(hf_hub_download(CHAT, "tokenizer.json"), folder)
    (folder / "custom.py").write_text(f"open('{marker}', 'w').close()")
    edit_json(
        folder / "config.json",
        architectures=["DreamModel"],
        model_type="custom",
        vocab_size=49152,
        auto_map={"AutoConfig": "custom.Config"},
    )
    classes = {"AutoTokenizer": ["custom.Tokenizer", None]}
    write_json(folder / "tokenizer_config.json", {"auto_map": classes})
    return folder


def command(checkpoint):
    return [str(find_engine().converter), str(checkpoint), "--vocab-only"]


def test_the_converter_alone_runs_the_code(checkpoint, marker, tmp_path):
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    subprocess.run([sys.executable, *command(checkpoint)], env=environment, check=False)
    assert marker.exists()


def test_the_checkpoint_converts_without_its_code(checkpoint, marker):
    assert read_part(resolve(path=str(checkpoint))).metadata["general.architecture"] == "dream"
    assert not marker.exists()


def test_a_tokenizer_that_is_only_code_is_refused(checkpoint, marker):
    (checkpoint / "tokenizer.json").unlink()
    with pytest.raises(ModelError, match="its tokenizer is its own code, which is never run"):
        resolve(path=str(checkpoint))
    assert not marker.exists()


def test_the_guard_holds_even_if_the_converter_sees_the_code(checkpoint, marker, tmp_path):
    assert run_converter(command(checkpoint), checkpoint, tmp_path, lambda _: None)
    assert not marker.exists()
