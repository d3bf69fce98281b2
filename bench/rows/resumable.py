"""What it costs to keep every stream for a client that may come back."""

from random import Random

from bench.cards import SimulatedCards
from bench.client import Client, sum_timing
from bench.prompts import RATE
from bench.report import OURS, Metric, Target
from bench.rig import Rig, ServerShape, server_contender, with_warm_up
from bench.row import Contender, Row, Sample
from bench.rows.gpu_loads import many, run_clients

COST = Metric("server CPU µs a token", lower_is_better=True)

_PLAIN = "with no conversation id"


def row(rig: Rig) -> Row:
    """Measure 64 streams with the header X-Conversation-Id, and without it."""
    load = many(rig)
    shape = ServerShape(load.n_slots, load.n_slots * load.slot_cells)

    def contender(family: str, *, resumable: bool) -> Contender:
        async def workload(client: Client, rng: Random) -> Sample:
            [server] = client.servers
            before = server.cpu_seconds
            requests = load.script(rng)
            replies, seconds = await run_clients(Client([server], resumable=resumable), requests)
            n = sum_timing(replies, "predicted_n")
            return {RATE: n / seconds, COST: (server.cpu_seconds - before) / n * 1e6}

        command = SimulatedCards(rig, "llama-8b").ours(*shape.flags)
        return server_contender(family, "", [command], with_warm_up(workload))

    return Row(
        "simulated GPU: 64 resumable streams",
        [contender(OURS, resumable=True), contender(_PLAIN, resumable=False)],
        [Target(RATE, 0.97, _PLAIN), Target(COST, None, _PLAIN)],
    )
