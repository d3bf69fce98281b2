"""The real model, on two workers."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
import pytest

from tests.server import literal, user

REFERENCE = json.loads((Path(__file__).parents[1] / "reference" / "checkpoints.json").read_text())


def test_the_sdk_streams_a_chat_that_equals_the_unstreamed_one(smol):
    client = openai.OpenAI(base_url=f"{smol.url}/v1", api_key="none")
    request = {
        "model": "anything",
        "messages": [user("What is the capital of France?")],
        "temperature": 0,
        "extra_body": {"cache_prompt": False},
    }
    chunks = list(client.chat.completions.create(stream=True, **request))
    whole = client.chat.completions.create(**request)
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        == whole.choices[0].message.content
    )
    assert "Paris" in whole.choices[0].message.content
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == (
        "assistant",
        "stop",
    )
    assert {whole.model, *(chunk.model for chunk in chunks)} == {"smol"}


def test_completions_stream_the_text_that_they_return_whole(smol):
    request = {"prompt": "The river", "max_tokens": 12, "seed": 3, "cache_prompt": False}
    whole = smol.post("/completion", **request).ok["content"]
    assert (
        "".join(e["content"] for e in smol.post("/completion", stream=True, **request).events)
        == whole
    )
    assert smol.post("/v1/completions", **request).ok["choices"][0]["text"] == whole
    assert (
        "".join(
            e["choices"][0]["text"]
            for e in smol.post("/v1/completions", stream=True, **request).events
        )
        == whole
    )


def test_both_workers_serve_and_no_request_gets_the_tokens_of_another(smol):
    def streamed(n):
        return smol.complete(
            f"{n}:", grammar=literal(f"reply {n} of {n * 1111}"), n_predict=40, stream=True
        ).events

    before = smol.metric("llamacpp:tokens_predicted_total")
    with ThreadPoolExecutor(10) as clients:
        replies = list(clients.map(streamed, range(10)))
    assert ["".join(e["content"] for e in events) for events in replies] == [
        f"reply {n} of {n * 1111}" for n in range(10)
    ]
    workers = {slot["id"]: slot["worker"] for slot in smol.get("/slots").ok}
    assert {workers[events[-1]["id_slot"]] for events in replies} == {0, 1}
    received = sum(len(event["tokens"]) for events in replies for event in events)
    assert smol.metric("llamacpp:tokens_predicted_total") == before + received
    assert smol.metric("slotpool_slot_generated_tokens_total", model="smol") == before + received


def test_props_slots_and_models_report_real_values(smol):
    props, slots = smol.get("/props").ok, smol.get("/slots").ok
    assert (props["total_slots"], props["default_generation_settings"]["n_ctx"]) == (4, 1024)
    assert Path(props["model_path"]).read_bytes()[:4] == b"GGUF"
    assert "<|im_start|>" in props["chat_template"]
    assert [(s["id"], s["worker"], s["n_ctx"]) for s in slots] == [
        (0, 0, 1024),
        (1, 0, 1024),
        (2, 1, 1024),
        (3, 1, 1024),
    ]
    assert props["default_generation_settings"].keys() == slots[0].keys()
    [model] = smol.get("/v1/models").ok["data"]
    assert (model["id"], model["meta"]["n_ctx_train"], model["max_model_len"]) == (
        "smol",
        8192,
        1024,
    )
    labels = [sample.labels for sample in smol.samples("slotpool_slot_generated_tokens_total")]
    assert labels == [
        {"model": "smol", "worker": str(s["worker"]), "slot": str(s["id"])} for s in slots
    ]


def test_only_the_workers_and_the_tokenizer_load_the_native_library(smol):
    def is_native(pid):
        return any("libllama" in region.path for region in psutil.Process(pid).memory_maps())

    workers = smol.workers
    assert [w.keys() for w in workers] == [
        {"id", "pid", "host", "device", "model", "state", "restarts", "last_error", "last_error_at"}
    ] * 2
    assert len(smol.children) == 3
    assert {worker["pid"] for worker in workers} < set(smol.children)
    assert all(map(is_native, smol.children))
    assert not is_native(smol.process.pid)


def test_cpu_workers_run_on_disjoint_cores(smol):
    if (
        psutil.cpu_count(logical=False) < 2
        or len(psutil.Process().cpu_affinity()) < 2
        or smol.workers[0]["device"] != "CPU"
    ):
        pytest.skip("needs two cores and no GPU")
    first, second = (set(psutil.Process(worker["pid"]).cpu_affinity()) for worker in smol.workers)
    assert first.isdisjoint(second)


@pytest.mark.parametrize("case", REFERENCE["chat"], ids=lambda case: case["prompt"][:20])
def test_the_converted_model_agrees_with_its_checkpoint(smol, case):
    assert smol.post("/tokenize", content=case["prompt"]).ok["tokens"] == case["tokens"]
    assert smol.post("/detokenize", tokens=case["tokens"]).ok["content"] == case["prompt"]
    [scored] = smol.complete(case["prompt"], n_predict=1, n_probs=50, cache_prompt=False).ok[
        "completion_probabilities"
    ]
    odds = {entry["id"]: math.exp(entry["logprob"]) for entry in scored["top_logprobs"]}
    assert [odds[id] for id in case["top_ids"]] == pytest.approx(case["top_probs"], abs=0.08)
