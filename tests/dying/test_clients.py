"""Clients that wait, leave, stall or come in too great a number."""

import json
import socket
from contextlib import closing

import pytest

from tests.dying.faults import FaultyServer
from tests.server import eventually, user


@pytest.fixture(scope="module")
def server(tiny_path):
    flags = ["--max-queue", 1, "--queue-timeout", 5, "--timeout", 2, "--sse-ping-interval", -1]
    with FaultyServer("-m", tiny_path, "-np", 1, "-b", 64, *flags) as server:
        yield server


@pytest.fixture(autouse=True)
def idle(server):
    eventually(lambda: not server.busy_slots)


@pytest.fixture
def occupied(server):
    with server.fault("seconds-a-token", 0.01):
        stream = server.open("/completion", prompt="hold")
        eventually(lambda: server.busy_slots)
        yield
        stream.close()


def waiting(server):
    return server.metric("slotpool_queue_depth")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("state", "n_prompt"), [("prefill", 1000), ("generating", 10)])
@pytest.mark.parametrize("route", ["/completion", "/v1/chat/completions"])
def test_a_client_that_leaves_frees_its_slot_within_two_steps(
    server, route, state, n_prompt, stream
):
    left = server.metric("slotpool_requests_total", outcome="cancelled")
    with server.fault("hold-at", 100):
        text = "0" * n_prompt
        client = server.open(
            route,
            prompt=text,
            messages=[user(text)],
            stream=stream,
            cache_prompt=False,
            ignore_eos=True,
        )
        eventually(
            lambda: [slot["state"] for slot in server.busy_slots if slot["n_past"] > 32] == [state]
        )
        client.close()
        eventually(lambda: server.metric("slotpool_requests_total", outcome="cancelled") > left)
        steps = server.metric("llamacpp:n_decode_total")
    eventually(lambda: not server.busy_slots)
    assert server.metric("llamacpp:n_decode_total") - steps <= 2


@pytest.mark.usefixtures("occupied")
def test_a_full_queue_refuses_and_a_client_that_leaves_makes_room(server):
    queued = server.open("/completion", prompt="a")
    eventually(lambda: waiting(server))
    refused = server.complete(stream=True)
    assert ("limit of 1" in refused.error(429)["message"], refused.headers["Retry-After"]) == (
        True,
        "1",
    )
    queued.close()
    eventually(lambda: not waiting(server))
    assert server.metric("slotpool_refusals_total", reason="queue_timeout") == 0


@pytest.mark.usefixtures("occupied")
def test_a_request_that_waits_too_long_gets_a_status_or_after_keep_alives_an_event(server):
    silent = server.complete(stream=True)
    assert ("limit of 5 s" in silent.error(503)["message"], silent.headers["Retry-After"]) == (
        True,
        "1",
    )
    pinged = server.complete(stream=True, sse_ping_interval=1)
    assert pinged.raw.startswith(b": keep-alive\n\n")
    assert [event["error"]["code"] for event in pinged.events] == [503]


@pytest.mark.usefixtures("occupied")
def test_agents_get_keep_alives_that_they_count(server):
    fields = {"stream": True, "sse_ping_interval": 0.1, "input": "a", "messages": [user("a")]}
    for route, kind in (("/v1/responses", "response.in_progress"), ("/v1/messages", "ping")):
        with closing(server.open(route, **fields)) as stream:
            assert [next(stream)["type"] for _ in range(5)][2:] == [kind] * 3


def test_a_batch_far_larger_than_the_queue_is_served(server):
    assert len(server.complete(["a"] * 2000, n_predict=1, response_fields=["index"]).ok) == 2000


def connected(server, head):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    client.connect(("127.0.0.1", server.port))
    client.sendall(b"POST /completion HTTP/1.1\r\nHost: here\r\n" + head)
    return client


def test_a_client_that_stops_reading_is_dropped(server):
    body = json.dumps({"prompt": "a", "stream": True, "n_probs": 256, "ignore_eos": True}).encode()
    with connected(server, b"Content-Length: %d\r\n\r\n%b" % (len(body), body)):
        eventually(lambda: server.busy_slots)
        eventually(lambda: not server.busy_slots)
    assert server.get("/slots").ok[0]["next_token"]["n_decoded"] < 60000


def test_a_client_that_never_finishes_its_request_is_dropped(server):
    with (
        connected(server, b"") as no_headers,
        connected(server, b"Content-Length: 9\r\n\r\n{") as no_body,
    ):
        assert no_body.recv(12) == b"HTTP/1.1 408"
        assert no_headers.recv(1) == b""
