"""The workloads for a GPU, real or simulated, with a model of an 8B's vocabulary."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from bench.client import COMPLETION, BadReply, Client, Json, Reply, total
from bench.report import Metric
from bench.rig import Rig
from bench.shapes import SHAPES

RATE = Metric("tokens/s")
PEER_MODES = ("-kvu -bs", "-kvu", "-no-kvu -bs", "-no-kvu")
SCHEMA = {
    "type": "object",
    "properties": {
        "id": {"type": "integer", "minimum": 0, "maximum": 99},
        "note": {"type": "string"},
    },
    "required": ["id", "note"],
    "additionalProperties": False,
}

Asks = list[list[Json]]  # what each client asks, in order
Script = Callable[[Random], Asks]


@dataclass(frozen=True)
class Load:
    title: str
    n_slots: int
    slot_cells: int  # enough for its longest request
    script: Script
    bound: float | None  # how many times the peer's rate is wanted


def one(rig: Rig) -> Load:
    return Load("one stream", 4, 1024, streams(1, rig.size(512, 16)), 1)


def many(rig: Rig) -> Load:
    return Load("64 streams", 64, 512, streams(64, rig.size(256, 8)), 1.5)


def penalty(rig: Rig) -> Load:
    script = streams(64, rig.size(256, 8), presence_penalty=1.5)
    return Load("64 streams with a presence penalty", 64, 512, script, 1.5)


def schema(rig: Rig) -> Load:
    script = streams(64, rig.size(64, 4), json_schema=SCHEMA, ignore_eos=False)
    return Load("64 streams under a JSON schema", 64, 512, script, None)


def turnover(rig: Rig) -> Load:
    n_clients, n_asks = rig.size((32, 3), (4, 2))

    def script(rng: Random) -> Asks:
        shared = random_tokens(rng, 1000)
        return [
            [
                ask(rng, shared + random_tokens(rng, 500), rng.randint(50, 250))
                for _ in range(n_asks)
            ]
            for _ in range(n_clients)
        ]

    return Load(f"turnover of {n_clients * n_asks} long prompts", 32, 2048, script, 2)


def streams(n_streams: int, n_tokens: int, **fields: object) -> Script:
    return lambda rng: [
        [ask(rng, random_tokens(rng, 8), n_tokens) | fields] for _ in range(n_streams)
    ]


def ask(rng: Random, prompt: list[int], n_tokens: int) -> Json:
    """With the default samplers."""
    fields = {"stream": True, "ignore_eos": True, "seed": rng.getrandbits(31)}
    return fields | {"prompt": prompt, "n_predict": n_tokens}


def random_tokens(rng: Random, n: int) -> list[int]:
    return [rng.randrange(300, SHAPES["llama-8b"].n_vocab) for _ in range(n)]


async def prime(client: Client, asks: Asks) -> None:
    """Whatever is built at a first schema is not timed."""
    if "json_schema" in asks[0][0]:
        await client.post(COMPLETION, asks[0][0] | {"json_schema": {"type": "boolean"}})


async def play(client: Client, asks: Asks) -> tuple[list[Reply], float]:
    """The replies, and the seconds that they all took."""

    async def in_turn(own: list[Json]) -> list[Reply]:
        return [await client.post(COMPLETION, body) for body in own]

    started = time.perf_counter()
    replies = [reply for own in await asyncio.gather(*map(in_turn, asks)) for reply in own]
    n = total(replies, "predicted_n")
    if n < sum(body["n_predict"] for own in asks for body in own if body["ignore_eos"]):
        raise BadReply(f"only {n} tokens came")
    return replies, max(reply.sent + reply.seconds for reply in replies) - started
