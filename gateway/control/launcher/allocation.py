"""Choose where some models' workers go, for a start or for --check."""

import asyncio
import logging
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gateway.config.policy import HostPolicy
from gateway.control.launcher import discovery, probes
from gateway.control.launcher.cores import CoreClaim, allot_cores
from gateway.control.launcher.ledger import NO_LIMIT, Assignment, MemoryLedger, cache_ram_bytes
from gateway.control.launcher.listed import ListedModel
from gateway.control.launcher.probes import FetchedFiles
from gateway.control.launcher.table import format_table
from gateway.control.launcher.tiers import check_cache_flags
from protocol.launch.facts import Gpu, LaunchError
from protocol.launch.layout import HOST, Arrangement, Demand, Layout, Machine
from protocol.launch.model import ModelSettings
from protocol.launch.spec import HeldFile
from worker.probe import host
from worker.probe.fitting import uses_cpu
from worker.probe.groups import wants_gpus

log = logging.getLogger("slotpool")

_HOST_TIER_SHARE = 0.5  # of the RAM that the workers leave


class Allocation(NamedTuple):
    """The layouts that were chosen for some models together. Its string is their table."""

    demands: list[Demand]
    held: list[tuple[HeldFile, ...]]  # of each model
    arrangement: Arrangement

    @property
    def host_tier_bytes(self) -> int:
        """The size of a host tier that is made after these models were placed."""
        total = sum(
            self._host_bytes(demand.settings)
            for demand, _ in self._workers
            if demand.settings.cache_ram != 0
        )
        return min(total, NO_LIMIT)

    def assign_workers(self, worker_ids: Sequence[Iterator[int]]) -> list[list[Assignment]]:
        """Return each model's assignments, with ids from that model's iterator."""
        claims = [
            CoreClaim(demand.settings, layout.gpus, uses_cpu(demand, layout))
            for demand, layout in self._workers
        ]
        cores = iter(allot_cores(claims, host.available_cpus()))
        assignments = []
        for demand, layouts, ids in zip(
            self.demands, self.arrangement.workers, worker_ids, strict=True
        ):
            host_bytes = self._host_bytes(demand.settings)
            assignments.append(
                [Assignment(next(ids), next(cores), layout, host_bytes) for layout in layouts]
            )
        return assignments

    def log_warnings(self) -> None:
        for warning in self.arrangement.warnings:
            log.warning("%s", warning)

    def __str__(self) -> str:
        names = [demand.settings.name for demand in self.demands]
        return format_table(names, self.arrangement, self.host_tier_bytes)

    @property
    def _workers(self) -> list[tuple[Demand, Layout]]:
        models = zip(self.demands, self.arrangement.workers, strict=True)
        return [(demand, layout) for demand, layouts in models for layout in layouts]

    def _host_bytes(self, settings: ModelSettings) -> int:
        """Return one worker's part of --cache-ram, which is for the whole host.

        With 0 a worker keeps no conversation there, but needs the default room for checkpoints.
        """
        if not settings.generates:
            return 0
        default = int(max(dict(self.arrangement.left)[HOST], 0) * _HOST_TIER_SHARE)
        total = cache_ram_bytes(settings, default) or default
        n_workers = sum(demand.settings.generates for demand, _ in self._workers)
        return total // n_workers


def needs_gpu_list(settings: ModelSettings) -> bool:
    """Return whether the GPUs must be discovered before this model is placed."""
    return bool(wants_gpus(settings) or settings.draft_devices or settings.projector_device)


def on_demand_share(policy: HostPolicy, n_listed: int, n_gpus: int) -> float:
    """Return one model's share of a device, if the most models that may load are spread evenly."""
    n_at_once = min(policy.max_models or n_listed, n_listed)
    n_sharing = math.ceil(n_at_once / max(n_gpus, 1))
    return 1 / max(n_sharing, 1)


async def allocate(
    models: Sequence[ModelSettings],
    fetched: Sequence[FetchedFiles],
    machine: Machine,
    share: float = 1,
) -> Allocation:
    """Place the models. Together they grow into no more than a `share` of each device."""
    share_of_each = share / len(models) if share < 1 else 1
    demands = [
        Demand(settings, each.files, share=share_of_each)
        for settings, each in zip(models, fetched, strict=True)
    ]
    tokenizer_bytes = sum(each.files.tokenizer_bytes for each in fetched)
    machine = Machine(machine.gpus, max(machine.free_ram - tokenizer_bytes, 0))
    all_held = [file for each in fetched for file in each.held]
    arrangement = await probes.arrange_models(demands, machine, all_held)
    return Allocation(demands, [each.held for each in fetched], arrangement)


async def plan_placement(models: Sequence[ModelSettings]) -> Allocation:
    """Return where models that start with the server would go. No weights are loaded."""

    async def fetch_all() -> list[FetchedFiles]:
        return [await probes.fetch_files(settings) for settings in models]

    check_cache_flags(models)
    fetching = asyncio.create_task(fetch_all())
    try:
        gpus = await _discover_if_needed(models)
        fetched = await fetching
    finally:
        fetching.cancel()
        await asyncio.gather(fetching, return_exceptions=True)
    ledger = MemoryLedger(host.available_memory(), gpus)
    allocation = await allocate(models, fetched, ledger.left_by({}))
    allocation.log_warnings()
    return allocation


async def print_places(models: Sequence[ListedModel], policy: HostPolicy) -> None:
    """Print where the workers of each of a router's models may go, or why it has no place."""
    if not models:
        return
    all_settings = [model.settings for model in models]
    gpus = await _discover_if_needed(all_settings)
    ledger = MemoryLedger(host.available_memory(), gpus, policy.gpu_margin)
    ledger.reserve_host_tier(all_settings)
    share = on_demand_share(policy, len(models), len(gpus))
    for model in models:
        try:
            fetched = await model.fetch_files()
            allocation = await allocate([model.settings], [fetched], ledger.left_by({}), share)
            print(format_table([model.settings.name], allocation.arrangement, host_tier_bytes=0))
        except LaunchError as error:
            print(f"{model.settings.name}: {error}")


async def _discover_if_needed(models: Sequence[ModelSettings]) -> list[Gpu]:
    return await discovery.discover() if any(map(needs_gpu_list, models)) else []
