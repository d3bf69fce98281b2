"""The hardware and the versions that a run's figures belong to."""

import os
import platform
import re
import subprocess
from importlib.metadata import version
from pathlib import Path

import psutil

from bench.rig import Rig
from worker.probe import host


def describe(rig: Rig) -> dict[str, str]:
    """Return the lines that head a report, by label."""
    names = re.findall(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    cpu = names[0] if names else platform.machine()
    parts = [f"{host.available_cpus().quota} cores of {cpu}"]
    parts += [f"{psutil.virtual_memory().total / 2**30:.0f} GiB"]
    parts += [gpu.description for gpu in rig.gpus]
    [placed] = rig.placements(1)
    peer = subprocess.run([rig.peer, "--version"], capture_output=True, text=True, check=True)
    lines = re.findall(r"^(?:version: |(?=built ))(.*)", peer.stdout + peer.stderr, re.MULTILINE)
    packages = [f"{name} {version(name)}" for name in ("slotpool", "llama-cpp-python", "aiohttp")]
    return {
        "hardware": ", ".join(parts),
        "load before": f"{os.getloadavg()[0]:.2f}",
        "one worker": f"{placed.threads} thread(s), on {placed.label}",
        "model": rig.model.name,
        "versions": ", ".join([*packages, f"Python {platform.python_version()}"]),
        "llama-server": ", ".join(lines),
    }
