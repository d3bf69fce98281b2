"""Models on demand, through the real processes."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import pytest

from tests.dying.faults import FaultyServer, assert_whole
from tests.dying.test_reload import reload
from tests.projectors import MARKERS, image_part, picture, seeing_model
from tests.server import Server, eventually, user
from tests.tiny import tiny_model
from tests.worker.models.standin import Hub

ADMIN = {"Authorization": "Bearer boss"}


def entries(server, query=""):
    return {entry["id"]: entry for entry in server.get(f"/models{query}").ok["data"]}


def status(server, name):
    return entries(server)[name]["status"]["value"]


def wait_for(server, name, wanted):
    eventually(lambda: status(server, name) == wanted)


def pids(server):
    return {worker["model"]: worker["pid"] for worker in server.workers}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("router")
    for folder in ("models/b", "cache", "hub/me/tiny"):
        (home / folder).mkdir(parents=True)
    whole = tiny_model(home / "models/a.gguf", n_ctx_train=1024).read_bytes()
    seeing_model(home / "models/b", "hybrid m-rope", seed=1, only="trunk")
    tiny_model(
        home / "models/b/mtp-b.gguf", seed=1, architecture="qwen35", markers=MARKERS, only="head"
    )
    tiny_model(home / "hub/me/tiny/tiny-Q8_0.gguf", seed=2)
    (home / "models/half.gguf").write_bytes(whole[:-5000])
    (home / "presets.ini").write_text("[a]\nalias = first\n")
    return home


@pytest.fixture(scope="module")
def router(home):
    """With room for one model, which gives way after a second."""
    flags = ["--models-dir", home / "models", "--models-preset", home / "presets.ini"]
    flags += ["--models-max", 1, "--models-wait", 1, "--admin-key", "boss"]
    flags += ["--sse-ping-interval", 0.1, "--worker-timeout", 600]
    with Hub(home / "hub") as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        env = {"LLAMA_CACHE": str(home / "cache"), "MODEL_ENDPOINT": hub.url}
        with FaultyServer(*flags, env=env, headers=ADMIN) as server:
            yield server
        hub.shutdown()


def test_listing_metrics_and_health_load_nothing(router):
    assert router.get("/props").ok["role"] == "router"
    for path in ("/health", "/health?model=a", "/metrics?model=a", "/v1/models/a", "/workers"):
        assert router.get(path).status == 200
    listed = entries(router)
    assert {name: entry["source"] for name, entry in listed.items()} == {
        "a": "preset",
        "b": "models_dir",
        "half": "models_dir",
    }
    assert {entry["status"]["value"] for entry in listed.values()} == {"unloaded"}
    assert router.workers == []


def test_no_model_answers_for_another_name_or_for_none(router):
    assert "choose from a, b, half" in router.complete(model="c").error(404)["message"]
    assert "model name is missing" in router.complete().error(400)["message"]
    refused = router.post("/completion?autoload=0", model="b", prompt="x")
    assert refused.error(400)["message"] == "model is not loaded"


def test_a_conversation_is_warm_when_its_model_returns(router):
    prompt = [40 + n % 50 for n in range(600)]
    first = router.complete(prompt, model="first").ok
    other = router.complete(prompt, model="b").ok
    assert (status(router, "a"), status(router, "b")) == ("unloaded", "loaded")
    assert (other["timings"]["cache_n"], list(pids(router))) == (0, ["b"])
    again = router.complete(prompt, model="a").ok
    assert (again["timings"]["cache_n"] >= 512, again["content"]) == (True, first["content"])
    assert router.get("/props?model=b").ok["model_alias"] == "b"
    assert list(pids(router)) == ["a"]


def test_a_subfolders_projector_and_draft_head_work_at_each_load_and_nothing_leaks(router):
    def open_files():
        links = Path(f"/proc/{router.process.pid}/fd").iterdir()
        return sorted(path for path in map(os.path.realpath, links) if path.endswith(".gguf"))

    def round_trip():
        router.complete(model="a")
        replies = [router.chat([image_part(picture(n))], model="b").ok for n in (1, 2)]
        return [reply["choices"][0]["message"]["content"] for reply in replies]

    first, n_loads = round_trip(), router.metric("slotpool_model_loads_total", model="b")
    files = open_files()
    assert round_trip() == first != first[::-1]
    assert "mtp-b.gguf" in Path(f"/proc/{pids(router)['b']}/maps").read_text()
    assert "drafts nothing" not in router.log
    assert router.metric("slotpool_model_loads_total", model="b") == n_loads + 1
    assert open_files() == files
    eventually(lambda: len(router.children) == 4)  # a worker, a tokenizer, and a spare for each


def test_a_stream_is_paused_for_a_request_that_has_waited_and_then_ends_whole(router):
    with ThreadPoolExecutor() as clients:
        with router.fault("hold-at", 12):  # a slow load lengthens its turn, up to a minute
            first, rest = router.begun(model="a")
            body = {"model": "b", "messages": [user("Go")], "max_tokens": 2, "stream": True}
            waiting = clients.submit(router.post, "/v1/messages", **body)
            eventually(lambda: any(worker["state"] == "draining" for worker in router.workers))
        reply = waiting.result()
        assert_whole(first, rest)
    assert reply.raw.startswith(b": keep-alive\n\n")
    assert [reply.events[n]["type"] for n in (0, -1)] == ["message_start", "message_stop"]
    assert router.metric("slotpool_pauses_total", model="a") == 1
    assert router.metric("slotpool_failovers_total", model="a") == 0


def test_an_error_after_keep_alives_is_an_event(router):
    with router.fault("seconds-a-token", 0.2):
        _, busy = router.begun(model="a")
        reply = router.complete([40] * 5000, model="b", stream=True)
        busy.close()
    assert "exceeds the available context" in reply.events[-1]["error"]["message"]


def test_a_half_copied_model_fails_alone_and_is_tried_again(router, home):
    cause = eventually(lambda: entries(router)["half"]["status"].get("error"))
    assert "half.gguf" in cause
    assert cause in router.complete(model="half").error(500)["message"]
    assert (router.get("/health").status, router.get("/health?model=half").status) == (200, 503)
    (home / "models/half.gguf").write_bytes((home / "models/a.gguf").read_bytes())
    eventually(lambda: "failed" not in entries(router)["half"]["status"])


def test_orders_need_the_admin_key_and_are_told_in_events(router):
    for method, path in [("POST", "/models/load"), ("POST", "/models"), ("DELETE", "/models")]:
        assert router.send(method, path, '{"model": "a"}', {}).status == 401
    assert router.send("GET", "/models?reload=1", None, {}).status == 401
    assert "not running" in router.post("/models/unload", model="a").error(400)["message"]
    assert "not found" in router.post("/models/load", model="c").error(404)["message"]
    stream = router.begin("GET", "/models/sse")
    assert len(list(islice(stream, 3))) == 3
    events = ((e["event"], e["data"]["status"]) for e in stream if e["model"] == "a")
    assert router.post("/models/load", model="a").ok == {"success": True}
    assert [*islice(events, 2)] == [("model_status", "loading"), ("status_change", "loaded")]
    assert "already running" in router.post("/models/load", model="a").error(400)["message"]
    assert router.post("/models/unload", model="a").ok == {"success": True}
    assert (next(events), router.workers) == (("status_change", "unloaded"), [])
    stream.close()


def test_a_reload_applies_an_edited_preset_and_a_bad_one_changes_nothing(router, home):
    router.complete(model="a")
    before = pids(router)
    (home / "presets.ini").write_text("[a]\nalias = first\n\nc = lots\n")
    assert "(at line 4)" in router.get("/models?reload=1").error(400)["message"]
    (home / "presets.ini").write_text("[a]\nalias = best\n")
    (home / "models/half.gguf").unlink()
    assert list(entries(router, "?reload=1")) == ["a", "b"]
    assert [router.complete(model=name).status for name in ("first", "best")] == [404, 200]
    assert pids(router) == before
    (home / "presets.ini").write_text("[a]\nc = 256\n")
    eventually(reload(router, "reload is complete"))
    assert router.complete(model="a").status == 200
    assert router.get("/props?model=a").ok["default_generation_settings"]["n_ctx"] == 256


def test_an_edit_of_a_model_that_is_away_outdates_what_it_told(router, home):
    router.complete(model="b")
    (home / "presets.ini").write_text("[a]\nembeddings = on\npooling = mean\n")
    eventually(reload(router, "reload is complete"))
    assert router.get("/metrics").status == 200
    assert (entries(router)["a"]["purpose"], entries(router)["a"]["meta"]) == ("embedding", None)
    assert len(router.post("/v1/embeddings", model="a", input="x").ok["data"]) == 1


def test_a_model_is_downloaded_served_and_deleted(router, home):
    refusal = router.post("/models", model="me/tiny:Q9").error(400)["message"]
    assert "resolves no file to download: it has tiny-Q8_0.gguf" in refusal
    next(stream := router.begin("GET", "/models/sse"))
    assert router.post("/models", model="me/tiny").ok == {"success": True}
    own = (e for e in stream if e["model"] == "me/tiny:Q8_0" and "download" in e["event"])
    *_, last = iter(lambda: next(own).get("data"), None)
    stream.close()
    size = (home / "hub/me/tiny/tiny-Q8_0.gguf").stat().st_size
    assert last == {"progress": {"tiny-Q8_0.gguf": {"done": size, "total": size}}}
    assert router.complete(model="me/tiny:Q8_0").status == 200
    assert "only downloads" in router.send("DELETE", "/models?model=b").error(400)["message"]
    assert router.send("DELETE", "/models?model=me/tiny:Q8_0").ok == {"success": True}
    assert list(entries(router)) == ["a", "b"]
    assert [*home.glob("cache/*/blobs/*"), *home.glob("cache/**/*.gguf")] == []
    eventually(lambda: not router.workers)


def test_with_no_key_files_change_only_from_this_machine_and_never_those_of_others(tmp_path):
    (snapshot := tmp_path / "models--me--theirs/snapshots/1").mkdir(parents=True)
    file = tiny_model(snapshot / "m-Q8_0.gguf")
    path, env = "/models?model=me/theirs:Q8_0", {"LLAMA_CACHE": str(tmp_path)}
    with Server(env=env) as server:
        assert entries(server)["me/theirs:Q8_0"]["can_remove"] is False
        assert "did not download" in server.send("DELETE", path).error(403)["message"]
        for method in ("POST", "DELETE"):
            proxied = server.send(method, path, "{}", {"Via": "1.1 nginx"})
            assert "admin key" in proxied.error(403)["message"]
    with Server("--host", "0.0.0.0", "--allow-unauthenticated", env=env) as server:
        for method in ("POST", "DELETE"):
            assert "admin key" in server.send(method, path, "{}").error(403)["message"]
    assert file.exists()


def test_a_lone_model_sleeps_and_any_task_wakes_it(tiny_path):
    with Server("-m", tiny_path, "-c", 256, "--sleep-idle-seconds", 0.5) as server:
        eventually(lambda: server.get("/props").ok["is_sleeping"] and not server.children)
        assert (server.get("/health").status, status(server, "tiny.gguf")) == (200, "sleeping")
        assert server.post("/models/load", model="tiny.gguf").status == 501
        assert server.complete().ok["tokens_predicted"] == 16
        assert server.metric("slotpool_model_loads_total") == 2
