"""Place every model of this host, start its processes, replace them on request, and end them."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path
from typing import NamedTuple

from worker.kv.disk import disk_tier
from worker.kv.host import host_tier
from worker.kv.store import FAULTS
from worker.launcher import discovery, host, planning
from worker.launcher.crew import Crew, Seat, Surroundings
from worker.launcher.facts import LaunchError, ModelFiles
from worker.launcher.placement.cores import Claim, allot
from worker.launcher.placement.fitting import uses_cpu
from worker.launcher.placement.groups import wants_gpus
from worker.launcher.placement.layout import HOST, MIB, Arrangement, Demand, Machine
from worker.launcher.placement.table import table
from worker.launcher.supervisor import Watcher
from worker.settings.model import ModelSettings
from worker.settings.spec import DiskTier, GatewayAddress, HeldFile, HostTier

log = logging.getLogger("slotpool")

_HOST_TIER_SHARE = 0.5  # of the RAM that the workers leave
_NO_LIMIT = 2**62
_DISK_TIER_BYTES = 20 * 2**30


class Decision(NamedTuple):
    demands: list[Demand]
    held: list[tuple[HeldFile, ...]]  # of each model
    machine: Machine
    arrangement: Arrangement

    def host_bytes(self, settings: ModelSettings) -> int:
        """--cache-ram is for the host. This is what one of the model's workers adds to its tier.

        With 0 it keeps no conversation there, but still needs the default room for checkpoints.
        """
        if not settings.cache_ram:
            total = int(max(dict(self.arrangement.left)[HOST], 0) * _HOST_TIER_SHARE)
        else:
            total = settings.cache_ram * MIB if settings.cache_ram >= 0 else _NO_LIMIT
        pairs = zip(self.demands, self.arrangement.workers, strict=True)
        n_workers = sum(len(own) for demand, own in pairs if demand.settings.generates)
        return total // n_workers if settings.generates else 0

    @property
    def host_tier_bytes(self) -> int:
        pairs = zip(self.demands, self.arrangement.workers, strict=True)
        parts = (
            self.host_bytes(demand.settings) * len(own)
            for demand, own in pairs
            if demand.settings.cache_ram != 0
        )
        return min(sum(parts), _NO_LIMIT)

    def __str__(self) -> str:
        names = [demand.settings.name for demand in self.demands]
        return table(names, self.arrangement, self.host_tier_bytes)


async def choose(models: Sequence[ModelSettings]) -> Decision:
    """Fetch the files, find the GPUs and place the workers. No weights are loaded."""

    async def fetch_all() -> list[tuple[ModelFiles, tuple[HeldFile, ...]]]:
        return [await planning.fetch(settings) for settings in models]

    if any(settings.cache_disk and not settings.cache_dir for settings in models):
        raise LaunchError("--cache-disk needs --cache-dir, the folder that it limits")
    fetching = asyncio.create_task(fetch_all())
    try:
        on_gpus = any(wants_gpus(s) or s.draft_devices or s.projector_device for s in models)
        gpus = await discovery.discover() if on_gpus else []
        fetched = await fetching
    finally:
        fetching.cancel()
        await asyncio.gather(fetching, return_exceptions=True)
    demands = [Demand(s, files) for s, (files, _) in zip(models, fetched, strict=True)]
    projectors = filter(None, (files.projector_header for files, _ in fetched))
    for_tokenizers = sum(header.weights_bytes for header in projectors)  # each loads a copy
    machine = Machine(tuple(gpus), host.available_memory() - for_tokenizers)
    held = [own for _, own in fetched]
    arrangement = await planning.arranged(demands, machine, [file for own in held for file in own])
    for warning in arrangement.warnings:
        log.warning("%s", warning)
    return Decision(demands, held, machine, arrangement)


class Launcher:
    def __init__(
        self,
        models: Sequence[ModelSettings],
        route: GatewayAddress,
        watcher: Watcher,
        verbose: bool,
    ) -> None:
        self._settings, self._route, self._watcher, self._verbose = models, route, watcher, verbose
        self._crews: list[Crew] = []
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # by device
        self._rolling = asyncio.Lock()
        self._opened = ExitStack()

    async def start(self) -> None:
        """Returns when each model has a worker. Raises LaunchError if one cannot have any."""
        if not self._settings:
            return
        for folder in filter(None, (settings.slot_save_path for settings in self._settings)):
            _make_folder(folder)
        disks = await asyncio.to_thread(_disk_tiers, self._settings)
        choice = await choose(self._settings)
        shared = self._host_tier(choice.host_tier_bytes), disks
        around = Surroundings(
            self._route, self._watcher, self._verbose, choice.machine.gpus, *shared
        )
        parts = zip(choice.demands, choice.held, _seats(choice), strict=True)
        self._crews = [Crew(demand, held, seats, around) for demand, held, seats in parts]
        print(choice, flush=True)
        try:
            async with asyncio.TaskGroup() as starts:
                for crew in self._crews:
                    starts.create_task(self._start(crew))
        except* LaunchError as errors:
            raise errors.exceptions[0] from None

    async def roll(self) -> None:
        async with self._rolling:
            try:
                for crew in self._crews:
                    await crew.roll()
            except LaunchError as error:
                log.error("the reload stopped: %s", error)
            else:
                log.info("the reload is complete")

    async def save(self) -> None:
        await asyncio.gather(*(crew.save() for crew in self._crews))

    async def stop(self) -> None:
        with self._opened:
            await asyncio.gather(*(crew.stop() for crew in self._crews))

    def _host_tier(self, capacity: int) -> HostTier | None:
        try:
            return self._opened.enter_context(host_tier(capacity))
        except FAULTS as error:
            log.warning("no conversation is kept in host memory: %s", error)
            return None

    async def _start(self, crew: Crew) -> None:
        """Models that share a device load in turn, as each times itself there."""
        async with AsyncExitStack() as turns:
            for device in sorted(crew.devices):
                await turns.enter_async_context(self._turns[device])
            await crew.start()


def _seats(choice: Decision) -> list[list[Seat]]:
    models = list(zip(choice.demands, choice.arrangement.workers, strict=True))
    claims = [Claim(d.settings, each.gpus, uses_cpu(d, each)) for d, own in models for each in own]
    places = enumerate(allot(claims, host.available_cpus()))
    return [
        [Seat(*next(places), layout, choice.host_bytes(demand.settings)) for layout in own]
        for demand, own in models
    ]


def _disk_tiers(models: Sequence[ModelSettings]) -> dict[str, DiskTier]:
    """Models that name one folder share it, at the largest size that any gives."""
    sizes: dict[str, int] = {}
    for settings in models:
        if (folder := settings.cache_dir) and settings.generates:
            if Path(folder).exists() and not Path(folder).is_dir():
                raise LaunchError(f"--cache-dir {folder} is not a folder")
            sizes[folder] = max(sizes.get(folder, 0), settings.cache_disk)
    return {name: disk_tier(Path(name), n or _DISK_TIER_BYTES) for name, n in sizes.items()}


def _make_folder(folder: str) -> None:
    try:
        Path(folder).mkdir(mode=0o700, parents=True, exist_ok=True)
    except FileExistsError:
        raise LaunchError(f"--slot-save-path {folder} is not a folder") from None
    except OSError as error:
        raise LaunchError(f"--slot-save-path {folder}: {error.strerror}") from None
