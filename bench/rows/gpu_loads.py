"""The workloads for a GPU, real or simulated, with a model of an 8B's vocabulary."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from random import Random

from bench.client import COMPLETION, BadReply, Client, Json, Reply, sum_timing
from bench.rig import Rig
from bench.shapes import SHAPES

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

Requests = list[list[Json]]  # what each client asks, in order
Script = Callable[[Random], Requests]


@dataclass(frozen=True)
class Load:
    """A workload, with the server size that it needs and its target."""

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

    def script(rng: Random) -> Requests:
        shared = random_tokens(rng, 1000)
        return [
            [
                completion_body(rng, shared + random_tokens(rng, 500), rng.randint(50, 250))
                for _ in range(n_asks)
            ]
            for _ in range(n_clients)
        ]

    return Load(f"turnover of {n_clients * n_asks} long prompts", 32, 2048, script, 2)


def streams(n_streams: int, n_tokens: int, **fields: object) -> Script:
    """Return a script in which each client asks for one stream with a short prompt."""
    return lambda rng: [
        [completion_body(rng, random_tokens(rng, 8), n_tokens) | fields] for _ in range(n_streams)
    ]


def completion_body(rng: Random, prompt: list[int], n_tokens: int) -> Json:
    """Return a request for a stream of exactly `n_tokens` tokens, with the default samplers."""
    fields = {"stream": True, "ignore_eos": True, "seed": rng.getrandbits(31)}
    return fields | {"prompt": prompt, "n_predict": n_tokens}


def random_tokens(rng: Random, n: int) -> list[int]:
    return [rng.randrange(300, SHAPES["llama-8b"].n_vocab) for _ in range(n)]


async def warm_up_schema(client: Client, requests: Requests) -> None:
    """Send an untimed request with a schema if the script has one: a first schema costs more."""
    if "json_schema" in requests[0][0]:
        await client.post(COMPLETION, requests[0][0] | {"json_schema": {"type": "boolean"}})


async def run_clients(client: Client, requests: Requests) -> tuple[list[Reply], float]:
    """Run all clients at once. Return the replies, and the seconds until the last one ended."""

    async def run_client(bodies: list[Json]) -> list[Reply]:
        return [await client.post(COMPLETION, body) for body in bodies]

    started = time.perf_counter()
    replies = list(chain.from_iterable(await asyncio.gather(*map(run_client, requests))))
    n = sum_timing(replies, "predicted_n")
    if n < sum(body["n_predict"] for bodies in requests for body in bodies if body["ignore_eos"]):
        raise BadReply(f"only {n} tokens came")
    return replies, max(reply.sent + reply.seconds for reply in replies) - started
