"""The simulated GPU's workloads on the machine's own, with every layer on the card."""

from collections.abc import Callable
from random import Random

from bench.client import BadReply, Client, total
from bench.prompts import DRAFTS
from bench.report import OURS, PEER, Target
from bench.rig import Rig, Shape, served, warmed
from bench.row import Row, Sample
from bench.rows.gpu_loads import PEER_MODES, RATE, Load, play, prime

ALL_LAYERS = ("-ngl", 999)  # so that a card that is too small fails, and no CPU is measured


def row(load_for: Callable[[Rig], Load], rig: Rig) -> Row:
    if not rig.gpus:
        raise BadReply("this row needs a GPU, and none was found")
    load = load_for(rig)

    async def workload(client: Client, rng: Random) -> Sample:
        await prime(client, asks := load.script(rng))
        replies, seconds = await play(client, asks)
        n_tokens = total(replies, "predicted_n")
        return {RATE: n_tokens / seconds, DRAFTS: total(replies, "draft_n_accepted")}

    shape = Shape(load.n_slots, load.n_slots * load.slot_cells)
    flags, warm = (*shape.flags, *ALL_LAYERS), warmed(workload, shape)
    contenders = [served(OURS, "", [rig.slotpool_command(rig.model, 1, *flags)], warm)]
    contenders += [
        served(PEER, mode, rig.peer_commands(rig.model, 1, *flags, *mode.split()), warm)
        for mode in PEER_MODES
    ]
    return Row(load.title, contenders, [Target(RATE, load.bound, PEER)])
