"""What it costs to store Responses streams, and to keep them for a client that may come back."""

import asyncio
import time
from random import Random

from bench.cards import SimulatedCards
from bench.client import BadReply, Client, Json, sum_timing
from bench.prompts import RATE, random_words
from bench.report import Metric, Target
from bench.rig import Rig, ServerShape, server_contender
from bench.row import Contender, Row, Sample

COST = Metric("server CPU µs a token", lower_is_better=True)

_RESPONSES = "/v1/responses"
_N_STREAMS = 64
_UNSTORED = "store: false"


def row(rig: Rig) -> Row:
    """Measure 64 streams that are stored, in the background or resumable, against unstored ones."""
    n_tokens = rig.size(256, 8)
    shape = ServerShape(_N_STREAMS, _N_STREAMS * 512)

    def contender(family: str, fields: Json, *, resumable: bool = False) -> Contender:
        def make_body(rng: Random, n: int) -> Json:
            sampling = {"max_output_tokens": n, "ignore_eos": True, "seed": rng.getrandbits(31)}
            return {"input": random_words(rng, 2), "stream": True} | sampling | fields

        async def workload(plain: Client, rng: Random) -> Sample:
            [server] = plain.servers
            client = Client([server], resumable=resumable)
            await client.post(_RESPONSES, make_body(Random(0), 4))  # it also makes the store
            bodies = [make_body(rng, n_tokens) for _ in range(_N_STREAMS)]
            before = server.cpu_seconds
            started = time.perf_counter()
            replies = await asyncio.gather(*(client.post(_RESPONSES, body) for body in bodies))
            seconds = max(reply.sent + reply.seconds for reply in replies) - started
            n = sum_timing(replies, "predicted_n")
            if n != _N_STREAMS * n_tokens:
                raise BadReply(f"only {n} tokens came")
            if any(each.events[-1][1]["response"]["store"] != fields["store"] for each in replies):
                raise BadReply("a response was not stored as it was asked to be")
            return {RATE: n / seconds, COST: (server.cpu_seconds - before) / n * 1e6}

        command = SimulatedCards(rig, "llama-8b").ours(*shape.flags)
        return server_contender(family, "", [command], workload)

    kept = [
        contender("stored", {"store": True}),
        contender("background", {"store": True, "background": True}),
        contender("X-Conversation-Id", {"store": False}, resumable=True),
    ]
    return Row(
        "simulated GPU: 64 stored Responses streams",
        [*kept, contender(_UNSTORED, {"store": False})],
        [Target(RATE, 0.97, _UNSTORED, subject=each.family) for each in kept],
    )
