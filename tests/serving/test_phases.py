"""A request's log line and its trace explain where its time went, through the real processes."""

import json
import os
import signal
from collections import Counter
from pathlib import Path

import pytest

from gateway.telemetry.phases import Phase
from tests.collector import Collector
from tests.dying.faults import FORCED, FaultyServer, assert_whole
from tests.server import eventually, user
from tests.serving.test_router import pids
from tests.tiny import tiny_model

TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"
PARENT_ID = "00f067aa0ba902b7"
TRACEPARENT = f"00-{TRACE_ID}-{PARENT_ID}-01"
SECRET = "my-secret-words"


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def router(tmp_path_factory, collector):
    """With room for one model, which gives way after a second."""
    folder = tmp_path_factory.mktemp("phases")
    for seed, name in enumerate("ab"):
        tiny_model(folder / f"{name}.gguf", n_ctx_train=1024, seed=seed)
    flags = ["--models-dir", folder, "--models-max", 1, "--models-wait", 1, "--log-format", "json"]
    env = collector.environment | {
        "LLAMA_CACHE": str(folder / "cache"),
        "OTEL_RESOURCE_ATTRIBUTES": "deployment.environment.name=test",
        "OTEL_EXPORTER_OTLP_TIMEOUT": "600",
    }
    with FaultyServer(*flags, "--worker-timeout", 600, env=env) as server:
        yield server


def begin(server, id, path, headers=None, **body):
    return server.begin("POST", path, json.dumps(body), {"X-Request-Id": id} | (headers or {}))


def line_of(server, id):
    [line] = eventually(lambda: [each for each in server.log.splitlines() if f'"{id}"' in each])
    return json.loads(line)


def phases_of(line):
    return {p.label: line[f"{p.label}_ms"] for p in Phase if f"{p.label}_ms" in line}


def test_a_load_a_pause_and_a_failover_add_up_in_the_log_and_in_the_trace(router, collector):
    with router.fault("hold-at", 12):
        headers = {"traceparent": TRACEPARENT}
        stream = begin(router, "eventful", "/completion", headers, model="a", **FORCED)
        first = next(stream)
        other = router.open("/completion", model="b", prompt="Go", n_predict=1)
        eventually(lambda: any(worker["state"] == "draining" for worker in router.workers))
        router.arm("die-at", 40)
    other.reply().ok
    assert_whole(first, stream)

    line = line_of(router, "eventful")
    phases = phases_of(line)
    assert {"load", "prefill", "decode", "paused", "failover"} <= phases.keys()
    assert sum(phases.values()) == pytest.approx(line["total_ms"], abs=1)
    assert (line["paused_by"], line["lost_worker"]) == ("worker_stopped", line["worker"])
    assert router.metric("slotpool_pauses_total", model="a") == 1
    assert router.metric("slotpool_failovers_total", model="a") == 1
    waited = sum(phases[name] for name in ("load", "queue", "paused", "failover"))
    usage = {row["model"]: row for row in router.get("/usage").ok["data"]}
    assert usage["a"]["waiting_seconds"] * 1000 == pytest.approx(waited, abs=1)

    span, children = collector.trace_of("eventful")
    assert (span.name, span.trace_id, span.parent_id) == ("text_completion a", TRACE_ID, PARENT_ID)
    assert line["trace_id"] == TRACE_ID
    assert span.milliseconds == pytest.approx(line["total_ms"], abs=0.1)
    assert {name: span.attributes[f"slotpool.{name}_ms"] for name in phases} == phases
    traced = Counter()
    for child in children:
        traced[child.name] += child.milliseconds
    assert traced.total() == pytest.approx(span.milliseconds, rel=0.02)
    for name in ("load", "decode", "paused", "failover"):
        assert traced[name] == pytest.approx(phases[name], rel=0.02)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/responses"])
def test_a_span_has_the_replys_id_its_figures_and_no_prompt(router, collector, path):
    body = {"messages": [user(SECRET)], "max_tokens": 3}
    if path == "/v1/responses":
        body = {"input": SECRET, "max_output_tokens": 3}
    body |= {"model": "a", "temperature": 0}
    router.post(path, **body).ok
    reply = begin(router, f"to{path}", path, **body).reply().ok
    line = line_of(router, f"to{path}")
    span, _ = collector.trace_of(f"to{path}")
    assert (span.name, span.parent_id, span.trace_id) == ("chat a", "", line["trace_id"])
    assert line["reply_id"] == reply["id"]
    wanted = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "slotpool",
        "gen_ai.request.model": "a",
        "gen_ai.response.id": reply["id"],
        "gen_ai.response.finish_reasons": ["length"],
        "gen_ai.usage.input_tokens": line["prompt_tokens"],
        "gen_ai.usage.output_tokens": 3,
        "slotpool.worker": line["worker"],
        "slotpool.cache_tier": "device",
    }
    assert {name: span.attributes.get(name) for name in wanted} == wanted
    assert span.resource["service.name"] == "slotpool"
    assert span.resource["deployment.environment.name"] == "test"
    assert SECRET.encode() not in b"".join(collector.bodies)


def test_a_background_response_is_logged_when_it_ends(router):
    body = {"model": "a", "input": "Go", "max_output_tokens": 3, "temperature": 0}
    with router.fault("hold-at", 1):
        queued = begin(router, "background", "/v1/responses", background=True, **body).reply().ok
        assert '"background"' not in router.log
    line = line_of(router, "background")
    assert (line["reply_id"], line["status"], line["generated_tokens"]) == (queued["id"], 200, 3)
    assert sum(phases_of(line).values()) == pytest.approx(line["total_ms"], abs=1)


def test_an_error_that_quotes_the_request_is_neither_logged_nor_traced(router, collector):
    body = {"model": "a", "messages": [user("Go")], "max_tokens": SECRET}
    error = begin(router, "quoting", "/v1/chat/completions", **body).reply().error()
    assert SECRET in error["message"]
    wanted = {"model": "a", "error": "invalid_request_error", "param": "max_tokens"}
    assert wanted.items() <= line_of(router, "quoting").items()
    assert collector.trace_of("quoting")[0].error is None
    assert SECRET.encode() not in b"".join([*collector.bodies, router.log.encode()])


def test_a_deletion_is_logged_with_its_method_model_and_cause(router, collector):
    error = router.send("DELETE", "/models?model=c", None, {"X-Request-Id": "deleting"}).error(404)
    wanted = {"method": "DELETE", "route": "/models", "model": "c", "error": error["message"]}
    assert wanted.items() <= line_of(router, "deleting").items()
    assert collector.trace_of("deleting")[0].name == "DELETE /models"


def test_malformed_trace_headers_are_ignored(router, collector):
    headers = {"traceparent": f"00-{TRACE_ID}-{SECRET}", "tracestate": SECRET}
    begin(router, "bad-parent", "/tokenize", headers, model="a", content="Go").reply().ok
    span, _ = collector.trace_of("bad-parent")
    assert (span.parent_id, span.trace_id) == ("", line_of(router, "bad-parent")["trace_id"])
    assert span.trace_id != TRACE_ID

    headers["traceparent"] = TRACEPARENT
    begin(router, "bad-state", "/tokenize", headers, model="a", content="Go").reply().ok
    assert collector.trace_of("bad-state")[0].parent_id == PARENT_ID
    assert SECRET not in router.log


def test_a_client_that_leaves_in_its_upload_has_spent_its_time_there(router):
    upload = router.begin("POST", "/completion", "{", {"X-Request-Id": "slow", "Content-Length": 9})
    for _ in range(2):  # so that its handler has begun
        router.get("/health").ok
    upload.close()
    line = line_of(router, "slow")
    assert (line["outcome"], phases_of(line)) == ("cancelled", {"receive": line["total_ms"]})


@pytest.mark.parametrize("n_before", [0, 5])
def test_a_timestamp_at_the_top_is_a_change_with_its_place(router, n_before):
    def logged_miss(id, prompt):
        body = {"model": "a", "prompt": prompt, "n_predict": 1, "cache_salt": str(n_before)}
        begin(router, f"{id}-{n_before}", "/completion", **body).reply().ok
        line = line_of(router, f"{id}-{n_before}")
        return line["cache_miss"], line.get("changed_at")

    head = list(range(n_before))
    rules = list(range(100, 200))
    assert logged_miss("first", [*head, 50, 51, *rules]) == ("new", None)
    assert logged_miss("later", [*head, 60, 61, 62, *rules]) == ("changed", n_before)
    assert logged_miss("unrelated", [*head, *reversed(rules)]) == ("new", None)


def test_only_the_gateway_loads_the_exporter(router):
    def has_protobuf(pid):
        return "google/_upb" in Path(f"/proc/{pid}/maps").read_text()

    router.complete(model="a").ok
    assert has_protobuf(router.process.pid)
    assert not has_protobuf(pids(router)["a"])


def test_a_collector_that_hangs_holds_up_no_request_and_no_exit(router, collector):
    collector.answering.clear()
    n_before = len(collector.bodies)
    eventually(lambda: router.complete(model="a").ok and len(collector.bodies) > n_before)
    router.complete(model="a").ok
    os.kill(router.process.pid, signal.SIGTERM)
    assert router.wait() == 0
    assert "traces:" not in router.log  # it did not wait until the export had timed out
