"""Fits one worker into the free memory of its devices: its layers, KV cache and batches."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from protocol.launch.layout import HOST, Demand, Group, Layout, Measure
from protocol.launch.model import SplitMode
from protocol.launch.spec import Offload, Sizes
from protocol.launch.values import AUTO
from worker.probe import layers
from worker.probe.search import find_largest
from worker.probe.sizes import PAGE, CacheShape, default_shapes, large_shapes

_PACKING_TRIES = 4
_LARGE_UBATCHES = (16_384, 8192, 4096, 2048)
_UPLOAD_BYTES_PER_TOKEN = 3 * 2**20  # Their upload takes about as long as computing a token.
_MAPPED_SHARE = 0.05  # The share of the mapped weights that a large batch may push out of RAM.
_COMPUTE_SHARE = 1 / 3  # The share of the first GPU that a large batch's buffers may take.


@dataclass(frozen=True)
class Fitter:
    """Finds layouts for one worker on given GPUs, by measuring candidates."""

    demand: Demand
    gpus: Group
    draft_gpus: Group
    projector_gpus: Group
    free_bytes: Mapping[str, int]  # A device that is not named sets no limit.
    measure: Measure

    def fits(self, layout: Layout) -> bool:
        return min(self._slack(layout), default=0) >= 0

    def smallest_layout(self, n_tokens: int = 0) -> Layout:
        """Return the smallest worker that the flags allow, with its weights where they say.

        Its cache holds `n_tokens` if the flags allow. It may not fit.
        """
        settings, header = self.demand.settings, self.demand.files.header
        offload = Offload(max(settings.n_gpu_layers, -1), self._fixed_shares)
        spills = bool(self.gpus) and layers.n_offloaded(header, offload) <= header.n_layer
        offload = self._split_layers(replace(offload, spills=spills))
        misfits = []
        for shape in default_shapes(self.demand, self.gpus, n_tokens):
            layout = self._balance_layers(shape.sizes(shape.min_pages), offload)
            if self.fits(layout):
                return layout
            misfits.append(layout)
        return max(misfits, key=lambda layout: sum(self._slack(layout)))

    def spill_to_cpu(self, sizes: Sizes) -> Layout | None:
        """Move weights to the CPU until the worker fits: first its experts, and then layers.

        Return None if the flags rule that out, or if not even one layer fits on the GPUs.
        """
        settings, header = self.demand.settings, self.demand.files.header
        if settings.n_gpu_layers != AUTO or not self._splits_by_layer:
            return None
        base = Offload(-1, self._fixed_shares, layers.has_experts(header), spills=True)

        def with_layers(n: int) -> Layout:
            return self._balance_layers(sizes, self._split_layers(replace(base, n_layers=n)))

        layout = with_layers(-1)
        if not self.fits(layout):
            if not self.fits(with_layers(1)):
                return None
            n_all = header.n_layer
            n_layers = find_largest(1, n_all, n_all, lambda n: self._slack(with_layers(n)))
            layout = with_layers(n_layers)
        filled = self._fill_gpus(layout)
        enlarged = self._enlarge_batch(layout, _cpu_weights(filled))
        return filled if enlarged is layout else self._fill_gpus(enlarged)

    def grow(self, smallest: Layout) -> Layout:
        """Give a worker as many slots and cache cells as the free memory holds."""
        if uses_cpu(self.demand, smallest):
            shapes = default_shapes(self.demand, self.gpus)
        else:
            shapes = large_shapes(self.demand, self.gpus)
        for shape in shapes:
            if smallest.offload.experts_on_cpu:  # Its batch was sized before the GPUs were filled.
                shape = shape.with_batches_of(smallest.sizes)
            layout = self._balance_layers(shape.sizes(shape.min_pages), smallest.offload)
            if self.fits(layout):
                longest = self._lengthen_cache(shape, layout)
                return self._enlarge_batch(longest, _cpu_weights(longest))
        return smallest

    @property
    def _splits_by_layer(self) -> bool:
        return self.demand.settings.split_mode in (SplitMode.LAYER, SplitMode.NONE)

    @property
    def _chooses_shares(self) -> bool:
        """Whether there are several GPUs, and the flags leave open how many layers each gets."""
        return len(self.gpus) > 1 and not self._fixed_shares

    @property
    def _fixed_shares(self) -> tuple[float, ...]:
        """Each GPU's share as the flags fix it. Split tensors come in equal parts by default."""
        n_gpus = len(self.gpus)
        if n_gpus < 2:
            return ()
        if given := self.demand.settings.tensor_split:
            return (given + (0.0,) * n_gpus)[:n_gpus]
        return () if self._splits_by_layer else (1.0,) * n_gpus

    def _measure_layout(self, sizes: Sizes, offload: Offload) -> Layout:
        layout = Layout(self.gpus, self.draft_gpus, sizes, offload, (), self.projector_gpus)
        return replace(layout, measured=self.measure(self.demand, layout))

    def _slack(self, layout: Layout) -> list[int]:
        """Return the bytes that stay free on each limited device, with `self.gpus` first."""
        usage = layout.usage.items()
        return [self.free_bytes[name] - used.own for name, used in usage if name in self.free_bytes]

    def _gpu_slack(self, layout: Layout) -> list[int]:
        return self._slack(layout)[: len(self.gpus)]

    def _split_layers(self, offload: Offload) -> Offload:
        """Share the offloaded layers among the GPUs, in proportion to their free memory."""
        if not self._chooses_shares:
            return offload
        header = self.demand.files.header
        free_bytes = [max(self.free_bytes[gpu.name], 1) for gpu in self.gpus]
        shares = layers.split_layers(header, layers.n_offloaded(header, offload), free_bytes)
        return replace(offload, shares=shares)

    def _balance_layers(self, sizes: Sizes, offload: Offload, *, evenly: bool = False) -> Layout:
        """Measure a layout, and move layers from the fullest GPU to the emptiest until it fits.

        With `evenly`, go on for as long as that helps.
        """
        layout = self._measure_layout(sizes, offload)
        if not self._chooses_shares or offload.moved:
            return layout
        while evenly or not self.fits(layout):
            slack = self._gpu_slack(layout)
            shares = list(layout.offload.shares)
            fullest = slack.index(min(slack))
            emptiest = slack.index(max(slack))
            used = layout.measured[fullest]
            layer_bytes = max(used.weights + used.cache, 1) / max(shares[fullest], 1)
            gap = slack[emptiest] - slack[fullest]
            if sum(slack) < 0 or not shares[fullest] or gap <= 0.75 * layer_bytes:
                break
            n_moved = min(max(gap // (2 * layer_bytes), 1), shares[fullest])
            shares[fullest] -= n_moved
            shares[emptiest] += n_moved
            candidate = self._measure_layout(sizes, replace(offload, shares=tuple(shares)))
            if sorted(self._gpu_slack(candidate)) <= sorted(slack):
                break
            layout = candidate
        return layout

    def _lengthen_cache(self, shape: CacheShape, layout: Layout) -> Layout:
        """Make the cache as long as fits. It fills the GPUs unequally, so rebalance and repeat."""

        def with_pages(n_pages: int) -> Layout:
            return self._measure_layout(shape.sizes(n_pages), layout.offload)

        now = layout.sizes.n_ctx_total // shape.n_parts // PAGE
        n_pages = find_largest(now, shape.max_pages, 2 * now, lambda n: self._slack(with_pages(n)))
        longer = with_pages(n_pages)
        if n_pages == shape.max_pages:
            return longer
        balanced = self._balance_layers(longer.sizes, longer.offload, evenly=True)
        return longer if balanced == longer else self._lengthen_cache(shape, balanced)

    def _enlarge_batch(self, layout: Layout, n_cpu_bytes: int) -> Layout:
        """Raise n_ubatch if experts are on the CPU, as each batch uploads nearly all of them."""
        settings, sizes = self.demand.settings, layout.sizes
        on_cpu = layout.offload.experts_on_cpu or settings.cpu_moe or settings.n_cpu_moe
        has_experts = layers.has_experts(self.demand.files.header)
        uploads = self.gpus and on_cpu and has_experts and settings.op_offload
        if not uploads or settings.n_ubatch or not settings.generates:
            return layout
        wanted = max(n_cpu_bytes // _UPLOAD_BYTES_PER_TOKEN, _LARGE_UBATCHES[-1])
        limit = min(wanted, sizes.n_ctx_total, settings.n_batch or wanted)
        for n_ubatch in _LARGE_UBATCHES:
            if sizes.n_ubatch < n_ubatch <= limit:
                larger = replace(sizes, n_ubatch=n_ubatch, n_batch=max(n_ubatch, sizes.n_batch))
                candidate = self._measure_layout(larger, layout.offload)
                if self._fits_large_batch(candidate):
                    return candidate
        return layout

    def _fits_large_batch(self, layout: Layout) -> bool:
        """Whether it fits, if the batch's masks may push a few mapped weights out of RAM."""
        free_bytes = dict(self.free_bytes)
        if HOST in free_bytes:
            free_bytes[HOST] += int(_MAPPED_SHARE * layout.usage[HOST].mapped)
        if layout.measured[0].compute > _COMPUTE_SHARE * free_bytes[self.gpus[0].name]:
            return False
        return replace(self, free_bytes=free_bytes).fits(layout)

    def _fill_gpus(self, base: Layout) -> Layout:
        """Fill the GPUs with matrices from the CPU, moving layers if that lets more of them fit.

        Gaps that are too small for an expert matrix are closed with layers, to widen the largest.
        """
        filled = self._add_cpu_matrices(base)
        if not (self._chooses_shares and base.offload.experts_on_cpu and filled.offload.spills):
            return filled
        n_gpus = len(self.gpus)
        gaps = self._gpu_slack(filled)
        shares = list(base.offload.shares)
        layer_bytes = sum(used.weights + used.cache for used in base.measured[:n_gpus]) / sum(
            shares
        )
        widest = max(range(n_gpus), key=lambda gpu: gaps[gpu] if shares[gpu] else -1)
        for gpu in set(range(n_gpus)) - {widest}:
            n_moved = min(gaps[gpu] // max(layer_bytes, 1), shares[widest])
            shares[gpu] += n_moved
            shares[widest] -= n_moved
        other = self._measure_layout(base.sizes, replace(base.offload, shares=tuple(shares)))
        if self.fits(other) and _cpu_weights(self._add_cpu_matrices(other)) < _cpu_weights(filled):
            return self._fill_gpus(other)
        return filled

    def _add_cpu_matrices(self, layout: Layout) -> Layout:
        """Move as many matrices from the CPU to the GPUs as their free memory holds."""
        offload = layout.offload
        matrices = layers.cpu_matrices(self.demand.files.header, offload)
        free_bytes = self._gpu_slack(layout)
        for gpu, share in enumerate(self._fixed_shares):
            if share == 0:
                free_bytes[gpu] = 0
        for _ in range(_PACKING_TRIES):
            placed = layers.pack_matrices(matrices, free_bytes)
            if not placed:
                break
            moved = tuple((matrix.name, gpu) for matrix, gpu in placed.items())
            spills = offload.n_layers >= 0 or len(placed) < len(matrices)
            candidate = self._measure_layout(
                layout.sizes, replace(offload, moved=moved, spills=spills)
            )
            if self.fits(candidate):
                return candidate
            for gpu, slack in enumerate(self._gpu_slack(candidate)):
                if slack < 0:  # Pack again, with that many fewer bytes on this GPU.
                    free_bytes[gpu] = sum(m.size for m in placed if placed[m] == gpu) + slack
        return layout


def _cpu_weights(layout: Layout) -> int:
    return layout.measured[-1].weights


def uses_cpu(demand: Demand, layout: Layout) -> bool:
    """Whether a worker computes on the CPU, beyond looking up embeddings."""
    settings = demand.settings
    partly = layout.offload.spills or settings.places_tensors or not settings.kv_offload
    return partly or not layout.gpus
