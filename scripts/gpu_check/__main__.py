"""Build for this machine's GPU, test and measure on it, and write one report.

Run it again to go on from where it was. docs/gpu-check.md has the rest.
"""

import argparse
import math
import os
import shlex
import sys

from gateway.engines.toolchain import Host
from scripts.gpu_check.bundle import ROOT
from scripts.gpu_check.cublas import borrowed_cublas
from scripts.gpu_check.plan import plan
from scripts.gpu_check.runner import Runner
from scripts.gpu_check.stages import Journal


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m scripts.gpu_check", description=__doc__)
    add = parser.add_argument
    add("--wait", type=_count, metavar="SECONDS", help="return after so long; the run goes on")
    add("--runs", type=_count, default=3, help="of each contender in a benchmark (default 3)")
    add("--again", nargs="+", default=[], metavar="STAGE", help="repeat these, and what needs them")
    add("--shape", choices=("llama-8b", "thin-8b"), default="llama-8b", help="of the model")
    add("--simulated", action="store_true", help="rehearse on a simulated GPU")
    options = parser.parse_args()
    if options.simulated:
        os.environ["CMAKE_ARGS"] = "-DGGML_CUDA=OFF"  # the simulated device plugs into a CPU build
    elif flags := borrowed_cublas(Host(dict(os.environ)), sys.path):
        os.environ["CMAKE_ARGS"] = f"{shlex.join(flags)} {os.environ.get('CMAKE_ARGS', '')}"
    os.chdir(ROOT)
    folder = ROOT / ".gpu-check"
    journal = Journal(folder, plan(folder, options.shape, options.runs, options.simulated))
    if unknown := [name for name in options.again if name not in journal.stages]:
        parser.error(f"no stage is {unknown[0]!r}; choose from {', '.join(journal.stages)}")
    return Runner(folder, journal, options.simulated).attend(
        options.wait or math.inf, options.again
    )


if __name__ == "__main__":
    sys.exit(main())
