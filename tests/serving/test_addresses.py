"""Which clients each value of --host takes."""

import socket
import uuid

import pytest

from tests.server import Server

pytestmark = pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="there is no IPv6")


@pytest.mark.parametrize(
    ("hosts", "takes_ipv4"),
    [("::", True), ("[::],s.sock", True), ("::,127.0.0.1", True), ("::,127.0.0.2", False)],
)
def test_the_ipv6_wildcard_takes_ipv4_unless_another_address_is_listed(
    tiny_path, tmp_path, hosts, takes_ipv4
):
    flags = ["-m", tiny_path, "-c", 256, "--host", hosts, "--api-key", uuid.uuid4()]
    with Server(*flags, cwd=tmp_path) as server:
        socket.create_connection(("::1", server.port)).close()
        if takes_ipv4:
            assert server.get("/health").ok == {"status": "ok"}
        else:
            with pytest.raises(ConnectionRefusedError):
                server.get("/health")
