"""A real Prometheus on a live pool, with the committed scrape config, alerts and dashboard."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from urllib.parse import urlencode

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from gateway.http.request_log import outcome_of
from tests.deploy.programs import DEPLOY, ROOT, localised, output_of, rendered_chart, wait_for_port
from tests.server import Command, Server, eventually, free_port
from tests.simgpu.device import SimulatedGpus
from tests.tiny import tiny_lora

KEY = "the-key"
METRIC = re.compile(r"\b(?:slotpool_|process_|llamacpp:|vllm:)\w+")
RULES = DEPLOY / "prometheus" / "alerts.yml"
ALERTS = [rule for group in yaml.safe_load(RULES.read_text())["groups"] for rule in group["rules"]]
DASHBOARD = json.loads((DEPLOY / "grafana" / "slotpool.json").read_text())


def query_of(target):
    """Fill in a dashboard query's variables, as Grafana does with all instances and models."""
    query = re.sub(r"\$(instance|model)", ".*", target["expr"])
    return query.replace("$__rate_interval", "1m")


class Prometheus(Server):
    def __init__(self, folder, pool):
        self.port, self.headers = free_port(), {}
        (folder / "key").write_text(KEY)
        localised("prometheus/alerts.yml", folder)
        changes = {
            "slotpool:8080": f"127.0.0.1:{pool.port}",
            "/run/secrets/api-key": folder / "key",
            "scrape_interval: 5s": "scrape_interval: 1s",
        }
        Command.__init__(
            self,
            "prometheus",
            f"--config.file={localised('prometheus/prometheus.yml', folder, changes)}",
            f"--storage.tsdb.path={folder / 'data'}",
            f"--web.listen-address=127.0.0.1:{self.port}",
        )

    def values(self, query):
        found = self.get(f"/api/v1/query?{urlencode({'query': query})}").ok["data"]["result"]
        return [float(series["value"][1]) for series in found]

    def unknown_metrics(self, query):
        return [name for name in METRIC.findall(query) if not self.values(name)]


@pytest.fixture(scope="module")
def pool(tiny_path, tmp_path_factory):
    tiny_lora(adapter := tmp_path_factory.mktemp("adapter") / "sql.gguf", seed=1)
    flags = "-m", tiny_path, "--workers", 2, "-c", 2048, "-np", 2, "--api-key", KEY
    flags += "--lora-modules", f"sql={adapter}"
    headers, env = {"Authorization": f"Bearer {KEY}"}, SimulatedGpus().environment
    with Server(*flags, headers=headers, env=env) as server:
        yield server


@pytest.fixture(scope="module")
def replies(pool):
    """The events of twelve streams, the only work that this pool does."""

    def stream(n):
        return pool.complete(f"Count to {n}.", n_predict=200 + n, stream=True, return_tokens=True)

    with ThreadPoolExecutor(6) as threads:
        return [reply.events for reply in threads.map(stream, range(12))]


@pytest.fixture(scope="module")
def prometheus(pool, replies, tmp_path_factory):
    with Prometheus(tmp_path_factory.mktemp("prometheus"), pool) as prometheus:
        wait_for_port(prometheus, prometheus.port)
        eventually(lambda: prometheus.get("/-/ready").status == 200)
        eventually(lambda: prometheus.values("count_over_time(up[1m]) > 1"))  # a rate needs two
        assert prometheus.values("up") == [1]
        yield prometheus


def test_the_counters_of_the_slots_sum_to_the_tokens_that_clients_received(prometheus, replies):
    received = sum(len(event["tokens"]) for events in replies for event in events)
    by_slot = prometheus.values("slotpool_slot_generated_tokens_total")
    assert len(by_slot) == 4
    assert sum(by_slot) == received > 0
    assert prometheus.values("llamacpp:tokens_predicted_total") == [received]


def test_computed_and_cached_tokens_sum_to_the_prompts(prometheus, replies):
    query = "sum(slotpool_slot_prompt_tokens_total + slotpool_slot_cached_tokens_total)"
    assert prometheus.values(query) == [sum(events[-1]["tokens_evaluated"] for events in replies)]


def test_every_dashboard_query_finds_series_of_metrics_that_exist(prometheus):
    for panel in DASHBOARD["panels"]:
        for target in panel.get("targets", ()):
            query = query_of(target)
            assert prometheus.values(query), panel["title"]
            assert not prometheus.unknown_metrics(query)


def test_the_figures_at_the_top_are_those_of_now(prometheus):
    """Grafana shows a range query's last value, however long ago its server went down."""
    stats = {p["title"]: p["targets"][0] for p in DASHBOARD["panels"] if p["type"] == "stat"}
    assert all(target["instant"] for target in stats.values())
    expected = {"Gateways down": [0], "Workers up": [2], "Busy slots": [0], "Waiting": [0]}
    assert {title: prometheus.values(query_of(stats[title])) for title in expected} == expected


def test_the_status_panel_has_a_model_that_shares_anothers_load(prometheus):
    (panel,) = [panel for panel in DASHBOARD["panels"] if panel["title"] == "Status"]
    names = panel["fieldConfig"]["defaults"]["mappings"][0]["options"]
    statuses = prometheus.values(query_of(panel["targets"][0]))
    assert [names[f"{status:.0f}"]["text"] for status in statuses] == ["loaded", "loaded"]


def test_each_outcome_is_counted_from_zero_so_that_a_rate_sees_its_first_request(pool, replies):
    counts = {s.labels["outcome"]: s.value for s in pool.samples("slotpool_requests_total")}
    possible = {outcome_of(status) for status in range(200, 600)}
    assert counts == dict.fromkeys(possible, 0) | {"ok": len(replies)}


def test_no_panel_covers_another_or_has_its_id():
    panels = DASHBOARD["panels"]
    cells = [
        (box["x"] + x, box["y"] + y)
        for box in (panel["gridPos"] for panel in panels)
        for x, y in product(range(box["w"]), range(box["h"]))
    ]
    assert len(set(cells)) == len(cells)
    assert len({panel["id"] for panel in panels}) == len(panels)


def test_every_dashboard_variable_has_values(prometheus):
    variables = [each for each in DASHBOARD["templating"]["list"] if each["type"] == "query"]
    assert variables
    for variable in variables:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        values = prometheus.get(f"/api/v1/label/{label}/values?{urlencode({'match[]': series})}")
        assert values.ok["data"]


def test_the_alerts_read_metrics_that_exist_and_a_healthy_pool_raises_none(prometheus):
    loaded = prometheus.get("/api/v1/rules").ok["data"]["groups"]
    assert sum(len(group["rules"]) for group in loaded) == len(ALERTS)
    for alert in ALERTS:
        assert not prometheus.unknown_metrics(alert["expr"])
        if alert["alert"] != "SlotpoolGatewayBusy":  # which depends on the machine
            assert prometheus.values(alert["expr"]) == []


def test_the_autoscaler_asks_for_one_number_of_a_metric_that_exists(prometheus):
    objects = rendered_chart("--set", "autoscaling.enabled=true,serviceMonitor.enabled=true")
    (scaler,) = [each for each in objects if each["kind"] == "ScaledObject"]
    for trigger in scaler["spec"]["triggers"]:
        outside_a_cluster = re.sub(r'="\w+"', '=""', trigger["metadata"]["query"])
        assert prometheus.values(outside_a_cluster) == [0]


def test_promtool_accepts_the_rules_and_a_unit_test_of_each():
    unit_tests = RULES.with_name("alerts_test.yml")
    assert "SUCCESS" in output_of("promtool", "check", "rules", RULES)
    assert "SUCCESS" in output_of("promtool", "test", "rules", unit_tests)
    tests = yaml.safe_load(unit_tests.read_text())["tests"]
    fired = {c["alertname"] for test in tests for c in test["alert_rule_test"] if "exp_alerts" in c}
    assert fired == {alert["alert"] for alert in ALERTS}


def test_promtool_objects_only_to_the_borrowed_names(pool, replies):
    check = ["promtool", "check", "metrics"]
    done = subprocess.run(check, input=pool.get("/metrics").raw, capture_output=True)
    objections = (done.stdout + done.stderr).decode().splitlines()
    assert objections
    assert [line for line in objections if not line.startswith(("llamacpp:", "vllm:"))] == []


def test_the_parser_of_prometheus_and_the_picker_reads_the_load(pool):
    check = ["promtool", "check", "metrics"]
    done = subprocess.run(check, input=pool.get("/metrics/load").raw, capture_output=True)
    objections = (done.stdout + done.stderr).decode().splitlines()
    assert len(objections) == 5
    assert all("should not contain ':'" in line for line in objections)


def test_the_manual_lists_every_metric_and_alert(pool):
    families = text_string_to_metric_families(pool.get("/metrics").raw.decode())
    names = {family.name + "_total" * (family.type == "counter") for family in families}
    ours = {name for name in names if not name.startswith("process_")}
    listed = re.findall(r"^\| `([\w:]+)` \|", (ROOT / "docs" / "metrics.md").read_text(), re.M)
    assert {name for name in listed if METRIC.match(name)} == ours
    assert {name for name in listed if name.startswith("Slotpool")} == {a["alert"] for a in ALERTS}
