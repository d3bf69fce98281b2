"""The chart's default shape in a cluster: two nodes, with named keys and a shared PostgreSQL."""

import pytest

from gateway.http.keys import make_key
from tests.cluster.kubernetes import NODE_ADDRESS, POD_NETWORK, apply, helm, kubectl, wait_for
from tests.cluster.release import Release
from tests.postgres import Postgres

FIRST, SECOND, THIRD = (f"slotpool-node-{number}" for number in range(3))
KEY, TABLE = make_key("ann")
SECRETS = {"config": "config", "store": "store"}
PINS_BROKEN_MODEL = '[[models]]\nmodel = "/models/broken.gguf"\npin = true\n'


class PostgresForPods(Postgres):
    def start(self):
        (self._folder / "data/pg_hba.conf").write_text(
            f"host all all 127.0.0.1/32 trust\nhost all all {POD_NETWORK} trust\n"
        )
        options = f"-h 127.0.0.1,{NODE_ADDRESS} -p {self.port} -k {self._folder} -F"
        self._run("pg_ctl", "start", "--wait", "-o", options, "-l", self._folder / "log")


def store_config(text, name="config"):
    apply("Secret", name, stringData={"slotpool.toml": text})


@pytest.fixture(scope="module")
def release(cluster):
    with PostgresForPods() as postgres:
        url = postgres.new_database().replace("127.0.0.1", NODE_ADDRESS)
        apply("Secret", "store", stringData={"url": url})
        store_config(TABLE)
        with Release("slotpool", secrets=SECRETS) as release:
            release.key = KEY
            yield release


def uids_of(release):
    return {pod.uid for pod in release.pods.values()}


def test_a_rolling_upgrade_fails_no_request(release):
    old = uids_of(release)
    with release.under_load():
        release.upgrade(slots=3)
        release.wait_until_settled()
    assert not old & uids_of(release)
    for pod in release.pods.values():
        assert len(release.send("GET", "/slots", url=pod.url).json()) == 3
        assert pod.n_restarts == 0


def test_scaling_up_and_down_fails_no_request(release):
    release.upgrade(slots=3)
    release.wait_until_settled()
    old = uids_of(release)
    with release.under_load():
        release.upgrade(slots=3, replicas=3)
        release.wait_until_settled()
        added = release.pods[THIRD]
        wait_for(lambda: "/v1/chat/completions" in added.log)
        release.upgrade(slots=3)
        release.wait_until_settled()
    assert uids_of(release) == old


def test_a_change_of_keys_fails_no_request_and_replaces_no_worker(release):
    def statuses(key):
        return {release.send("GET", "/workers", url=url, key=key).status_code for url in urls}

    def workers():
        return [release.send("GET", "/workers", url=url).json()[0]["pid"] for url in urls]

    urls = [pod.url for pod in release.pods.values()]
    before = uids_of(release), workers()
    new_key, new_table = make_key("bob")
    with release.under_load():
        store_config(TABLE + new_table)
        wait_for(lambda: statuses(new_key) == {200})
        release.key = new_key
        wait_for(lambda: KEY not in release.keys_in_use.values())  # its streams would be ended
        store_config(new_table)
        wait_for(lambda: statuses(KEY) == {401})
    assert (uids_of(release), workers()) == before


@pytest.mark.parametrize("kind", ["one model", "router"])
def test_a_release_that_cannot_load_its_model_stops_the_rollout(release, kind):
    def has_failed():
        pod = release.pods.get(SECOND)
        if pod is None or pod.uid in old:
            return False
        assert not pod.is_ready
        return pod.n_restarts > 0 or "broken.gguf failed" in pod.log

    old = uids_of(release)
    with release.under_load():
        if kind == "router":
            store_config(TABLE + PINS_BROKEN_MODEL, "broken")
            release.upgrade(model="", secrets=SECRETS | {"config": "broken"})
        else:
            release.upgrade(model="/models/broken.gguf")
        wait_for(has_failed)
        with pytest.raises(AssertionError, match="timed out"):
            kubectl("rollout", "status", "statefulset/slotpool-node", "--timeout=10s")
        assert {name: pod.is_ready for name, pod in release.pods.items()} == {
            FIRST: True,
            SECOND: False,
        }
        if kind == "router":  # so /health would have let the rollout go on
            assert release.send("GET", "/health", url=release.pods[SECOND].url).is_success
        helm("rollback", release.name)
        release.wait_until_settled()
    assert release.pods[FIRST].uid in old
