"""Which GPUs there are. NVIDIA's are probed each by its own child, so a bad one fails alone."""

import asyncio
import logging
import re
import subprocess
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from gateway.control.launcher.child import ask
from protocol.launch.backends import NO_GPUS, VARIABLES
from protocol.launch.facts import DeviceList, Gpu, LaunchError
from protocol.launch.visibility import inherited, name_among, showing
from worker.probe.host import gpu_makers

log = logging.getLogger("slotpool")

Look = Callable[[Mapping[str, str]], Awaitable[DeviceList]]  # what a child sees in this environment
_PATIENCE = 120
_OTHER_VULKAN_DEVICES = 4  # software ones, and second drivers: they count, but are not offered
_BACKENDS = {  # that drive a maker's GPUs, and what building the first of them takes
    "NVIDIA": (("CUDA", "Vulkan"), "the CUDA toolkit", "-DGGML_CUDA=ON"),
    "AMD": (("ROCm", "Vulkan"), "ROCm", "-DGGML_HIP=ON"),
    "Intel": (("Vulkan", "SYCL"), "glslc and Vulkan's headers", "-DGGML_VULKAN=ON"),
}


async def look(environment: Mapping[str, str]) -> DeviceList:
    return await ask(DeviceList, "devices", None, environment, _PATIENCE)


def nvidia_devices() -> list[str]:
    """Return an entry of CUDA_VISIBLE_DEVICES for each NVIDIA GPU, or each of its MIG slices."""
    listed = ""
    with suppress(OSError, subprocess.TimeoutExpired):
        listed = subprocess.run(
            ["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30
        ).stdout
    cards = re.findall(r"^GPU \d+.*(?:\n[ \t].*)*", listed, re.MULTILINE)
    if "(UUID: MIG-" not in listed:
        return [str(n) for n in range(len(cards or [*Path("/dev").glob("nvidia[0-9]*")]))]
    # CUDA's numbers count slices and cards differently from the driver's, so all go by UUID.
    uuids = (re.findall(r"\(UUID: ([^)]+)\)", card) for card in cards)
    return [uuid for own in uuids for uuid in own[1:] or own]


def selectors(listed: str | None, installed: Sequence[str]) -> list[str]:
    """An entry for each visible GPU. As in CUDA, the first entry that names none ends the list."""
    if listed is None:
        return list(installed)

    def names_a_gpu(entry: str) -> bool:
        if entry.isdecimal():
            return int(entry) < len(installed)
        return entry.startswith(("GPU-", "MIG-"))

    entries = (entry.strip() for entry in listed.split(","))
    return list(dict.fromkeys(takewhile(names_a_gpu, entries)))


async def discover() -> list[Gpu]:
    nvidia = await asyncio.to_thread(nvidia_devices)
    return await find_gpus(nvidia, gpu_makers() | {"NVIDIA"} if nvidia else gpu_makers())


async def find_gpus(nvidia: Sequence[str], makers: set[str], look: Look = look) -> list[Gpu]:
    """A card that two back ends offer belongs to the first. Warns of makers left with none."""
    general = await look(NO_GPUS)
    gpus = list(general.gpus)
    for backend in filter(general.backends.__contains__, VARIABLES):
        if backend == "CUDA" and nvidia:
            entries = enumerate(selectors(inherited(backend), nvidia))
            unseen = [Gpu(f"CUDA{n}", selector=entry) for n, entry in entries]
            found = await asyncio.gather(*(measure(gpu, look) for gpu in unseen))
        else:
            found = await _of_backend(backend, look)
        gpus += [gpu for gpu in found if not any(_same_card(gpu, known) for known in gpus)]
    discrete = any(not gpu.integrated for gpu in gpus)
    for maker in sorted(makers) if not discrete else ():
        if not any(gpu.backend in _BACKENDS[maker][0] for gpu in gpus):
            log.warning("%s", _why_unused(maker, general.backends))
    return gpus


async def measure(gpu: Gpu, look: Look = look) -> Gpu:
    """The GPU as it is now."""
    try:
        sighting = await look(showing([gpu]))
    except LaunchError as error:
        return replace(gpu, free=0, error=str(error))
    for found in sighting.gpus:
        if found.name == name_among(gpu, [gpu]):
            return replace(found, name=gpu.name, selector=gpu.selector)
    return replace(gpu, free=0, error="the driver does not offer it")


async def _of_backend(backend: str, look: Look) -> list[Gpu]:
    async def seen(selector: str) -> list[Gpu]:
        sighting = await look(showing([Gpu("", selector=selector, backend=backend)]))
        return [gpu for gpu in sighting.gpus if gpu.backend == backend]

    gpus = await seen("")
    if backend == "Vulkan" and inherited(backend) is None:
        # Its variable counts the driver's devices, and ggml's names count only those it accepts.
        numbers: dict[tuple[str, str], str] = {}
        cards = [(gpu.pci_id, gpu.description) for gpu in gpus]
        for number in map(str, range(len(gpus) + _OTHER_VULKAN_DEVICES) if cards[1:] else ()):
            for gpu in await seen(number):
                numbers.setdefault((gpu.pci_id, gpu.description), number)
            if len(numbers.keys() & cards) == len(cards):
                return [replace(gpu, selector=numbers[gpu.pci_id, gpu.description]) for gpu in gpus]
        return gpus
    entries = re.findall(r"[^, ]+", inherited(backend) or "") or map(str, range(len(gpus)))
    return [replace(gpu, selector=entry) for gpu, entry in zip(gpus, entries, strict=False)]


def _same_card(one: Gpu, other: Gpu) -> bool:
    return bool(one.pci_id) and one.pci_id.lower() == other.pci_id.lower()


def _why_unused(maker: str, built: Sequence[str]) -> str:
    backends, toolkit, flag = _BACKENDS[maker]
    unused = f"This machine has an {maker} GPU, which stays unused:"
    if not (backend := next(filter(built.__contains__, backends), "")):
        return (
            f"{unused} llama-cpp-python was built without {' or '.join(backends)}, or cannot start"
            f" it. Install {toolkit}, remove .venv and run make again; with pip, reinstall it with"
            f" CMAKE_ARGS={flag} and --no-cache-dir. -ngl 0 chooses the CPU."
        )
    if backend in VARIABLES and (listed := inherited(backend)) is not None:
        return f"{unused} {VARIABLES[backend]}={listed} names no GPU of this machine."
    return (
        f"{unused} {backend} finds no device. Check the driver, that this user may open the GPU's"
        " files in /dev, and that a container was given them."
    )


async def list_devices() -> str:
    lines = [
        f"  {gpu.name}: {gpu.error or f'{gpu.description} ({gpu.free >> 20} MiB free)'}"
        for gpu in await discover()
    ]
    return "\n".join(["Available devices:", *(lines or ["  (none)"])])
