"""LoRA adapters that a request selects by name, through real servers."""

import copy
import signal

import pytest

from tests.dying.hosts import gateway, host, make_keys, new_door
from tests.server import EXACT, Server, eventually, user
from tests.tiny import tiny_lora

PROMPT = "The river runs to the sea, and the rain runs to the river."
KEYS = """
keys = [
    { name = "root", key = "root-key", admin = true },
    { name = "plain", key = "plain-key", models = ["base"] },
    { name = "analyst", key = "analyst-key", models = ["sql"] },
]
"""


def with_key(server, name):
    client = copy.copy(server)
    client.headers = {"Authorization": f"Bearer {name}-key"}
    return client


def answer(server, model, **fields):
    fields |= {"ignore_eos": True, "return_tokens": True}
    return server.complete(PROMPT, model=model, **fields).ok["tokens"]


def listed(server):
    return {entry["id"]: entry for entry in server.get("/v1/models").ok["data"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    tiny_lora(folder / "sql.gguf", seed=1)
    tiny_lora(folder / "law.gguf", seed=2)
    (folder / "keys.toml").write_text(KEYS)
    return folder


@pytest.fixture(scope="module")
def server(tiny_path, folder):
    """Its adapter 0 has no name and is off. It is the same file as `sql`, to compare with."""
    flags = ["-m", tiny_path, "-a", "base", "-c", 512, *EXACT, "--config", "keys.toml"]
    flags += ["--lora", "sql.gguf", "--lora-init-without-apply"]
    flags += ["--lora-modules", "sql=sql.gguf", "law=law.gguf"]
    with Server(*flags, cwd=folder, headers={"Authorization": "Bearer root-key"}) as server:
        yield server


def test_a_name_runs_its_adapter_and_the_base_runs_none(server):
    base, sql, law = (tuple(answer(server, name)) for name in ("base", "sql", "law"))
    assert len({base, sql, law}) == 3
    assert tuple(answer(server, "base", lora=[{"id": 0, "scale": 1}])) == sql
    assert len(server.workers) == 1


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/completion", {"prompt": "Go", "n_predict": 1}),
        ("/infill", {"input_prefix": "a", "input_suffix": "b", "n_predict": 1}),
        ("/v1/completions", {"prompt": "Go", "max_tokens": 1}),
        ("/v1/chat/completions", {"messages": [user("Go")], "max_tokens": 1}),
        ("/v1/messages", {"messages": [user("Go")], "max_tokens": 1}),
        ("/v1/responses", {"input": "Go", "max_output_tokens": 16}),
    ],
)
def test_each_dialect_runs_the_adapter_and_answers_with_its_name(server, route, body):
    assert server.post(route, model="law", id_slot=0, **body).ok["model"] == "law"
    last = max(server.get("/slots").ok, key=lambda slot: slot["id_task"])
    assert [entry["scale"] for entry in last["params"]["lora"]] == [0, 0, 1]
    assert server.post(route, model="lwa", **body).error(404)["message"].endswith("base, sql, law")


def test_adapters_share_no_cached_prompt(server):
    def n_cached(model):
        return server.complete(PROMPT, model=model, cache_salt="new").ok["timings"]["cache_n"]

    assert [n_cached(name) for name in ("base", "sql", "law")] == [0, 0, 0]
    assert n_cached("sql") > 0


def test_the_models_list_names_each_adapters_parent_and_file(server):
    lineage = [(name, entry["parent"], entry["root"]) for name, entry in listed(server).items()]
    assert lineage == [
        ("base", None, "base"),
        ("sql", "base", "sql.gguf"),
        ("law", "base", "law.gguf"),
    ]
    assert server.get("/v1/models/sql").ok["max_model_len"] == 512


def test_a_key_cannot_reach_or_see_an_adapter_that_is_not_on_its_list(server):
    plain = with_key(server, "plain")
    assert plain.complete(model="law").status == 403
    assert plain.complete(lora=[{"id": 2, "scale": 1}]).error()["param"] == "lora"
    for path in ("/v1/models", "/lora-adapters", "/metrics"):
        reply = plain.get(path)
        assert reply.status == 200
        assert b'"law' not in reply.raw


def test_usage_and_requests_are_counted_under_the_adapters_name(server):
    analyst = with_key(server, "analyst")
    assert answer(analyst, "", lora=[]) == answer(server, "sql")
    rows = analyst.get("/usage").ok["data"]
    assert [(row["model"], row["generated_tokens"]) for row in rows] == [("sql", 16)]
    assert server.metric("slotpool_requests_total", model="sql") >= 2


def test_default_scales_leave_named_adapters_alone(server):
    def post(scales, query=""):
        return server.send("POST", f"/lora-adapters{query}", scales)

    assert post('[{"id": 1, "scale": 1}]').error()["param"] == "lora"
    assert post("[]", "?model=sql").error()["param"] == "model"
    assert post("[]").ok == {"success": True}
    entries = server.get("/lora-adapters?model=sql").ok
    assert [(e.get("name"), e["scale"]) for e in entries] == [(None, 0), ("sql", 1), ("law", 0)]


def test_a_router_loads_the_base_for_an_adapter_and_follows_an_edit(server, tiny_path, folder):
    def write(modules):
        preset.write_text(f"[base]\nmodel = {tiny_path}\nlora-modules = {modules}\n")

    preset = folder / "models.ini"
    write("sql=sql.gguf")
    with Server("--models-preset", preset, "-c", 512, *EXACT, cwd=folder) as router:
        assert listed(router)["sql"]["status"] == {"value": "unloaded"}
        assert answer(router, "sql") == answer(server, "sql")
        assert listed(router)["base"]["status"] == {"value": "loaded"}
        write("law=law.gguf")
        router.process.send_signal(signal.SIGHUP)
        eventually(lambda: router.complete(model="law").status == 200)
        assert answer(router, "law") == answer(server, "law")
        assert router.complete(model="sql").status == 404


def test_another_host_brings_its_adapters_names(server, tiny_path, folder, tmp_path):
    keys, door = make_keys(tmp_path / "keys"), new_door()
    flags = ["-m", tiny_path, *EXACT, "--lora-modules", f"law={folder}/law.gguf"]
    with host(door, keys, keys, *flags), gateway(keys, door) as remote:
        assert answer(remote, "law") == answer(server, "law")
        assert answer(remote, "tiny.gguf") == answer(server, "base")
        assert remote.get("/health?model=law").status == 200


def test_a_peft_folder_is_refused_with_the_way_to_convert_it(tiny_path, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with Server("-m", tiny_path, "--lora-modules", f"sql={tmp_path}", wait=False) as refused:
        assert refused.wait() == 1
        assert f"convert_lora_to_gguf.py {tmp_path}" in refused.log.splitlines()[-1]
