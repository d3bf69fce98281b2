"""Find this host's GPUs. Each NVIDIA GPU has a probe of its own, so that a bad one fails alone."""

import asyncio
import logging
import re
import subprocess
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from gateway.control.launcher.probes import probe_devices
from protocol.launch.backends import NO_GPUS, VARIABLES
from protocol.launch.engine import find_engine
from protocol.launch.facts import DeviceList, Gpu, LaunchError
from protocol.launch.layout import MIB
from protocol.launch.visibility import (
    device_name_in_child,
    inherited_devices,
    visibility_environment,
)
from worker.probe.host import gpu_vendors

log = logging.getLogger("slotpool")

Probe = Callable[[Mapping[str, str]], Awaitable[DeviceList]]  # what a child sees in an environment

_OTHER_VULKAN_DEVICES = 4  # software ones, and second drivers: they count, but are not offered
_BACKENDS = {  # that drive a maker's GPUs
    "NVIDIA": ("CUDA", "Vulkan"),
    "AMD": ("ROCm", "Vulkan"),
    "Intel": ("Vulkan", "SYCL"),
}
_TOOLKITS = {  # that build a maker's first back end
    "NVIDIA": "the CUDA toolkit",
    "AMD": "ROCm",
    "Intel": "glslc and Vulkan's headers",
}


async def discover() -> list[Gpu]:
    """Return the GPUs that this process may use."""
    nvidia = await asyncio.to_thread(nvidia_devices)
    makers = gpu_vendors()
    if nvidia:
        makers = makers | {"NVIDIA"}
    return await find_gpus(nvidia, makers)


async def list_devices() -> str:
    """Return the output of --list-devices."""
    lines = []
    for gpu in await discover():
        summary = gpu.error or f"{gpu.description} ({gpu.free // MIB} MiB free)"
        lines.append(f"  {gpu.name}: {summary}")
    return "\n".join(["Available devices:", *(lines or ["  (none)"])])


def nvidia_devices() -> list[str]:
    """Return an entry of CUDA_VISIBLE_DEVICES for each NVIDIA GPU, or each of its MIG slices."""
    listed = ""
    with suppress(OSError, subprocess.TimeoutExpired):
        listed = subprocess.run(
            ["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30
        ).stdout
    cards = re.findall(r"^GPU \d+.*(?:\n[ \t].*)*", listed, re.MULTILINE)
    if "(UUID: MIG-" not in listed:
        n_cards = len(cards) or len(list(Path("/dev").glob("nvidia[0-9]*")))
        return [str(n) for n in range(n_cards)]
    # CUDA's numbers count slices and cards differently from the driver's, so all go by UUID.
    entries = []
    for card in cards:
        uuids = re.findall(r"\(UUID: ([^)]+)\)", card)  # the card's, and then its slices'
        entries += uuids[1:] or uuids
    return entries


def visible_selectors(variable: str | None, installed: Sequence[str]) -> list[str]:
    """Return an entry for each GPU that this value of CUDA_VISIBLE_DEVICES shows.

    As in CUDA, the first entry that names no GPU ends the list.
    """
    if variable is None:
        return list(installed)

    def names_a_gpu(entry: str) -> bool:
        if entry.isdecimal():
            return int(entry) < len(installed)
        return entry.startswith(("GPU-", "MIG-"))

    entries = (entry.strip() for entry in variable.split(","))
    return list(dict.fromkeys(takewhile(names_a_gpu, entries)))


async def find_gpus(
    nvidia: Sequence[str], makers: set[str], probe: Probe = probe_devices
) -> list[Gpu]:
    """Return the GPUs of all back ends, and warn of each of the `makers` that is left with none.

    A card that two back ends offer belongs to the first.
    """
    unhideable = await probe(NO_GPUS)
    gpus = list(unhideable.gpus)
    for backend in VARIABLES:
        if backend not in unhideable.backends:
            continue
        if backend == "CUDA" and nvidia:
            selectors = visible_selectors(inherited_devices(backend), nvidia)
            unprobed = [Gpu(f"CUDA{n}", selector=each) for n, each in enumerate(selectors)]
            found = await asyncio.gather(*(measure_gpu(gpu, probe) for gpu in unprobed))
        else:
            found = await _find_backend_gpus(backend, probe)
        gpus += [gpu for gpu in found if not any(_is_same_card(gpu, known) for known in gpus)]
    if all(gpu.integrated for gpu in gpus):
        for maker in sorted(makers):
            if not any(gpu.backend in _BACKENDS[maker] for gpu in gpus):
                log.warning("%s", _explain_unused(maker, unhideable))
    return gpus


async def measure_gpu(gpu: Gpu, probe: Probe = probe_devices) -> Gpu:
    """Return the GPU with the memory that is free now, or with its error."""
    try:
        devices = await probe(visibility_environment([gpu]))
    except LaunchError as error:
        return replace(gpu, free=0, error=str(error))
    for found in devices.gpus:
        if found.name == device_name_in_child(gpu, [gpu]):
            return replace(found, name=gpu.name, selector=gpu.selector)
    return replace(
        gpu, free=0, error=": ".join(["the driver does not offer it", *devices.problems])
    )


async def _find_backend_gpus(backend: str, probe: Probe) -> list[Gpu]:
    """Return a back end's GPUs, each with its entry in that back end's variable."""
    gpus = await _probe_selected(backend, "", probe)
    variable = inherited_devices(backend)
    if backend == "Vulkan" and variable is None:
        return await _number_vulkan_gpus(gpus, probe)
    selectors = re.findall(r"[^, ]+", variable or "") or [str(n) for n in range(len(gpus))]
    return [replace(gpu, selector=each) for gpu, each in zip(gpus, selectors, strict=False)]


async def _number_vulkan_gpus(gpus: list[Gpu], probe: Probe) -> list[Gpu]:
    """Find each GPU's selector by trial. If one is not found, none gets a selector.

    Vulkan's variable counts the driver's devices, and ggml's names count only those it accepts.
    """
    if len(gpus) < 2:
        return gpus
    cards = [(gpu.pci_id, gpu.description) for gpu in gpus]
    selectors: dict[tuple[str, str], str] = {}
    for number in range(len(gpus) + _OTHER_VULKAN_DEVICES):
        for gpu in await _probe_selected("Vulkan", str(number), probe):
            selectors.setdefault((gpu.pci_id, gpu.description), str(number))
        if len(selectors.keys() & cards) == len(cards):
            return [replace(gpu, selector=selectors[gpu.pci_id, gpu.description]) for gpu in gpus]
    return gpus


async def _probe_selected(backend: str, selector: str, probe: Probe) -> list[Gpu]:
    """Return the GPUs that a selector shows. An empty one shows all that this process may use."""
    devices = await probe(visibility_environment([Gpu("", selector=selector, backend=backend)]))
    return [gpu for gpu in devices.gpus if gpu.backend == backend]


def _is_same_card(one: Gpu, other: Gpu) -> bool:
    return bool(one.pci_id) and one.pci_id.lower() == other.pci_id.lower()


def _explain_unused(maker: str, seen: DeviceList) -> str:
    backends = _BACKENDS[maker]
    unused = f"This machine has an {maker} GPU, which stays unused:"
    for problem in seen.problems:
        if re.search("|".join(backends).replace("ROCm", "ROCm|HIP"), problem, re.IGNORECASE):
            is_driver = re.search(r"libcuda\.so|driver", problem)
            remedy = "Install or upgrade the GPU's driver." if is_driver else "Check its runtime."
            return f"{unused} {problem}. {remedy}"
    backend = next((each for each in backends if each in seen.backends), None)
    if backend is None:
        takes_wheel = maker == "NVIDIA" and find_engine().is_portable
        wheel = ", or pip install the slotpool_cuda wheel" if takes_wheel else ""
        return (
            f"{unused} the engine was built without {' or '.join(backends)}. With"
            f' {_TOOLKITS[maker]} installed, add --engine "$(slotpool-engine)"{wheel}.'
            " -ngl 0 chooses the CPU."
        )
    if backend in VARIABLES and inherited_devices(backend) is not None:
        setting = f"{VARIABLES[backend]}={inherited_devices(backend)}"
        return f"{unused} {setting} names no GPU of this machine."
    return (
        f"{unused} {backend} finds no device. Check the driver, that this user may open the GPU's"
        " files in /dev, and that a container was given them."
    )
