"""Place every model of this host, start its processes, replace them on request, and end them."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import NamedTuple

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
from worker.settings.spec import GatewayAddress, HeldFile

log = logging.getLogger("slotpool")

_HOST_TIER_SHARE = 0.5  # of the RAM that the workers leave


class Choice(NamedTuple):
    demands: list[Demand]
    held: list[tuple[HeldFile, ...]]  # of each model
    machine: Machine
    arrangement: Arrangement

    def host_bytes(self, settings: ModelSettings) -> int:
        """--cache-ram is for the host, and its generating workers get equal parts.

        With 0 they keep no conversation there, but still need the default room for checkpoints.
        """
        if not settings.cache_ram:
            total = int(max(dict(self.arrangement.left)[HOST], 0) * _HOST_TIER_SHARE)
        else:
            total = settings.cache_ram * MIB if settings.cache_ram >= 0 else 2**62
        pairs = zip(self.demands, self.arrangement.workers, strict=True)
        n_workers = sum(len(own) for demand, own in pairs if demand.settings.generates)
        return total // n_workers if settings.generates else 0

    def __str__(self) -> str:
        models = [demand.settings for demand in self.demands]
        pairs = zip(models, self.arrangement.workers, strict=True)
        host_tier = sum(self.host_bytes(settings) * len(own) for settings, own in pairs)
        return table([settings.name for settings in models], self.arrangement, host_tier)


async def choose(models: Sequence[ModelSettings]) -> Choice:
    """Fetch the files, find the GPUs and place the workers. No weights are loaded."""

    async def fetch_all() -> list[tuple[ModelFiles, tuple[HeldFile, ...]]]:
        return [await planning.fetch(settings) for settings in models]

    fetching = asyncio.create_task(fetch_all())
    try:
        on_gpus = any(wants_gpus(settings) or settings.draft_devices for settings in models)
        gpus = await discovery.discover() if on_gpus else []
        fetched = await fetching
    finally:
        fetching.cancel()
        await asyncio.gather(fetching, return_exceptions=True)
    demands = [Demand(s, files) for s, (files, _) in zip(models, fetched, strict=True)]
    machine, held = Machine(tuple(gpus), host.available_memory()), [own for _, own in fetched]
    arrangement = await planning.arranged(demands, machine, [file for own in held for file in own])
    for warning in arrangement.warnings:
        log.warning("%s", warning)
    return Choice(demands, held, machine, arrangement)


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

    async def start(self) -> None:
        """Returns when each model has a worker. Raises LaunchError if one cannot have any."""
        if not self._settings:
            return
        for folder in filter(None, (settings.slot_save_path for settings in self._settings)):
            _make_folder(folder)
        choice = await choose(self._settings)
        around = Surroundings(self._route, self._watcher, self._verbose, choice.machine.gpus)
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

    async def stop(self) -> None:
        await asyncio.gather(*(crew.stop() for crew in self._crews))

    async def _start(self, crew: Crew) -> None:
        """Models that share a device load in turn, as each times itself there."""
        async with AsyncExitStack() as turns:
            for device in sorted(crew.devices):
                await turns.enter_async_context(self._turns[device])
            await crew.start()


def _seats(choice: Choice) -> list[list[Seat]]:
    models = list(zip(choice.demands, choice.arrangement.workers, strict=True))
    claims = [Claim(d.settings, each.gpus, uses_cpu(d, each)) for d, own in models for each in own]
    places = enumerate(allot(claims, host.available_cpus()))
    return [
        [Seat(*next(places), layout, choice.host_bytes(demand.settings)) for layout in own]
        for demand, own in models
    ]


def _make_folder(folder: str) -> None:
    try:
        Path(folder).mkdir(mode=0o700, parents=True, exist_ok=True)
    except FileExistsError:
        raise LaunchError(f"--slot-save-path {folder} is not a folder") from None
    except OSError as error:
        raise LaunchError(f"--slot-save-path {folder}: {error.strerror}") from None
