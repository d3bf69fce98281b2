"""Lists the choices of slots, context and batch sizes that a model's flags leave open."""

import math
from dataclasses import dataclass, replace

from protocol.launch.layout import Demand, Group
from protocol.launch.model import ModelSettings, Switch
from protocol.launch.spec import ALWAYS_SEPARATE, Sizes

PAGE = 256  # llama.cpp rounds a cache up to a multiple of this many tokens.
_USEFUL_CTX = 16_384
_DEFAULT_CTX = 4096  # For a model that does not state its context.
_GENERATING_SLOTS = 4
_ENCODING_SLOTS = 128
_MORE_SLOTS = (64, 32, 16, 8)  # Tried in turn where memory is left over.
_MIN_CELLS_PER_SLOT = 8192  # With those numbers of slots.
_SNAPSHOTS_PER_SLOT = 2
_MIN_SLOTS_WITH_SNAPSHOTS = 16
_MAX_CELLS = 2**20  # llama.cpp walks over all of a unified cache to drop a sequence.


@dataclass(frozen=True, slots=True)
class CacheShape:
    """A number of slots and a kind of KV cache, whose length is still to be chosen."""

    settings: ModelSettings
    n_slots: int
    n_parts: int  # 1 if all slots may fill the cache, or else one for each slot.
    unified: bool
    min_pages: int  # The shortest and the longest that one part may be.
    max_pages: int
    max_ctx: int | None  # A limit on a slot's context, however long its part is.
    n_snapshots: int = 0

    def with_batches_of(self, sizes: Sizes) -> "CacheShape":
        settings = replace(self.settings, n_batch=sizes.n_batch, n_ubatch=sizes.n_ubatch)
        return replace(self, settings=settings)

    def sizes(self, n_pages: int) -> Sizes:
        """Return a worker's sizes if each part of the cache has `n_pages` pages."""
        settings = self.settings
        part = n_pages * PAGE
        if settings.generates:
            n_batch = settings.n_batch or 2048
            n_ubatch = settings.n_ubatch or 512
        else:  # An input must fit one physical batch.
            n_batch = n_ubatch = settings.n_ubatch or settings.n_batch or part
        if settings.generates or settings.n_slots > 0:
            n_batch = max(n_batch, self.n_slots)
        return Sizes(
            n_slots=min(self.n_slots, n_batch),
            n_ctx=min(part, self.max_ctx or part),
            n_ctx_total=part * self.n_parts,
            unified=self.unified,
            n_batch=n_batch,
            n_ubatch=min(n_ubatch, n_batch),
            n_snapshots=self.n_snapshots,
        )


def default_shapes(demand: Demand, gpus: Group, n_tokens: int = 0) -> list[CacheShape]:
    """Return llama-server's shapes, the quicker first. Each holds `n_tokens` if the flags allow."""
    settings = demand.settings
    shape = _make_shape(demand, _n_slots(settings), n_parts(settings) > 1, n_tokens)
    if shape.unified or not _unified_is_fast(demand, gpus):
        return [shape]
    return [replace(shape, unified=True), shape]


def large_shapes(demand: Demand, gpus: Group) -> list[CacheShape]:
    """Return shapes for GPUs that hold the whole model, the best first.

    They have more slots and cells than one context needs, to use the memory that is left.
    """
    settings = demand.settings
    defaults = default_shapes(demand, gpus)
    if not settings.generates:
        return defaults
    more_slots = _MORE_SLOTS if settings.n_slots < 1 else ()
    if defaults[0].n_parts == 1 and _unified_is_fast(demand, gpus):
        shared = [_shared_shape(demand, n, _MIN_CELLS_PER_SLOT) for n in more_slots]
        shared = [shape for shape in shared if shape.min_pages <= shape.max_pages]
        smallest = _shared_shape(demand, defaults[0].n_slots, 0)
        return [*_shapes_with_snapshots(demand, shared), *shared, smallest]
    if not more_slots or settings.n_ctx or settings.kv_unified:
        return defaults
    divided = [_make_shape(demand, n, divided=True) for n in (*more_slots, _GENERATING_SLOTS)]
    return [replace(shape, min_pages=shape.max_pages) for shape in divided] + defaults


def _shapes_with_snapshots(demand: Demand, shared: list[CacheShape]) -> list[CacheShape]:
    """Return shapes that keep checkpoints on the GPUs, for a recurrent or sliding-window model.

    They are preferred to more slots without. Where the flags fix the slots, or the cache is too
    small for many, snapshots take only the memory that a whole context leaves.
    """
    settings, header = demand.settings, demand.files.header
    if not (header.recurrent or header.window) or not settings.n_checkpoints:
        return []
    if shared:
        shapes = [shape for shape in shared if shape.n_slots >= _MIN_SLOTS_WITH_SNAPSHOTS]
    else:
        shape = _shared_shape(demand, _n_slots(settings), _MIN_CELLS_PER_SLOT)
        whole_context = _make_shape(demand, shape.n_slots, divided=False).max_pages
        min_pages = min(max(shape.min_pages, whole_context), shape.max_pages)
        shapes = [replace(shape, min_pages=min_pages)]
    return [replace(each, n_snapshots=_SNAPSHOTS_PER_SLOT * each.n_slots) for each in shapes]


def n_parts(settings: ModelSettings) -> int:
    """Return the number that -c is divided by: that of the slots, or 1 if they share the cache."""
    by_default = settings.n_slots < 1 or not settings.generates
    shared = by_default if settings.kv_unified is None else settings.kv_unified
    return 1 if shared else _n_slots(settings)


def declared_context(settings: ModelSettings) -> int | None:
    """Return a slot's context as the flags set it. A model that was trained on less gets less."""
    if not settings.n_ctx:
        return settings.slot_ctx or None
    part = _pages(settings.n_ctx // n_parts(settings)) * PAGE
    return min(part, settings.slot_ctx or part)


def useful_context(settings: ModelSettings) -> int:
    """Return the tokens of cache for which a worker takes another GPU, rather than have fewer."""
    return _USEFUL_CTX if settings.generates else 0


def trained_context(demand: Demand) -> int:
    """Return the context that the model was trained for, after --override-kv, or 0 if unstated."""
    header = demand.files.header
    overrides = dict(demand.settings.metadata_overrides)
    trained = overrides.get(f"{header.architecture}.context_length", header.n_ctx_train)
    return max(trained, 0) if isinstance(trained, int) else 0


def _n_slots(settings: ModelSettings) -> int:
    automatic = _GENERATING_SLOTS if settings.generates else _ENCODING_SLOTS
    return settings.n_slots if settings.n_slots > 0 else automatic


def _make_shape(demand: Demand, n_slots: int, divided: bool, n_tokens: int = 0) -> CacheShape:
    """Return a shape whose parts are as long as the flags say, or else at most one context."""
    settings = demand.settings
    parts = n_slots if divided else 1
    limits = (demand.n_ctx, settings.slot_ctx, trained_context(demand))
    max_ctx = min(filter(None, limits), default=None)
    if given := settings.n_ctx or settings.slot_ctx * n_slots:
        min_pages = max_pages = _pages(given // parts)
    else:
        max_pages = _pages(max_ctx or _DEFAULT_CTX)
        min_pages = min(_pages(max(settings.least_ctx, demand.n_ctx, n_tokens // parts)), max_pages)
    unified = not divided and settings.kv_unified is not False
    return CacheShape(settings, n_slots, parts, unified, min_pages, max_pages, max_ctx)


def _shared_shape(demand: Demand, n_slots: int, min_cells_per_slot: int) -> CacheShape:
    """Return a shape with one cache for all slots, which may grow to a whole context for each."""
    shape = _make_shape(demand, n_slots, divided=False)
    cells_per_slot = min(min_cells_per_slot, shape.max_ctx or min_cells_per_slot)
    shape = replace(shape, min_pages=max(shape.min_pages, _pages(n_slots * cells_per_slot)))
    if demand.settings.n_ctx or demand.settings.slot_ctx:
        return shape
    max_pages = max(shape.max_pages, min(n_slots * shape.max_pages, _pages(_MAX_CELLS)))
    return replace(shape, max_pages=max_pages, max_ctx=shape.max_ctx or _DEFAULT_CTX)


def _pages(n_tokens: int) -> int:
    return max(math.ceil(n_tokens / PAGE), 1)


def _unified_is_fast(demand: Demand, gpus: Group) -> bool:
    """Whether a unified cache is allowed, and attention in it reads only a slot's own cells."""
    settings, header = demand.settings, demand.files.header
    if settings.kv_unified is False or settings.flash_attention is Switch.OFF:
        return False
    if gpus and settings.quantizes_cache:  # CUDA converts all used cells to F16 in every step.
        return False
    if header.long_rope or header.architecture.startswith(ALWAYS_SEPARATE):
        return False
    return all(gpu.kv_rows for gpu in gpus)
