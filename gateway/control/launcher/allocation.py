"""Where some models' workers go: from their files and the machine to an assignment for each."""

import asyncio
import logging
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gateway.config.policy import HostPolicy
from gateway.control.launcher import discovery, planning
from gateway.control.launcher.cores import Claim, allot
from gateway.control.launcher.ledger import NO_LIMIT, Assignment, MemoryLedger
from gateway.control.launcher.listed import ListedModel
from gateway.control.launcher.planning import Fetched
from gateway.control.launcher.table import table
from gateway.control.launcher.tiers import check_cache_flags
from protocol.launch.facts import Gpu, LaunchError
from protocol.launch.layout import HOST, MIB, Arrangement, Demand, Machine
from protocol.launch.model import ModelSettings
from protocol.launch.spec import HeldFile
from worker.probe import host
from worker.probe.fitting import uses_cpu
from worker.probe.groups import wants_gpus

log = logging.getLogger("slotpool")

_HOST_TIER_SHARE = 0.5  # of the RAM that the workers leave


class Allocation(NamedTuple):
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
            total = settings.cache_ram * MIB if settings.cache_ram >= 0 else NO_LIMIT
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
        return min(sum(parts), NO_LIMIT)

    def assignments(self, ids: Sequence[Iterator[int]]) -> list[list[Assignment]]:
        """Of each model, whose workers take their ids from its entry."""
        models = list(zip(self.demands, self.arrangement.workers, strict=True))
        claims = [Claim(d.settings, x.gpus, uses_cpu(d, x)) for d, own in models for x in own]
        cores = iter(allot(claims, host.available_cpus()))
        return [
            [
                Assignment(next(own), next(cores), x, self.host_bytes(demand.settings))
                for x in layouts
            ]
            for own, (demand, layouts) in zip(ids, models, strict=True)
        ]

    def log_warnings(self) -> None:
        for warning in self.arrangement.warnings:
            log.warning("%s", warning)

    def __str__(self) -> str:
        names = [demand.settings.name for demand in self.demands]
        return table(names, self.arrangement, self.host_tier_bytes)


def looks_for_gpus(settings: ModelSettings) -> bool:
    return bool(wants_gpus(settings) or settings.draft_devices or settings.projector_device)


async def allocate(
    models: Sequence[ModelSettings], fetched: Sequence[Fetched], machine: Machine, share: float = 1
) -> Allocation:
    """Together, the models grow into no more than a share of each device."""
    each = share / len(models) if share < 1 else 1
    pairs = zip(models, fetched, strict=True)
    demands = [Demand(settings, files, share=each) for settings, (files, _) in pairs]
    held = [own for _, own in fetched]
    for_tokenizers = sum(files.tokenizer_bytes for files, _ in fetched)
    machine = Machine(machine.gpus, max(machine.free_ram - for_tokenizers, 0))
    arrangement = await planning.arranged(demands, machine, [file for own in held for file in own])
    return Allocation(demands, held, machine, arrangement)


async def choose(models: Sequence[ModelSettings]) -> Allocation:
    """Fetch the files, find the GPUs and place the workers. No weights are loaded."""

    async def fetch_all() -> list[Fetched]:
        return [await planning.fetch(settings) for settings in models]

    check_cache_flags(models)
    fetching = asyncio.create_task(fetch_all())
    try:
        gpus: list[Gpu] = await discovery.discover() if any(map(looks_for_gpus, models)) else []
        fetched = await fetching
    finally:
        fetching.cancel()
        await asyncio.gather(fetching, return_exceptions=True)
    ledger = MemoryLedger(host.available_memory(), gpus)
    allocation = await allocate(models, fetched, ledger.left_by({}))
    allocation.log_warnings()
    return allocation


async def preview(models: Sequence[ListedModel], policy: HostPolicy) -> None:
    """Print where each model's workers may go, or why it has no place."""
    on_gpus = any(looks_for_gpus(model.settings) for model in models)
    gpus = await discovery.discover() if on_gpus else []
    ledger = MemoryLedger(host.available_memory(), gpus, policy.gpu_margin)
    if models:
        ledger.reserve_host_tier([model.settings for model in models])
    machine = ledger.left_by({})
    share = share_of_one(policy, len(models), len(machine.gpus))
    for model in models:
        try:
            found = await allocate([model.settings], [await model.fetch()], machine, share)
            print(table([model.settings.name], found.arrangement, 0))
        except LaunchError as error:
            print(f"{model.settings.name}: {error}")


def share_of_one(policy: HostPolicy, n_listed: int, n_gpus: int) -> float:
    return 1 / math.ceil(min(policy.max_models or n_listed, n_listed) / max(n_gpus, 1) or 1)
