"""Reading GGUF files: their figures, their fingerprints, and each way of being unfit to load."""

import shutil
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from gguf import GGUFReader, GGUFWriter

from bench.hollow_model import write_hollow_model
from bench.shapes import SHAPES
from protocol.launch.header import Header
from protocol.launch.model import ModelSettings
from tests.tiny import tiny_lora, tiny_model
from worker.models.convert.writer import add_metadata
from worker.models.errors import ModelError
from worker.models.header import read_header
from worker.models.resolve import resolve
from worker.probe.main import _check_purpose


@pytest.fixture
def model(tmp_path: Path) -> Path:
    return tiny_model(tmp_path / "tiny.gguf")


@pytest.fixture
def parts(tmp_path: Path) -> list[Path]:
    with closing(GGUFWriter(tmp_path / "split.gguf", "llama", split_max_tensors=1)) as writer:
        add_metadata(writer, {"llama.block_count": 3})
        for layer in range(3):
            writer.add_tensor(f"blk.{layer}.attn_norm.weight", np.ones(64, np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    return sorted(tmp_path.glob("split-*"))


def test_the_figures_of_a_model(model: Path) -> None:
    assert replace(read_header(model), fingerprint="", vocabulary="", matrices=()) == Header(
        architecture="llama",
        n_ctx_train=256,
        n_layer=2,
        n_embd=64,
        n_vocab=267,
        causal=True,
        weights_bytes=sum(tensor.n_bytes for tensor in GGUFReader(model).tensors),
        fingerprint="",
    )


def test_a_layers_matrix_is_counted_with_its_bias(tmp_path: Path) -> None:
    header = read_header(write_hollow_model(tmp_path / "m.gguf", SHAPES["gpt-oss-120b"]))
    weights, bias = 128 * 2880 * 2880 * 17 // 32, 128 * 2880 * 4
    assert dict(header.matrices)["blk.35.ffn_up_exps"] == weights + bias


def test_a_fingerprint_follows_the_weights_and_not_the_path(model: Path, tmp_path: Path) -> None:
    copy = Path(shutil.copy(model, tmp_path / "copy.gguf"))
    tuned = tiny_model(tmp_path / "tuned.gguf", seed=1)
    original, copied, other = (read_header(path).fingerprint for path in (model, copy, tuned))
    assert original == copied != other


def test_an_adapter_has_a_fingerprint_but_is_no_model(tmp_path: Path) -> None:
    first, second = (tiny_lora(tmp_path / f"{seed}.gguf", seed=seed) for seed in (1, 2))
    assert read_header(first).fingerprint != read_header(second).fingerprint
    assert read_header(first).n_layer == 0
    with pytest.raises(ModelError, match="pass it to --lora"):
        resolve(path=str(first))


def test_any_part_of_a_split_model_stands_for_all(parts: list[Path]) -> None:
    assert resolve(path=str(parts[2])) == parts[0]
    assert read_header(parts[0]).weights_bytes == 3 * 64 * 4


def test_a_split_model_needs_every_part_whole_and_under_its_name(parts: list[Path]) -> None:
    parts[2].write_bytes(parts[2].read_bytes()[:-1])
    with pytest.raises(ModelError, match=r"00003-of-00003\.gguf is truncated"):
        read_header(parts[0])
    parts[1].unlink()
    with pytest.raises(ModelError, match=r"00002-of-00003\.gguf is missing"):
        read_header(parts[0])
    with pytest.raises(ModelError, match="restore the original names"):
        read_header(parts[0].rename(parts[0].with_name("renamed.gguf")))


def test_a_file_cut_anywhere_is_refused(model: Path) -> None:
    whole = model.read_bytes()
    for size in [*range(4, 7000, 13), len(whole) // 2, len(whole) - 1]:
        model.write_bytes(whole[:size])
        with pytest.raises(ModelError, match="truncated"):
            read_header(model)


def test_a_flipped_header_byte_raises_nothing_but_a_model_error(model: Path) -> None:
    whole, refused = model.read_bytes(), 0
    for position in [*range(300), *range(300, 7000, 37)]:
        model.write_bytes(whole[:position] + bytes([whole[position] ^ 255]) + whole[position + 1 :])
        try:
            read_header(model)
        except ModelError:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"<!DOCTYPE html>", "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"GGUF\x01\0\0\0" + bytes(16), "GGUF version 1"),
        (b"GGUF\x03\0\0\0" + bytes(16), "holds no weights"),
    ],
)
def test_a_file_that_is_not_a_model(model: Path, content: bytes, message: str) -> None:
    model.write_bytes(content)
    with pytest.raises(ModelError, match=f"{model} .*{message}"):
        resolve(path=str(model))


def test_a_home_relative_path(model: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("HOME", str(model.parent))
    assert resolve(path="~/tiny.gguf") == model


def test_a_near_miss_says_what_would_work(model: Path) -> None:
    model.with_suffix(".safetensors").touch()
    (model.parent / "gguf").mkdir()
    shutil.copy(model, model.parent / "gguf")
    for path, message in [
        ("", "no model given"),
        ("absent.gguf", "absent.gguf does not exist"),
        ("owner/name:Q4_0", "use -hf owner/name:Q4_0"),
        (model.parent / "gguf", "name a file in it, such as .*gguf/tiny.gguf"),
        (model.with_suffix(".safetensors"), "give its folder"),
    ]:
        with pytest.raises(ModelError, match=message):
            resolve(path=str(path))
    with pytest.raises(ModelError, match="add -hf"):
        resolve(file="tiny.gguf")


def test_a_model_with_long_rope_factors_is_known_by_them(tmp_path: Path) -> None:
    with closing(GGUFWriter(tmp_path / "m.gguf", "phi3")) as writer:
        writer.add_tensor("rope_factors_long.weight", np.ones(32, np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    assert read_header(tmp_path / "m.gguf").long_rope


@pytest.mark.parametrize(
    ("architecture", "head", "is_refused"),
    [
        ("bert", ["cls.output.weight"], True),
        ("bert", ["cls.weight", "cls.output.weight"], False),
        ("jina-bert-v2", ["cls.weight"], False),
        ("qwen3", ["cls.output.weight"], False),
    ],
)
def test_a_reranker_whose_head_lacks_a_layer_is_refused(
    tmp_path: Path, architecture: str, head: list[str], is_refused: bool
) -> None:
    with closing(GGUFWriter(path := tmp_path / "m.gguf", architecture)) as writer:
        add_metadata(writer, {f"{architecture}.block_count": 1})
        for name in head:
            writer.add_tensor(name, np.ones(64, np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    refusal = pytest.raises(ModelError, match=r"lacks the tensor cls.weight.*slotpool -hf")
    with refusal if is_refused else nullcontext():
        _check_purpose(ModelSettings(reranking=True), path, read_header(path))
