"""This host's devices and cache tiers, and the measuring of models against them."""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from gateway.config.policy import HostPolicy
from gateway.control.launcher import discovery, probes
from gateway.control.launcher.allocation import (
    Allocation,
    allocate,
    needs_gpu_list,
    on_demand_share,
)
from gateway.control.launcher.deployment import Deployment
from gateway.control.launcher.ledger import MemoryLedger, PlacesByModel
from gateway.control.launcher.listed import ListedModel
from gateway.control.launcher.probes import FetchedFiles
from gateway.control.launcher.processes import HostContext, ModelProcesses
from gateway.control.launcher.tiers import make_slot_folders
from protocol.launch.backends import NO_GPUS
from protocol.launch.model import ModelSettings
from worker.probe.groups import wants_gpus


class Resources:
    """Finds room for models in the ledger, and gives each its processes."""

    def __init__(self, context: HostContext, policy: HostPolicy) -> None:
        self.policy = policy
        self._context = context
        self._has_looked_for_gpus = False
        self._has_loaded_engine = False
        self._preparing = asyncio.Lock()

    @property
    def ledger(self) -> MemoryLedger:
        return self._context.ledger

    def set_policy(self, policy: HostPolicy) -> None:
        self.policy = policy
        self.ledger.gpu_margin = policy.gpu_margin

    async def prepare(self, listed: Sequence[ListedModel]) -> None:
        """Open the folders and tiers that the models name, and find the GPUs if one needs them."""
        models = [each.settings for each in listed]
        tiers = self._context.tiers
        is_on_demand = any(not each.policy.starts_with_server for each in listed)
        make_slot_folders(models)
        async with self._preparing:
            await tiers.open_disks(models)
            if not self._has_looked_for_gpus and any(map(needs_gpu_list, models)):
                self.ledger.gpus = await discovery.discover()
                self._has_looked_for_gpus = True
            elif is_on_demand and not self._has_loaded_engine:
                # No child would load the engine before the first request, so try it now.
                await probes.probe_devices(NO_GPUS)
            self._has_loaded_engine = True
        if not tiers.host_is_sized and not all(each.policy.fills_memory for each in listed):
            tiers.open_host(self.ledger.reserve_host_tier(models))

    async def allocate(
        self, newcomers: Mapping[Deployment, FetchedFiles], everyone: Collection[Deployment]
    ) -> Allocation:
        """Return where the newcomers would go, in the memory that the pinned models leave."""
        others = [each for each in everyone if each not in newcomers]
        machine = self.ledger.left_by(_pinned_places(others))
        models = [self._settings_to_measure(each) for each in newcomers]
        share = self._device_share(newcomers, others)
        return await allocate(models, list(newcomers.values()), machine, share)

    async def measure(
        self, newcomers: Mapping[Deployment, FetchedFiles], everyone: Collection[Deployment]
    ) -> Allocation:
        """Allocate the newcomers, enter them in the ledger, and give each its processes."""
        listed = {each: each.listed for each in newcomers}  # a reload may change it meanwhile
        allocation = await self.allocate(newcomers, everyone)
        all_assignments = allocation.assign_workers([each.worker_ids() for each in newcomers])
        tiers = self._context.tiers
        if not tiers.host_is_sized and any(each.settings.generates for each in allocation.demands):
            tiers.open_host(allocation.host_tier_bytes)
        for deployment, demand, held, assignments in zip(
            newcomers, allocation.demands, allocation.held, all_assignments, strict=True
        ):
            deployment.places = self.ledger.reserve(demand, assignments, _pinned_places(everyone))
            deployment.processes = ModelProcesses(
                demand, held, assignments, self._context, fast_loads=deployment.policy.fast_loads
            )
            deployment.measured = listed[deployment]
        allocation.log_warnings()
        return allocation

    def _settings_to_measure(self, deployment: Deployment) -> ModelSettings:
        """Have a lone worker that may move measured on all GPUs, so that it can take any."""
        settings = deployment.listed.settings
        may_move = settings.workers == 1 and not deployment.policy.starts_all_replicas
        if may_move and self.ledger.gpus and wants_gpus(settings):
            return replace(settings, workers=0)
        return settings

    def _device_share(
        self, newcomers: Collection[Deployment], others: Sequence[Deployment]
    ) -> float:
        """Return the newcomers' share of each device, which leaves room for models yet to come."""
        if all(each.policy.fills_memory for each in newcomers):
            n_unmeasured = sum(not other.processes for other in others)
            return len(newcomers) / (len(newcomers) + n_unmeasured)
        return on_demand_share(self.policy, len(newcomers) + len(others), len(self.ledger.gpus))


def _pinned_places(deployments: Collection[Deployment]) -> PlacesByModel:
    """Return the places that are kept for good. An elastic model keeps only one."""
    pinned: dict[str, Collection[int]] = {}
    for each in deployments:
        if not (each.processes and each.policy.pinned):
            continue
        if each.is_elastic:
            pinned[each.name] = [next(iter(each.replicas), 0)]
        else:
            pinned[each.name] = range(len(each.places))
    return pinned
