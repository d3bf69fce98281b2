"""Presets, scrapes and bodies as operators and their clients really send them."""

import gzip
import json
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from anthropic.types import ModelInfo
from backports import zstd
from prometheus_client.parser import text_string_to_metric_families

from gateway.http import limits
from gateway.http.keys import make_key
from tests.server import Server, user
from tests.tiny import tiny_lora, tiny_model

RULES = "You help with code. Keep files tidy and tests green. " * 6
ENCODERS = {
    "gzip": gzip.compress,
    "zstd": zstd.compress,
    "deflate": partial(zlib.compress, wbits=-15),  # with no header, as some clients send it
}


@pytest.fixture(scope="module")
def router(tiny_path, tmp_path_factory):
    folder = tmp_path_factory.mktemp("presets")
    (folder / "models.ini").write_text(
        f"[warm]\nmodel = {tiny_path}\nc = 512\ntemp = 1.5\n"
        f"[cool]\nmodel = {tiny_path}\nc = 512\ntemp = 0.5\nchat-template = llama3\n"
        f"[other]\nmodel = {tiny_model(folder / 'other.gguf', n_ctx_train=4096)}\n"
        "c = 2048\nnp = 2\n"
    )
    flags = "--models-preset", folder / "models.ini", "--body-memory", 1
    with Server(*flags, env={"LLAMA_CACHE": str(folder)}) as server:
        yield server


def test_an_unloaded_model_tells_its_context_and_is_right(router):
    entry = router.get("/v1/models/other").ok
    assert entry["status"]["value"] == "unloaded"
    told = {entry["meta"]["n_ctx"], entry["context_length"], entry["max_input_tokens"]}
    assert told == {router.get("/props?model=other").ok["default_generation_settings"]["n_ctx"]}


def test_presets_that_differ_in_sampling_and_template_share_a_load(router):
    def used(name):
        settings = router.complete(model=name, temperature=None).ok["generation_settings"]
        prompt = router.post("/apply-template", model=name, messages=[user("Hi")]).ok["prompt"]
        return settings["temperature"], prompt[:9]

    assert [used("warm"), used("cool")] == [(1.5, "<|im_star"), (0.5, "<|start_h")]
    assert router.chat(model="cool").ok["model"] == "cool"
    assert len([worker for worker in router.workers if worker["model"] != "other"]) == 1


def test_a_key_does_not_see_the_model_whose_load_it_shares(tiny_path, tmp_path):
    models = "".join(
        f'[[models]]\nmodel = "{tiny_path}"\nalias = "{name}"\nctx-size = 256\ntemp = {temp}\n'
        for name, temp in (("hidden", 1.5), ("shown", 0.5))
    )
    key, table = make_key("ann")
    (tmp_path / "c.toml").write_text(f'models-max = 1\n{models}{table}\nmodels = ["shown"]\n')
    with Server("--config", tmp_path / "c.toml", headers={"X-Api-Key": key}) as server:
        assert server.complete(model="shown").ok
        assert "loaded hidden" in server.log
        assert [worker["model"] for worker in server.workers] == ["shown"]
        assert b"hidden" not in server.get("/metrics").raw


def test_the_scrapes_of_each_model_add_up_to_the_whole(router):
    def generated(query):
        families = text_string_to_metric_families(router.get(f"/metrics{query}").raw.decode())
        samples = [sample for family in families for sample in family.samples]
        models = {sample.labels["model"] for sample in samples if "model" in sample.labels}
        return sum(s.value for s in samples if s.name == "llamacpp:tokens_predicted_total"), models

    names = "warm", "cool", "other"
    for name in names:
        router.complete(model=name, ignore_eos=True).ok
    each = [generated(f"?model={name}") for name in names]
    assert sum(n for n, _ in each) == generated("")[0] >= 48
    assert [models for _, models in each] == [{name} for name in names]


def test_anthropics_sdk_finds_its_fields_in_the_list_of_models(router):
    page = router.get("/v1/models").ok
    models = [ModelInfo.model_validate(entry) for entry in page["data"]]
    assert [model.display_name for model in models] == ["warm", "cool", "other"]
    assert (page["has_more"], page["first_id"], page["last_id"]) == (False, "warm", "other")


def test_large_bodies_beyond_the_budget_take_turns(router):
    def send(_):
        return router.post("/tokenize", model="other", content="a", unknown="x" * 2**22).ok

    with ThreadPoolExecutor(6) as clients:
        assert list(clients.map(send, range(6))) == [{"tokens": [97]}] * 6


def test_a_small_compressed_body_keeps_no_memory_while_its_reply_runs(tiny_path):
    def begin(path, **fields):
        body = gzip.compress(json.dumps(fields).encode())
        return server.begin("POST", path, body, {"Content-Encoding": "gzip"})

    with Server("-m", tiny_path, "-c", 65536, "--body-memory", 1, "--queue-timeout", 5) as server:
        next(stream := begin("/completion", prompt="Go", ignore_eos=True, stream=True))
        assert begin("/tokenize", content="a").reply().ok == {"tokens": [97]}
        stream.close()


def test_scales_outlast_an_edit_that_parts_two_presets(tiny_path, tmp_path):
    lora = tiny_lora(tmp_path / "lora.gguf", seed=1)
    text = f"[*]\nlora = {lora}\nc = 256\n[b]\nmodel = {tiny_path}\n[a]\nmodel = {tiny_path}\n"
    (presets := tmp_path / "models.ini").write_text(text)
    with Server("--models-preset", presets, env={"LLAMA_CACHE": str(tmp_path)}) as server:
        server.send("POST", "/lora-adapters?model=a", '[{"id": 0, "scale": 0.25}]').ok
        presets.write_text(text.replace("[b]\n", "[b]\nub = 64\n"))
        server.get("/models?reload=1").ok
        assert server.get("/lora-adapters?model=a").ok[0]["scale"] == 0.25


def test_a_billing_line_reaches_the_prompt_in_no_dialect(tiny):
    def counts(system):
        chat = [{"role": "system", "content": system}, user("Hi")]
        replies = [
            tiny.post("/v1/messages/count_tokens", system=system, messages=[user("Hi")]),
            tiny.post("/v1/chat/completions/input_tokens", messages=chat),
            tiny.post("/v1/responses/input_tokens", instructions=system, input="Hi"),
            tiny.post("/v1/responses/input_tokens", input=chat),
        ]
        return [reply.ok["input_tokens"] for reply in replies]

    assert counts(f"x-anthropic-billing-header: cc_version=2; cch=1a2b;\n{RULES}") == counts(RULES)


@pytest.mark.parametrize("encoding", ENCODERS)
def test_a_compressed_body_is_read_within_the_limit(tiny, encoding):
    def send(data):
        return tiny.send("POST", "/tokenize", data, {"Content-Encoding": encoding})

    def body(n):
        return ENCODERS[encoding](json.dumps({"content": "a", "unknown": "x" * n}).encode())

    assert send(body(2**20)).ok == {"tokens": [97]}
    assert "limit of 64 MiB" in send(body(limits.BODY_BYTES)).error(413)["message"]
    assert "Content-Encoding" in send(b"\xff is not compressed").error()["message"]


def test_errors_of_responses_have_openais_codes(router):
    def code(status, **fields):
        return router.post("/v1/responses", **fields).error(status)["code"]

    assert code(404, model="absent", input="Hi") == "model_not_found"
    assert code(400, model="warm", input="x" * 600) == "context_length_exceeded"
    assert code(400, model="warm", input=1) is None
    assert router.chat(model="absent").error(404)["code"] == 404


def test_anthropics_errors_carry_the_requests_id(tiny):
    reply = tiny.post("/v1/messages", messages=1)
    ids = reply.headers["Request-Id"], reply.headers["X-Request-Id"]
    assert ids == (json.loads(reply.raw)["request_id"],) * 2
