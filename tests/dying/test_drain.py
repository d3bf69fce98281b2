"""SIGTERM."""

import http.client
import json
import signal

from tests.dying.faults import FORCED, FaultyServer, assert_whole
from tests.server import eventually, is_running


def draining(server):
    server.process.terminate()
    eventually(lambda: server.get("/health").status == 503)


def open_connection(server):
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.request("GET", "/livez")
    connection.getresponse().read()
    return connection


def test_a_drain_finishes_what_was_admitted_even_through_a_death(tiny_path):
    with FaultyServer("-m", tiny_path, "-c", 256, "-np", 1) as server:
        with server.fault("hold-at", 12):
            running, queued = server.begun(), server.open("/completion", **FORCED)
            eventually(lambda: server.metric("slotpool_queue_depth"))
            direct, proxied = open_connection(server), open_connection(server)
            draining(server)
            direct.request("POST", "/completion", json.dumps({"prompt": "a", "n_predict": 1}))
            proxied.request("POST", "/completion", json.dumps(FORCED), {"Via": "1.1 proxy"})
            assert proxied.getresponse().status == 503
            refused = server.complete()
            assert (
                refused.status,
                refused.headers["Retry-After"],
                server.get("/livez").status,
            ) == (503, "1", 200)
            server.signal_busy_worker(signal.SIGKILL)
            children = server.children
        assert_whole(*running)
        assert_whole(next(queued), queued)
        last = direct.getresponse()  # a connection that was open has nowhere else to go
        assert (last.status, last.headers["Connection"]) == (200, "close")
        assert server.wait() == 0
        assert not any(map(is_running, children))


def test_a_drain_that_runs_out_of_time_ends_streams_with_an_error(tiny_path):
    with FaultyServer(
        "-m", tiny_path, "-c", 256, "--drain-timeout", 0.2, faults={"hold-at": 12}
    ) as server:
        _, rest = server.begun()
        server.process.terminate()
        assert list(rest)[-1]["error"]["code"] == 503
        assert server.wait() == 0


def test_a_second_signal_ends_it_now(tiny_path):
    flags = ["--drain-timeout", 3600, "--worker-timeout", 3600]
    with FaultyServer("-m", tiny_path, "-c", 256, *flags, faults={"hold-at": 12}) as server:
        (_, rest), children = server.begun(), server.children
        draining(server)
        server.process.send_signal(signal.SIGINT)
        assert server.wait() == 0
        assert "shut down" in list(rest)[-1]["error"]["message"]
        assert not any(map(is_running, children))
