"""Build a slot loop and its parts around a loaded engine."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from protocol.costs import Costs
from protocol.launch.spec import WorkerSpec
from protocol.model import ModelInfo
from worker.drafting.sources import load_drafter
from worker.engine.engine import Engine
from worker.engine.projector import Projector
from worker.kv.encodings import SharedEncodings
from worker.kv.labels import Labels
from worker.kv.manager import KvBudget, KvManager
from worker.kv.shared import SharedTiers
from worker.kv.slot_folder import LOGIT_SETTINGS, SlotFolder, describe_cache_layout
from worker.kv.stored import Identity, StoredSequences
from worker.link import GatewayLink
from worker.models.digests import Digests
from worker.models.held import fingerprint_of
from worker.sampling.gbnf import GbnfHelper
from worker.sampling.schema_cache import SchemaCache
from worker.slots.loop import SlotLoop
from worker.slots.media import MediaEncoder
from worker.slots.request_state import ModelResources


def build_slot_loop(
    link: GatewayLink,
    engine: Engine,
    info: ModelInfo,
    spec: WorkerSpec,
    costs: Costs,
    digests: Digests,
    check_weights: Callable[[], None],
    projector: Projector | None = None,
) -> tuple[SlotLoop, KvManager]:
    """Build the loop of a worker that generates, and return it with its KV manager."""
    settings = spec.settings
    vocabulary = engine.vocabulary
    # Build llguidance's tokenizer now, unless a request, which may have no schema, is waiting.
    if not spec.on_demand:
        with suppress(ValueError):  # the first task with a schema will say why
            _ = vocabulary.guidance
    tiers = SharedTiers(spec, Labels(info.fingerprint, settings.name, digests), check_weights)
    kv = _build_kv_manager(engine, info, spec, costs, tiers)
    folder = SlotFolder(kv, info, spec, digests, check_weights)
    gbnf = GbnfHelper(spec.parts(spec.path)[0], settings.metadata_overrides, vocabulary.size)
    resources = ModelResources(vocabulary, info, settings, SchemaCache(vocabulary), gbnf)
    drafter = load_drafter(spec, engine)
    shares_cores = spec.placement.threads > 1 and not spec.placement.devices
    encoder = None
    if projector:
        encodings = SharedEncodings(tiers, projector.info.fingerprint)
        encoder = MediaEncoder(projector, encodings, settings.worker_timeout)
    loop = SlotLoop(
        link,
        engine,
        costs,
        kv,
        folder,
        resources,
        drafter,
        shares_cores=shares_cores,
        encoder=encoder,
    )
    return loop, kv


def add_model_hashes(info: ModelInfo, spec: WorkerSpec, digests: Digests) -> ModelInfo:
    """Return `info` with the hashes that tell whether another worker has the same model."""
    adapters = (replace(a, fingerprint=fingerprint_of(spec, a.path)) for a in info.adapters)
    flags = [str(getattr(spec.settings, name)) for name in LOGIT_SETTINGS]
    digest = hashlib.sha256(" ".join([digests.combined, *flags]).encode()).hexdigest()
    return replace(info, adapters=tuple(adapters), digest=digest)


def _build_kv_manager(
    engine: Engine, info: ModelInfo, spec: WorkerSpec, costs: Costs, tiers: SharedTiers
) -> KvManager:
    settings = spec.settings
    sizes = spec.sizes
    digests = tiers.labels.digests
    rope_cells = 0
    if spec.long_rope:  # its cached keys depend on the size of the cache
        rope_cells = sizes.n_ctx_total if sizes.unified else sizes.n_ctx
    layout = f"{info.fingerprint} {describe_cache_layout(spec, info)} {rope_cells}"
    identity = Identity(f"{layout} {digests.weights} {digests.projector}", list(digests.adapters))
    old_identity = Identity(layout, [adapter.fingerprint for adapter in info.adapters])
    stored = StoredSequences(tiers, identity, old_identity, engine.capabilities)
    budget = KvBudget(spec.host_bytes // 2, settings.cache_ram != 0, settings.n_checkpoints)
    return KvManager(engine.cache, engine.capabilities, costs, budget, stored)
