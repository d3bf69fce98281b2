"""A gateway and the hosts that dial it, as real commands on loopback."""

import subprocess

from tests.dying.faults import FORCED, assert_whole
from tests.server import BIN, Command, Server, free_port


def new_door():
    return f"tcp://127.0.0.1:{free_port()}"


def make_keys(folder):
    subprocess.run(
        [BIN / "slotpool-worker", "--make-keys", folder], check=True, capture_output=True
    )
    return folder


def gateway(keys, door, *flags, **options):
    link = [
        "--listen-workers",
        door,
        "--key",
        keys / "gateway.key_secret",
        "--allowed-keys",
        keys / "allowed",
    ]
    return Server(*link, *flags, **options)


def host(door, own, gateways, *flags, **options):
    link = [
        "--connect",
        door,
        "--key",
        own / "worker.key_secret",
        "--gateway-key",
        gateways / "gateway.key",
    ]
    return Command(BIN / "slotpool-worker", *link, "-t", 1, "-c", 256, *flags, **options)


def assert_serves(server):
    stream = server.open("/completion", **FORCED)
    assert_whole(next(stream), stream)
