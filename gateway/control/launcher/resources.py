"""This host's memory and cache tiers, and the measuring of models against them."""

import asyncio
import logging
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from gateway.config.router import RouterSettings
from gateway.control.launcher import discovery
from gateway.control.launcher.allocation import (
    NO_LIMIT,
    Allocation,
    allocate,
    looks_for_gpus,
    share_of_one,
)
from gateway.control.launcher.deployment import Deployment
from gateway.control.launcher.planning import Fetched
from gateway.control.launcher.processes import HostContext, ModelProcesses
from protocol.launch.facts import LaunchError
from protocol.launch.layout import HOST, MIB, Machine
from protocol.launch.model import ModelSettings
from worker.kv.disk import disk_tier
from worker.kv.host import host_tier
from worker.kv.store import FAULTS
from worker.probe import host
from worker.probe.groups import wants_gpus

log = logging.getLogger("slotpool")

_DISK_TIER_BYTES = 20 * 2**30
_ROUTERS_TIER_SHARE = 0.25  # of the free RAM, as nobody knows yet which models will want the rest


class Resources:
    def __init__(self, context: HostContext, router: RouterSettings | None) -> None:
        self.context, self.router = context, router
        self._ram = host.available_memory()
        self._has_looked = self._has_tier = False
        self._looking = asyncio.Lock()
        self._opened = ExitStack()

    @property
    def free_bytes(self) -> dict[str, int]:
        """The bytes of each device that models may have."""
        spared = self.router.margin * MIB if self.router else 0
        on_gpus = {gpu.name: max(gpu.free - spared, 0) for gpu in self.context.gpus}
        return on_gpus | {HOST: self._ram}

    async def prepare(self, models: Sequence[ModelSettings]) -> None:
        """Make the folders that the models name, and find the GPUs if one may use them."""
        for folder in filter(None, (settings.slot_save_path for settings in models)):
            _make_folder(folder)
        async with self._looking:
            for name, size in disk_sizes(models).items():
                if name not in self.context.disk_tiers:
                    if await asyncio.to_thread(_is_no_folder, Path(name)):
                        raise LaunchError(f"--cache-dir {name} is not a folder")
                    tier = await asyncio.to_thread(disk_tier, Path(name), size or _DISK_TIER_BYTES)
                    self.context.disk_tiers[name] = tier
            if not self._has_looked and any(map(looks_for_gpus, models)):
                self.context.gpus, self._has_looked = await discovery.discover(), True
        if self.router and models and not self._has_tier:
            usual = int(self._ram * _ROUTERS_TIER_SHARE)
            sizes = {None: usual, -1: NO_LIMIT}
            capacity = max(sizes.get(s.cache_ram, (s.cache_ram or 0) * MIB) for s in models)
            self._open_tier(capacity)
            self._ram -= min(capacity, usual)

    async def allocate(
        self, newcomers: Mapping[Deployment, Fetched], everyone: Collection[Deployment]
    ) -> Allocation:
        """Where they would go, in the room that those who stay for good leave."""
        others = [each for each in everyone if each not in newcomers]
        free_bytes = self._left_by(others)
        gpus = tuple(replace(gpu, free=free_bytes[gpu.name]) for gpu in self.context.gpus)
        models = [self._to_place(each.listed.settings) for each in newcomers]
        share = self._share(len(newcomers), others)
        return await allocate(models, [*newcomers.values()], Machine(gpus, free_bytes[HOST]), share)

    async def measure(
        self, newcomers: Mapping[Deployment, Fetched], everyone: Collection[Deployment]
    ) -> Allocation:
        """Decide, and give each its processes and places."""
        free_bytes = self._left_by(each for each in everyone if each not in newcomers)
        listed = {each: each.listed for each in newcomers}
        allocation = await self.allocate(newcomers, everyone)
        assignments = allocation.assignments([each.ids() for each in newcomers])
        if not self._has_tier and any(each.settings.generates for each in allocation.demands):
            self._open_tier(allocation.host_tier_bytes)
        parts = zip(newcomers, allocation.demands, allocation.held, assignments, strict=True)
        for deployment, demand, held, own in parts:
            deployment.processes = processes = ModelProcesses(demand, held, own, self.context)
            deployment.measured, deployment.places = listed[deployment], [{}] * len(own)
            if not deployment.fixed:
                deployment.places = _within(free_bytes, processes, len(own))
        for warning in allocation.arrangement.warnings:
            log.warning("%s", warning)
        return allocation

    def close(self) -> None:
        self._opened.close()

    def _to_place(self, settings: ModelSettings) -> ModelSettings:
        """A router's lone worker is measured on all GPUs, so that it can take any that is free."""
        on_gpus = self.context.gpus and wants_gpus(settings)
        anywhere = self.router and on_gpus and settings.workers == 1
        return replace(settings, workers=0) if anywhere else settings

    def _left_by(self, others: Iterable[Deployment]) -> Counter[str]:
        free_bytes = Counter(self.free_bytes)
        for other in others:
            if other.processes and other.stays:
                free_bytes -= other.processes.tokenizer_bytes
                for place in _kept_places(other):
                    free_bytes -= other.processes.bytes_at(place)
        return free_bytes

    def _share(self, n_newcomers: int, others: Sequence[Deployment]) -> float:
        """Of each device, leaving room for the models that may come to lie beside these."""
        if not self.router:
            return n_newcomers / (n_newcomers + sum(not other.processes for other in others))
        return share_of_one(self.router, n_newcomers + len(others), len(self.context.gpus))

    def _open_tier(self, capacity: int) -> None:
        """One with no room gives way to the first model that wants some."""
        self._has_tier = capacity > 0
        if self.context.host_tier and not capacity:
            return
        try:
            self.context.host_tier = self._opened.enter_context(host_tier(capacity))
        except FAULTS as error:
            if capacity:
                log.warning("the host tier is off: %s", error)


def _kept_places(deployment: Deployment) -> Iterable[int]:
    if not deployment.is_elastic:
        return range(len(deployment.places))
    return list(deployment.replicas)[:1] or [0]


def _within(
    free_bytes: Counter[str], processes: ModelProcesses, n_places: int
) -> list[dict[str, int]]:
    """Flags may have a model use up its margins, or map more than the RAM holds."""
    places = [processes.bytes_at(place) for place in range(n_places)]
    for place in places:  # any one may be the only one that runs
        place.update(processes.tokenizer_bytes)
    sharers = Counter(device for place in places for device in place)
    return [
        {device: min(n, free_bytes[device] // sharers[device]) for device, n in place.items()}
        for place in places
    ]


def disk_sizes(models: Sequence[ModelSettings]) -> dict[str, int]:
    """Models that name one folder share it, at the largest size that any gives."""
    sizes: dict[str, int] = {}
    for settings in models:
        if (folder := settings.cache_dir) and settings.generates:
            sizes[folder] = max(sizes.get(folder, 0), settings.cache_disk)
    return sizes


def _is_no_folder(path: Path) -> bool:
    return path.exists() and not path.is_dir()


def _make_folder(folder: str) -> None:
    try:
        Path(folder).mkdir(mode=0o700, parents=True, exist_ok=True)
    except FileExistsError:
        raise LaunchError(f"--slot-save-path {folder} is not a folder") from None
    except OSError as error:
        raise LaunchError(f"--slot-save-path {folder}: {error.strerror}") from None
