"""The chart's default shape in a cluster: two nodes, with named keys and a shared PostgreSQL."""

import pytest

from gateway.http.keys import make_key
from tests.cluster.kubernetes import NODE_ADDRESS, POD_NETWORK, apply, helm, kubectl, wait_for
from tests.cluster.release import Release
from tests.postgres import Postgres
from tests.server import literal

FIRST, SECOND, THIRD = (f"slotpool-node-{number}" for number in range(3))
KEY, TABLE = make_key("ann")
SECRETS = {"config": "config", "store": "store"}
PINS_BROKEN_MODEL = '\n[[models]]\nmodel = "/models/broken.gguf"\npin = true\n'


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
    def scale_to(n_pods):
        release.upgrade(replicas=n_pods)
        release.wait_until_settled()
        assert len(release.pods) == n_pods

    first = release.pods[FIRST].uid
    with release.under_load():
        scale_to(1)
        scale_to(3)
        wait_for(lambda: "/v1/chat/completions" in release.pods[THIRD].log)
        scale_to(2)
    assert release.pods[FIRST].uid == first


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
        return pod and "broken.gguf is truncated" in pod.log

    first = release.pods[FIRST].uid
    with release.under_load():
        if kind == "router":
            store_config(TABLE + PINS_BROKEN_MODEL, "broken")
            release.upgrade(model="", secrets=SECRETS | {"config": "broken"})
        else:
            release.upgrade(model="/models/broken.gguf")
        try:
            wait_for(has_failed)
            with pytest.raises(AssertionError, match="timed out"):
                kubectl("rollout", "status", "statefulset/slotpool-node", "--timeout=10s")
            pods = release.pods
            assert (pods[FIRST].is_ready, pods[SECOND].is_ready) == (True, False)
            if kind == "router":  # /health would have let the rollout go on
                assert release.send("GET", "/health", url=pods[SECOND].url).is_success
        finally:
            helm("rollback", release.name)
            release.wait_until_settled()
    assert release.pods[FIRST].uid == first


def test_each_node_continues_a_response_of_the_other(release):
    def respond(name, **fields):
        url = release.pods[name].url
        reply = release.send("POST", "/v1/responses", url=url, max_output_tokens=16, **fields)
        return reply.raise_for_status().json()

    first = respond(FIRST, input="Hello.")
    second = respond(SECOND, input="Hello.", previous_response_id=first["id"])
    assert second["usage"]["input_tokens"] > first["usage"]["input_tokens"]


def test_background_replies_of_a_pod_that_is_deleted_by_force_finish_on_another(release):
    def n_generated(pod):
        lines = release.send("GET", "/metrics", url=pod.url).text.splitlines()
        counts = [line for line in lines if line.startswith("slotpool_slot_generated_tokens_total")]
        return sum(float(line.split()[-1]) for line in counts)

    def ended(id):
        found = release.send("GET", f"/v1/responses/{id}", url=survivor.url).json()
        return found if found["status"] not in ("queued", "in_progress") else None

    text = " ".join(map(str, range(1500)))
    survivor, victim = release.pods[FIRST], release.pods[SECOND]
    n_before = {pod: n_generated(pod) for pod in (survivor, victim)}
    fields = {"input": "Count.", "background": True, "grammar": literal(text)}
    ids = [
        release.send("POST", "/v1/responses", url=victim.url, **fields).json()["id"]
        for _ in range(2)
    ]
    wait_for(lambda: n_generated(victim) > n_before[victim] + 200)
    kubectl("delete", "pod", victim.name, "--force", "--grace-period=0")

    for id in ids:
        response = wait_for(lambda id=id: ended(id))
        assert response["status"] == "completed"
        assert response["output"][0]["content"][0]["text"] == text
    release.wait_until_settled()
    n_after = sum(map(n_generated, release.pods.values()))
    assert 0 < n_after - n_before[survivor] < len(ids) * len(text)  # only the rest was generated
