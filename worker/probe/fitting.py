"""Fit one worker into the room that it has on its devices."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from protocol.launch.layout import HOST, Demand, Group, Layout, Measure
from protocol.launch.model import SplitMode
from protocol.launch.spec import Offload, Sizes
from protocol.launch.values import AUTO
from worker.probe import layers
from worker.probe.search import largest
from worker.probe.sizes import PAGE, Scheme, filling_schemes, plain_schemes

_PACKING_TRIES = 4
_LONG_PASSES = (16_384, 8192, 4096, 2048)  # tokens
_UPLOAD_A_TOKEN = 3 * 2**20  # bytes whose upload takes about as long as computing a token
_MAPPED_SHARE = 0.05
_PASS_SHARE = 1 / 3  # of the first GPU, which a long pass's buffers may take


@dataclass(frozen=True)
class Fitter:
    demand: Demand
    gpus: Group
    draft_gpus: Group
    free_bytes: Mapping[str, int]  # a device that is not named sets no limit
    measure: Measure
    projector_gpus: Group = ()

    def fits(self, layout: Layout) -> bool:
        return min(self._slack(layout), default=0) >= 0

    def whole(self, n_tokens: int = 0) -> Layout:
        """The smallest worker that the flags allow, with no weights moved. It may not fit."""
        settings, header = self.demand.settings, self.demand.files.header
        offload = Offload(max(settings.n_gpu_layers, -1), self._given_shares)
        spills = layers.n_offloaded(header, offload) <= header.n_layer
        offload = self._spread(replace(offload, spills=spills and bool(self.gpus)))
        layouts = []
        for scheme in plain_schemes(self.demand, self.gpus, n_tokens):
            layouts.append(self._dealt(scheme.sizes(scheme.least), offload))
            if self.fits(layouts[-1]):
                return layouts[-1]
        return max(layouts, key=lambda layout: sum(self._slack(layout)))

    def spilled(self, sizes: Sizes) -> Layout | None:
        """Experts go to the CPU before layers do. None if the flags or the room rule it out."""
        settings, header = self.demand.settings, self.demand.files.header
        if settings.n_gpu_layers != AUTO or not self._by_layers:
            return None
        base = Offload(-1, self._given_shares, layers.has_experts(header), spills=True)

        def with_layers(n: int) -> Layout:
            return self._dealt(sizes, self._spread(replace(base, n_layers=n)))

        if not self.fits(layout := self._dealt(sizes, self._spread(base))):
            if not self.fits(with_layers(1)):
                return None
            most = header.n_layer
            layout = with_layers(largest(1, most, most, lambda n: self._slack(with_layers(n))))
        filled = self._filled(layout)
        wider = self._widened(layout, _on_cpu(filled))
        return filled if wider is layout else self._filled(wider)

    def grown(self, seated: Layout) -> Layout:
        """As many slots and cells as the room holds."""
        fills = self.gpus and not uses_cpu(self.demand, seated)
        for scheme in (filling_schemes if fills else plain_schemes)(self.demand, self.gpus):
            if seated.offload.experts_on_cpu:  # its passes were sized before the room was filled
                scheme = scheme.with_passes_of(seated.sizes)
            if self.fits(layout := self._dealt(scheme.sizes(scheme.least), seated.offload)):
                longest = self._lengthened(scheme, layout)
                return self._widened(longest, _on_cpu(longest))
        return seated

    @property
    def _by_layers(self) -> bool:
        return self.demand.settings.split_mode in (SplitMode.LAYER, SplitMode.NONE)

    @property
    def _deals(self) -> bool:
        return len(self.gpus) > 1 and not self._given_shares

    @property
    def _given_shares(self) -> tuple[float, ...]:
        """Split tensors come in equal parts."""
        given = self.demand.settings.tensor_split or (1.0,) * len(self.gpus) * (not self._by_layers)
        return (
            (*given, *[0.0] * len(self.gpus))[: len(self.gpus)] if given and self.gpus[1:] else ()
        )

    def _measured(self, sizes: Sizes, offload: Offload) -> Layout:
        layout = Layout(self.gpus, self.draft_gpus, sizes, offload, (), self.projector_gpus)
        return replace(layout, measured=self.measure(self.demand, layout))

    def _slack(self, layout: Layout) -> list[int]:
        """The group's GPUs come first."""
        usage = layout.usage.items()
        return [self.free_bytes[name] - used.own for name, used in usage if name in self.free_bytes]

    def _spread(self, offload: Offload) -> Offload:
        if not self._deals:
            return offload
        header, free_bytes = (
            self.demand.files.header,
            [max(self.free_bytes[g.name], 1) for g in self.gpus],
        )
        shares = layers.in_proportion(header, layers.n_offloaded(header, offload), free_bytes)
        return replace(offload, shares=shares)

    def _dealt(self, sizes: Sizes, offload: Offload, *, evenly: bool = False) -> Layout:
        """Move layers from the fullest GPU to the emptiest: until it fits, or while that helps."""
        layout, n = self._measured(sizes, offload), len(self.gpus)
        while self._deals and not offload.moved and (evenly or not self.fits(layout)):
            slack, shares = self._slack(layout)[:n], list(layout.offload.shares)
            fullest, emptiest = slack.index(min(slack)), slack.index(max(slack))
            used = layout.measured[fullest]
            a_layer = max(used.weights + used.cache, 1) / max(shares[fullest], 1)
            gap = slack[emptiest] - slack[fullest]
            if sum(slack) < 0 or not shares[fullest] or gap <= 0.75 * a_layer:
                break
            n_moved = min(max(gap // (2 * a_layer), 1), shares[fullest])
            shares[fullest] -= n_moved
            shares[emptiest] += n_moved
            tried = self._measured(sizes, replace(offload, shares=tuple(shares)))
            if sorted(self._slack(tried)[:n]) <= sorted(slack):
                break
            layout = tried
        return layout

    def _lengthened(self, scheme: Scheme, layout: Layout) -> Layout:
        """A longer cache weighs on the GPUs unequally, so their layers are then dealt again."""

        def at(n_pages: int) -> Layout:
            return self._measured(scheme.sizes(n_pages), layout.offload)

        now = layout.sizes.n_ctx_total // scheme.n_parts // PAGE
        longer = at(n_pages := largest(now, scheme.most, 2 * now, lambda n: self._slack(at(n))))
        if n_pages == scheme.most:
            return longer
        evened = self._dealt(longer.sizes, longer.offload, evenly=True)
        return longer if evened == longer else self._lengthened(scheme, evened)

    def _widened(self, layout: Layout, n_cpu_bytes: int) -> Layout:
        """With experts on the CPU, take longer passes: each one uploads nearly all of them."""
        settings, sizes = self.demand.settings, layout.sizes
        on_cpu = layout.offload.experts_on_cpu or settings.cpu_moe or settings.n_cpu_moe
        has_experts = layers.has_experts(self.demand.files.header)
        uploads = self.gpus and on_cpu and has_experts and settings.op_offload
        if not uploads or settings.n_ubatch or not settings.generates:
            return layout
        wanted = max(n_cpu_bytes // _UPLOAD_A_TOKEN, _LONG_PASSES[-1])
        longest = min(wanted, sizes.n_ctx_total, settings.n_batch or wanted)
        for n in (n for n in _LONG_PASSES if sizes.n_ubatch < n <= longest):
            wider = replace(sizes, n_ubatch=n, n_batch=max(n, sizes.n_batch))
            tried = self._measured(wider, layout.offload)
            if self._has_room_for_passes(tried):
                return tried
        return layout

    def _has_room_for_passes(self, layout: Layout) -> bool:
        """On the host, a few pages of the mapped weights may give way to the pass's masks."""
        free_bytes = dict(self.free_bytes)
        if HOST in free_bytes:
            free_bytes[HOST] += int(_MAPPED_SHARE * layout.usage[HOST].mapped)
        is_modest = layout.measured[0].compute <= _PASS_SHARE * free_bytes[self.gpus[0].name]
        return is_modest and replace(self, free_bytes=free_bytes).fits(layout)

    def _filled(self, base: Layout) -> Layout:
        """Gaps too small for an expert matrix are closed with layers, to open one that is not."""
        filled, n = self._topped_up(base), len(self.gpus)
        if not (self._deals and base.offload.experts_on_cpu and filled.offload.spills):
            return filled
        gaps, shares = self._slack(filled)[:n], list(base.offload.shares)
        a_layer = sum(used.weights + used.cache for used in base.measured[:n]) / sum(shares)
        widest = max(range(n), key=lambda gpu: gaps[gpu] if shares[gpu] else -1)
        for gpu in set(range(n)) - {widest}:
            n_moved = min(gaps[gpu] // max(a_layer, 1), shares[widest])
            shares[gpu] += n_moved
            shares[widest] -= n_moved
        other = self._measured(base.sizes, replace(base.offload, shares=tuple(shares)))
        gains = self.fits(other) and _on_cpu(self._topped_up(other)) < _on_cpu(filled)
        return self._filled(other) if gains else filled

    def _topped_up(self, layout: Layout) -> Layout:
        """Fill the room that is left with matrices from the CPU."""
        header, base = self.demand.files.header, layout.offload
        waiting, free_bytes = layers.on_the_cpu(header, base), self._slack(layout)[: len(self.gpus)]
        for gpu, share in enumerate(self._given_shares):
            free_bytes[gpu] *= bool(share)
        for _ in range(_PACKING_TRIES):
            if not (placed := layers.pack(waiting, free_bytes)):
                break
            moved = tuple((matrix.name, gpu) for matrix, gpu in placed.items())
            spills = base.n_layers >= 0 or len(placed) < len(waiting)
            tried = self._measured(layout.sizes, replace(base, moved=moved, spills=spills))
            if self.fits(tried):
                return tried
            for gpu, slack in enumerate(self._slack(tried)[: len(free_bytes)]):
                if slack < 0:
                    free_bytes[gpu] = sum(m.size for m in placed if placed[m] == gpu) + slack
        return layout


def _on_cpu(layout: Layout) -> int:
    return layout.measured[-1].weights


def uses_cpu(demand: Demand, layout: Layout) -> bool:
    """For more than looking up embeddings."""
    settings = demand.settings
    moved = layout.offload.spills or settings.places_tensors or not settings.kv_offload
    return moved or not layout.gpus
