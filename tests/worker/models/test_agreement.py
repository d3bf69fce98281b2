"""Converted files compute what their checkpoints do under transformers."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.checkpoints import CHAT, EMBEDDER, RERANKER
from tests.worker.models.bare import load
from tests.worker.models.synthetic import PROMPT, VARIANTS, write_checkpoint
from worker.models.gguf_file import read_parts
from worker.models.resolve import resolve

REFERENCE = json.loads((Path(__file__).parents[2] / "reference/checkpoints.json").read_text())
VARIANT_LOGITS = {case["variant"]: case["logits"] for case in REFERENCE["variants"]}


def test_next_token_probabilities_agree() -> None:
    with load(resolve(repo=CHAT)) as model:
        for case in REFERENCE["chat"]:
            assert model.tokenize(case["prompt"]) == case["tokens"]
            weights = np.exp(model.logits(case["tokens"]).astype(np.float64))
            probs = weights[case["top_ids"]] / weights.sum()
            assert probs == pytest.approx(case["top_probs"], abs=0.08)


def test_embeddings_agree() -> None:
    with load(resolve(repo=EMBEDDER), embeddings=True) as model:
        for case in REFERENCE["embedder"]:
            assert model.tokenize(case["text"]) == case["tokens"]
            embedding = model.pooled(case["tokens"], len(case["embedding"]))
            assert embedding @ case["embedding"] / np.linalg.norm(embedding) >= 0.999


def test_rerank_logits_agree_when_the_document_uses_second_segment_ids() -> None:
    path = resolve(repo=RERANKER)
    offset = read_parts(path)[0].metadata["slotpool.second_segment_offset"]
    with load(path, embeddings=True) as model:
        for case in REFERENCE["reranker"]:
            query = model.tokenize(case["query"])
            for document, logit in zip(case["documents"], case["logits"], strict=True):
                pair = query + [token + offset for token in model.tokenize(document)[1:]]
                assert model.pooled(pair, 1)[0] == pytest.approx(logit, abs=0.2)


@pytest.mark.usefixtures("cache")
@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_of_the_architecture_agrees(tmp_path: Path, variant: str) -> None:
    folder = write_checkpoint(tmp_path / "model", shards=3, **VARIANTS[variant])
    with load(resolve(path=f"{folder}:f32")) as model:
        assert model.logits(PROMPT)[:16] == pytest.approx(VARIANT_LOGITS[variant], abs=0.03)


@pytest.mark.usefixtures("cache")
@pytest.mark.parametrize(
    ("quant", "file_type", "correlation"),
    [("", 7, 0.995), (":F16", 1, 0.9999), (":bf16", 32, 0.999), (":Q4_K_M", 15, 0.9)],
)
def test_each_quant_stays_near_the_checkpoint(
    tmp_path: Path, quant: str, file_type: int, correlation: float
) -> None:
    path = resolve(path=f"{write_checkpoint(tmp_path / 'model')}{quant}")
    metadata = read_parts(path)[0].metadata
    assert (metadata["general.file_type"], metadata["slotpool.format_version"]) == (file_type, 1)
    with load(path) as model:
        assert np.corrcoef(model.logits(PROMPT)[:16], VARIANT_LOGITS["plain"])[0, 1] > correlation
