"""A gateway with no model and two worker hosts, each of the three in its own network namespace."""

import http.client
import os
import socket
import subprocess
from contextlib import ExitStack, closing
from itertools import count

import pytest

from tests.deploy.programs import container_of, output_of, rendered_chart
from tests.server import BIN, PATIENCE, Command, Server, Stream, eventually, literal

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root makes network namespaces")

# Any token that is lost or repeated shows in this, and it takes far longer than a cut to write.
COUNTING = " ".join(map(str, range(6000)))
_numbers = count()


class Namespace:
    def __init__(self):
        self.name = f"slotpool-test-{os.getpid()}-{next(_numbers)}"
        self.inside = "ip", "netns", "exec", self.name
        output_of("ip", "netns", "add", self.name)

    def ip(self, command):
        output_of("ip", "-n", self.name, *command.split())

    def close(self):
        output_of("ip", "netns", "delete", self.name)


class Gateway(Server):
    """Its HTTP side is a socket file, which needs no route into its namespace."""

    def __init__(self, namespace, keys):
        self.namespace, self.path, self.headers = namespace, str(keys / "http.sock"), {}
        Command.__init__(
            self,
            *(*namespace.inside, BIN / "slotpool", "--host", self.path),
            *("--listen-workers", "tcp://0.0.0.0:5555"),
            *("--key", keys / "gateway.key_secret", "--allowed-keys", keys / "allowed"),
        )

    def begin(self, method, path, body=None, headers=None):
        connection = http.client.HTTPConnection("localhost")
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.settimeout(PATIENCE)
        connection.sock.connect(self.path)
        connection.request(method, path, body)
        return Stream(connection)

    @property
    def states(self):
        return [worker["state"] for worker in self.workers]


class Host(Command):
    def __init__(self, namespace, gateway, number, keys, model):
        self.namespace, self._far, self._cable = namespace, gateway.namespace, f"cable{number}"
        self._far.ip(f"link add {self._cable} type veth peer name eth0 netns {namespace.name}")
        self._far.ip(f"address add 10.0.{number}.1/24 dev {self._cable}")
        namespace.ip(f"address add 10.0.{number}.2/24 dev eth0")
        namespace.ip("link set eth0 up")
        self.set_link("up")
        super().__init__(
            *(*namespace.inside, BIN / "slotpool-worker", "-m", model),
            *("-t", 1, "-c", 32768, "-np", 1, "--connect", f"tcp://10.0.{number}.1:5555"),
            *("--key", keys / "worker.key_secret", "--gateway-key", keys / "gateway.key"),
        )

    def set_link(self, state):
        """With the link down, neither end is told: packets only stop arriving."""
        self._far.ip(f"link set {self._cable} {state}")


@pytest.fixture(scope="module")
def cluster(tiny_path, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys")
    output_of(BIN / "slotpool-worker", "--make-keys", keys)
    with ExitStack() as stack:
        first, *others = (stack.enter_context(closing(Namespace())) for _ in range(3))
        gateway = stack.enter_context(Gateway(first, keys))
        hosts = [
            stack.enter_context(Host(namespace, gateway, number, keys, tiny_path))
            for number, namespace in enumerate(others)
        ]

        def have_joined():
            for command in (gateway, *hosts):
                assert command.process.poll() is None, command.log
            return "slotpool is ready" in gateway.log and gateway.states == ["ready"] * 2

        eventually(have_joined)
        yield gateway, hosts


def test_the_readiness_probe_of_a_worker_pod_passes_only_where_workers_have_joined(cluster):
    _, hosts = cluster
    objects = rendered_chart("--set", "shape=pool,secrets.linkKeys=keys")
    (workers,) = [each for each in objects if each["kind"] == "StatefulSet"]
    probe = container_of(workers)["readinessProbe"]["exec"]["command"]
    assert eventually(lambda: subprocess.call([*hosts[0].namespace.inside, *probe]) == 0)
    with closing(Namespace()) as empty:
        assert subprocess.call([*empty.inside, *probe]) == 1


def test_a_worker_that_is_cut_off_in_mid_stream_loses_no_token_and_rejoins(cluster):
    gateway, hosts = cluster

    def generated(worker):
        return gateway.metric("slotpool_slot_generated_tokens_total", worker=str(worker))

    fields = {"prompt": "Count.", "grammar": literal(COUNTING), "stream": True}
    with closing(gateway.open("/completion", **fields)) as stream:
        text = next(stream)["content"]
        (writer,) = [worker for worker in gateway.workers if generated(worker["id"])]
        (host,) = [host for host in hosts if writer["pid"] in host.children]
        host.set_link("down")
        eventually(lambda: gateway.metric("slotpool_failovers_total") == 1)
        before_the_cut = generated(writer["id"])
        while len(text) < before_the_cut + 500:
            text += next(stream)["content"]
    assert COUNTING.startswith(text)
    assert gateway.metric("slotpool_worker_up") == 1

    host.set_link("up")
    eventually(lambda: gateway.states == ["ready"] * 2 and not gateway.busy_slots)
    assert gateway.workers[writer["id"]]["pid"] == writer["pid"]
    again = gateway.complete(grammar=literal("Back again."), id_slot=writer["id"])
    assert again.ok["content"] == "Back again."
    assert generated(writer["id"]) > before_the_cut
