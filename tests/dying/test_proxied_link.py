"""A host that reaches its gateway through a TCP proxy."""

import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

import pytest

from tests.dying.hosts import assert_serves, gateway, host, make_keys, new_door
from tests.server import eventually


class Relay(socketserver.BaseRequestHandler):
    """With no gateway behind it, it says its last words and hangs up."""

    def handle(self):
        try:
            behind = socket.create_connection(self.server.target)
        except ConnectionRefusedError:
            self.request.sendall(self.server.last_words)
            self.server.n_turned_away += 1
            return
        other = {self.request: behind, behind: self.request}
        with behind, suppress(ConnectionError):
            while data := (end := select.select(other, [], [])[0][0]).recv(2**16):
                other[end].sendall(data)


@contextmanager
def proxy_to(door, last_words=b""):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as proxy:
        proxy.target = "127.0.0.1", int(door.rpartition(":")[2])
        proxy.door = f"tcp://127.0.0.1:{proxy.server_address[1]}"
        proxy.last_words, proxy.n_turned_away, proxy.daemon_threads = last_words, 0, True
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


def outlast_an_outage(dialling, proxy, n_tries):
    proxy.n_turned_away = 0

    def has_tried():
        assert dialling.process.poll() is None, dialling.log
        return proxy.n_turned_away >= n_tries

    eventually(has_tried)


@pytest.mark.parametrize(
    ("last_words", "n_tries"), [(b"", 100), (b"HTTP/1.0 503 Service Unavailable\r\n\r\n", 20)]
)
def test_a_host_keeps_trying_while_the_gateway_is_down(keys, tiny_path, last_words, n_tries):
    door = new_door()
    with (
        proxy_to(door, last_words) as proxy,
        host(proxy.door, keys, keys, "-m", tiny_path) as dialling,
    ):
        for _ in ("before it has joined", "and after"):
            outlast_an_outage(dialling, proxy, n_tries)
            with gateway(keys, door) as server:
                assert_serves(server)
        assert f"answers at {proxy.door}; still trying" in dialling.log
        assert "is down" not in dialling.log


def test_a_wrong_gateway_key_is_named_once_the_gateway_is_up(keys, tiny_path, tmp_path):
    door = new_door()
    with (
        proxy_to(door) as proxy,
        host(proxy.door, keys, make_keys(tmp_path), "-m", tiny_path) as dialling,
    ):
        eventually(lambda: "still trying" in dialling.log)
        with gateway(keys, door, wait=False):
            assert dialling.wait() == 1
        assert "--gateway-key is not its key" in dialling.log.splitlines()[-1]
