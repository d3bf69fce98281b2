"""The rows of the benchmark, by name.

`USUAL_ROWS` run by default, and the others only when --rows names them. A `sim-` row runs on
simulated GPUs. A `gpu-` row needs a real one, and the model that `make gpu-check` writes.
"""

from collections.abc import Callable
from functools import partial

from bench.cards import RealCard
from bench.client import KEYS
from bench.rig import Rig
from bench.row import Row
from bench.rows import (
    batches,
    card,
    chats,
    depth,
    drafts,
    edits,
    embeddings,
    gateway,
    gpu_loads,
    guards,
    host,
    images,
    long_prompt,
    portable,
    published,
    replay,
    router,
    schema,
    shares,
    simulated,
    start,
    stored_streams,
    streams,
    tiers,
)

_GPU_LOADS = {
    "one": gpu_loads.one,
    "64": gpu_loads.many,
    "penalty": gpu_loads.penalty,
    "turnover": gpu_loads.turnover,
    "schema": gpu_loads.schema,
}
_TIERS = {"restart": tiers.restart, "agents": tiers.agents, "no-reuse": tiers.no_reuse}
_DEPTH = {"q8": depth.quantized, "uneven": depth.uneven, "experts": depth.experts}
USUAL_ROWS: dict[str, Callable[[Rig], Row]] = {
    **{f"sim-replay-{name}": partial(replay.chats, kind) for name, kind in replay.KINDS.items()},
    **{f"sim-branch-{name}": partial(replay.agents, kind) for name, kind in replay.KINDS.items()},
    **{f"sim-{name}": row for name, row in _DEPTH.items()},
    "sim-pipeline": depth.pipeline,
    "sim-fit": published.row,
    "one": streams.one,
    "eight": streams.eight,
    "mixed": streams.mixed,
    "embed": embeddings.row,
    "chats": chats.row,
    "chats-keys": partial(chats.row, keys=KEYS),
    "flood": shares.flood,
    "weights": shares.weights,
    "long": long_prompt.row,
    "images": images.row,
    "json": schema.row,
    "edits": edits.row,
    "draft-agent": drafts.agent_row,
    "draft-prose": drafts.prose_row,
    "draft-64": drafts.many_row,
    **_TIERS,
    "swap": router.swap,
    "start": start.row,
    "gateway": gateway.streams,
    "routing": gateway.routing,
    "tracing": gateway.tracing,
    "host": host.row,
    "guards": guards.row,
    **{f"sim-{name}": partial(simulated.row, load) for name, load in _GPU_LOADS.items()},
    "sim-flood": partial(shares.flood, simulated=True),
    "sim-weights": partial(shares.weights, simulated=True),
    **{f"sim-{name}": partial(row, simulated=True) for name, row in _TIERS.items()},
    "sim-draft-agent": partial(drafts.agent_row, simulated=True),
    "sim-draft-replay": drafts.replayed_agent_row,
    "sim-draft-prose": drafts.replayed_prose_row,
    "sim-draft-64": drafts.simulated_many_row,
    "sim-replicas": router.replicas,
    "sim-rows": simulated.whole_rows,
    "sim-stored": stored_streams.row,
    "sim-batch-live": batches.beside_live,
    "sim-batch-alone": batches.alone,
    "batch-memory": batches.memory,
}


def _with_real_card(row: Callable[[Rig, RealCard], Row], rig: Rig) -> Row:
    return row(rig, RealCard(rig))


ROWS: dict[str, Callable[[Rig], Row]] = USUAL_ROWS | {
    "portable": portable.row,  # it compiles a second engine
    **{f"sim-search-{name}": partial(replay.search, kind) for name, kind in replay.KINDS.items()},
    **{f"gpu-{name}": partial(card.row, load) for name, load in _GPU_LOADS.items()},
    **{f"gpu-{name}": partial(_with_real_card, row) for name, row in _DEPTH.items()},
    "gpu-replay": partial(replay.on_the_card, replay.KINDS["dense"]),
    "gpu-hybrid": partial(replay.on_the_card, replay.KINDS["hybrid"]),
}
