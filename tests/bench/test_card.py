"""The stages of `make gpu-check` that need no peer, on the simulated device."""

import re
import subprocess
import sys
from dataclasses import replace

import pytest
from gguf import GGMLQuantizationType

from bench.card.__main__ import TESTS, device_tests
from bench.card.model import write_filled_model
from bench.card.steps import figures, logged_costs
from bench.hollow_model import write_hollow_model
from bench.shapes import SHAPES
from protocol.costs import Costs
from tests.server import Server
from tests.simgpu.device import SimulatedGpus

SMALL = replace(
    SHAPES["thin-8b"], n_layers=2, n_heads=8, n_vocab=31_000, matrices=GGMLQuantizationType.Q8_0
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_filled_model(tmp_path_factory.mktemp("card") / "small.gguf", SMALL)


@pytest.fixture
def a_gpu(monkeypatch):
    for name, value in SimulatedGpus().environment.items():
        monkeypatch.setenv(name, value)


def python(*arguments):
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.run(command, cwd=TESTS.parent, capture_output=True, text=True)


def test_step_times_are_read_from_the_log_and_fitted_up_to_64_tokens():
    batches = tuple((n, 4e-3 + n * 50e-6) for n in (1, 2, 16, 64))
    costs = Costs((*batches, (512, 1.0)), cell=3e-9, copy_byte=4e-11)
    assert logged_costs(f"loaded\nworker 0: measured {costs}\nready") == costs
    assert list(figures(costs).values())[:3] == pytest.approx([4000, 50, 40])


def test_the_random_model_does_not_repeat_itself(model):
    with Server("-m", model, "-c", 512) as server:
        sampled = {"temperature": 0.8, "seed": 1, "n_predict": 100, "return_tokens": True}
        assert len(set(server.complete(**sampled).ok["tokens"])) > 80


def test_step_times_come_from_a_running_worker(model, a_gpu):
    done = python("bench.card", "steps", model)
    assert done.returncode == 0, done.stderr
    assert re.search(r"^each token in it.* -?\d", done.stdout, re.MULTILINE)


def test_logits_that_are_not_finite_fail_the_stage(tmp_path, a_gpu):
    path = write_hollow_model(tmp_path / "nan.gguf", SMALL)
    path.write_bytes(path.read_bytes()[:-100_000] + b"\xff" * 100_000)
    done = python("bench.card", "steps", path)
    assert (done.returncode, done.stdout, "Traceback" in done.stderr) == (1, "", False)


def test_a_reply_outlives_its_worker(model):
    done = python("bench.card", "--simulated", "failover", model)
    assert done.returncode == 0, done.stderr
    assert "Workers on CUDA0 and CUDA0" in done.stdout


def test_a_cpu_does_not_pass_for_a_card(model, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert "finds no GPU" in python("bench.card", "devices").stderr
    assert "on the CPU" in python("bench.card", "failover", model).stderr


def test_the_device_tests_are_those_on_the_machines_own_device():
    listed = python("pytest", "--collect-only", "-q", *device_tests()).stdout
    tests = [line for line in listed.splitlines() if "::" in line]
    assert tests
    assert all("own device" in test for test in tests)
