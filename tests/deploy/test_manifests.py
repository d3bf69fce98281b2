"""The chart, images, compose file and units: every command in them is one that we can run."""

import json
import os
import re
import shlex
import subprocess
from string import Template
from unittest.mock import patch

import pytest
import yaml

from gateway import cli as gateway
from gateway import host as worker
from gateway.config.flags import SettingsError, build
from gateway.config.settings import ServerSettings
from gateway.control.configuration import Configuration
from gateway.http.keys import make_key
from protocol.launch.model import ModelSettings
from tests.deploy.programs import (
    CHART,
    DEPLOY,
    ROOT,
    container_of,
    localised,
    output_of,
    rendered_chart,
)
from tests.server import BIN

PARSERS = {"slotpool": gateway.parse, "slotpool-worker": worker.parse}
EVERYTHING = (
    *("--set", "secrets.apiKey=api,secrets.hubToken=hub,secrets.linkKeys=keys"),
    *("--set", "serviceMonitor.enabled=true,autoscaling.enabled=true,gpus=2"),
    *("--set", "modelArgs={-ctk,q8_0},gatewayArgs={--max-queue,64}"),
    *("--set-file", f"alerts={DEPLOY / 'prometheus' / 'alerts.yml'}"),
)
LATER_VALUES = {
    "secrets.adminKey": "admin",
    "secrets.config": "config",
    "secrets.store": "store",
    "gateway.storeSize": "20Gi",
    "publicLoad": "false",
    "publicAdapters": "false",
    "modelsClaim": "models",
    "cache.diskTier": "200Gi",
    "cache.diskTierStorageClass": "local",
}
LATER = (
    *("--set", ",".join(f"{name}={value}" for name, value in LATER_VALUES.items())),
    *("--set", "model=/models/a.gguf"),
)
HAND_OVER_SECONDS = 30  # for the disk tier, after the drain


def parse(program, *arguments):
    """Gives the settings of the server, and those of each model."""
    command = PARSERS[program.rpartition("/")[2]](arguments)
    assert not command.ignored
    return build(ServerSettings, command.shared), [build(ModelSettings, m) for m in command.models]


def variables_of(container):
    return {each["name"]: each.get("value", "secret") for each in container["env"] or ()}


def parse_container(container):
    """The same, with a made-up value in each variable that comes from a Secret."""
    with patch.dict(os.environ, variables_of(container)):
        return parse(container["command"][-1], *container["args"])


@pytest.fixture
def key_file(tmp_path):
    (tmp_path / "api-key").write_text("the-key\n")
    return tmp_path / "api-key"


@pytest.fixture(scope="module", params=["nodes", "pool"])
def shape(request):
    return request.param


@pytest.fixture(scope="module")
def objects(shape):
    return rendered_chart("--set", f"shape={shape}", *EVERYTHING)


def of_kind(objects, *kinds):
    return [each for each in objects if each["kind"] in kinds]


def selected(objects, labels):
    (workload,) = [
        each
        for each in of_kind(objects, "StatefulSet", "Deployment")
        if labels.items() <= each["spec"]["template"]["metadata"]["labels"].items()
    ]
    return workload


@pytest.mark.parametrize("options", [("--set", "secrets.linkKeys=keys"), EVERYTHING + LATER])
def test_helm_lint_passes(shape, options):
    report = output_of("helm", "lint", "--strict", CHART, "--set", f"shape={shape}", *options)
    assert "0 chart(s) failed" in report


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ("shape=ring", "write nodes or pool"),
        ("gpus=0", "slotpool:cuda needs the driver's libcuda.so.1"),
        ("gpus=0,image=example.com:5000/slotpool:1.0-cuda", "a build of Dockerfile.cpu"),
        ("shape=pool", "needs secrets.linkKeys"),
        ("autoscaling.enabled=true", "needs serviceMonitor.enabled"),
        ("model=", "model is empty"),
        ("shape=pool,secrets.linkKeys=keys,modelsClaim=m", "the pool shape serves one model"),
        ("cache.diskTier=200", "write a size such as 200Gi"),
        ("secrets.config=c,serviceMonitor.enabled=true", "needs secrets.adminKey"),
        ("replicas=two", "replicas"),
        ("replica=3", "replica"),
        ("drain.timeout=2m", "timeout"),
        ("secrets.store=postgresql://db/slotpool", "store"),
        ("resources.requests.memory=8GB", "memory"),
        ("service.port=80800", "port"),
        ("modelArgs=-ctk q8_0", "modelArgs"),
    ],
)
def test_values_that_cannot_work_are_refused_by_name(values, cause):
    done = subprocess.run(["helm", "template", CHART, "--set", values], capture_output=True)
    assert done.returncode == 1
    assert cause in done.stderr.decode()


@pytest.mark.parametrize(
    ("values", "limits"),
    [
        ("image=example.com:5000/cuda-team/slotpool:cpu", None),
        (r"resources.limits.nvidia\.com/gpu=1", {"nvidia.com/gpu": 1}),
    ],
)
def test_no_gpus_suits_the_cpu_image_or_a_limit_of_ones_own(values, limits):
    (pods,) = of_kind(rendered_chart("--set", f"gpus=0,{values}"), "StatefulSet")
    assert container_of(pods)["resources"].get("limits") == limits


def test_the_chart_makes_a_key_unless_an_open_server_is_asked_for():
    def gateway_of(objects):
        (pods,) = of_kind(objects, "StatefulSet")
        return container_of(pods)

    (secret,) = of_kind(objects := rendered_chart(), "Secret")
    (variable,) = [each for each in gateway_of(objects)["env"] if "valueFrom" in each]
    assert variable["valueFrom"]["secretKeyRef"]["name"] == secret["metadata"]["name"]
    assert parse_container(gateway_of(objects))[0].api_keys

    objects = rendered_chart("--set", "allowUnauthenticated=true")
    assert not of_kind(objects, "Secret")
    assert parse_container(gateway_of(objects))[0].allows_unauthenticated

    upgrade = subprocess.run(["helm", "template", "--is-upgrade", CHART], capture_output=True)
    assert b"would lock its clients out" in upgrade.stderr


def test_the_pods_that_hold_the_model_get_its_flags_their_gpus_and_a_budget(objects):
    (budget,) = of_kind(objects, "PodDisruptionBudget")
    (scaler,) = of_kind(objects, "ScaledObject")
    pods = selected(objects, budget["spec"]["selector"]["matchLabels"])
    container = container_of(pods)
    _, (model,) = parse_container(container)
    assert model.cache_type_k == "q8_0"
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 2}
    assert scaler["spec"]["scaleTargetRef"]["name"] == pods["metadata"]["name"]
    assert "replicas" not in pods["spec"]  # or each upgrade would undo the scaling


def test_the_monitored_service_leads_to_a_gateway_that_has_time_to_drain(objects):
    (monitor,) = of_kind(objects, "ServiceMonitor")
    watched = monitor["spec"]["selector"]["matchLabels"]
    (service,) = [s for s in of_kind(objects, "Service") if s["metadata"].get("labels") == watched]
    pods = selected(objects, service["spec"]["selector"])
    container = container_of(pods)
    server, _ = parse_container(container)
    assert {"name": "http", "containerPort": server.port} in container["ports"]
    assert (server.hosts, server.max_queue) == (("0.0.0.0",), 64)
    delay = int(container["lifecycle"]["preStop"]["exec"]["command"][-1])
    grace = pods["spec"]["template"]["spec"]["terminationGracePeriodSeconds"]
    assert grace > delay + server.drain_timeout + HAND_OVER_SECONDS


def test_a_release_that_reuses_values_from_before_the_later_ones_gets_the_same_objects(shape):
    unset = ",".join(f"{name}=null" for name in LATER_VALUES)
    options = "--set", f"shape={shape}", *EVERYTHING
    assert rendered_chart(*options, "--set", unset) == rendered_chart(*options)


@pytest.mark.parametrize("claim", ["", "shared"])
def test_every_path_of_a_pod_is_in_a_volume_and_only_gateways_get_keys(shape, claim):
    values = f"shape={shape},cache.existingClaim={claim}"
    objects = rendered_chart("--set", values, *EVERYTHING, *LATER)
    for pods in of_kind(objects, "StatefulSet", "Deployment"):
        container, spec = container_of(pods), pods["spec"]
        volumes = [each["name"] for each in spec["template"]["spec"]["volumes"]]
        volumes += [each["metadata"]["name"] for each in spec.get("volumeClaimTemplates", ())]
        mounts = {each["name"]: each["mountPath"] for each in container["volumeMounts"]}
        assert sorted(mounts) == sorted(volumes)
        folders = re.findall(r"(?:^|=)(/\w+)", "\n".join(container["args"]), re.M)
        assert {"/tmp", *folders} <= set(mounts.values())
        serves = container["command"][-1] == "slotpool"
        variables = [each["name"] for each in container["env"]]
        assert ("config" in mounts) == ("SLOTPOOL_ADMIN_KEY" in variables) == serves
    (monitor,) = of_kind(objects, "ServiceMonitor")
    assert monitor["spec"]["endpoints"][0]["authorization"]["credentials"]["name"] == "admin"


@pytest.mark.parametrize(("size", "n_bytes"), [("200Gi", 200 * 2**30), ("1.5T", 1.5e12)])
def test_the_disk_tier_nearly_fills_its_claim(size, n_bytes):
    (pods,) = of_kind(rendered_chart("--set", f"cache.diskTier={size}"), "StatefulSet")
    _, (model,) = parse_container(container_of(pods))
    assert 0.8 * n_bytes < model.cache_disk < 0.95 * n_bytes


@pytest.mark.parametrize(
    ("values", "store", "volume"),
    [
        ("replicas=2", "off", "claim"),
        ("replicas=1,autoscaling.enabled=true,serviceMonitor.enabled=true", "off", "claim"),
        ("replicas=2,secrets.store=db", "secret", "claim"),
        ("replicas=2,gatewayArgs={--store=/cache/own.sqlite}", "/cache/own.sqlite", "claim"),
        ("replicas=1", "", "claim"),
        ("replicas=1,cache.existingClaim=shared", "", "emptyDir"),
        ("shape=pool,secrets.linkKeys=keys", "", "claim"),
    ],
)
def test_gateways_have_one_store_or_none_and_sqlite_has_a_volume_of_its_own(values, store, volume):
    objects = rendered_chart("--set", values)
    (pods,) = of_kind(objects, "Deployment") or of_kind(objects, "StatefulSet")
    container = container_of(pods)
    assert parse_container(container)[0].store == store
    folder = variables_of(container)["XDG_STATE_HOME"]
    (name,) = [m["name"] for m in container["volumeMounts"] if folder.startswith(m["mountPath"])]
    own = {each["metadata"]["name"] for each in of_kind(objects, "PersistentVolumeClaim")}
    templates = pods["spec"].get("volumeClaimTemplates", ())
    kinds = {each["metadata"]["name"]: "claim" for each in templates}
    for each in pods["spec"]["template"]["spec"]["volumes"]:
        if each.get("persistentVolumeClaim", {}).get("claimName") in own:
            kinds[each["name"]] = "claim"
        elif "emptyDir" in each:
            kinds[each["name"]] = "emptyDir"
    assert kinds[name] == volume


@pytest.mark.parametrize(
    ("values", "mebibytes"),
    [
        ({}, 4096),
        ({"resources": {"requests": {"memory": "1.5Gi"}}}, 768),
        ({"resources": {"requests": {"memory": 2**33}}}, 4096),
        ({"resources": {"limits": {"memory": "16Gi"}}}, None),  # the server reads the limit
        ({"modelArgs": ["--cache-ram", 1_000_000]}, 1_000_000),
    ],
)
def test_the_host_tier_stays_within_a_pods_memory(values, mebibytes, tmp_path):
    (file := tmp_path / "values.yaml").write_text(yaml.safe_dump(values))
    (pods,) = of_kind(rendered_chart("--values", file), "StatefulSet")
    _, (model,) = parse_container(container_of(pods))
    assert model.cache_ram == mebibytes


def test_keda_gets_the_share_of_slots_that_are_busy_and_nothing_from_a_broken_scrape(tmp_path):
    (scaler,) = of_kind(rendered_chart(*EVERYTHING), "ScaledObject")
    queue, slots = scaler["spec"]["triggers"]
    assert (slots["metricType"], slots["metadata"]["threshold"]) == ("Value", "0.8")
    assert {each["metadata"]["ignoreNullValues"] for each in (queue, slots)} == {"false"}

    def series(name, values, slot=""):
        labels = f'namespace="default",service="slotpool",slot="{slot}"'
        return {"series": f"{name}{{{labels}}}", "values": values}

    def case(inputs, *shares):
        samples = [{"labels": "{}", "value": share} for share in shares]
        query = {"expr": slots["metadata"]["query"], "eval_time": "4m", "exp_samples": samples}
        return {"interval": "30s", "input_series": inputs, "promql_expr_test": [query]}

    no_model = [series("vllm:num_requests_waiting", "0+0x8")]
    busy = [series("slotpool_slot_busy_seconds_total", "0+30x8", slot) for slot in range(3)]
    states = [series("slotpool_slot_state", f"{n}+0x8", i) for i, n in enumerate((2, 2, 1, 0, -1))]
    cases = [case(no_model + busy + states, 0.75), case(no_model, 0), case([])]
    (file := tmp_path / "test.yml").write_text(yaml.safe_dump({"tests": cases}))
    assert "SUCCESS" in output_of("promtool", "test", "rules", file)


def test_workers_reach_a_gateway_that_is_not_ready_yet():
    objects = rendered_chart("--set", "shape=pool", *EVERYTHING)
    (workers,) = of_kind(objects, "StatefulSet")
    connect = build(worker.HostSettings, worker.parse(container_of(workers)["args"]).shared).connect
    name, port = connect.removeprefix("tcp://").split(":")
    (link,) = [each["spec"] for each in objects if each["metadata"]["name"] == name]
    server, models = parse_container(container_of(selected(objects, link["selector"])))
    assert link["publishNotReadyAddresses"]
    assert (server.listen_workers, models) == (f"tcp://0.0.0.0:{port}", [])


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_an_image_is_portable_and_serves_its_port_as_a_plain_user(kind, monkeypatch):
    lines = (DEPLOY / "docker" / f"Dockerfile.{kind}").read_text().splitlines()
    last = dict(line.split(" ", 1) for line in lines if re.match("[A-Z]+ ", line))
    for name, value in (pair.split("=") for pair in last["ENV"].split()):
        if name.startswith("LLAMA_"):
            monkeypatch.setenv(name, value)
    command = *json.loads(last["ENTRYPOINT"]), "-hf", "owner/name"
    with pytest.raises(SettingsError, match="LLAMA_API_KEY"):
        parse(*command)
    monkeypatch.setenv("LLAMA_API_KEY", "a-key")
    server, _ = parse(*command)
    assert (server.hosts, server.port) == (("0.0.0.0",), int(last["EXPOSE"]))
    assert int(last["USER"].partition(":")[0]) > 0
    assert any(line.endswith(" make wheel") for line in lines)  # whose engine suits any CPU
    (state,) = re.findall(r"XDG_STATE_HOME=(\S+)", last["ENV"])
    assert state in last["VOLUME"].split()


def test_the_cuda_image_takes_the_steps_of_the_cpu_image_which_is_the_one_that_has_run():
    def steps(kind):
        lines = (DEPLOY / "docker" / f"Dockerfile.{kind}").read_text().splitlines()
        return [line for line in lines if not re.match("$|#|FROM |ARG CUDA_|ENV CMAKE_", line)]

    assert steps("cuda") == steps("cpu")


def test_the_compose_file_serves_where_prometheus_looks_and_has_time_to_drain(key_file):
    text = localised(
        "compose.yaml", key_file.parent, {"/run/secrets/api-key": key_file}
    ).read_text()
    services = yaml.safe_load(re.sub(r"\$\{\w+:-(.*)\}", r"\1", text))["services"]
    server, _ = parse("slotpool", *services["slotpool"]["command"])
    scraping = yaml.safe_load((DEPLOY / "prometheus" / "prometheus.yml").read_text())
    assert scraping["scrape_configs"][0]["static_configs"][0]["targets"] == [
        f"slotpool:{server.port}"
    ]
    assert server.file_keys == ("the-key",)
    assert "state:/state" in services["slotpool"]["volumes"]
    assert "SLOTPOOL_STORE" in services["slotpool"]["environment"]
    grace = int(services["slotpool"]["stop_grace_period"].removesuffix("s"))
    assert grace > server.drain_timeout + HAND_OVER_SECONDS
    mounts = [volume.partition(":")[0] for each in services.values() for volume in each["volumes"]]
    assert all((DEPLOY / mount).exists() for mount in mounts if mount.startswith("."))


@pytest.mark.parametrize("name", ["slotpool", "slotpool-worker"])
def test_systemd_accepts_a_unit_and_we_its_command(name, key_file):
    path = localised(f"systemd/{name}.service", key_file.parent, {"/opt/slotpool/.venv/bin": BIN})
    verdict = subprocess.run(["systemd-analyze", "verify", path], capture_output=True, text=True)
    assert (verdict.returncode, path.name in verdict.stderr) == (0, False), verdict.stderr
    unit = dict(re.findall(r"^(\w+)=(.*)", path.read_text(), re.M))
    (arguments,) = re.findall(r'^Environment="ARGS=(.*)"', path.read_text(), re.M)
    line = Template(unit["ExecStart"]).substitute(
        ARGS=arguments, CREDENTIALS_DIRECTORY=key_file.parent
    )
    server, models = parse(*shlex.split(line))
    assert len(models) == 1
    assert unit["KillMode"] == "mixed"
    if name == "slotpool":
        assert f"XDG_STATE_HOME=%S/{unit['StateDirectory']}" in unit["Environment"].split()
    drain = server.drain_timeout if name == "slotpool" else 0
    assert int(unit.get("TimeoutStopSec", 90)) > drain + HAND_OVER_SECONDS


def test_the_units_sample_config_takes_keys_and_writes_only_where_the_unit_may(tmp_path):
    (tmp_path / "a.gguf").touch()
    config = localised("systemd/slotpool.toml", tmp_path, {"/srv/models": tmp_path})
    config.write_text(config.read_text() + make_key("ci")[1])
    read = Configuration.read(["--config", str(config)])
    unit = (DEPLOY / "systemd" / "slotpool.service").read_text()
    (own,) = re.findall("^CacheDirectory=(.*)", unit, re.M)
    (model,) = [each.settings for each in read.models if each.settings.name == "a"]
    assert model.cache_dir.startswith(f"/var/cache/{own}/")
    assert [key.name for key in read.keys] == ["ci"]


@pytest.mark.parametrize("name", ["slotpool", "slotpool-worker"])
def test_a_unit_has_root_load_unified_memory_and_starts_where_that_fails(name):
    text = (DEPLOY / "systemd" / f"{name}.service").read_text()
    before = re.findall(r"^ExecStartPre=([-+]*)(.*)", text, re.M)
    assert all(set(prefixes) == {"-", "+"} for prefixes, _ in before)
    assert any(command.startswith("nvidia-modprobe --unified-memory") for _, command in before)


def test_the_commands_in_the_manual_parse():
    text = (ROOT / "docs" / "deploy.md").read_text().replace("\\\n", " ")
    commands = re.findall(r"^slotpool(?:-worker)? -[^>\n]*", text, re.M)
    assert len(commands) >= 3
    for command in commands:
        parse(*shlex.split(command, comments=True))
