"""vLLM's /score and /classify, against what the checkpoints give without llama.cpp."""

import json
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from tests.checkpoints import EMBEDDER, RERANKER
from tests.reference.bert import Bert, softmax, write_classifier
from tests.server import Server
from tests.tiny import tiny_lora, tiny_model

REFERENCE = json.loads((Path(__file__).parents[1] / "reference" / "checkpoints.json").read_text())
BERLIN, SKY = REFERENCE["reranker"]
TEXTS = [case["text"] for case in REFERENCE["embedder"]]
LABELS = ["négatif", "neutral", "positive"]
LONG = "word " * 600


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier") / "model"
    return write_classifier(folder, len(LABELS), id2label=dict(enumerate(LABELS)))


@pytest.fixture(scope="module")
def server(tmp_path_factory, classifier, tiny_path):
    folder = tmp_path_factory.mktemp("config")
    tiny_model(folder / "qwen3.gguf", architecture="qwen3")
    tiny_lora(folder / "lora.gguf", seed=1)
    tables = [
        f'alias = "reranker"\nhf-repo = "{RERANKER}"\nreranking = true',
        f'alias = "embedder"\nhf-repo = "{EMBEDDER}"\nembeddings = true',
        f'alias = "classifier"\nmodel = "{classifier}"\nreranking = true',
        'alias = "qwen3"\nmodel = "qwen3.gguf"\nreranking = true',
        f'alias = "per-token"\nmodel = "{tiny_path}"\nembeddings = true\npooling = "none"\nc = 256',
        f'alias = "tiny"\nmodel = "{tiny_path}"\nembeddings = true\npooling = "mean"\nc = 256\n'
        'lora-modules = "tuned=lora.gguf"',
        f'alias = "chat"\nmodel = "{tiny_path}"',
    ]
    config = folder / "pool.toml"
    config.write_text("models-max = 0\n" + "".join(f"[[models]]\n{table}\n" for table in tables))
    with Server("--config", config, env={"SLOTPOOL_CACHE": str(folder / "cache")}) as server:
        yield server


def scores(server, model, **fields):
    return [entry["score"] for entry in server.post("/score", model=model, **fields).ok["data"]]


def test_the_numpy_bert_agrees_with_transformers():
    files = ("config.json", "tokenizer.json", "model.safetensors")
    [folder] = {Path(hf_hub_download(RERANKER, file)).parent for file in files}
    logits = [Bert(folder).logits(SKY["query"], document)[0] for document in SKY["documents"]]
    assert logits == pytest.approx(SKY["logits"], abs=1e-3)


def test_one_query_is_scored_against_each_document(server):
    pairs = {"queries": BERLIN["query"], "documents": BERLIN["documents"]}
    logits = np.array(BERLIN["logits"])
    raw = scores(server, "reranker", **pairs, use_activation=False)
    assert raw == pytest.approx(logits, abs=0.05)
    assert scores(server, "reranker", **pairs) == pytest.approx(1 / (1 + np.exp(-logits)), rel=0.05)


def test_several_queries_are_scored_against_the_documents_in_their_places(server):
    pairs = {
        "text_1": [BERLIN["query"], SKY["query"]],
        "text_2": [BERLIN["documents"][1], SKY["documents"][0]],
    }
    raw = scores(server, "reranker", **pairs, use_activation=False)
    assert raw == pytest.approx([BERLIN["logits"][1], SKY["logits"][0]], abs=0.05)


def test_a_score_has_vllms_shape(server):
    reply = server.post("/v1/score", model="reranker", text_1="a", text_2="b").ok
    assert reply.keys() == {"id", "object", "created", "model", "data", "usage"}
    assert reply["data"] == [{"index": 0, "object": "score", "score": pytest.approx(0.5, abs=0.5)}]
    assert reply["usage"] == {"prompt_tokens": 5, "completion_tokens": 0, "total_tokens": 5}


def test_an_embedding_model_scores_by_cosine(server):
    vectors = np.array([case["embedding"] for case in REFERENCE["embedder"]])
    one = scores(server, "embedder", text_1=TEXTS[0], text_2=TEXTS)
    assert one == pytest.approx(vectors @ vectors[0], abs=0.005)
    each = scores(server, "embedder", text_1=TEXTS[:2], text_2=TEXTS[2:4])
    assert each == pytest.approx((vectors[:2] * vectors[2:4]).sum(1), abs=0.005)


def test_a_classifier_gives_each_labels_probability(server, classifier):
    logits = np.array([Bert(classifier).logits(text) for text in TEXTS])
    assert server.post("/classify", model="classifier", input=TEXTS).ok["data"] == [
        {
            "index": index,
            "label": LABELS[row.argmax()],
            "probs": pytest.approx(softmax(row), abs=0.005),
            "num_classes": 3,
        }
        for index, row in enumerate(logits)
    ]
    raw = server.post("/classify", model="classifier", input=TEXTS[0], use_activation=False).ok
    assert raw["data"][0]["probs"] == pytest.approx(logits[0], abs=0.02)


def test_a_reranker_classifies_with_its_one_label(server):
    [entry] = server.post("/classify", model="reranker", input="a").ok["data"]
    assert (entry["label"], entry["num_classes"]) == ("LABEL_0", 1)
    assert 0 < entry["probs"][0] < 1


def test_a_yes_or_no_reranker_scores_the_probability_of_yes(server):
    [ranked] = server.post("/rerank", model="qwen3", query="a", texts=["b"]).ok
    assert scores(server, "qwen3", text_1="a", text_2="b") == [pytest.approx(ranked["score"])]


def test_an_embedding_models_adapter_is_selected_by_name(server):
    pair = {"text_1": "The river", "text_2": "A stone"}
    assert scores(server, "tuned", **pair) != pytest.approx(scores(server, "tiny", **pair))
    assert server.post("/v1/embeddings", model="tuned", input="a").ok["model"] == "tuned"


@pytest.mark.parametrize(
    ("route", "body", "n_tokens"),
    [
        ("/score", {"model": "reranker", "text_1": "a", "text_2": LONG}, 16),
        ("/score", {"model": "embedder", "text_1": "a", "text_2": LONG}, 3 + 16),
        ("/classify", {"model": "classifier", "input": LONG}, 16),
    ],
)
def test_a_long_input_is_refused_unless_it_may_be_cut(server, route, body, n_tokens):
    assert server.post(route, **body).error()["type"] == "exceed_context_size_error"
    cut = server.post(route, **body, truncate_prompt_tokens=16).ok
    assert cut["usage"]["prompt_tokens"] == n_tokens


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"text_1": ["a", "b"], "text_2": "c"}, "text_1"),
        ({"queries": "a", "documents": []}, "documents"),
        ({"queries": 1, "documents": "b"}, "queries"),
        ({"queries": "a"}, "documents"),
    ],
)
def test_texts_that_make_no_pairs_are_refused(server, body, field):
    assert server.post("/score", model="reranker", **body).error()["param"] == field


@pytest.mark.parametrize(
    ("route", "model", "words"),
    [
        ("/score", "chat", "does not serve scores; choose from reranker, embedder"),
        ("/score", "classifier", "has 3 labels, and a score needs one; use /classify"),
        ("/score", "per-token", "set --pooling"),
        ("/classify", "embedder", "does not serve classification; choose from reranker"),
    ],
)
def test_a_model_without_the_head_says_what_would_work(server, route, model, words):
    reply = server.post(route, model=model, text_1="a", text_2="b", input="a")
    assert words in reply.error(501)["message"]
