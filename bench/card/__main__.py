"""Run one stage of `make gpu-check`: python -m bench.card [--simulated] STAGE [ARGUMENTS]."""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from bench.card import failover, steps
from bench.card.model import write_filled_model
from bench.cards import H100
from bench.client import BadReply
from bench.processes import SLOTPOOL
from bench.shapes import SHAPES
from gateway.engines.cache import output_of
from tests.simgpu.device import SimulatedGpus

TESTS = Path(__file__).parents[2] / "tests"
_MOST_TESTS_AT_ONCE = 4


def device_tests() -> list[str]:
    """Return pytest's arguments for the tests that run on this machine's GPU.

    The files are listed because importing the others needs more packages.
    """
    files = [path for path in TESTS.glob("*/test_*.py") if "env=device" in path.read_text()]
    return [*sorted(map(str, files)), "-k", "own and device"]


def _list_devices() -> None:
    commit = output_of("git", "describe", "--always", "--dirty").strip()
    print(f"slotpool {commit or 'outside git'}")
    listed = subprocess.run([*SLOTPOOL, "--list-devices"], stdout=subprocess.PIPE, text=True).stdout
    print(listed, end="")
    if not re.search(r"\d MiB free", listed):
        sys.exit(
            "The build finds no GPU. Is the driver as new as the toolkit, and the card visible?"
        )


def _write_model(path: str, shape: str) -> None:
    size = write_filled_model(Path(path), SHAPES[shape]).stat().st_size
    print(f"{shape} in {SHAPES[shape].matrices.name}, with random weights: {size / 1e9:.2f} GB")


def _run_tests() -> None:
    n = min(len(os.sched_getaffinity(0)), _MOST_TESTS_AT_ONCE)
    options = ["-q", "--tb=line", f"-n{n}", "--dist=loadfile", "-pno:cacheprovider"]
    _exec(sys.executable, "-m", "pytest", *options, *device_tests())


def _show_layout(model: str) -> None:
    os.dup2(1, 2)
    _exec(*SLOTPOOL, "--check", "-m", model)


def _exec(*command: str) -> None:
    os.execv(command[0], command)


STAGES: dict[str, Callable[..., None]] = {
    "devices": _list_devices,
    "model": _write_model,
    "layout": _show_layout,
    "steps": lambda model: steps.measure(Path(model)),
    "failover": lambda model: failover.check(Path(model)),
    "tests": _run_tests,
    "bench": lambda *options: _exec(sys.executable, "-m", "bench", *options),
}


def main() -> None:
    stage, *arguments = (word for word in sys.argv[1:] if word != "--simulated")
    if "--simulated" in sys.argv and stage != "model":  # it may run before the build
        # The tests' models are small enough to compute; an 8B is not.
        gpus = SimulatedGpus() if stage == "tests" else H100
        os.environ |= gpus.environment
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no server is left behind
    try:
        STAGES[stage](*arguments)
    except BadReply as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
