"""The workloads of `gpu_loads` on a real GPU, with every layer on the card."""

from collections.abc import Callable
from random import Random

from bench.cards import RealCard
from bench.client import Client, sum_timing
from bench.prompts import DRAFTS, RATE
from bench.report import OURS, PEER, Target
from bench.rig import Rig, ServerShape, server_contender, with_warm_up
from bench.row import Row, Sample
from bench.rows.gpu_loads import PEER_MODES, Load, run_clients, warm_up_schema


def row(load_for: Callable[[Rig], Load], rig: Rig) -> Row:
    card = RealCard(rig)
    load = load_for(rig)

    async def workload(client: Client, rng: Random) -> Sample:
        requests = load.script(rng)
        await warm_up_schema(client, requests)
        replies, seconds = await run_clients(client, requests)
        n_tokens = sum_timing(replies, "predicted_n")
        return {RATE: n_tokens / seconds, DRAFTS: sum_timing(replies, "draft_n_accepted")}

    shape = ServerShape(load.n_slots, load.n_slots * load.slot_cells)
    warm = with_warm_up(workload)
    contenders = [server_contender(OURS, "", [card.ours(*shape.flags)], warm)]
    contenders += [
        server_contender(PEER, mode, card.peers(*shape.flags, *mode.split()), warm)
        for mode in PEER_MODES
    ]
    return Row(load.title, contenders, [Target(RATE, load.bound, PEER)])
