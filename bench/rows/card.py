"""The simulated GPU's workloads on the machine's own, with every layer on the card."""

from collections.abc import Callable
from random import Random

from bench.cards import RealCard
from bench.client import Client, total
from bench.prompts import DRAFTS
from bench.report import OURS, PEER, Target
from bench.rig import Rig, Shape, served, warmed
from bench.row import Row, Sample
from bench.rows.gpu_loads import PEER_MODES, RATE, Load, play, prime


def row(load_for: Callable[[Rig], Load], rig: Rig) -> Row:
    card, load = RealCard(rig), load_for(rig)

    async def workload(client: Client, rng: Random) -> Sample:
        await prime(client, asks := load.script(rng))
        replies, seconds = await play(client, asks)
        n_tokens = total(replies, "predicted_n")
        return {RATE: n_tokens / seconds, DRAFTS: total(replies, "draft_n_accepted")}

    shape = Shape(load.n_slots, load.n_slots * load.slot_cells)
    warm = warmed(workload, shape)
    contenders = [served(OURS, "", [card.ours(*shape.flags)], warm)]
    contenders += [
        served(PEER, mode, card.peers(*shape.flags, *mode.split()), warm) for mode in PEER_MODES
    ]
    return Row(load.title, contenders, [Target(RATE, load.bound, PEER)])
