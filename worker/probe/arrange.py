"""Places all of a host's models on its devices.

Each worker is first placed at its smallest size. Then the memory that is left is shared out.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from protocol.launch.facts import Gpu, LaunchError
from protocol.launch.layout import HOST, Arrangement, Demand, Group, Layout, Machine, Measure
from protocol.launch.model import LoadMode, ModelSettings
from protocol.launch.values import AUTO
from worker.probe import advice
from worker.probe.fitting import Fitter
from worker.probe.groups import draft_group, find_gpus, group_gpus, projector_group
from worker.probe.sizes import useful_context

_HOST_SHARE = 0.8  # The share of free RAM that caches may grow into, where no flag sizes them.
_PINNED_SLACK = 0.25  # The share of the pinned weights' size that must stay free beside them.


class _DoesNotFit(Exception):
    """A model does not fit into `remaining`, the memory that the models before it have left."""

    def __init__(self, demand: Demand, shortage: str, remaining: Machine) -> None:
        self.demand = demand
        self.shortage = shortage
        self.remaining = remaining


def arrange(demands: Sequence[Demand], machine: Machine, measure: Measure) -> Arrangement:
    """Choose the workers of every model, with their GPUs and sizes.

    If a model cannot fit, raise a LaunchError that suggests flags with which it was seen to.
    """
    try:
        return _arrange_best(demands, machine, measure)
    except _DoesNotFit as error:
        demand, remaining = error.demand, error.remaining

        def try_settings(settings: ModelSettings) -> Layout | None:
            try:
                found = _Planner(remaining, measure).arrange([replace(demand, settings=settings)])
            except (_DoesNotFit, LaunchError):
                return None
            return found.workers[0][0] if dict(found.left)[HOST] >= 0 else None

        raise LaunchError(advice.explain_misfit(demand, error.shortage, try_settings)) from None


def _arrange_best(demands: Sequence[Demand], machine: Machine, measure: Measure) -> Arrangement:
    """Arrange the models. The smaller ones do without replicas if that keeps all on the GPUs."""
    choices = [demands]
    if len(demands) > 1:
        largest = max(demands, key=_weights_bytes)
        choices.append([each if each is largest else _without_replicas(each) for each in demands])
    spilling, errors = [], []
    for choice in choices:
        try:
            found = _Planner(machine, measure).arrange(choice)
        except _DoesNotFit as error:
            errors.append(error)
            continue
        if not any(layout.offload.spills for layouts in found.workers for layout in layouts):
            return found
        spilling.append(found)
    if not spilling:
        raise errors[-1]
    return spilling[0]


def _without_replicas(demand: Demand) -> Demand:
    """Ask for one worker, unless --workers gives a number."""
    return replace(demand, settings=replace(demand.settings, workers=demand.settings.workers or 1))


def _weights_bytes(demand: Demand) -> int:
    return demand.files.header.weights_bytes


class _Planner:
    """Makes one arrangement, and tracks each device's free memory while it does."""

    def __init__(self, machine: Machine, measure: Measure) -> None:
        self._gpus = machine.gpus
        self._measure = measure
        self._capacity = machine.free
        self._free = machine.free  # Each placed worker's bytes and margins are taken from this.
        self._margins = Counter[str]()
        # The last so many bytes of an integrated GPU are the host's too.
        self._shared = {g.name: min(g.free, machine.free_ram) for g in self._gpus if g.integrated}

    def arrange(self, demands: Sequence[Demand]) -> Arrangement:
        """Place the largest model last, as it is the one to take more GPUs or to spill."""
        order = sorted(range(len(demands)), key=lambda n: _weights_bytes(demands[n]))
        workers = {n: self._place_model(demands[n]) for n in order}
        n_to_grow = Counter[str]()  # The workers on each device that have yet to grow.
        for layouts in workers.values():
            n_to_grow.update(name for layout in layouts for name in layout.usage)
        self._margins[HOST] = int(max(self._free[HOST], 0) * (1 - _HOST_SHARE))
        self._free[HOST] -= self._margins[HOST]
        for n in order:
            workers[n] = self._grow_model(demands[n], workers[n], n_to_grow)
        for n in order:
            workers[n] = self._pin_experts(demands[n], workers[n])
        placed = tuple(tuple(workers[n]) for n in range(len(demands)))
        left = {name: free + self._margins[name] for name, free in self._free.items()}
        warnings = advice.list_warnings(demands, placed, self._gpus, left, self._free)
        return Arrangement(placed, tuple(left.items()), tuple(warnings))

    def _place_model(self, demand: Demand) -> list[Layout]:
        """Choose a model's workers at their smallest, and reserve their memory and margins."""
        layouts = self._choose_workers(demand)
        for layout in layouts:
            margins = {gpu.name: self._margin(demand, gpu) for gpu in layout.all_gpus}
            self._reserve({name: used.own for name, used in layout.usage.items()})
            self._reserve(margins)
            self._margins.update(margins)
        self._reserve({HOST: _mapped_bytes(layouts)})
        return layouts

    def _choose_workers(self, demand: Demand) -> list[Layout]:
        """Put workers on the groups of GPUs. Drop groups that are full, or that RAM is short of."""
        settings = demand.settings
        remaining = self._remaining_machine()
        groups = self._choose_groups(demand)
        while True:
            n_workers = len(demand.groups) or settings.workers or len(groups)
            assigned = [groups[n % len(groups)] for n in range(n_workers)]
            n_sharers = Counter(gpu for group in assigned for gpu in self._all_gpus(demand, group))
            by_group, full = {}, []
            for group in dict.fromkeys(assigned):
                by_group[group], fits = self._smallest_worker(demand, group, n_sharers)
                if not fits:
                    full.append(group)
            layouts = [by_group[group] for group in assigned]
            if not settings.refuses_misfits:
                return layouts

            if full:
                groups = [group for group in groups if group not in full]
                if not groups or demand.groups:
                    layout = by_group[full[0]]
                    free = {g.name: self._free[g.name] // n_sharers[g] for g in layout.all_gpus}
                    raise _DoesNotFit(demand, advice.gpu_shortage(layout, free), remaining)
                continue

            unshared = sum(layout.usage[HOST].own for layout in layouts)
            total = unshared + _mapped_bytes(layouts)
            # Mapped weights can be read from the file again and again, if the user chooses that.
            auto_spills = settings.n_gpu_layers == AUTO and any(x.offload.spills for x in layouts)
            needed = total if auto_spills else unshared
            if needed <= remaining.free_ram:
                return layouts
            if n_workers == 1 or settings.workers or demand.groups:
                shortage = advice.host_shortage(layouts, total, remaining)
                raise _DoesNotFit(demand, shortage, remaining)
            groups = groups[:-1]

    def _choose_groups(self, demand: Demand) -> list[Group]:
        if demand.groups:
            return [find_gpus("a worker", names, self._gpus) for names in demand.groups]
        settings, header = demand.settings, demand.files.header
        free_bytes = {g.name: self._free[g.name] - self._margin(demand, g) for g in self._gpus}
        all_on_gpus = settings.n_gpu_layers < 0 and not settings.places_tensors
        # A group with less than this surely cannot hold the model, and need not be measured.
        min_bytes = 0.9 * sum(size for _, size in header.matrices) if all_on_gpus else 0

        def holds_model(group: Group) -> bool:
            if sum(free_bytes[gpu.name] for gpu in group) < min_bytes:
                return False
            fitter = self._fitter(demand, group, free_bytes)
            return fitter.fits(fitter.smallest_layout(useful_context(settings)))

        return group_gpus(settings, self._gpus, free_bytes, holds_model)

    def _smallest_worker(
        self, demand: Demand, group: Group, n_sharers: Counter[Gpu]
    ) -> tuple[Layout, bool]:
        """Return the smallest worker on a group, and whether it fits in its part of the GPUs."""
        free = {gpu.name: self._free[gpu.name] // n for gpu, n in n_sharers.items()}
        less_margins = {g.name: max(free[g.name] - self._margin(demand, g), 0) for g in n_sharers}
        fitter = self._fitter(demand, group, less_margins)
        layout = fitter.smallest_layout()
        if fitter.fits(layout):
            return layout, True
        if group and (spilled := fitter.spill_to_cpu(layout.sizes)):
            return spilled, True
        fitter = self._fitter(demand, group, free)  # What the flags demand may use up the margins.
        layout = fitter.smallest_layout()
        return layout, fitter.fits(layout)

    def _grow_model(
        self, demand: Demand, layouts: list[Layout], n_to_grow: Counter[str]
    ) -> list[Layout]:
        """Grow a model's workers. Every slot gets the context that the smallest worker allows."""
        layouts = [self._grow_worker(demand, layout, n_to_grow) for layout in layouts]
        n_ctx = min(layout.sizes.n_ctx for layout in layouts)
        # The workers with a longer context grow again, under that limit.
        n_to_grow.update(name for x in layouts if x.sizes.n_ctx > n_ctx for name in x.usage)
        limited = replace(demand, n_ctx=n_ctx)
        grown = []
        for layout in layouts:
            if layout.sizes.n_ctx > n_ctx:
                layout = self._grow_worker(limited, layout, n_to_grow)
            grown.append(replace(layout, sizes=replace(layout.sizes, n_ctx=n_ctx)))
        return grown

    def _grow_worker(self, demand: Demand, old: Layout, n_to_grow: Counter[str]) -> Layout:
        """Grow a worker into an equal part of what each device has for those yet to grow."""
        budget = {}
        for name, used in old.usage.items():
            # The host takes a part of an integrated GPU.
            n_parts = n_to_grow[name] + 1 if name in self._shared else n_to_grow[name]
            budget[name] = used.own + max(self._free[name], 0) // n_parts
            n_to_grow[name] -= 1
        if demand.share < 1:  # Beyond its share, it may grow only to a useful context.
            fitter = self._fitter(demand, old.gpus, budget)
            useful = fitter.smallest_layout(useful_context(demand.settings))
            margins = {gpu.name: self._margin(demand, gpu) for gpu in self._gpus}
            for name, used in useful.usage.items():
                share = int(demand.share * self._capacity[name]) - margins.get(name, 0)
                budget[name] = min(budget[name], max(used.own, share))
        new = self._fitter(demand, old.gpus, budget).grow(old)
        self._reserve({name: used.own - old.usage[name].own for name, used in new.usage.items()})
        return new

    def _pin_experts(self, demand: Demand, layouts: list[Layout]) -> list[Layout]:
        """Have a lone worker read its CPU experts into pinned memory, if there is RAM to spare.

        They are then uploaded at the link's full speed. Their bytes were reserved as mapped.
        """
        settings, layout = demand.settings, layouts[0]
        is_alone = len(layouts) == 1 and demand.share == 1
        spills = layout.offload.experts_on_cpu and layout.offload.spills
        on_cpu = spills or settings.cpu_moe or settings.n_cpu_moe
        uploads = on_cpu and settings.op_offload and any(not gpu.integrated for gpu in layout.gpus)
        flags_allow = settings.loading is LoadMode.AUTO and not settings.no_host
        has_ram = self._free[HOST] >= _PINNED_SLACK * layout.usage[HOST].mapped
        if not (is_alone and uploads and flags_allow and has_ram):
            return layouts
        pinned = replace(layout, offload=replace(layout.offload, pinned=True))
        return [replace(pinned, measured=self._measure(demand, pinned))]

    def _reserve(self, n_bytes: Mapping[str, int]) -> None:
        """Take bytes from each device, and from the host those that a GPU shares with it."""
        for name, n in n_bytes.items():
            before = self._free[name]
            self._free[name] -= n
            if name in self._shared:
                shared = self._shared[name]
                self._free[HOST] -= min(before, shared) - min(before - n, shared)

    def _remaining_machine(self) -> Machine:
        gpus = tuple(replace(gpu, free=self._free[gpu.name]) for gpu in self._gpus)
        return Machine(gpus, self._free[HOST])

    def _margin(self, demand: Demand, gpu: Gpu) -> int:
        return demand.settings.margin(self._gpus.index(gpu))

    def _all_gpus(self, demand: Demand, group: Group) -> set[Gpu]:
        draft_gpus = draft_group(demand, group, self._gpus)
        return {*group, *draft_gpus, *projector_group(demand, group, self._gpus)}

    def _fitter(self, demand: Demand, group: Group, free_bytes: Mapping[str, int]) -> Fitter:
        draft_gpus = draft_group(demand, group, self._gpus)
        projector_gpus = projector_group(demand, group, self._gpus)
        return Fitter(demand, group, draft_gpus, projector_gpus, free_bytes, self._measure)


def _mapped_bytes(layouts: Sequence[Layout]) -> int:
    """Return the RAM of a model's mapped weights, which its workers share."""
    return max(layout.usage[HOST].mapped for layout in layouts)
