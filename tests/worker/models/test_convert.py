"""What conversion carries over from a checkpoint, and what it refuses."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from gguf import PoolingType
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file

from tests.checkpoints import EMBEDDER
from tests.worker.models.bare import load
from tests.worker.models.synthetic import edit_json, write_checkpoint, write_json
from worker.models.errors import ModelError
from worker.models.gguf_file import read_parts
from worker.models.resolve import resolve

pytestmark = pytest.mark.usefixtures("cache")


@pytest.fixture
def folder(tmp_path: Path) -> Path:
    return write_checkpoint(tmp_path / "model")


@pytest.fixture
def embedder(tmp_path: Path) -> Path:
    (tmp_path / "bert/1_Pooling").mkdir(parents=True)
    for file in ("config.json", "tokenizer.json", "modules.json", "1_Pooling/config.json"):
        shutil.copy(hf_hub_download(EMBEDDER, file), tmp_path / "bert" / file)
    (tmp_path / "bert/model.safetensors").symlink_to(hf_hub_download(EMBEDDER, "model.safetensors"))
    return tmp_path / "bert"


def metadata(folder: Path) -> dict[str, Any]:
    return read_parts(resolve(path=str(folder)))[0].metadata


def refusal(path: object) -> str:
    with pytest.raises(ModelError) as caught:
        resolve(path=str(path))
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_a_template_file_wins_over_the_tokenizer_config(folder: Path) -> None:
    named = [{"name": "default", "template": "A"}, {"name": "tool_use", "template": "B"}]
    write_json(folder / "tokenizer_config.json", {"chat_template": named})
    assert metadata(folder)["tokenizer.chat_template"] == "A"
    assert metadata(folder)["tokenizer.chat_template.tool_use"] == "B"
    (folder / "chat_template.jinja").write_text("C")
    assert metadata(folder)["tokenizer.chat_template"] == "C"


def test_every_listed_end_token_ends_a_generation(folder: Path) -> None:
    write_json(folder / "generation_config.json", {"eos_token_id": [257, 261, 258, 259]})
    with load(resolve(path=str(folder))) as model:
        assert [token for token in range(272) if model.ends(token)] == [257, 258, 259, 261]


def test_sampling_defaults_and_a_sliding_window_are_carried_over(folder: Path) -> None:
    write_json(folder / "generation_config.json", {"temperature": 0.5, "top_k": 20})
    edit_json(folder / "config.json", sliding_window=128)
    keys = ["general.sampling.temp", "general.sampling.top_k", "llama.context_length"]
    assert [metadata(folder)[key] for key in keys] == [0.5, 20, 128]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": "Llama"}, 'architectures is "Llama"'),
        ({"hidden_size": "64"}, 'hidden_size is "64", but conversion needs a positive integer'),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"num_key_value_heads": 3}, "a divisor"),
        ({"hidden_act": "relu"}, 'hidden_act is "relu"'),
        ({"intermediate_size": 96}, "has shape (80, 64), but config.json implies (96, 64)"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "has the tensor model.layers.1"),
        ({"vocab_size": 100}, "has token id 261"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, 'type is "dynamic"'),
        ({"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ({"eos_token_id": 9999}, "eos_token_id is 9999"),
        ({"eos_token_id": [257, 258, 259, 260]}, "at most 3 end tokens"),
    ],
)
def test_a_config_that_cannot_be_followed(folder: Path, changes: Any, message: str) -> None:
    edit_json(folder / "config.json", **changes)
    assert message in refusal(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": {"type": "Unigram"}}, 'type is "Unigram"'),
        ({"model": {"type": "BPE"}}, "malformed"),
        ({"normalizer": {"type": "NFC"}}, "normalizer is"),
        ({"added_tokens": [{"id": 257, "content": "<x>", "rstrip": True}]}, "rstrip is true"),
        ({"added_tokens": [{"id": 257, "content": "ab"}]}, "same spelling"),
    ],
)
def test_a_tokenizer_that_cannot_be_followed(folder: Path, changes: Any, message: str) -> None:
    edit_json(folder / "tokenizer.json", **changes)
    assert message in refusal(folder)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", b'{"a": ', "not valid JSON"),
        ("config.json", b"[]", "must hold a JSON"),
        ("config.json", b"\xff\xfe{", "not UTF-8"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("model.safetensors", None, "no GGUF or safetensors weights"),
        ("model.safetensors", b"", "is empty"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_missing_or_bad_file(folder: Path, file: str, content: Any, message: str) -> None:
    (folder / file).unlink()
    if content is not None:
        (folder / file).write_bytes(content)
    assert message in refusal(folder)


def test_truncated_weights_and_a_missing_shard(tmp_path: Path) -> None:
    folder = write_checkpoint(tmp_path / "model", shards=2)
    shard = folder / "model-00002-of-00002.safetensors"
    shard.write_bytes(shard.read_bytes()[:-10])
    assert f"{shard} is truncated" in refusal(folder)
    shard.unlink()
    assert f"lacks the shard {shard.name}" in refusal(folder)


@pytest.mark.parametrize(
    ("dtype", "value", "message"), [(np.int8, 1, "is I8"), (np.float32, 1e6, "too large for F16")]
)
def test_weights_that_the_quant_cannot_hold(
    folder: Path, dtype: Any, value: float, message: str
) -> None:
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = np.full((272, 64), value, dtype)
    save_file(tensors, folder / "model.safetensors")
    assert message in refusal(f"{folder}:F16")


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_vanishingly_small_weights_become_zeros(folder: Path) -> None:
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = np.full((272, 64), 1e-37, np.float32)
    save_file(tensors, folder / "model.safetensors")
    with load(resolve(path=str(folder))) as model:
        assert not model.logits([1, 2, 3]).any()


def test_an_unknown_quant_lists_the_known_ones(folder: Path) -> None:
    assert "to Q9_X: choose one of Q8_0, F16" in refusal(f"{folder}:q9_x")


def test_pooling_comes_from_the_pooling_config(embedder: Path) -> None:
    pooling = embedder / "1_Pooling/config.json"
    edit_json(pooling, pooling_mode_cls_token=True)
    assert "pools by 'cls_token and mean_tokens'" in refusal(embedder)
    edit_json(pooling, pooling_mode_mean_tokens=False)
    assert metadata(embedder)["bert.pooling_type"] == PoolingType.CLS


def test_a_pipeline_with_a_dense_module_is_refused(embedder: Path) -> None:
    modules = json.loads((embedder / "modules.json").read_text())
    write_json(
        embedder / "modules.json", [*modules, {"type": "sentence_transformers.models.Dense"}]
    )
    assert "models.Dense" in refusal(embedder)
