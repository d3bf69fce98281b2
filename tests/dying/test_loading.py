"""Deaths before a worker is ready."""

import psutil
import pytest

from tests.dying.faults import FaultyServer
from tests.server import BIN, Command, eventually


def test_a_death_while_loading_is_tried_again(tiny_path):
    with FaultyServer("-m", tiny_path, "-c", 256, faults={"die-loading": ""}) as server:
        assert (server.complete().ok["tokens_predicted"], server.workers[0]["restarts"]) == (16, 1)


def test_a_killed_probe_is_run_again(tiny_path):
    faults = {"kill-probe-model": "", "kill-probe-layout": ""}
    with FaultyServer("-m", tiny_path, "-c", 256, faults=faults) as server:
        assert (server.complete().ok["tokens_predicted"], server.armed) == (16, set())


def test_a_sighup_just_after_the_port_opens_does_not_end_the_command(tiny_path):
    with FaultyServer("-m", tiny_path, "-c", 256, faults={"hang-up-listening": ""}) as server:
        assert (server.complete().ok["tokens_predicted"], server.armed) == (16, set())


def test_one_bad_worker_backs_off_in_plain_sight_and_stops_no_other(tiny_path):
    with FaultyServer(
        "-m", tiny_path, "-c", 256, "--workers", 2, faults={"broken-0": ""}, wait=False
    ) as server:
        eventually(lambda: "next try in 1 s" in server.log and "ready at" in server.log)
        bad, good = server.workers
        assert (bad["state"] != "ready", bad["restarts"] >= 3, good["state"]) == (
            True,
            True,
            "ready",
        )
        assert "SIGKILL" in bad["last_error"]
        assert server.complete().ok["id_slot"] >= 4
        server.disarm("broken-0")
        server.wait_for_workers()


def test_health_names_the_model_that_has_no_worker(tiny_path, tmp_path):
    tables = (f'[[models]]\nalias = "{name}"\nmodel = "{tiny_path}"\n' for name in "ab")
    (config := tmp_path / "pool.toml").write_text("".join(tables))
    with FaultyServer("--config", config, "-c", 256) as server:
        [worker] = server.get("/workers?model=b").ok
        server.arm(f"broken-{worker['id']}")
        psutil.Process(worker["pid"]).kill()
        eventually(lambda: server.get("/health").status == 503)
        assert server.get("/health").error(503)["message"] == "no worker is up for b"


def test_a_worker_that_can_never_load_ends_the_command(tiny_path):
    with FaultyServer("-m", tiny_path, "-c", 256, faults={"broken-0": ""}, wait=False) as server:
        assert server.wait() == 1
        assert (
            "failed to load: it was killed by SIGKILL; there may be too little memory" in server.log
        )


def test_an_illegal_instruction_is_worked_around_with_advice(tiny_path):
    with FaultyServer("-m", tiny_path, "-c", 256, faults={"illegal": ""}) as server:
        assert server.complete().ok["tokens_predicted"] == 16
        assert "-fno-tree-dse" in server.log


@pytest.mark.parametrize("n_spare", [-100, 0, 3])
def test_a_process_that_cannot_be_started_is_tried_again(tiny_path, n_spare):
    with FaultyServer("-m", tiny_path, "-c", 256) as server:
        gateway, pid = psutil.Process(server.process.pid), server.workers[0]["pid"]
        limits = gateway.rlimit(psutil.RLIMIT_NOFILE)
        gateway.rlimit(psutil.RLIMIT_NOFILE, (max(gateway.num_fds() + n_spare, 8), limits[1]))
        psutil.Process(pid).kill()
        eventually(lambda: "cannot start a process" in server.log)
        assert "cannot start a process: Too many open files; raise ulimit -n" in server.log
        gateway.rlimit(psutil.RLIMIT_NOFILE, limits)
        assert server.complete().ok["tokens_predicted"] == 16


@pytest.mark.parametrize("command", ["slotpool", "slotpool-worker"])
def test_too_few_files_to_start_are_named(command):
    with Command("sh", "-c", 'ulimit -n 20; exec "$0" -m x', BIN / command) as run:
        assert (run.wait(), "ulimit -n allows 20 open files" in run.log) == (1, True)
