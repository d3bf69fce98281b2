"""Place all models of a host: seat each as small as it may be, then share out what is left."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from protocol.launch.facts import Gpu, LaunchError
from protocol.launch.layout import (
    HOST,
    Arrangement,
    Demand,
    Group,
    Layout,
    Machine,
    Measure,
)
from protocol.launch.model import LoadMode, ModelSettings
from protocol.launch.values import AUTO
from worker.probe import advice
from worker.probe.fitting import Fitter
from worker.probe.groups import draft_group, group_gpus, named, projector_group
from worker.probe.sizes import USEFUL_CTX

_HOST_SHARE = 0.8  # of free RAM, for caches that nobody sized
_PINNED_SLACK = 0.25  # of pinned weights, which must stay free beside them


class _Misfit(Exception):
    def __init__(self, demand: Demand, shortage: str, left: Machine) -> None:
        self.demand, self.shortage, self.left = demand, shortage, left


def arrange(demands: Sequence[Demand], machine: Machine, measure: Measure) -> Arrangement:
    """Raises LaunchError for a model that cannot fit, with flags that were seen to."""
    try:
        return _best(demands, machine, measure)
    except _Misfit as misfit:
        demand, left = misfit.demand, misfit.left

        def attempt(settings: ModelSettings) -> Layout | None:
            try:
                found = _Ledger(left, measure).arrange([replace(demand, settings=settings)])
            except (_Misfit, LaunchError):
                return None
            return found.workers[0][0] if dict(found.left)[HOST] >= 0 else None

        raise LaunchError(advice.refusal(demand, misfit.shortage, attempt)) from None


def _best(demands: Sequence[Demand], machine: Machine, measure: Measure) -> Arrangement:
    """Smaller models do without further copies, if those would push the largest off the GPUs."""
    largest = max(demands, key=_size)
    single = [
        d
        if d is largest
        else replace(d, settings=replace(d.settings, workers=d.settings.workers or 1))
        for d in demands
    ]
    found, misfits = [], []
    for choice in (demands, single)[: len(demands)]:
        try:
            found.append(_Ledger(machine, measure).arrange(choice))
        except _Misfit as misfit:
            misfits.append(misfit)
            continue
        if not any(layout.offload.spills for own in found[-1].workers for layout in own):
            return found[-1]
    if not found:
        raise misfits[-1]
    return found[0]


def _size(demand: Demand) -> int:
    return demand.files.header.weights_bytes


class _Ledger:
    def __init__(self, machine: Machine, measure: Measure) -> None:
        self._gpus, self._measure = machine.gpus, measure
        self._whole = machine.free
        self._free = machine.free  # less each seated worker's bytes and margins
        self._margins = Counter[str]()
        # An integrated GPU's last so many bytes are the host's too.
        self._shared = {g.name: min(g.free, machine.free_ram) for g in self._gpus if g.integrated}

    def arrange(self, demands: Sequence[Demand]) -> Arrangement:
        """The largest model comes last, as it is the one to take more GPUs or to spill."""
        order = sorted(range(len(demands)), key=lambda n: _size(demands[n]))
        workers = {n: self._seat(demands[n]) for n in order}
        waiting = Counter(name for own in workers.values() for each in own for name in each.usage)
        self._margins[HOST] = int(max(self._free[HOST], 0) * (1 - _HOST_SHARE))
        self._free[HOST] -= self._margins[HOST]
        for n in order:
            workers[n] = self._grow(demands[n], workers[n], waiting)
        for n in order:
            workers[n] = self._pin(demands[n], workers[n])
        placed = tuple(tuple(workers[n]) for n in range(len(demands)))
        left = {name: free + self._margins[name] for name, free in self._free.items()}
        warnings = advice.warnings(demands, placed, self._gpus, left, self._free)
        return Arrangement(placed, tuple(left.items()), tuple(warnings))

    def _seat(self, demand: Demand) -> list[Layout]:
        """A group with no room is passed over, and so is a copy that the RAM has no room for."""
        settings, before = demand.settings, self._left()
        distinct = self._groups(demand)
        while True:
            n_workers = len(demand.groups) or settings.workers or len(distinct)
            groups = [distinct[n % len(distinct)] for n in range(n_workers)]
            sharers = Counter(gpu for group in groups for gpu in self._all_gpus(demand, group))
            tried = {group: self._smallest(demand, group, sharers) for group in groups}
            layouts = [tried[group][0] for group in groups]
            roomy = [group for group in distinct if group not in tried or tried[group][1]]
            own = sum(layout.usage[HOST].own for layout in layouts)
            mapped = max(layout.usage[HOST].mapped for layout in layouts)
            # Mapped weights can be read from the file again and again, if the user chooses that.
            our_choice = settings.n_gpu_layers == AUTO and any(x.offload.spills for x in layouts)
            has_ram = own + mapped * our_choice <= before.free_ram
            if (roomy == distinct and has_ram) or not settings.refuses_misfits:
                break
            if roomy != distinct and (not roomy or demand.groups):
                layout = next(layout for layout, fits in tried.values() if not fits)
                free = {gpu.name: self._free[gpu.name] // sharers[gpu] for gpu in layout.all_gpus}
                raise _Misfit(demand, advice.gpu_shortage(layout, free), before)
            if roomy == distinct and (n_workers == 1 or settings.workers or demand.groups):
                raise _Misfit(demand, advice.host_shortage(layouts, own + mapped, before), before)
            distinct = distinct[:-1] if roomy == distinct else roomy
        for layout in layouts:
            margins = {gpu.name: self._margin(demand, gpu) for gpu in layout.all_gpus}
            self._take(
                {name: used.own + margins.get(name, 0) for name, used in layout.usage.items()}
            )
            self._margins.update(margins)
        self._take({HOST: mapped})
        return layouts

    def _groups(self, demand: Demand) -> list[Group]:
        if demand.groups:
            return [named("a worker", names, self._gpus) for names in demand.groups]
        settings, header = demand.settings, demand.files.header
        free_bytes = {
            gpu.name: self._free[gpu.name] - self._margin(demand, gpu) for gpu in self._gpus
        }
        all_on_gpus = settings.n_gpu_layers < 0 and not settings.places_tensors
        surely = 0.9 * sum(size for _, size in header.matrices) * all_on_gpus

        def holds(group: Group) -> bool:
            if sum(free_bytes[gpu.name] for gpu in group) < surely:
                return False
            fitter = self._fitter(demand, group, free_bytes)
            return fitter.fits(fitter.whole(USEFUL_CTX * settings.generates))

        return group_gpus(settings, self._gpus, free_bytes, holds)

    def _smallest(self, demand: Demand, group: Group, sharers: Counter[Gpu]) -> tuple[Layout, bool]:
        """And whether it fits. What the flags demand may use up the margin."""
        free = {gpu.name: self._free[gpu.name] // n for gpu, n in sharers.items()}
        free_bytes = {g.name: max(free[g.name] - self._margin(demand, g), 0) for g in sharers}
        fitter = self._fitter(demand, group, free_bytes)
        if fitter.fits(whole := fitter.whole()):
            return whole, True
        if group and (spilled := fitter.spilled(whole.sizes)):
            return spilled, True
        fitter = self._fitter(demand, group, free)
        return (whole := fitter.whole()), fitter.fits(whole)

    def _grow(self, demand: Demand, seated: list[Layout], waiting: Counter[str]) -> list[Layout]:
        """Their slots all get the context that the smallest worker allows."""
        grown = [self._grown(demand, layout, waiting) for layout in seated]
        n_ctx = min(layout.sizes.n_ctx for layout in grown)
        waiting.update(name for each in grown if each.sizes.n_ctx > n_ctx for name in each.usage)
        demand = replace(demand, n_ctx=n_ctx)
        grown = [x if x.sizes.n_ctx == n_ctx else self._grown(demand, x, waiting) for x in grown]
        return [replace(layout, sizes=replace(layout.sizes, n_ctx=n_ctx)) for layout in grown]

    def _grown(self, demand: Demand, old: Layout, waiting: Counter[str]) -> Layout:
        """It gets as much of what is left on a device as each worker that still waits there."""
        free_bytes = {
            name: used.own + max(self._free[name], 0) // (waiting[name] + (name in self._shared))
            for name, used in old.usage.items()
        }
        waiting.subtract(free_bytes.keys())
        if demand.share < 1:
            fitter = self._fitter(demand, old.gpus, free_bytes)
            for name, useful in fitter.whole(USEFUL_CTX * demand.settings.generates).usage.items():
                margin = sum(self._margin(demand, gpu) for gpu in self._gpus if gpu.name == name)
                part = int(demand.share * self._whole[name]) - margin
                free_bytes[name] = min(free_bytes[name], max(useful.own, part))
        new = self._fitter(demand, old.gpus, free_bytes).grown(old)
        self._take({name: used.own - old.usage[name].own for name, used in new.usage.items()})
        return new

    def _pin(self, demand: Demand, layouts: list[Layout]) -> list[Layout]:
        """Read a lone worker's experts into pinned memory, if the RAM has room to spare.

        They are then uploaded at the link's full speed. Their bytes were counted as mapped.
        """
        settings, layout = demand.settings, layouts[0]
        spills = layout.offload.experts_on_cpu and layout.offload.spills
        on_cpu = spills or settings.cpu_moe or settings.n_cpu_moe
        uploads = on_cpu and settings.op_offload and any(not gpu.integrated for gpu in layout.gpus)
        is_free_to = settings.loading is LoadMode.AUTO and not settings.no_host
        has_ram = self._free[HOST] >= _PINNED_SLACK * layout.usage[HOST].mapped
        if not (len(layouts) == 1 and demand.share == 1 and uploads and is_free_to and has_ram):
            return layouts
        pinned = replace(layout, offload=replace(layout.offload, pinned=True))
        return [replace(pinned, measured=self._measure(demand, pinned))]

    def _take(self, n_bytes: Mapping[str, int]) -> None:
        for name, n in n_bytes.items():
            before, shared = self._free[name], self._shared.get(name)
            self._free[name] -= n
            if shared is not None:
                self._free[HOST] -= min(before, shared) - min(before - n, shared)

    def _left(self) -> Machine:
        gpus = tuple(replace(gpu, free=self._free[gpu.name]) for gpu in self._gpus)
        return Machine(gpus, self._free[HOST])

    def _margin(self, demand: Demand, gpu: Gpu) -> int:
        return demand.settings.margin(self._gpus.index(gpu))

    def _all_gpus(self, demand: Demand, group: Group) -> set[Gpu]:
        drafts_on = draft_group(demand, group, self._gpus)
        return {*group, *drafts_on, *projector_group(demand, group, self._gpus)}

    def _fitter(self, demand: Demand, group: Group, free_bytes: Mapping[str, int]) -> Fitter:
        drafts_on = draft_group(demand, group, self._gpus)
        encodes_on = projector_group(demand, group, self._gpus)
        return Fitter(demand, group, drafts_on, free_bytes, self._measure, encodes_on)
