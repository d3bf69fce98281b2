"""A long prompt arrives while others stream."""

from random import Random

from bench.client import COMPLETION, Client, worst_gap
from bench.prompts import random_words, varied_fields
from bench.report import PEER, Metric, Target
from bench.rig import Rig, ServerShape
from bench.row import Row, Sample

GAP = Metric("worst gap (s)", lower_is_better=True)
PREFILL = Metric("long prompt (s)", lower_is_better=True)
_SMALL_BATCH = f"{PEER} -b 64"
_SHAPE = ServerShape(n_slots=4, n_ctx=8192)
_N_STREAMS = 3
_ENDLESS = 1900  # tokens; the client hangs up long before


def row(rig: Rig) -> Row:
    n_long = rig.size(1800, 150)

    async def workload(client: Client, rng: Random) -> Sample:
        streams = [
            await client.start(
                COMPLETION, {"prompt": random_words(rng, 8)} | varied_fields(rng, _ENDLESS)
            )
            for _ in range(_N_STREAMS)
        ]
        for stream in streams:
            await stream.wait_for_events(12)
        long = await client.post(
            COMPLETION, {"prompt": random_words(rng, n_long)} | varied_fields(rng, 1)
        )
        gap = await worst_gap(streams, since=long.sent)
        return {GAP: gap, PREFILL: long.first_token_seconds}

    return Row(
        f"a prompt of {n_long:,} tokens arrives among {_N_STREAMS} streams",
        [
            rig.slotpool(_SHAPE, workload),
            *rig.peers(_SHAPE, workload),
            *rig.peers(_SHAPE, workload, "-b", "64", family=_SMALL_BATCH),
        ],
        [
            Target(GAP, 10, PEER),
            Target(PREFILL, 1 / 1.3, PEER),
            Target(GAP, None, _SMALL_BATCH),
            Target(PREFILL, None, _SMALL_BATCH),
            Target(PREFILL, None, PEER, subject=_SMALL_BATCH),
        ],
    )
