"""The pool shape in a cluster: one gateway with the chart's own key and SQLite, and two workers."""

import base64

import pytest

from tests.cluster.kubernetes import get, kubectl, run, wait_for
from tests.cluster.release import Release
from tests.server import BIN


@pytest.fixture(scope="module")
def release(cluster, tmp_path_factory):
    keys = tmp_path_factory.mktemp("link") / "keys"
    run(BIN / "slotpool-worker", "--make-keys", keys)
    files = f"--from-file={keys}", f"--from-file={keys}/allowed"
    kubectl("create", "secret", "generic", "link", *files)
    with Release("slotpool-pool", shape="pool", secrets={"linkKeys": "link"}) as release:
        secret = get("secret", "slotpool-pool-api-key")
        release.key = base64.b64decode(secret["data"]["api-key"]).decode()
        yield release


def test_replacing_the_workers_fails_no_request(release):
    old = {pod.uid for name, pod in release.pods.items() if "worker" in name}
    with release.under_load():
        kubectl("rollout", "restart", "statefulset/slotpool-pool-worker")
        release.wait_until_settled()
    assert not old & {pod.uid for pod in release.pods.values()}
    wait_for(lambda: len(release.send("GET", "/workers").json()) == 2)


def test_the_store_outlives_the_gateways_pod(release):
    made = release.send("POST", "/v1/responses", input="Hello.", max_output_tokens=16).json()
    kubectl("delete", "pod", "--selector=app.kubernetes.io/component=gateway")
    release.wait_until_settled()
    found = release.send("GET", f"/v1/responses/{made['id']}").json()
    assert found["output"] == made["output"]
