"""BERT with a classification head, in numpy, from a checkpoint's own files.

It shares no code with the converter or llama.cpp. A test checks it against checkpoints.json.
"""

import json
import math
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from tests.checkpoints import RERANKER


def write_classifier(folder: Path, n_labels: int, **settings: Any) -> Path:
    """Write the test reranker's first layer under a random head, with `settings` in its config."""
    folder.mkdir()
    shutil.copy(hf_hub_download(RERANKER, "tokenizer.json"), folder)
    config = json.loads(Path(hf_hub_download(RERANKER, "config.json")).read_text())
    del config["id2label"], config["label2id"]
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1} | settings))
    stored = load_file(hf_hub_download(RERANKER, "model.safetensors"))
    tensors = {k: v for k, v in stored.items() if ".layer." not in k or ".layer.0." in k}
    random = np.random.default_rng(0)
    shape = n_labels, config["hidden_size"]
    tensors["classifier.weight"] = random.normal(0, 0.2, shape).astype(np.float32)
    tensors["classifier.bias"] = random.normal(0, 0.2, n_labels).astype(np.float32)
    save_file(tensors, folder / "model.safetensors")
    return folder


class Bert:
    def __init__(self, folder: Path) -> None:
        self._config = json.loads((folder / "config.json").read_text())
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        stored = load_file(folder / "model.safetensors")
        self._tensors = {name.removeprefix("bert."): value for name, value in stored.items()}

    def logits(self, text: str, second_text: str = "") -> Any:
        """Return the head's outputs for one text, or for a pair."""
        first = list(self._tokenizer.encode(text).ids)
        second = list(self._tokenizer.encode(second_text).ids)[1:] if second_text else []
        rows = {"word": first + second, "token_type": [0] * len(first) + [1] * len(second)}
        rows["position"] = list(range(len(first + second)))
        x = sum(self._tensors[f"embeddings.{k}_embeddings.weight"][i] for k, i in rows.items())
        x = self._norm("embeddings", x)
        for index in range(self._config["num_hidden_layers"]):
            layer = f"encoder.layer.{index}"
            attended = self._linear(f"{layer}.attention.output.dense", self._attend(layer, x))
            x = self._norm(f"{layer}.attention.output", x + attended)
            wide = self._linear(f"{layer}.intermediate.dense", x)
            wide *= (1 + np.vectorize(math.erf)(wide / math.sqrt(2))) / 2
            x = self._norm(f"{layer}.output", x + self._linear(f"{layer}.output.dense", wide))
        return self._linear("classifier", np.tanh(self._linear("pooler.dense", x[0])))

    def _attend(self, layer: str, x: Any) -> Any:
        shape = len(x), self._config["num_attention_heads"], -1
        query, key, value = (
            self._linear(f"{layer}.attention.self.{part}", x).reshape(shape)
            for part in ("query", "key", "value")
        )
        weights = softmax(np.einsum("qhd,khd->hqk", query, key) / math.sqrt(key.shape[-1]))
        return np.einsum("hqk,khd->qhd", weights, value).reshape(x.shape)

    def _linear(self, name: str, x: Any) -> Any:
        return x @ self._tensors[f"{name}.weight"].T + self._tensors[f"{name}.bias"]

    def _norm(self, name: str, x: Any) -> Any:
        spread = np.sqrt(x.var(-1, keepdims=True) + self._config["layer_norm_eps"])
        x = (x - x.mean(-1, keepdims=True)) / spread
        module = f"{name}.LayerNorm"
        return x * self._tensors[f"{module}.weight"] + self._tensors[f"{module}.bias"]


def softmax(logits: Any) -> Any:
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)
