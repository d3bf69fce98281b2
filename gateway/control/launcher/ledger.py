"""The memory ledger: what each device of this host holds, and what is reserved on it."""

import asyncio
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gateway.control.launcher import discovery
from gateway.control.launcher.cores import Allotment
from protocol.launch.facts import Gpu
from protocol.launch.layout import HOST, MIB, Demand, Layout, Machine
from protocol.launch.model import ModelSettings
from protocol.model_status import GpuUse
from worker.probe import host

NO_LIMIT = 2**62
_HOST_TIER_SHARE = 0.25  # of the free RAM, as nobody knows yet which models will want the rest

PlacesByModel = Mapping[str, Collection[int]]


@dataclass(eq=False)
class Assignment:
    """The GPUs, sizes and cores of one worker. They outlive its processes.

    A model has one for each *place* where a worker may run, and a place is an index of that list.
    """

    id: int
    cores: Allotment
    layout: Layout
    host_bytes: int
    n_shrinks: int = 0  # after loads that ran out of memory


class _Reservation(NamedTuple):
    demand: Demand
    assignments: Sequence[Assignment]  # their layouts follow a reload, or a load that must shrink
    granted: list[dict[str, int]]  # the bytes of each place, as `reconcile` counts them


class MemoryLedger:
    """The one account of this host's memory, in bytes by the name of a device.

    A pinned model has its bytes for good. `reconcile` shares out the rest among the other models.
    """

    def __init__(self, ram: int, gpus: Sequence[Gpu] = (), gpu_margin: int = 0) -> None:
        self.gpus = gpus  # each with the bytes that were free when it was found
        self.gpu_margin = gpu_margin
        self._ram = ram
        self._host_tier_bytes = 0
        self._reservations: dict[str, _Reservation] = {}

    @property
    def capacity(self) -> dict[str, int]:
        """The bytes of each device that models may have."""
        on_gpus = {gpu.name: max(gpu.free - self.gpu_margin, 0) for gpu in self.gpus}
        return on_gpus | {HOST: self._ram - self._host_tier_bytes}

    def reserve_host_tier(self, models: Sequence[ModelSettings]) -> int:
        """Set RAM aside for a host tier that is sized before the models, and return its size.

        A larger --cache-ram reserves no more than the default, so that models still find room.
        """
        default = int(self._ram * _HOST_TIER_SHARE)
        size = max(cache_ram_bytes(settings, default) for settings in models)
        self._host_tier_bytes = min(size, default)
        return size

    def reserve(
        self, demand: Demand, assignments: Sequence[Assignment], pinned: PlacesByModel
    ) -> list[dict[str, int]]:
        """Enter a measured model, and return the bytes that each of its places is granted.

        Flags may have a model use up its margins, or map more than the RAM holds. It is granted
        no more than the `pinned` places leave, so that it can always start beside them.
        """
        free = Counter(self.capacity)
        for name, places in pinned.items():
            for place in places:
                free -= Counter(self._reservations[name].granted[place])
        needs = [self._place_bytes(demand, assignment) for assignment in assignments]
        for need in needs:  # any worker may be the only one, so each counts the tokenizer
            need[HOST] += demand.files.tokenizer_bytes
        n_sharing = Counter(device for need in needs for device in need)
        granted = [
            {device: min(n, free[device] // n_sharing[device]) for device, n in need.items()}
            for need in needs
        ]
        self._reservations[demand.settings.name] = _Reservation(demand, assignments, granted)
        return granted

    def release(self, name: str) -> None:
        self._reservations.pop(name, None)

    def left_by(self, pinned: PlacesByModel) -> Machine:
        """Return the memory that the `pinned` places leave, in which other models are placed."""
        free = Counter(self.capacity)
        for name, places in pinned.items():
            demand, assignments, _ = self._reservations[name]
            free -= Counter({HOST: demand.files.tokenizer_bytes})
            for place in places:
                free -= self._place_bytes(demand, assignments[place])
        return self.machine_with(free)

    def machine_with(self, free: Mapping[str, int]) -> Machine:
        """Return this host as placement takes it, with so many bytes free."""
        gpus = tuple(replace(gpu, free=free.get(gpu.name, 0)) for gpu in self.gpus)
        return Machine(gpus, free.get(HOST, 0))

    def gpu_use(self, running: PlacesByModel) -> list[GpuUse]:
        """Return what the `running` workers take of each GPU, without their margins."""
        taken = {gpu.name: Counter[str]() for gpu in self.gpus}
        for name, places in running.items():
            for place in places:
                layout = self._reservations[name].assignments[place].layout
                for gpu in layout.all_gpus:
                    taken[gpu.name][name] += layout.usage[gpu.name].own
        return [GpuUse(gpu.name, gpu.description, gpu.free, +taken[gpu.name]) for gpu in self.gpus]

    def worker_bytes(
        self, settings: ModelSettings, layouts: Iterable[Layout], share: float = 1
    ) -> Counter[str]:
        """Return a share of these workers' bytes on each device, plus their --fit-target."""
        margins = {gpu.name: settings.margin(n) for n, gpu in enumerate(self.gpus)}
        taken = Counter[str]()
        for layout in layouts:
            for device, used in layout.usage.items():
                taken[device] += int(share * used.own) + margins.get(device, 0)
        return taken

    async def probe_replacement_room(
        self, settings: ModelSettings, layouts: Sequence[Layout]
    ) -> dict[str, int]:
        """Return the bytes that will be free once these running workers have ended."""
        free = await probe_free_memory(layouts)
        limits = {gpu.name: gpu.free for gpu in self.gpus} | {HOST: NO_LIMIT}
        taken = self.worker_bytes(settings, layouts)
        return {device: min(free[device] + n, limits[device]) for device, n in taken.items()}

    def _place_bytes(self, demand: Demand, assignment: Assignment) -> Counter[str]:
        taken = self.worker_bytes(demand.settings, [assignment.layout])
        taken[HOST] += assignment.layout.usage[HOST].mapped
        return taken


async def probe_free_memory(layouts: Iterable[Layout]) -> dict[str, int]:
    """Ask these workers' devices what is free now, which counts other programs too."""
    gpus = {gpu.name: gpu for layout in layouts for gpu in layout.all_gpus}
    measured = await asyncio.gather(*map(discovery.measure_gpu, gpus.values()))
    return Machine(tuple(measured), host.available_memory()).free


def cache_ram_bytes(settings: ModelSettings, default: int) -> int:
    """Return --cache-ram in bytes."""
    if settings.cache_ram is None:
        return default
    return NO_LIMIT if settings.cache_ram == -1 else settings.cache_ram * MIB
