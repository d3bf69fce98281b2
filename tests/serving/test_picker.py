"""llm-d's endpoint picker, which has no key, on a server with keys and two models."""

import signal
from contextlib import ExitStack, closing

import pytest

from tests import picker
from tests.server import Server, eventually
from tests.tiny import tiny_lora

CONFIG = """
{option}
keys = [
    {{ name = "root", key = "root-key", admin = true }},
    {{ name = "narrow", key = "narrow-key", models = ["idle"] }},
]
parallel = 2
ctx-size = 65536
[[models]]
alias = "idle"
model = "{model}"
[[models]]
alias = "swamped"
model = "{model}"
lora-modules = ["sql=sql.gguf", "law=law.gguf"]
"""


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("picker")
    tiny_lora(folder / "sql.gguf", seed=1)
    tiny_lora(folder / "law.gguf", seed=2)
    return folder / "config.toml"


@pytest.fixture(scope="module")
def server(tiny_path, config):
    """Its second model runs two requests for `sql`, and has five for `law` in its queue."""
    config.write_text(CONFIG.format(option="public-load = true", model=tiny_path))
    with Server("--config", config, headers={"x-api-key": "root-key"}) as server, ExitStack() as up:
        endless = {"prompt": "Go", "n_predict": -1, "ignore_eos": True, "stream": True}
        for _ in range(2):
            next(up.enter_context(closing(server.open("/completion", model="sql", **endless))))
        for _ in range(5):
            up.enter_context(closing(server.open("/completion", model="law", **endless)))
        eventually(lambda: server.metric("slotpool_queue_depth") == 5)
        yield server


@pytest.fixture
def reload_with(server, config, tiny_path):
    def reload_with(option):
        before = server.get("/status").ok["reload"]
        config.write_text(CONFIG.format(option=option, model=tiny_path))
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: server.get("/status").ok["reload"] != before)

    yield reload_with
    reload_with("public-load = true")


def test_the_picker_sees_the_swamped_model_and_no_name(server):
    eventually(lambda: picker.scrape(server).cache_tokens)
    load = picker.scrape(server)
    assert (load.waiting, load.running) == (5, 2)
    assert 0 < load.kv_usage < 1
    body = server.send("GET", "/metrics/load", headers={}).raw.decode()
    assert [name for name in ("idle", "swamped", "sql", "law", "root") if name in body] == []
    assert len(body) < 1000
    assert server.send("GET", "/metrics", headers={}).status == 401


def test_the_picker_sees_the_adapters_once_they_are_public(server, reload_with):
    reload_with("public-adapters = true")
    load = picker.scrape(server)
    assert (load.waiting, load.running_adapters, load.waiting_adapters) == (5, {"sql"}, {"law"})


def test_by_default_it_takes_a_key_which_sees_only_its_own_models(server, reload_with):
    reload_with("")
    refusal = server.send("GET", "/metrics/load", headers=picker.HEADERS).error(401)
    assert "--public-load" in refusal["message"]
    whole = picker.parse(server.get("/metrics/load").raw)
    assert (whole.waiting, whole.running_adapters) == (5, {"sql"})
    for path in "/metrics/load", "/metrics":
        body = server.send("GET", path, headers={"x-api-key": "narrow-key"}).raw
        assert picker.parse(body).waiting == 0
        assert b"sql" not in body


def test_the_full_metrics_keep_one_series_for_each_model(server):
    waiting = server.samples("vllm:num_requests_waiting")
    assert {each.labels["model_name"]: each.value for each in waiting} == {"idle": 0, "swamped": 5}
    assert len(server.samples("vllm:cache_config_info")) == 2
    (adapters,) = server.samples("vllm:lora_requests_info")
    assert adapters.labels["running_lora_adapters"] == "sql"
