"""One model's processes on this host: start them, shrink them, and replace them in turn."""

import asyncio
import logging
import socket
from collections import defaultdict
from collections.abc import AsyncIterator, Hashable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from gateway.control.launcher import probes
from gateway.control.launcher.ledger import Assignment, MemoryLedger, probe_free_memory
from gateway.control.launcher.spares import Spares
from gateway.control.launcher.supervisor import Supervisor, Watcher
from gateway.control.launcher.tiers import CacheTiers
from protocol.costs import Costs
from protocol.launch.facts import LaunchError, ModelFiles
from protocol.launch.layout import HOST, MIB, Demand, Layout, label
from protocol.launch.spec import GatewayAddress, HeldFile, WorkerSpec
from protocol.launch.visibility import make_placement
from protocol.messages import TOKENIZER, Status
from worker.models.held import have_same_bytes, is_outdated, is_overwritten, release

log = logging.getLogger("slotpool")

_SHRINK_STEPS = (0.05, 0.1, 0.2, 0.4)  # of a worker's bytes, after each load that ran out of memory


@dataclass
class HostContext:
    """What the processes of all models on a host share."""

    route: GatewayAddress
    watcher: Watcher
    verbose: bool
    ledger: MemoryLedger
    tiers: CacheTiers = field(default_factory=CacheTiers)
    spares: Spares = field(default_factory=Spares)
    load_locks: defaultdict[str, asyncio.Lock] = field(  # by device
        default_factory=lambda: defaultdict(asyncio.Lock)
    )


class ModelProcesses:
    """The tokenizer and the workers of one measured model, and the files that they load."""

    def __init__(
        self,
        demand: Demand,
        held: tuple[HeldFile, ...],
        assignments: list[Assignment],
        context: HostContext,
        *,
        fast_loads: bool,
    ) -> None:
        self._demand = demand
        self._held = held
        self._assignments = assignments
        self._context = context
        self._fast_loads = fast_loads
        self._open_files = set(held)  # in a reload, both the old and the new
        self._tokenizer: Supervisor | None = None
        self._workers: dict[int, Supervisor] = {}  # by place
        self._costs: dict[Hashable, Costs | None] = {}  # by `_cost_key`

    @property
    def n_slots(self) -> int:
        """The slots of its smallest worker."""
        return min(assignment.layout.sizes.n_slots for assignment in self._assignments)

    @property
    def n_ctx(self) -> int:
        """The context of a slot. An input to embed must also fit one physical batch."""
        sizes = self._assignments[0].layout.sizes
        return sizes.n_ctx if self._demand.settings.generates else min(sizes.n_ctx, sizes.n_ubatch)

    @property
    def running_places(self) -> list[int]:
        return list(self._workers)

    @property
    def has_other_files(self) -> bool:
        """Whether one of its files was replaced, deleted or overwritten."""
        return any(map(is_outdated, self._held))

    @property
    def has_overwritten_files(self) -> bool:
        return any(map(is_overwritten, self._held))

    @property
    def has_lost_a_file(self) -> bool:
        """Whether a process is down for good, as a file that it needs was overwritten."""
        return any(supervisor.has_lost_a_file for supervisor in self._supervisors)

    def label(self, places: Sequence[int]) -> str:
        """Return the devices of these places, for the log."""
        return " and ".join(label(self._assignments[place].layout.gpus) or HOST for place in places)

    def request_spares(self) -> None:
        """Have a spare process kept for the tokenizer, and for each place."""
        for assignment in [None, *self._assignments]:
            self._context.spares.request(self._build_spec(assignment, self._demand, self._held))

    async def start(self, places: Sequence[int]) -> None:
        """Start the tokenizer and workers. Return when a worker serves, or raise LaunchError."""
        assignments = [self._assignments[place] for place in places]
        async with self._lock_devices(assignments):
            self._tokenizer = self._supervise(None)
            loaded = await self._load_first_workers(places)
        # After a shrink, the places that are not running must not offer a longer context.
        n_ctx = assignments[0].layout.sizes.n_ctx
        for assignment in self._assignments:
            sizes = assignment.layout.sizes
            if sizes.n_ctx > n_ctx:
                assignment.layout = replace(assignment.layout, sizes=replace(sizes, n_ctx=n_ctx))
        for supervisor in self._supervisors:
            supervisor.may_retry.set()
        await loaded.wait_until_joined()

    async def add_worker(self, place: int) -> None:
        """Start a worker beside those that serve. Raises LaunchError."""
        async with self._lock_devices([self._assignments[place]]):
            worker = self._start_worker(place)
            failure = await worker.wait_for_first_load()
        if failure:
            raise LaunchError(failure)
        worker.may_retry.set()
        await worker.wait_until_joined()

    async def retire_workers(self, places: Sequence[int]) -> None:
        """End these workers. Their streams go on elsewhere, or when the model is back."""
        leaving = {place: self._workers[place] for place in places if place in self._workers}
        await asyncio.gather(*(worker.retire() for worker in leaving.values()))
        for place in leaving:
            del self._workers[place]

    async def save_caches(self) -> None:
        """Have the workers write what the disk tier lacks, and end. `stop` must follow."""
        await asyncio.gather(
            *(
                worker.hand_over_caches()
                for worker in self._workers.values()
                if worker.spec.disk_tier and worker.spec.disk_tier.writable
            )
        )

    async def stop(self) -> None:
        """Kill all its processes."""
        await asyncio.gather(*(supervisor.stop() for supervisor in self._supervisors))
        if self._tokenizer:
            await self._tokenizer.retire()
        self._tokenizer = None
        self._workers = {}

    def close_files(self) -> None:
        self._close_files_except(set())

    async def replace_in_turn(self) -> None:
        """Replace the processes one at a time, with the model's files as they are now.

        Raises LaunchError, and then the processes that were not replaced serve on.
        """
        files, held = await probes.fetch_files(self._demand.settings)
        self._open_files.update(held)
        try:
            demand = replace(self._demand, files=files)
            layouts = await self._fit_new_files(demand, held)
            await self._replace_processes(demand, held, layouts)
            self._demand = demand
            self._held = held
            self._costs = {}
        finally:
            in_use = {file for supervisor in self._supervisors for file in supervisor.spec.held}
            self._close_files_except(in_use.union(self._held))

    @property
    def _supervisors(self) -> list[Supervisor]:
        workers = list(self._workers.values())
        return [self._tokenizer, *workers] if self._tokenizer else workers

    async def _load_first_workers(self, places: Sequence[int]) -> Supervisor:
        """Return a worker that has loaded. If all run out of memory, try again smaller."""
        assignments = [self._assignments[place] for place in places]
        while True:
            workers = [self._start_worker(place) for place in places]
            tokenizer_failure, *failures = await asyncio.gather(
                *(supervisor.wait_for_first_load() for supervisor in self._supervisors)
            )
            if None in failures:
                if tokenizer_failure:
                    raise LaunchError(tokenizer_failure)
                return workers[failures.index(None)]
            failure = str(failures[0])
            out_of_memory = all(worker.ran_out_of_memory for worker in workers)
            if not (out_of_memory and await self._shrink(assignments, failure)):
                raise LaunchError(failure)
            await asyncio.gather(*(worker.stop() for worker in workers))
            self._workers.clear()

    async def _fit_new_files(self, demand: Demand, held: Sequence[HeldFile]) -> Sequence[Layout]:
        """Return the workers' layouts with new files, on the same GPUs and at the same context."""
        old = self._demand.files
        new = demand.files
        layouts = [assignment.layout for assignment in self._assignments]
        n_ctx = layouts[0].sizes.n_ctx
        same_context = min(old.header.n_ctx_train, n_ctx) == min(new.header.n_ctx_train, n_ctx)
        if old.header.vocabulary != new.header.vocabulary or not same_context:
            raise LaunchError(f"{new.path} has another vocabulary or context: it needs a restart")
        if _weight_sizes(new) == _weight_sizes(old):
            return layouts
        free = await self._context.ledger.probe_replacement_room(demand.settings, layouts)
        fitted = await self._refit(replace(demand, n_ctx=n_ctx), held, layouts, free)
        if any(map(_begins_to_spill, layouts, fitted)):
            raise LaunchError(
                f"{new.path} does not fit the GPUs beside a context of {n_ctx}: it needs a restart"
            )
        return fitted

    async def _replace_processes(
        self, demand: Demand, held: tuple[HeldFile, ...], layouts: Sequence[Layout]
    ) -> None:
        # While a lone worker drains, nothing new can start. Its streams can move instead.
        streams_can_move = False
        if len(layouts) == 1:
            streams_can_move = await asyncio.to_thread(self._has_same_weights, demand.files, held)
        tokenizer, *workers = self._supervisors
        spec = self._build_spec(None, demand, held)
        await tokenizer.replace(spec, side_by_side=True, drains=not streams_can_move)
        for worker, assignment, layout in zip(workers, self._assignments, layouts, strict=True):
            free = await probe_free_memory([assignment.layout])
            needed = self._context.ledger.worker_bytes(demand.settings, [layout])
            both_fit = all(n <= free[device] for device, n in needed.items())
            drains = not (both_fit and streams_can_move)
            spec = self._build_spec(replace(assignment, layout=layout), demand, held)
            await worker.replace(spec, side_by_side=both_fit, drains=drains)
            assignment.layout = layout

    def _has_same_weights(self, files: ModelFiles, held: Sequence[HeldFile]) -> bool:
        """Return whether a stream could go on with these files. A draft model does not matter."""
        old = [file for file in self._held if file.path != self._demand.files.draft_path]
        new = [file for file in held if file.path != files.draft_path]
        return len(old) == len(new) and all(map(have_same_bytes, old, new))

    @asynccontextmanager
    async def _lock_devices(self, assignments: Sequence[Assignment]) -> AsyncIterator[None]:
        """Have the models that share a device load in turn, as each times itself there."""
        gpus = {gpu.name for assignment in assignments for gpu in assignment.layout.gpus}
        async with AsyncExitStack() as locks:
            for device in sorted(gpus) or [HOST]:
                await locks.enter_async_context(self._context.load_locks[device])
            yield

    def _start_worker(self, place: int) -> Supervisor:
        """Start a worker under the lowest free id, so that a lone worker's slots count from 0."""
        assignment = self._assignments[place]
        unused = [each for n, each in enumerate(self._assignments) if n not in self._workers]
        lowest = min(unused, key=lambda each: each.id)
        assignment.id, lowest.id = lowest.id, assignment.id
        worker = self._workers[place] = self._supervise(assignment)
        key = _cost_key(assignment)
        worker.first_load.add_done_callback(lambda _: self._costs.update({key: worker.costs}))
        return worker

    def _supervise(self, assignment: Assignment | None) -> Supervisor:
        """Start a worker, or with no assignment the tokenizer."""
        spec = self._build_spec(assignment, self._demand, self._held)
        shrink = None
        if assignment:
            spec = replace(spec, costs=self._costs.get(_cost_key(assignment)))
            shrink = partial(self._shrink_spec, assignment)
        supervisor = Supervisor(spec, self._context.watcher, self._context.spares, shrink)
        self._context.watcher.report(spec.status)
        supervisor.start()
        return supervisor

    def _build_spec(
        self, assignment: Assignment | None, demand: Demand, held: tuple[HeldFile, ...]
    ) -> WorkerSpec:
        """Return what a worker is started with, or with no assignment the tokenizer."""
        settings = demand.settings
        files = demand.files
        placement = make_placement(())
        spec = WorkerSpec(
            status=Status(settings.name, TOKENIZER, socket.gethostname(), placement.label),
            route=self._context.route,
            path=files.path,
            settings=settings,
            sizes=self._assignments[0].layout.sizes,
            placement=placement,
            draft_path=files.draft_path,
            verbose=self._context.verbose,
            held=held,
            long_rope=files.header.long_rope,
            projector_path=files.projector_path,
            draft_files=files.for_drafts,
            on_demand=self._fast_loads,
        )
        if not assignment:
            return spec

        layout = assignment.layout
        placement = replace(
            make_placement(layout.gpus, layout.draft_gpus, projector_gpus=layout.projector_gpus),
            offload=layout.offload,
            cores=assignment.cores.cpus,
            threads=assignment.cores.threads,
        )
        tiers = self._context.tiers
        return replace(
            spec,
            status=Status(settings.name, assignment.id, socket.gethostname(), placement.label),
            sizes=layout.sizes,
            placement=placement,
            host_bytes=assignment.host_bytes,
            host_tier=tiers.host if settings.generates else None,
            disk_tier=tiers.disks.get(settings.cache_dir) if settings.generates else None,
        )

    async def _shrink_spec(
        self, assignment: Assignment, spec: WorkerSpec, failure: str
    ) -> WorkerSpec:
        """Return a smaller spec for a worker that restarts while others serve, or else the same."""
        if spec.held == self._held and await self._shrink([assignment], failure, spec.sizes.n_ctx):
            smaller = self._build_spec(assignment, self._demand, self._held)
            return replace(smaller, settings=spec.settings)
        return spec

    async def _shrink(
        self, assignments: Sequence[Assignment], failure: str, n_ctx: int | None = None
    ) -> bool:
        """Give workers that ran out of memory smaller layouts, and return whether that worked.

        While other workers serve, `n_ctx` is the context that each slot must keep. No weights then
        move to the CPU, as what took the memory may give it back.
        """
        n_shrinks = assignments[0].n_shrinks
        if n_shrinks == len(_SHRINK_STEPS):
            return False
        layouts = [assignment.layout for assignment in assignments]
        free = await probe_free_memory(layouts)
        share = 1 - _SHRINK_STEPS[n_shrinks]
        kept = self._context.ledger.worker_bytes(self._demand.settings, layouts, share)
        room = {device: min(free[device], n) for device, n in kept.items()}
        if layouts[0].gpus:
            room[HOST] = free[HOST]
        demand = replace(self._demand, n_ctx=n_ctx or 0)
        try:
            fitted = await self._refit(demand, self._held, layouts, room)
        except LaunchError:
            return False

        old = layouts[0]
        new = fitted[0]
        if (old.sizes, old.offload) == (new.sizes, new.offload):
            return False
        if n_ctx is not None and _begins_to_spill(old, new):
            return False
        for assignment, layout in zip(assignments, fitted, strict=True):
            assignment.layout = layout
            assignment.n_shrinks = n_shrinks + 1
        log.warning(
            "%s ran out of memory as it loaded (%s); trying again smaller, with %d slots,"
            " %d tokens in all and %d MiB of weights on the CPU. --fit-target leaves more room",
            demand.settings.name,
            failure,
            new.sizes.n_slots,
            new.sizes.n_ctx_total,
            new.usage[HOST].weights // MIB,
        )
        return True

    async def _refit(
        self,
        demand: Demand,
        held: Sequence[HeldFile],
        layouts: Sequence[Layout],
        free: Mapping[str, int],
    ) -> Sequence[Layout]:
        """Return new layouts for workers on the GPUs that they have, within the `free` bytes."""
        groups = tuple(tuple(gpu.name for gpu in layout.gpus) for layout in layouts)
        machine = self._context.ledger.machine_with(free)
        arrangement = await probes.arrange_models([replace(demand, groups=groups)], machine, held)
        return arrangement.workers[0]

    def _close_files_except(self, kept: set[HeldFile]) -> None:
        for file in self._open_files - kept:
            release(file)
        self._open_files &= kept


def _cost_key(assignment: Assignment) -> Hashable:
    """Return a key that is equal for workers with the same costs."""
    layout = assignment.layout
    cards = tuple(gpu.description for gpu in layout.gpus)
    return cards, layout.sizes, layout.offload, assignment.cores


def _begins_to_spill(old: Layout, new: Layout) -> bool:
    """Return whether the new layout moves weights to the CPU, and the old one did not."""
    return new.offload.spills and not old.offload.spills


def _weight_sizes(files: ModelFiles) -> list[int]:
    headers = (files.header, files.draft_header, files.projector_header, *files.adapters)
    return [header.weights_bytes for header in headers if header]
