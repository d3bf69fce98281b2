"""Which GPUs there are. Each is probed by a child that sees it alone, so a bad one fails alone."""

import asyncio
import logging
import os
import re
import subprocess
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from worker.launcher.child import ask
from worker.launcher.facts import Gpu, LaunchError, Sighting

log = logging.getLogger("slotpool")

Look = Callable[[str], Awaitable[Sighting]]  # what a process sees with this CUDA_VISIBLE_DEVICES
_PATIENCE = 120


async def look(selector: str) -> Sighting:
    return await ask(Sighting, "devices", None, {"CUDA_VISIBLE_DEVICES": selector}, _PATIENCE)


def count_nvidia_gpus() -> int:
    listed = ""
    with suppress(OSError, subprocess.TimeoutExpired):
        listed = subprocess.run(
            ["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30
        ).stdout
    return len(
        re.findall(r"^GPU \d+", listed, re.MULTILINE) or [*Path("/dev").glob("nvidia[0-9]*")]
    )


def selectors(inherited: str | None, n_installed: int) -> list[str]:
    """An entry for each visible GPU. As in CUDA, the first entry that names none ends the list."""
    if inherited is None:
        return [str(index) for index in range(n_installed)]

    def names_a_gpu(entry: str) -> bool:
        return int(entry) < n_installed if entry.isdecimal() else entry.startswith(("GPU-", "MIG-"))

    entries = (entry.strip() for entry in inherited.split(","))
    return list(dict.fromkeys(takewhile(names_a_gpu, entries)))


async def find_gpus(visible: Sequence[str], look: Look = look) -> list[Gpu]:
    general = await look("")
    if visible and general.cuda_build:
        probes = (measure(Gpu(f"CUDA{n}", selector=entry), look) for n, entry in enumerate(visible))
        return list(await asyncio.gather(*probes))
    if visible and not general.gpus:
        log.warning(
            "This machine has a GPU, but llama-cpp-python was built without CUDA, so the model runs"
            " on the CPU. Put nvcc on PATH, remove .venv and run make again."
        )
    return list(general.gpus)


async def measure(gpu: Gpu, look: Look = look) -> Gpu:
    """The GPU as it is now."""
    try:
        seen = (await look(gpu.selector)).gpus
    except LaunchError as error:
        return replace(gpu, free=0, error=str(error))
    for found in seen:
        if found.name == ("CUDA0" if gpu.selector else gpu.name):
            return replace(found, name=gpu.name, selector=gpu.selector)
    return replace(gpu, free=0, error="the driver does not offer it")


async def discover() -> list[Gpu]:
    inherited = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = selectors(inherited, await asyncio.to_thread(count_nvidia_gpus))
    if inherited and inherited != "-1" and not visible:
        log.warning("CUDA_VISIBLE_DEVICES=%s names no GPU of this machine", inherited)
    return await find_gpus(visible)


async def list_devices() -> str:
    lines = [
        f"  {gpu.name}: {gpu.error or f'{gpu.description} ({gpu.free >> 20} MiB free)'}"
        for gpu in await discover()
    ]
    return "\n".join(["Available devices:", *(lines or ["  (none)"])])
