"""A worker that is stopped or stuck is replaced. One that is only slow is not."""

import signal
import time

import pytest

from tests.dying.faults import FaultyServer, assert_whole
from tests.server import eventually, is_running

TIMEOUT = 5


@pytest.fixture(scope="module")
def server(tiny_path):
    with FaultyServer(
        "-m", tiny_path, "--workers", 2, "-np", 1, "-c", 1024, "--worker-timeout", TIMEOUT
    ) as server:
        yield server


def restarts(server):
    return sum(worker["restarts"] for worker in server.workers)


def test_a_stopped_worker_is_killed_and_its_stream_goes_on(server):
    server.wait_for_workers()
    pids = [worker["pid"] for worker in server.workers]
    with server.fault("hold-at", 12):
        stream = server.begun()
        stopped = server.signal_busy_worker(signal.SIGSTOP)
    assert_whole(*stream)
    assert "hung" in server.workers[stopped]["last_error"]
    assert not is_running(pids[stopped])


def test_a_step_that_never_returns_is_found(server):
    server.wait_for_workers()
    before = restarts(server)
    server.arm("hang-at", 12)
    assert_whole(*server.begun())
    assert restarts(server) == before + 1


def test_a_slow_load_and_a_slow_prefill_are_not_hangs(tiny_path):
    faults = {"hold-load": "", "seconds-a-token": 0.01}
    with FaultyServer(
        "-m", tiny_path, "-c", 1024, "--worker-timeout", TIMEOUT, faults=faults, wait=False
    ) as server:
        eventually(
            lambda: len(server.children) == 2 and server.workers and server.workers[0]["pid"]
        )
        assert (
            server.get("/health").error(503)["message"]
            == server.complete().error(503)["message"]
            == "Loading model"
        )
        time.sleep(TIMEOUT + 1)  # the passing of time is what is tested
        server.disarm("hold-load")
        server.wait_until_ready()
        assert server.complete([65] * 650, n_predict=1).ok["timings"]["prompt_ms"] > 1000 * TIMEOUT
        assert restarts(server) == 0
