"""Tokens a second, against llama-server and against the bare loop."""

import asyncio
import time
from collections.abc import Callable
from random import Random

from bench import bare
from bench.bare import Ask
from bench.client import COMPLETION, BadReply, Client, Reply, total
from bench.prompts import DRAFTS, varied, words
from bench.report import BARE, PEER, Metric, Target
from bench.rig import LAYOUTS, Rig, Shape, as_worker
from bench.row import Contender, Row, Sample

RATE = Metric("tokens/s")
RSS = Metric("gateway RSS (MB)", lower_is_better=True)
_PARITY = 0.98

Script = Callable[[Random], list[list[Ask]]]  # what each client asks, in order


def one(rig: Rig) -> Row:
    n = rig.size(192, 16)
    contenders = _contenders(rig, Shape(4, 4096), lambda rng: [[Ask(words(rng, 8), n)]])
    targets = [Target(RATE, _PARITY, PEER), Target(RATE, 0.97, BARE), Target(RSS, 200)]
    return Row(f"one stream of {n} tokens", contenders, targets)


def eight(rig: Rig) -> Row:
    n = rig.size(64, 6)
    contenders = _contenders(
        rig, Shape(8, 4096), lambda rng: [[Ask(words(rng, 8), n)] for _ in range(8)]
    )
    targets = [Target(RATE, _PARITY, PEER), Target(RATE, None, BARE), Target(RSS, 200)]
    return Row(f"8 streams of {n} tokens", contenders, targets)


def mixed(rig: Rig) -> Row:
    n_asks, longest = rig.size((3, 48), (2, 6))

    def script(rng: Random) -> list[list[Ask]]:
        return [
            [Ask(words(rng, rng.randint(4, 12)), rng.randint(4, longest)) for _ in range(n_asks)]
            for _ in range(10)
        ]

    targets = [Target(RATE, _PARITY, PEER), Target(RATE, 0.95, BARE)]
    contenders = _contenders(rig, Shape(16, 8192), script)
    return Row("10 clients on 16 slots, mixed lengths", contenders, targets)


def _contenders(rig: Rig, shape: Shape, script: Script) -> list[Contender]:
    async def workload(client: Client, rng: Random) -> Sample:
        async def ask_all(asks: list[Ask], own: Random) -> list[Reply]:
            return [await client.post(COMPLETION, {"prompt": p} | varied(own, n)) for p, n in asks]

        clients = script(rng)
        started = time.perf_counter()
        answered = await asyncio.gather(*(ask_all(c, Random(rng.random())) for c in clients))
        replies = [reply for own in answered for reply in own]
        seconds = max(reply.sent + reply.seconds for reply in replies) - started
        if (n := total(replies, "predicted_n")) != _n_tokens(clients):
            raise BadReply(f"{n} tokens came, where {_n_tokens(clients)} were asked for")
        return {RATE: n / seconds, DRAFTS: total(replies, "draft_n_accepted")}

    async def with_memory(client: Client, rng: Random) -> Sample:
        return await workload(client, rng) | {RSS: client.servers[0].megabytes}

    def floor(layout: str) -> Contender:
        def measure(rng: Random) -> Sample:
            clients, spec = script(rng), rig.spec(rig.model, shape, LAYOUTS[layout])
            return {RATE: _n_tokens(clients) / as_worker(spec, bare.decode, clients)}

        return Contender(BARE, layout, measure)

    return [rig.slotpool(shape, with_memory), *rig.peers(shape, workload), *map(floor, LAYOUTS)]


def _n_tokens(clients: list[list[Ask]]) -> int:
    return sum(ask.n_tokens for asks in clients for ask in asks)
