"""One model's processes on this host: start them, fit them again, and replace them."""

import asyncio
import logging
import socket
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from gateway.control.launcher import planning
from gateway.control.launcher.ledger import Assignment, MemoryLedger, probe_free_memory
from gateway.control.launcher.spares import Spares
from gateway.control.launcher.supervisor import Supervisor, Watcher
from gateway.control.launcher.tiers import CacheTiers
from protocol.costs import Costs
from protocol.launch.facts import LaunchError, ModelFiles
from protocol.launch.layout import HOST, MIB, Demand, Layout, label
from protocol.launch.spec import GatewayAddress, HeldFile, Spec
from protocol.launch.visibility import isolated
from protocol.messages import TOKENIZER, Status
from worker.models.held import have_same_bytes, is_outdated, is_overwritten, release

log = logging.getLogger("slotpool")

_CUTS = (0.05, 0.1, 0.2, 0.4)  # of a worker's bytes, after each load that ran out of memory


@dataclass
class HostContext:
    """What all models of a host share."""

    route: GatewayAddress
    watcher: Watcher
    verbose: bool
    ledger: MemoryLedger
    tiers: CacheTiers = field(default_factory=CacheTiers)
    spares: Spares = field(default_factory=Spares)
    turns: defaultdict[str, asyncio.Lock] = field(  # to load, by device
        default_factory=lambda: defaultdict(asyncio.Lock)
    )


class ModelProcesses:
    def __init__(
        self,
        demand: Demand,
        held: tuple[HeldFile, ...],
        assignments: list[Assignment],
        context: HostContext,
        *,
        fast_loads: bool,
    ) -> None:
        self._fast_loads = fast_loads
        self._demand, self._held, self._assignments, self._context = (
            demand,
            held,
            assignments,
            context,
        )
        self._open = set(held)
        self._tokenizer: Supervisor | None = None
        self._workers: dict[int, Supervisor] = {}  # by place, which is an index of the assignments
        self._costs: dict[object, Costs | None] = {}

    @property
    def n_slots(self) -> int:
        return min(assignment.layout.sizes.n_slots for assignment in self._assignments)

    @property
    def n_ctx(self) -> int:
        """Of a slot. An input to embed must also fit one physical batch."""
        sizes = self._assignments[0].layout.sizes
        return sizes.n_ctx if self._demand.settings.generates else min(sizes.n_ctx, sizes.n_ubatch)

    @property
    def has_other_files(self) -> bool:
        return any(map(is_outdated, self._held))

    @property
    def has_overwritten_files(self) -> bool:
        return any(map(is_overwritten, self._held))

    @property
    def has_lost_a_file(self) -> bool:
        """Whether a process is down for good, as a file that it needs was overwritten."""
        return any(supervisor.has_lost_a_file for supervisor in self._supervisors)

    @property
    def running_places(self) -> list[int]:
        return list(self._workers)

    def label(self, places: Sequence[int]) -> str:
        return " and ".join(label(self._assignments[place].layout.gpus) or HOST for place in places)

    def want_spares(self) -> None:
        for assignment in (None, *self._assignments):
            placement = self._spec(assignment, self._demand, self._held).placement
            self._context.spares.want(placement, tokenizer=not assignment)

    async def start(self, places: Sequence[int]) -> None:
        """Returns when a worker has loaded, or raises LaunchError."""
        assignments = [self._assignments[place] for place in places]
        async with self._turn(assignments):
            self._tokenizer = self._supervise(None)
            while True:
                workers = [self._start_worker(place) for place in places]
                failure, *failures = await asyncio.gather(*map(_first_load, self._supervisors))
                if not (failure or all(failures)):
                    break
                starved = all(failures) and all(worker.lacks_memory for worker in workers)
                if not (starved and await self._shrink(assignments, failures[0], n_ctx=0)):
                    raise LaunchError(failures[0] if all(failures) else failure)
                await asyncio.gather(*(worker.stop() for worker in workers))
                self._workers.clear()
        for assignment in self._assignments:  # after a cut
            n_ctx = min(assignment.layout.sizes.n_ctx, assignments[0].layout.sizes.n_ctx)
            assignment.layout = replace(
                assignment.layout, sizes=replace(assignment.layout.sizes, n_ctx=n_ctx)
            )
        for supervisor in self._supervisors:
            supervisor.may_retry.set()
        await workers[failures.index("")].joined()

    async def add(self, place: int) -> str:
        """Another worker beside those that serve. Returns why it did not load, if so."""
        async with self._turn([self._assignments[place]]):
            failure = await _first_load(worker := self._start_worker(place))
        if not failure:
            worker.may_retry.set()
            await worker.joined()
        return failure

    async def retire(self, places: Sequence[int]) -> None:
        """Their streams go on elsewhere, or when the model is back."""
        leaving = {place: self._workers[place] for place in places if place in self._workers}
        await asyncio.gather(*(worker.retire() for worker in leaving.values()))
        for place in leaving:
            del self._workers[place]

    async def save(self) -> None:
        """Before `stop`, have the workers write what the disk tier lacks."""
        savers = [s for s in self._supervisors if s.spec.disk_tier and s.spec.disk_tier.writable]
        await asyncio.gather(*(supervisor.hand_over() for supervisor in savers))

    async def stop(self) -> None:
        await asyncio.gather(*(supervisor.stop() for supervisor in self._supervisors))
        if self._tokenizer:
            await self._tokenizer.retire()
        self._tokenizer, self._workers = None, {}

    def release(self) -> None:
        self._release(keep=set())

    async def roll(self) -> None:
        """Replace the processes one at a time, with the model's files as they are now."""
        files, held = await planning.fetch(self._demand.settings)
        self._open.update(held)
        try:
            await self._roll(replace(self._demand, files=files), held)
        finally:
            self._release(keep={*self._held, *(f for s in self._supervisors for f in s.spec.held)})

    async def _roll(self, demand: Demand, held: tuple[HeldFile, ...]) -> None:
        old, new, n_ctx = self._demand.files, demand.files, self._assignments[0].layout.sizes.n_ctx
        if len({(f.header.vocabulary, min(f.header.n_ctx_train, n_ctx)) for f in (old, new)}) > 1:
            raise LaunchError(f"{new.path} has another vocabulary or context: it needs a restart")
        layouts: Sequence[Layout] = [assignment.layout for assignment in self._assignments]
        if _bytes_of(new) != _bytes_of(old):
            ledger = self._context.ledger
            free_bytes = await ledger.probe_replacement_room(demand.settings, layouts)
            layouts = await self._fitted(
                replace(demand, n_ctx=n_ctx), held, self._assignments, free_bytes
            )
            pairs = zip(layouts, self._assignments, strict=True)
            if any(
                layout.offload.spills > assignment.layout.offload.spills
                for layout, assignment in pairs
            ):
                raise LaunchError(
                    f"{new.path} does not fit the GPUs beside a context of {n_ctx}:"
                    " it needs a restart"
                )
        # While a lone worker drains, nothing new can start. Its streams can move instead.
        lone = len(layouts) == 1 and await asyncio.to_thread(self._has_same_weights, new, held)
        tokenizer, *workers = self._supervisors
        await tokenizer.replace(self._spec(None, demand, held), side_by_side=True, drains=not lone)
        for supervisor, assignment, layout in zip(workers, self._assignments, layouts, strict=True):
            wanted = replace(assignment, layout=layout)
            free = await probe_free_memory([assignment.layout])
            needed = self._context.ledger.worker_bytes(demand.settings, [layout])
            roomy = all(n <= free[name] for name, n in needed.items())
            await supervisor.replace(
                self._spec(wanted, demand, held), side_by_side=roomy, drains=not (roomy and lone)
            )
            assignment.layout = layout
        self._demand, self._held, self._costs = demand, held, {}

    def _has_same_weights(self, files: ModelFiles, held: Sequence[HeldFile]) -> bool:
        """Whether a stream could go on with these files. A draft model makes no difference."""
        old = [file for file in self._held if file.path != self._demand.files.draft_path]
        new = [file for file in held if file.path != files.draft_path]
        return len(old) == len(new) and all(map(have_same_bytes, old, new))

    @property
    def _supervisors(self) -> list[Supervisor]:
        return [*filter(None, [self._tokenizer]), *self._workers.values()]

    @asynccontextmanager
    async def _turn(self, assignments: Sequence[Assignment]) -> AsyncIterator[None]:
        """Models that share a device load in turn, as each times itself there."""
        devices = {gpu.name for assignment in assignments for gpu in assignment.layout.gpus} or {
            HOST
        }
        async with AsyncExitStack() as turns:
            for device in sorted(devices):
                await turns.enter_async_context(self._context.turns[device])
            yield

    def _start_worker(self, place: int) -> Supervisor:
        """It takes the lowest id that is free, so that a lone worker's slots count from 0."""
        free = (
            assignment for n, assignment in enumerate(self._assignments) if n not in self._workers
        )
        assignment, lowest = (
            self._assignments[place],
            min(free, key=lambda assignment: assignment.id),
        )
        assignment.id, lowest.id = lowest.id, assignment.id
        self._workers[place] = worker = self._supervise(assignment)
        kind = _kind_of(assignment)
        worker.first_load.add_done_callback(lambda _: self._costs.update({kind: worker.costs}))
        return worker

    def _supervise(self, assignment: Assignment | None) -> Supervisor:
        spec, context = self._spec(assignment, self._demand, self._held), self._context
        spec = replace(spec, costs=self._costs.get(_kind_of(assignment)) if assignment else None)
        shrink = partial(self._smaller, assignment) if assignment else None
        supervisor = Supervisor(spec, context.watcher, context.spares, shrink)
        context.watcher.report(spec.status)
        supervisor.start()
        return supervisor

    def _spec(
        self, assignment: Assignment | None, demand: Demand, held: tuple[HeldFile, ...]
    ) -> Spec:
        """A worker's, or with no assignment the tokenizer's."""
        settings, files = demand.settings, demand.files
        placement = isolated(())
        if assignment:
            offload, (cpus, threads) = assignment.layout.offload, assignment.cores
            placement = isolated(
                assignment.layout.gpus,
                assignment.layout.draft_gpus,
                (),
                assignment.layout.projector_gpus,
            )
            placement = replace(placement, offload=offload, cores=cpus, threads=threads)
        id = assignment.id if assignment else TOKENIZER
        caches = assignment and settings.generates
        return Spec(
            status=Status(settings.name, id, socket.gethostname(), placement.label),
            route=self._context.route,
            path=files.path,
            settings=settings,
            sizes=(assignment or self._assignments[0]).layout.sizes,
            placement=placement,
            draft_path=files.draft_path,
            host_bytes=assignment.host_bytes if assignment else 0,
            verbose=self._context.verbose,
            held=held,
            host_tier=self._context.tiers.host if caches else None,
            disk_tier=self._context.tiers.disks.get(settings.cache_dir) if caches else None,
            long_rope=files.header.long_rope,
            projector_path=files.projector_path,
            draft_files=files.for_drafts,
            on_demand=self._fast_loads,
        )

    async def _smaller(self, assignment: Assignment, spec: Spec, failure: str) -> Spec:
        """For a worker whose fellows serve, so that its slots must keep their context."""
        if spec.held == self._held and await self._shrink([assignment], failure, spec.sizes.n_ctx):
            return replace(self._spec(assignment, self._demand, self._held), settings=spec.settings)
        return spec

    async def _shrink(self, assignments: Sequence[Assignment], failure: str, n_ctx: int) -> bool:
        """One whose fellows serve stays off the CPU: what took its memory may give it back."""
        if (n_cuts := assignments[0].n_shrinks) == len(_CUTS):
            return False
        before = [assignment.layout for assignment in assignments]
        free = await probe_free_memory(before)
        kept = self._context.ledger.worker_bytes(self._demand.settings, before, 1 - _CUTS[n_cuts])
        free_bytes = {name: min(free[name], n) for name, n in kept.items()}
        if assignments[0].layout.gpus:
            free_bytes[HOST] = free[HOST]
        try:
            layouts = await self._fitted(
                replace(self._demand, n_ctx=n_ctx), self._held, assignments, free_bytes
            )
        except LaunchError:
            return False
        old, new = assignments[0].layout, layouts[0]
        if (old.sizes, old.offload) == (new.sizes, new.offload):
            return False
        if n_ctx and new.offload.spills > old.offload.spills:
            return False
        for assignment, layout in zip(assignments, layouts, strict=True):
            assignment.layout, assignment.n_shrinks = layout, n_cuts + 1
        log.warning(
            "%s ran out of memory as it loaded (%s); trying again smaller, with %d slots,"
            " %d tokens in all and %d MiB of weights on the CPU. --fit-target leaves more room",
            *(self._demand.settings.name, failure, new.sizes.n_slots, new.sizes.n_ctx_total),
            new.usage[HOST].weights // MIB,
        )
        return True

    async def _fitted(
        self,
        demand: Demand,
        held: Sequence[HeldFile],
        assignments: Sequence[Assignment],
        free_bytes: Mapping[str, int],
    ) -> Sequence[Layout]:
        """For these workers on the GPUs that they have."""
        groups = tuple(
            tuple(gpu.name for gpu in assignment.layout.gpus) for assignment in assignments
        )
        machine = self._context.ledger.machine_with(free_bytes)
        return (await planning.arranged([replace(demand, groups=groups)], machine, held)).workers[0]

    def _release(self, keep: set[HeldFile]) -> None:
        for file in self._open - keep:
            release(file)
        self._open &= keep


async def _first_load(supervisor: Supervisor) -> str:
    return await asyncio.shield(supervisor.first_load)


def _kind_of(assignment: Assignment) -> object:
    """Workers of one kind have the same costs."""
    layout = assignment.layout
    return *(gpu.description for gpu in layout.gpus), layout.sizes, layout.offload, assignment.cores


def _bytes_of(files: ModelFiles) -> list[int]:
    headers = (files.header, files.draft_header, files.projector_header, *files.adapters)
    return [header.weights_bytes for header in headers if header]
