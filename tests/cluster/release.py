"""A release of the chart in the cluster, and clients that stream from its Service."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import httpx2

from tests.cluster.kubernetes import PATIENCE, get, helm, kubectl, wait_for
from tests.deploy.programs import CHART

VALUES = {
    "image": "localhost/slotpool:cpu",
    "gpus": 0,
    "modelsClaim": "models",
    "model": "/models/tiny.gguf",
    "contextSize": 16384,
    "modelArgs": ["--kv-unified"],
    "resources": {"requests": {"cpu": "100m", "memory": "1Gi"}, "limits": {"cpu": "500m"}},
    "gateway": {"resources": {"requests": {"cpu": "100m"}}},
}
ONLY_A = {"logit_bias": [[ord("a"), 100]], "temperature": 0}
# Each client's tokens a stream, seconds between streams, and whether it keeps its connection.
CLIENTS = ((1000, 0, True), (16, 0.3, True), (16, 0.3, True), (16, 0.3, False))


class Release:
    def __init__(self, name, **values):
        self.name = name
        self.key = None  # which the clients send
        self.keys_in_use = {}  # by client, for its latest request
        self._values = VALUES | values

    def __enter__(self):
        helm("install", self.name, CHART, "--values=-", stdin=json.dumps(self._values))
        self.url = f"http://{get('service', self.name)['spec']['clusterIP']}:8080"
        self.wait_until_settled()
        return self

    def __exit__(self, *_):
        helm("uninstall", self.name)

    def upgrade(self, **changes):
        """Begin an upgrade that changes these values, and keeps the others."""
        options = "--reuse-values", "--values=-"
        helm("upgrade", self.name, CHART, *options, stdin=json.dumps(changes))

    @property
    def pods(self):
        listed = get("pods", f"--selector=app.kubernetes.io/instance={self.name}")["items"]
        return {each["metadata"]["name"]: Pod(each) for each in listed}

    def wait_until_settled(self):
        """Wait until just the wanted pods are left, and all are ready and up to date."""

        def is_settled():
            selector = f"--selector=app.kubernetes.io/instance={self.name}"
            workloads = get("statefulsets,deployments", selector)["items"]
            pods = self.pods.values()
            n_wanted = sum(each["spec"]["replicas"] for each in workloads)
            is_complete = len(pods) == n_wanted and all(pod.is_ready for pod in pods)
            return is_complete and all(map(_is_up_to_date, workloads))

        wait_for(is_settled)
        wait_for(self._service_answers)

    def send(self, method, path, *, url=None, key=None, **body):
        """Send one request on a new connection: to the Service, or to a pod's `url`."""
        headers = {"x-api-key": key or self.key or ""}
        target = (url or self.url) + path
        return httpx2.request(
            method, target, headers=headers, json=body or None, timeout=PATIENCE, trust_env=False
        )

    @contextmanager
    def under_load(self):
        """Stream during the block, and then fail if any request did. No client tries again."""
        enough = Event()
        failures = []
        self.keys_in_use.clear()
        with ThreadPoolExecutor() as threads:
            clients = [
                threads.submit(self._stream_until, enough, failures, *habits) for habits in CLIENTS
            ]
            try:
                yield
            finally:
                enough.set()
        counts = [client.result() for client in clients]
        print(f"{sum(counts)} streams, of which {len(failures)} failed")
        assert not failures, "\n".join(failures[:20])
        assert all(counts)

    def _stream_until(self, enough, failures, n_tokens, pause, keeps_alive):
        """Ask for one stream after another, and return their number."""
        n_streams = 0
        limits = httpx2.Limits(max_keepalive_connections=int(keeps_alive))
        with httpx2.Client(base_url=self.url, limits=limits, timeout=60, trust_env=False) as client:
            while not enough.wait(pause):
                n_streams += 1
                try:
                    assert self._stream(client, n_tokens) == "a" * n_tokens
                except (AssertionError, httpx2.HTTPError) as error:
                    failures.append(f"{time.strftime('%X')} {error!r:.300}")
                    enough.wait(0.1)
        return n_streams

    def _stream(self, client, n_tokens):
        messages = [{"role": "user", "content": "Hello."}]
        body = {"messages": messages, "max_tokens": n_tokens, "stream": True, **ONLY_A}
        key = self.keys_in_use[client] = self.key
        reply = client.post("/v1/chat/completions", json=body, headers={"x-api-key": key})
        assert reply.text.endswith("data: [DONE]\n\n"), (reply.status_code, reply.text[-200:])
        lines = [line for line in reply.text.splitlines() if line.startswith("data: {")]
        chunks = [json.loads(line.removeprefix("data: ")) for line in lines]
        assert all("choices" in chunk for chunk in chunks), chunks[-1]
        return "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)

    def _service_answers(self):
        try:
            return httpx2.get(f"{self.url}/readyz", timeout=2, trust_env=False).is_success
        except httpx2.HTTPError:
            return False


class Pod:
    """A pod as it was when it was listed."""

    def __init__(self, manifest):
        metadata = manifest["metadata"]
        status = manifest["status"]
        conditions = {each["type"]: each["status"] for each in status.get("conditions", ())}
        self.name = metadata["name"]
        self.uid = metadata["uid"]
        self.url = f"http://{status.get('podIP')}:8080"
        self.is_ready = conditions.get("Ready") == "True" and "deletionTimestamp" not in metadata
        self.n_restarts = sum(each["restartCount"] for each in status.get("containerStatuses", ()))

    @property
    def log(self):
        """What its container has written, or nothing if that has not started."""
        try:
            return kubectl("logs", self.name)
        except AssertionError:
            return ""


def _is_up_to_date(workload):
    status = workload["status"]
    is_seen = status.get("observedGeneration") == workload["metadata"]["generation"]
    return is_seen and status.get("updatedReplicas") == workload["spec"]["replicas"]
