"""Put a slot loop together, around a loaded engine."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from protocol.costs import Costs
from protocol.launch.spec import Spec
from protocol.model import ModelInfo
from worker.drafting.table import drafter_for
from worker.engine.engine import Engine
from worker.engine.projector import Projector
from worker.kv.encodings import SharedEncodings
from worker.kv.files import LOGIT_SETTINGS, SlotFolder, layout_of
from worker.kv.labels import Labels
from worker.kv.manager import KvBudget, KvManager
from worker.kv.shared import SharedTiers
from worker.kv.stored import Identity, StoredSequences
from worker.link import GatewayLink
from worker.models.digests import Digests
from worker.models.held import fingerprint_of
from worker.sampling.gbnf import GbnfHelper
from worker.sampling.guides import Guides
from worker.slots.loop import SlotLoop
from worker.slots.media import MediaEncoder
from worker.slots.request_state import ModelResources


def slot_loop(
    link: GatewayLink,
    engine: Engine,
    info: ModelInfo,
    spec: Spec,
    costs: Costs,
    digests: Digests,
    check_weights: Callable[[], None],
    projector: Projector | None = None,
) -> tuple[SlotLoop, KvManager]:
    settings, vocabulary, placement = spec.settings, engine.vocabulary, spec.placement
    if not spec.on_demand:  # or else a request waits for this load, and may have no schema
        with suppress(ValueError):  # the first task with a schema will say why
            _ = vocabulary.guidance
    tiers = SharedTiers(spec, Labels(info.fingerprint, settings.name, digests), check_weights)
    kv = _kv_manager(engine, info, spec, costs, tiers)
    folder = SlotFolder(kv, info, spec, digests, check_weights)
    gbnf = GbnfHelper(spec.parts(spec.path)[0], settings.metadata_overrides, vocabulary.size)
    resources = ModelResources(vocabulary, info, settings, Guides(vocabulary), gbnf)
    drafter = drafter_for(spec, engine)
    shares_cores = placement.threads > 1 and not placement.devices
    encoder = None
    if projector:
        kept = SharedEncodings(tiers, projector.info.fingerprint)
        encoder = MediaEncoder(projector, kept, settings.worker_timeout)
    return SlotLoop(
        link,
        engine,
        costs,
        kv,
        folder,
        resources,
        drafter,
        shares_cores=shares_cores,
        encoder=encoder,
    ), kv


def identified(info: ModelInfo, spec: Spec, digests: Digests) -> ModelInfo:
    """Add what tells the gateway whether another worker has the same model."""
    adapters = (replace(a, fingerprint=fingerprint_of(spec, a.path)) for a in info.adapters)
    flags = [str(getattr(spec.settings, name)) for name in LOGIT_SETTINGS]
    digest = hashlib.sha256(" ".join([digests.combined, *flags]).encode()).hexdigest()
    return replace(info, adapters=tuple(adapters), digest=digest)


def _kv_manager(
    engine: Engine, info: ModelInfo, spec: Spec, costs: Costs, tiers: SharedTiers
) -> KvManager:
    settings, sizes, capabilities = spec.settings, spec.sizes, engine.capabilities
    digests = tiers.labels.digests
    rotations = (sizes.n_ctx_total if sizes.unified else sizes.n_ctx) * spec.long_rope
    layout = f"{info.fingerprint} {layout_of(spec, info)} {rotations}"
    identity = Identity(f"{layout} {digests.weights} {digests.projector}", list(digests.adapters))
    old_identity = Identity(layout, [adapter.fingerprint for adapter in info.adapters])
    stored = StoredSequences(tiers, identity, old_identity, capabilities)
    budget = KvBudget(spec.host_bytes // 2, settings.cache_ram != 0, settings.n_checkpoints)
    return KvManager(engine.cache, capabilities, costs, budget, stored)
