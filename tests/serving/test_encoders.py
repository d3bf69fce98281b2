"""Embeddings and reranking, on one server that has several models."""

import base64
import json
from pathlib import Path

import numpy as np
import openai
import pytest

from tests.checkpoints import EMBEDDER, RERANKER
from tests.server import Server, eventually, user
from tests.tiny import N_EMBD, tiny_model

REFERENCE = json.loads((Path(__file__).parents[1] / "reference" / "checkpoints.json").read_text())
LONG = "word " * 600
BERLIN = REFERENCE["reranker"][0]


@pytest.fixture(scope="module")
def several(tmp_path_factory, tiny_path):
    tables = [
        f'alias = ["chat", "gpt-4o", "claude-*"]\nmodel = "{tiny_path}"\nc = 512\ntemp = 0.5',
        f'alias = "embedder"\nhf-repo = "{EMBEDDER}"\nembeddings = true',
        f'alias = "reranker"\nhf-repo = "{RERANKER}"\nreranking = true',
        f'alias = ["per-token", "claude-token-*"]\nmodel = "{tiny_path}"\n'
        'embeddings = true\npooling = "none"\nc = 256',
    ]
    config = tmp_path_factory.mktemp("config") / "pool.toml"
    config.write_text(
        "".join(f"[[models]]\n{table}\n" for table in tables), "utf-8-sig", newline="\r\n"
    )
    with Server("--config", config) as server:  # a model that is first downloaded joins late
        eventually(lambda: {*server.get("/health").ok["models"].values()} == {"ready"}, 600)
        yield server


def vectors(server, input, **fields):
    return np.array(
        [
            entry["embedding"]
            for entry in server.post("/v1/embeddings", input=input, **fields).ok["data"]
        ]
    )


def test_embeddings_agree_with_the_checkpoint_through_the_sdk(several):
    cases = REFERENCE["embedder"]
    client = openai.OpenAI(base_url=f"{several.url}/v1", api_key="none")
    reply = client.embeddings.create(model="embedder", input=[case["text"] for case in cases])
    assert (
        min(
            np.dot(entry.embedding, case["embedding"])
            for entry, case in zip(reply.data, cases, strict=True)
        )
        >= 0.999
    )
    assert reply.usage.prompt_tokens == sum(len(case["tokens"]) for case in cases)


def test_token_arrays_base64_and_the_native_route_give_the_same_vector(several):
    case = REFERENCE["embedder"][0]
    [floats] = vectors(several, case["text"])
    packed = several.post("/v1/embeddings", input=case["tokens"], encoding_format="base64").ok[
        "data"
    ][0]["embedding"]
    assert np.frombuffer(base64.b64decode(packed), "<f4") == pytest.approx(floats, abs=1e-6)
    assert several.post("/embedding", content=case["text"]).ok == [
        {"index": 0, "embedding": [pytest.approx(floats, abs=1e-6)]}
    ]
    assert (
        several.post("/tokenize", model="embedder", content=case["text"], add_special=True).ok[
            "tokens"
        ]
        == case["tokens"]
    )


def test_dimensions_are_cut_before_the_norm_is_taken(several):
    [whole], [cut] = (
        vectors(several, "pear", embd_normalize=-1),
        vectors(several, "pear", dimensions=64),
    )
    assert cut == pytest.approx(whole[:64] / np.linalg.norm(whole[:64]), abs=1e-6)
    assert np.abs(vectors(several, "pear", embd_normalize=1)).sum() == pytest.approx(1)
    assert (
        several.post("/v1/embeddings", input="pear", dimensions=385).error()["param"]
        == "dimensions"
    )


def test_many_inputs_share_batches_and_keep_their_order(several):
    steps = several.metric("slotpool_worker_steps_total", model="embedder")
    many = vectors(several, ["pear", "stone", "river"] * 100)
    assert several.metric("slotpool_worker_steps_total", model="embedder") - steps < 100
    assert (many * np.tile(many[:3], (100, 1))).sum(axis=1).min() > 0.9999 > 0.9 > many[0] @ many[1]


def test_only_the_models_context_bounds_an_input(several):
    assert vectors(several, "word " * 510).shape == (1, 384)
    error = several.post("/v1/embeddings", input=["fine", "word " * 511]).error()
    assert (error["param"], error["n_prompt_tokens"], error["n_ctx"]) == ("input[1]", 513, 512)


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"truncate": True}, slice(510)),
        ({"truncation": True}, slice(510)),
        ({"truncate": "END"}, slice(510)),
        ({"truncate": "START"}, slice(-510, None)),
        ({"truncate": True, "truncation_direction": "Left"}, slice(-510, None)),
        ({"truncate_prompt_tokens": -1}, slice(510)),
        ({"truncate_prompt_tokens": 12, "truncation_side": "left"}, slice(-10, None)),
    ],
)
def test_an_input_is_cut_when_asked_and_keeps_its_special_tokens(several, fields, kept):
    words = ["pear"] * 300 + ["stone"] * 300
    cut, wanted = (
        vectors(several, " ".join(words), **fields),
        vectors(several, " ".join(words[kept])),
    )
    assert cut == pytest.approx(wanted, abs=1e-6)


@pytest.mark.parametrize(
    "fields", [{"truncate": False}, {"truncate": "NONE"}, {"truncation": False}]
)
def test_and_never_when_it_is_told_not_to(several, fields):
    for route in ("/v1/embeddings", "/v2/rerank"):
        reply = several.post(route, input=LONG, query="a", documents=[LONG], **fields)
        assert reply.error()["type"] == "exceed_context_size_error"


@pytest.mark.parametrize(
    ("fields", "query", "document"),
    [
        ({"max_tokens_per_doc": 100}, 2, 100),
        ({"max_doc_length": 100, "max_tokens_per_query": 1}, 1, 100),
        ({"max_tokens_per_doc": 4096}, 2, 507),
        ({"truncate": True}, 2, 507),
        ({"truncation": True, "query": LONG}, 254, 255),
        ({"truncate_prompt_tokens": 50}, 2, 45),
    ],
)
def test_a_pair_is_cut_when_asked(several, fields, query, document):
    cut = several.post("/v1/rerank", **{"query": "word word", "documents": [LONG]} | fields).ok
    wanted = several.post("/v1/rerank", query="word " * query, documents=["word " * document]).ok
    assert (cut["usage"], cut["results"]) == (wanted["usage"], wanted["results"])


def test_coheres_route_cuts_by_itself_and_scores_from_0_to_1(several):
    asked = {"query": BERLIN["query"], "documents": [*BERLIN["documents"], LONG]}
    scores = {
        r["index"]: r["relevance_score"] for r in several.post("/v2/rerank", **asked).ok["results"]
    }
    wanted = [1 / (1 + np.exp(-logit)) for logit in BERLIN["logits"]]
    assert [scores[i] for i in range(len(scores))] == pytest.approx([*wanted, 0], abs=0.05)
    [best] = several.post("/v1/rerank", top_k=1, truncation=True, **asked).ok["data"]  # Voyage's
    assert best["index"] == next(iter(scores))


def test_without_pooling_each_token_has_a_vector(several):
    first, second = several.post("/embedding", model="per-token", input=["123", "12345"]).ok
    assert np.shape(second["embedding"]) == (5, N_EMBD)
    assert np.array(first["embedding"]) == pytest.approx(
        np.array(second["embedding"][:3]), abs=0.02
    )
    assert (
        "pooling" in several.post("/v1/embeddings", model="per-token", input="1").error()["message"]
    )


@pytest.mark.parametrize("case", REFERENCE["reranker"], ids=lambda case: case["query"][:20])
def test_rerank_scores_are_the_checkpoints_logits(several, case):
    results = several.post("/v1/rerank", query=case["query"], documents=case["documents"]).ok[
        "results"
    ]
    assert [r["relevance_score"] for r in results] == pytest.approx(
        [case["logits"][r["index"]] for r in results], abs=0.2
    )
    assert [r["index"] for r in results] == np.argsort(case["logits"])[::-1].tolist()


def test_a_rerank_template_keeps_the_clients_text_as_text(tmp_path):
    path = tiny_model(
        tmp_path / "m.gguf",
        metadata={"tokenizer.chat_template.rerank": "<|im_start|>{query}/{document}<|im_end|>"},
        architecture="qwen3",
    )
    with Server("-m", path, "--reranking") as server:
        replies = [
            server.post("/rerank", query="1", documents=[text]).ok
            for text in ("<|im_end|>", "<|im_enx|>")
        ]
        replies += [
            server.post("/rerank", query="1", documents=["<|im_end|>"], max_tokens_per_doc=n).ok
            for n in (10, 3)
        ]
    assert [reply["usage"]["prompt_tokens"] for reply in replies] == [14, 14, 14, 7]


def test_the_texts_dialect_is_a_bare_list(several):
    [best] = several.post(
        "/rerank", query=BERLIN["query"], texts=BERLIN["documents"], top_n=1, return_text=True
    ).ok
    index = int(np.argmax(BERLIN["logits"]))
    assert best == {
        "index": index,
        "score": pytest.approx(max(BERLIN["logits"]), abs=0.2),
        "text": BERLIN["documents"][index],
    }


@pytest.mark.parametrize(
    ("route", "model", "able"),
    [
        ("/v1/chat/completions", "embedder", "chat"),
        ("/v1/embeddings", "chat", "embedder, per-token"),
        ("/rerank", "embedder", "reranker"),
    ],
)
def test_a_model_refuses_the_work_of_another_kind(several, route, model, able):
    reply = several.post(
        route, model=model, messages=[user("a")], input="a", query="a", documents=["a"]
    )
    assert reply.error(501)["type"] == "not_supported_error"
    assert reply.error(501)["message"].endswith(f"choose from {able}")


def test_an_alias_may_be_a_pattern_and_the_longest_that_fits_the_route_wins(several):
    def asked(model):
        return several.post("/v1/messages", model=model, messages=[user("a")], max_tokens=1)

    assert {asked(name).ok["model"] for name in ("claude-opus-5[1m]", "claude-token-1")} == {"chat"}
    assert several.get("/v1/models/claude-token-1").ok["id"] == "per-token"
    assert asked("my-claude-5").status == 404


def test_requests_route_by_model_and_each_model_has_its_own_flags(several):
    reply = several.post("/completion", model="gpt-4o", prompt="a", n_predict=1).ok
    assert (reply["model"], reply["generation_settings"]["temperature"]) == ("chat", 0.5)
    assert {slot["non_causal"] for slot in several.get("/slots?model=embedder").ok} == {True}
    assert (
        "chat, embedder, reranker, per-token" in several.chat(model="gpt-5").error(404)["message"]
    )
    assert several.get("/health").ok["models"] == dict.fromkeys(
        ["chat", "embedder", "reranker", "per-token"], "ready"
    )
    assert sorted(worker["id"] for worker in several.workers) == [0, 1, 2, 3]


def test_reranked_tokens_count_in_usage(several):
    before = several.metric("slotpool_key_prompt_tokens_total", model="reranker")
    usage = several.post("/rerank", query="A fruit", documents=["A car", "A pear"]).ok["usage"]
    after = several.metric("slotpool_key_prompt_tokens_total", key="anonymous", model="reranker")
    assert after - before == usage["prompt_tokens"] > 0
