"""Tokens a second, against llama-server and against the bare loop."""

import asyncio
import time
from collections.abc import Callable
from random import Random

from bench import bare
from bench.bare import BareRequest
from bench.client import COMPLETION, BadReply, Client, Reply, sum_timing
from bench.prompts import DRAFTS, RATE, random_words, varied_fields
from bench.report import BARE, PEER, Metric, Target
from bench.rig import LAYOUTS, Rig, ServerShape, run_as_worker
from bench.row import Contender, Row, Sample

RSS = Metric("gateway RSS (MB)", lower_is_better=True)
_PARITY = 0.98

Script = Callable[[Random], list[list[BareRequest]]]  # what each client asks, in order


def one(rig: Rig) -> Row:
    n = rig.size(192, 16)
    contenders = _contenders(
        rig, ServerShape(4, 4096), lambda rng: [[BareRequest(random_words(rng, 8), n)]]
    )
    targets = [Target(RATE, _PARITY, PEER), Target(RATE, 0.97, BARE), Target(RSS, 200)]
    return Row(f"one stream of {n} tokens", contenders, targets)


def eight(rig: Rig) -> Row:
    n = rig.size(64, 6)
    contenders = _contenders(
        rig,
        ServerShape(8, 4096),
        lambda rng: [[BareRequest(random_words(rng, 8), n)] for _ in range(8)],
    )
    targets = [Target(RATE, _PARITY, PEER), Target(RATE, None, BARE), Target(RSS, 200)]
    return Row(f"8 streams of {n} tokens", contenders, targets)


def mixed(rig: Rig) -> Row:
    n_asks, longest = rig.size((3, 48), (2, 6))

    def script(rng: Random) -> list[list[BareRequest]]:
        return [
            [
                BareRequest(random_words(rng, rng.randint(4, 12)), rng.randint(4, longest))
                for _ in range(n_asks)
            ]
            for _ in range(10)
        ]

    targets = [Target(RATE, _PARITY, PEER), Target(RATE, 0.95, BARE)]
    contenders = _contenders(rig, ServerShape(16, 8192), script)
    return Row("10 clients on 16 slots, mixed lengths", contenders, targets)


def _contenders(rig: Rig, shape: ServerShape, script: Script) -> list[Contender]:
    async def workload(client: Client, rng: Random) -> Sample:
        async def run_client(requests: list[BareRequest], client_rng: Random) -> list[Reply]:
            bodies = ({"prompt": prompt} | varied_fields(client_rng, n) for prompt, n in requests)
            return [await client.post(COMPLETION, body) for body in bodies]

        clients = script(rng)
        started = time.perf_counter()
        answered = await asyncio.gather(*(run_client(c, Random(rng.random())) for c in clients))
        replies = [reply for client_replies in answered for reply in client_replies]
        seconds = max(reply.sent + reply.seconds for reply in replies) - started
        n = sum_timing(replies, "predicted_n")
        if n != _n_tokens(clients):
            raise BadReply(f"{n} tokens came, where {_n_tokens(clients)} were asked for")
        return {RATE: n / seconds, DRAFTS: sum_timing(replies, "draft_n_accepted")}

    async def with_memory(client: Client, rng: Random) -> Sample:
        return await workload(client, rng) | {RSS: client.servers[0].megabytes}

    def bare_loop(layout: str) -> Contender:
        def measure(rng: Random) -> Sample:
            clients = script(rng)
            spec = rig.spec(rig.model, shape, LAYOUTS[layout])
            return {RATE: _n_tokens(clients) / run_as_worker(spec, bare.decode, clients)}

        return Contender(BARE, layout, measure)

    return [rig.slotpool(shape, with_memory), *rig.peers(shape, workload), *map(bare_loop, LAYOUTS)]


def _n_tokens(clients: list[list[BareRequest]]) -> int:
    return sum(request.n_tokens for requests in clients for request in requests)
