"""Workers that dial in over TCP, here on loopback."""

import pytest
import zmq
from zmq.auth import load_certificate

from protocol.codec import VERSION, decode_to_worker
from tests.dying.faults import FORCED, assert_whole
from tests.dying.hosts import assert_serves, gateway, host, make_keys, new_door
from tests.server import BIN, Command, eventually
from tests.tiny import tiny_model


def test_a_host_serves_a_gateway_with_no_model_and_rejoins_after_either_restarts(keys, tiny_path):
    door = new_door()
    with host(door, keys, keys, "-m", tiny_path) as first:
        with gateway(keys, door) as server:
            assert_serves(server)
        with gateway(keys, door) as server:
            assert_serves(server)
            first.process.kill()
            eventually(lambda: server.get("/health").status == 503)
            waiting = server.open("/completion", **FORCED)
            with host(door, keys, keys, "-m", tiny_path):
                assert_whole(next(waiting), waiting)
                assert [(w["id"], w["state"], w["restarts"]) for w in server.workers] == [
                    (0, "ready", 1)
                ]


def test_a_model_that_has_left_does_not_keep_the_gateway_unready(keys, tiny_path, tmp_path):
    door = new_door()
    with host(door, keys, keys, "-m", tiny_path, "-a", "old") as old, gateway(keys, door) as server:
        assert "no worker of 'new'" in server.get("/health?model=new").error(503)["message"]
        old.stop()
        eventually(lambda: server.get("/health").status == 503)
        with host(door, keys, keys, "-m", tiny_model(tmp_path / "new.gguf", seed=3), "-a", "new"):
            eventually(lambda: server.get("/health").status == 200)
            assert server.get("/health").ok["models"] == {"old": "down", "new": "ready"}
            assert server.complete().ok["model"] == "new"
            names = ("old", "new", "awaited")
            assert [server.get(f"/health?model={n}").status for n in names] == [503, 200, 503]


@pytest.fixture(scope="module")
def door():
    return new_door()


@pytest.fixture(scope="module")
def server(keys, door, tiny_path):
    with gateway(keys, door, "-m", tiny_path, "-c", 256, "-a", "tiny") as server:
        yield server


def test_a_host_adds_its_slots_to_the_local_ones(server, keys, door, tiny_path):
    with host(door, keys, keys, "-m", tiny_path):
        eventually(lambda: server.get("/props").ok["total_slots"] == 8)
        assert server.complete(id_slot=7).ok["id_slot"] == 7


@pytest.mark.usefixtures("server")
@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ("own key", "key is not among"),
        ("gateway key", "--gateway-key is not its key"),
        ("weights", "other weights"),
        ("context", "n_ctx differs"),
    ],
)
def test_a_refusal_says_what_is_wrong(keys, door, tiny_path, tmp_path, wrong, words):
    own, gateways = (
        make_keys(tmp_path) if wrong == name else keys for name in ("own key", "gateway key")
    )
    path = tiny_model(tmp_path / "other.gguf", seed=9) if wrong == "weights" else tiny_path
    with host(
        door, own, gateways, "-m", path, "-a", "tiny", "-c", 512 if wrong == "context" else 256
    ) as refused:
        assert refused.wait() == 1
        assert words in refused.log.splitlines()[-1]


def test_malformed_frames_are_dropped_and_another_version_is_told_so(server, keys, door):
    with zmq.Context() as context, context.socket(zmq.DEALER) as peer:
        peer.curve_publickey, peer.curve_secretkey = load_certificate(keys / "worker.key_secret")
        peer.curve_serverkey = load_certificate(keys / "gateway.key")[0]
        peer.connect(door)
        for parts in ([bytes([VERSION, 0xC1])], [b""], [bytes([VERSION]), b"more"], [b"\x63hello"]):
            peer.send_multipart(parts)
        assert "protocol version 99" in decode_to_worker(peer.recv()).reason
    assert server.log.count("dropped a frame") == 3
    assert_serves(server)


def test_keys_are_private_and_never_overwritten(keys):
    assert (keys / "gateway.key_secret").stat().st_mode & 0o077 == 0
    with Command(BIN / "slotpool-worker", "--make-keys", keys) as again:
        assert (again.wait(), "already exists" in again.log) == (1, True)
