"""A long prompt arrives while others stream."""

from itertools import pairwise
from random import Random

from bench.client import COMPLETION, Client
from bench.prompts import varied, words
from bench.report import PEER, Metric, Target
from bench.rig import Rig, Shape
from bench.row import Row, Sample

GAP = Metric("worst gap (s)", lower_is_better=True)
PREFILL = Metric("long prompt (s)", lower_is_better=True)
_SMALL_BATCH = f"{PEER} -b 64"
_SHAPE = Shape(n_slots=4, n_ctx=8192)
_N_STREAMS = 3
_ENDLESS = 1900  # tokens; the client hangs up long before


def row(rig: Rig) -> Row:
    n_long = rig.size(1800, 150)

    async def workload(client: Client, rng: Random) -> Sample:
        streams = [
            await client.start(COMPLETION, {"prompt": words(rng, 8)} | varied(rng, _ENDLESS))
            for _ in range(_N_STREAMS)
        ]
        for stream in streams:
            await stream.flowing(12)
        long = await client.post(COMPLETION, {"prompt": words(rng, n_long)} | varied(rng, 1))
        for stream in streams:
            await stream.flowing(stream.n_events + 2)  # so that the last gap has its end
            stream.hang_up()
        gaps = [
            after - before
            for stream in streams
            for before, after in pairwise((await stream.reply()).token_times)
            if after > long.sent
        ]
        return {GAP: max(gaps), PREFILL: long.first_token_seconds}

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
