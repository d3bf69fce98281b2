"""The mix of requests that the soak's clients send, and the count of how they ended."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from bench.soak import stored, work
from bench.soak.client import Client, CutOff
from bench.soak.pool import CHAT, HYBRID


class Kind(NamedTuple):
    """A kind of request to one model, with its relative frequency."""

    send: Callable[[Client], Awaitable[None]]
    model: str
    weight: int


KINDS = (
    Kind(work.forced_chat, CHAT, 4),
    Kind(work.stopped_completion, CHAT, 4),
    Kind(work.structured, CHAT, 4),
    Kind(work.tool_call, CHAT, 4),
    Kind(work.recall, CHAT, 4),
    Kind(work.disconnect, CHAT, 4),
    Kind(stored.background, CHAT, 1),
    Kind(work.picture, "vision", 1),
    Kind(work.embeddings, "embedder", 2),
    Kind(work.rerank, "reranker", 2),
    Kind(work.forced_chat, HYBRID, 2),
    Kind(work.stopped_completion, HYBRID, 1),
    Kind(work.structured, HYBRID, 1),
    Kind(work.cached_state, HYBRID, 3),
    Kind(work.disconnect, HYBRID, 1),
    Kind(stored.background, HYBRID, 3),
)


@dataclass
class Outcomes:
    """How the requests of each name have ended."""

    right: Counter[str] = field(default_factory=Counter)
    cut_off: Counter[str] = field(default_factory=Counter)  # by the kill of their gateway
    failures: list[str] = field(default_factory=list)

    async def record(self, name: str, request: Awaitable[None]) -> None:
        try:
            await request
        except CutOff:
            self.cut_off[name] += 1
        except Exception as error:
            self.failures.append(f"{name}: {error!r}")
            print(time.strftime("%X"), self.failures[-1], flush=True)
        else:
            self.right[name] += 1


async def warm_up(client: Client) -> None:
    """Send each kind once, so that the models are downloaded before the clock starts."""
    for kind in KINDS:
        await kind.send(replace(client, model=kind.model))
    batch = await stored.Batch.start(replace(client, model=HYBRID))
    await batch.check()


async def send_requests(client: Client, outcomes: Outcomes, mean_pause: float, end: float) -> None:
    """Send requests until the time `end`, each to a living node that has its model."""
    random, nodes = client.random, client.nodes
    while (pause := random.uniform(0, 2 * mean_pause)) < end - time.monotonic():
        await asyncio.sleep(pause)
        [kind] = random.choices(KINDS, [kind.weight for kind in KINDS])
        gateway = random.choice(nodes.living) if kind.model == HYBRID else nodes.steady
        request = kind.send(replace(client, gateway=gateway, model=kind.model))
        await outcomes.record(f"{kind.model} {kind.send.__name__}", request)
