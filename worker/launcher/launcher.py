"""Start every model's tokenizer and workers on this host, replace them on request, and end them."""

import asyncio
import logging
import socket
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

from protocol.messages import TOKENIZER, Status
from worker.launcher import discovery, host, sizing
from worker.launcher.child import ask
from worker.launcher.facts import Gpu, LaunchError, ModelFiles
from worker.launcher.placement import Group, group_gpus, place, wants_gpus
from worker.launcher.supervisor import Supervisor, Watcher
from worker.settings.model import ModelSettings
from worker.settings.spec import GatewayAddress, Placement, Spec

log = logging.getLogger("slotpool")

_DEFAULT_CACHE_RAM = 8192 * sizing.MIB


@dataclass
class _Model:
    settings: ModelSettings
    groups: list[Group]
    placements: list[Placement]
    ids: list[int]
    files: ModelFiles | None = None
    supervisors: list[Supervisor] = field(default_factory=list)  # the tokenizer's is first


class Launcher:
    def __init__(
        self,
        models: Sequence[ModelSettings],
        route: GatewayAddress,
        watcher: Watcher,
        verbose: bool,
    ) -> None:
        self._settings, self._route, self._watcher, self._verbose = models, route, watcher, verbose
        self._models: list[_Model] = []
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # by device
        self._rolling = asyncio.Lock()

    async def start(self) -> None:
        """Returns when each model has a worker. Raises LaunchError if one cannot have any."""
        fetched = asyncio.create_task(_fetch_all(self._settings))
        try:
            gpus = await discovery.discover() if any(map(wants_gpus, self._settings)) else []
            self._models = _assign(self._settings, gpus)
            for model, files in zip(self._models, await fetched, strict=True):
                model.files = files
            async with asyncio.TaskGroup() as starts:
                for model in self._models:
                    starts.create_task(self._start(model))
        except* LaunchError as errors:
            raise errors.exceptions[0] from None
        finally:
            fetched.cancel()
            await asyncio.gather(fetched, return_exceptions=True)

    async def roll(self) -> None:
        """Replace the processes one at a time, with the model's file as it is now."""
        async with self._rolling:
            try:
                for model in self._models:
                    await self._roll(model)
            except LaunchError as error:
                log.error("the reload stopped: %s", error)
            else:
                log.info("the reload is complete")

    async def stop(self) -> None:
        await asyncio.gather(*(s.stop() for model in self._models for s in model.supervisors))

    async def _start(self, model: _Model) -> None:
        """Models that share a device load in turn, so that each sees what the last has left."""
        assert model.files
        async with AsyncExitStack() as turns:
            for device in sorted({gpu.name for group in model.groups for gpu in group} or {"CPU"}):
                await turns.enter_async_context(self._turns[device])
            sizes = sizing.fit(
                model.settings,
                model.files,
                await _rooms(model, self._models),
                bool(model.groups[0]),
                all(placed.kv_rows for placed in model.placements),
            )
            shared = Spec(
                status=Status(model.settings.name, TOKENIZER, socket.gethostname(), "CPU"),
                route=self._route,
                path=model.files.path,
                settings=model.settings,
                sizes=sizes,
                placement=Placement(),
                draft_path=model.files.draft_path,
                host_bytes=self._host_bytes(model.settings),
                verbose=self._verbose,
            )
            specs = [shared] + [
                replace(
                    shared,
                    status=replace(shared.status, worker=id, device=placed.label),
                    placement=placed,
                )
                for id, placed in zip(model.ids, model.placements, strict=True)
            ]
            model.supervisors = [Supervisor(spec, self._watcher) for spec in specs]
            for supervisor in model.supervisors:
                self._watcher.report(supervisor.spec.status)
                supervisor.start()
            tokenizer, *workers = await asyncio.gather(*(s.first_load for s in model.supervisors))
        if all(workers) or tokenizer:
            raise LaunchError(workers[0] if all(workers) else tokenizer)
        for supervisor in model.supervisors:
            supervisor.may_retry.set()

    async def _roll(self, model: _Model) -> None:
        assert model.files
        old, new = model.files.header, (files := await _fetch(model.settings)).header
        n_ctx = model.supervisors[0].spec.sizes.n_ctx
        if len({(h.vocabulary, min(h.n_ctx_train, n_ctx)) for h in (old, new)}) > 1:
            raise LaunchError(f"{files.path} has another vocabulary or context: it needs a restart")
        # While a lone worker drains, nothing new can start. Its streams can move instead.
        lone = len(model.ids) == 1 and old.fingerprint == new.fingerprint
        for place_in_turn, supervisor in enumerate(model.supervisors):
            spec = replace(supervisor.spec, path=files.path, draft_path=files.draft_path)
            need = sizing.footprint(model.settings, files, spec.sizes, bool(model.groups[0]))
            room = await _room(model.groups[place_in_turn - 1]) if place_in_turn else need
            await supervisor.replace(
                spec, side_by_side=room >= need, drains=room < need or not lone
            )
        model.files = files

    def _host_bytes(self, settings: ModelSettings) -> int:
        """--cache-ram is for the host, and its generating workers get equal parts.

        With 0 they keep no conversation there, but still need the default room for checkpoints.
        """
        if not settings.cache_ram:
            total = min(_DEFAULT_CACHE_RAM, host.available_memory() // 4)
        else:
            total = settings.cache_ram * sizing.MIB if settings.cache_ram >= 0 else 2**62
        return total // max(sum(len(m.ids) for m in self._models if m.settings.generates), 1)


def _assign(models: Sequence[ModelSettings], gpus: Sequence[Gpu]) -> list[_Model]:
    groups = [group_gpus(settings, gpus) for settings in models]
    for gpu in dict.fromkeys(gpu for own in groups for group in own for gpu in group if gpu.error):
        log.warning("%s is not usable: %s", gpu.name, gpu.error)
    workers = [
        (group, settings.threads)
        for settings, own in zip(models, groups, strict=True)
        for group in own
    ]
    placements, ids = iter(place(workers, host.available_cpus())), count()
    return [
        _Model(settings, own, [next(placements) for _ in own], [next(ids) for _ in own])
        for settings, own in zip(models, groups, strict=True)
    ]


async def _fetch(settings: ModelSettings) -> ModelFiles:
    return await ask(ModelFiles, "model", settings, {"CUDA_VISIBLE_DEVICES": ""})


async def _fetch_all(models: Sequence[ModelSettings]) -> list[ModelFiles]:
    for folder in filter(None, (settings.slot_save_path for settings in models)):
        if not await asyncio.to_thread(Path(folder).is_dir):
            raise LaunchError(f"--slot-save-path {folder} is not a folder")
    return [await _fetch(settings) for settings in models]


async def _room(group: Group) -> int:
    if not group:
        return host.available_memory()
    gpus = await asyncio.gather(*map(discovery.measure, group))
    return (
        0 if any(gpu.error for gpu in gpus) else sum(gpu.free - sizing.GPU_MARGIN for gpu in gpus)
    )


async def _rooms(model: _Model, models: Sequence[_Model]) -> list[int]:
    """Each worker's share of what is free, less the least that later models need there."""
    distinct = list(dict.fromkeys(model.groups))
    rooms = dict(zip(distinct, await asyncio.gather(*map(_room, distinct)), strict=True))
    if all(any(gpu.error for gpu in group) for group in distinct):
        bad = next(gpu for gpu in distinct[0] if gpu.error)
        raise LaunchError(f"no GPU is usable ({bad.name}: {bad.error}); pass -ngl 0 for the CPU")
    for later in models:
        if later is not model and later.files and not later.supervisors:
            least = sizing.least_footprint(later.settings, later.files, bool(later.groups[0]))
            for group in filter(None, distinct):
                rooms[group] -= sum(
                    least * len({*group} & {*own}) // len(own) for own in later.groups if own
                )
    return [rooms[group] // model.groups.count(group) for group in model.groups]
