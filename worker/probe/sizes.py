"""The slots, contexts and batches that a model's flags leave open."""

from dataclasses import dataclass, replace

from protocol.launch.layout import Demand, Group
from protocol.launch.model import ModelSettings, Switch
from protocol.launch.spec import ALWAYS_SEPARATE, Sizes

PAGE = 256  # llama.cpp rounds a cache up to this many tokens
USEFUL_CTX = 16_384  # a worker takes another GPU rather than have less
_UNSTATED_CTX = 4096
_GENERATING_SLOTS, _ENCODING_SLOTS = 4, 128
_MORE_SLOTS, _CELLS_A_SLOT = (64, 32, 16, 8), 8192
_SNAPSHOTS_A_SLOT, _FEWEST_WITH_SNAPSHOTS = 2, 16
_MOST_CELLS = 2**20  # llama.cpp walks over all of a unified cache to drop a sequence


@dataclass(frozen=True, slots=True)
class Scheme:
    """Sizes that differ only in the length of the cache's parts, counted in pages."""

    settings: ModelSettings
    n_slots: int
    n_parts: int  # one that all slots may fill, or one for each
    unified: bool
    least: int
    most: int
    longest: int  # a slot's context, however long its part
    n_snapshots: int = 0

    def with_passes_of(self, sizes: Sizes) -> "Scheme":
        settings = replace(self.settings, n_batch=sizes.n_batch, n_ubatch=sizes.n_ubatch)
        return replace(self, settings=settings)

    def sizes(self, n_pages: int) -> Sizes:
        settings, part = self.settings, n_pages * PAGE
        if settings.generates:
            n_batch, n_ubatch = settings.n_batch or 2048, settings.n_ubatch or 512
        else:  # an input must fit one physical batch
            n_batch = n_ubatch = settings.n_ubatch or settings.n_batch or part
        if settings.generates or settings.n_slots > 0:
            n_batch = max(n_batch, self.n_slots)
        return Sizes(
            n_slots=min(self.n_slots, n_batch),
            n_ctx=min(part, self.longest or part),
            n_ctx_total=part * self.n_parts,
            unified=self.unified,
            n_batch=n_batch,
            n_ubatch=min(n_ubatch, n_batch),
            n_snapshots=self.n_snapshots,
        )


def plain_schemes(demand: Demand, gpus: Group, wanted: int = 0) -> list[Scheme]:
    """As in llama-server, the quicker first. Each holds `wanted` tokens, if the flags allow."""
    plain = _scheme(demand, _n_slots(demand.settings), n_parts(demand.settings) > 1, wanted)
    if plain.unified or not _shares_cheaply(demand, gpus):
        return [plain]
    return [replace(plain, unified=True), plain]


def filling_schemes(demand: Demand, gpus: Group) -> list[Scheme]:
    """For GPUs that hold the whole model: more slots and cells than one context needs."""
    settings, plain = demand.settings, plain_schemes(demand, gpus)
    if not settings.generates:
        return plain
    more = _MORE_SLOTS if settings.n_slots < 1 else ()
    if plain[0].n_parts == 1 and _shares_cheaply(demand, gpus):
        pooled = [_pooled(demand, n, _CELLS_A_SLOT) for n in more]
        pooled = [scheme for scheme in pooled if scheme.least <= scheme.most]
        fewest = _pooled(demand, plain[0].n_slots, 0)
        return [*_with_snapshots(demand, pooled), *pooled, fewest]
    if not more or settings.n_ctx or settings.kv_unified:
        return plain
    apart = [_scheme(demand, n, divided=True) for n in (*more, _GENERATING_SLOTS)]
    return [*(replace(scheme, least=scheme.most) for scheme in apart), *plain]


def _with_snapshots(demand: Demand, pooled: list[Scheme]) -> list[Scheme]:
    """For a model that needs checkpoints: the schemes that also keep some on the GPUs.

    They come before more slots without. Where the flags fix the slots, or the cache is too small
    for many, they take only room that the whole context leaves.
    """
    settings, header = demand.settings, demand.files.header
    if not (header.recurrent or header.window) or not settings.n_checkpoints:
        return []
    if pooled:
        schemes = [scheme for scheme in pooled if scheme.n_slots >= _FEWEST_WITH_SNAPSHOTS]
    else:
        scheme = _pooled(demand, _n_slots(settings), _CELLS_A_SLOT)
        schemes = [replace(scheme, least=_with_a_whole_context(demand, scheme))]
    return [replace(each, n_snapshots=_SNAPSHOTS_A_SLOT * each.n_slots) for each in schemes]


def _with_a_whole_context(demand: Demand, pooled: Scheme) -> int:
    whole_context = _scheme(demand, pooled.n_slots, divided=False).most
    return min(max(pooled.least, whole_context), pooled.most)


def n_parts(settings: ModelSettings) -> int:
    """-c is divided among the slots, unless they share it."""
    by_default = settings.n_slots < 1 or not settings.generates
    shared = by_default if settings.kv_unified is None else settings.kv_unified
    return 1 if shared else _n_slots(settings)


def declared_context(settings: ModelSettings) -> int | None:
    """Return a slot's context as the flags set it. A model that was trained on less gets less."""
    if not settings.n_ctx:
        return settings.slot_ctx or None
    part = _pages(settings.n_ctx // n_parts(settings)) * PAGE
    return min(part, settings.slot_ctx or part)


def trained_ctx(demand: Demand) -> int:
    """0 if the model does not say."""
    header, overrides = demand.files.header, dict(demand.settings.metadata_overrides)
    trained = overrides.get(f"{header.architecture}.context_length", header.n_ctx_train)
    return max(trained, 0) if isinstance(trained, int) else 0


def _n_slots(settings: ModelSettings) -> int:
    automatic = _GENERATING_SLOTS if settings.generates else _ENCODING_SLOTS
    return settings.n_slots if settings.n_slots > 0 else automatic


def _scheme(demand: Demand, n_slots: int, divided: bool, wanted: int = 0) -> Scheme:
    settings, parts = demand.settings, n_slots if divided else 1
    longest = min(filter(None, (demand.n_ctx, settings.slot_ctx, trained_ctx(demand))), default=0)
    if given := settings.n_ctx or settings.slot_ctx * n_slots:
        least = most = _pages(given // parts)
    else:
        most = _pages(longest or _UNSTATED_CTX)
        least = min(_pages(max(settings.least_ctx, demand.n_ctx, wanted // parts)), most)
    unified = not divided and settings.kv_unified is not False
    return Scheme(settings, n_slots, parts, unified, least, most, longest)


def _pooled(demand: Demand, n_slots: int, cells_a_slot: int) -> Scheme:
    scheme, settings = _scheme(demand, n_slots, divided=False), demand.settings
    least = max(scheme.least, _pages(n_slots * min(cells_a_slot, scheme.longest or cells_a_slot)))
    if settings.n_ctx or settings.slot_ctx:
        return replace(scheme, least=least)
    most = max(scheme.most, min(n_slots * scheme.most, _pages(_MOST_CELLS)))
    return replace(scheme, least=least, most=most, longest=scheme.longest or _UNSTATED_CTX)


def _pages(n_tokens: int) -> int:
    return max(-(-n_tokens // PAGE), 1)


def _shares_cheaply(demand: Demand, gpus: Group) -> bool:
    """Whether a slot attends to its own cells alone, in a cache that holds those of all."""
    settings, header = demand.settings, demand.files.header
    ruled_out = settings.kv_unified is False or settings.flash_attention is Switch.OFF
    # There CUDA converts all used cells of any other type to F16, in every layer and step.
    converted = gpus and settings.quantizes_cache
    unfit = header.long_rope or header.architecture.startswith(ALWAYS_SEPARATE)
    return all(gpu.kv_rows for gpu in gpus) and not (ruled_out or converted or unfit)
