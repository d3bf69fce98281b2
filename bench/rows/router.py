"""Models on demand: what a swap costs, and what replicas that follow the load gain."""

import asyncio
import tempfile
import time
from pathlib import Path
from random import Random
from statistics import median

import uvloop

from bench.client import COMPLETION, Client
from bench.hollow_model import write_hollow_model
from bench.processes import SLOTPOOL, Command, serving, with_environment
from bench.prompts import RATE, random_ids
from bench.report import OURS, PEER, Metric, Target
from bench.rig import Rig
from bench.row import Contender, Row, Sample
from bench.rows.chats import COMPUTED
from bench.rows.gpu_loads import completion_body
from bench.shapes import SHAPES
from tests.simgpu.cards import Card
from tests.simgpu.device import SimulatedGpus

RETURNING = Metric("first token on return (s)", lower_is_better=True)
COLD = Metric("cold swap (s)", lower_is_better=True)
FIRST_LOAD = Metric("first load (s)", lower_is_better=True)
_FIXED = f"{OURS} with two cards for each"
_NAMES = ("a", "b")
_PAUSE_SECONDS = 2.0  # before each request that needs the other model

# Each card holds one worker. Its steps are slow, so that two cores can feed four cards.
_CARDS = SimulatedGpus((2600,) * 4, computes=False, card=Card(graph_us=40_000))
_SLOTS = 4


def swap(rig: Rig) -> Row:
    """Measure swaps between two models when only one can be loaded."""
    n_tokens, n_swaps = rig.size((4000, 4), (600, 2))

    async def workload(client: Client, rng: Random) -> Sample:
        async def turn(name: str, prompt: list[int]) -> tuple[float, int]:
            await asyncio.sleep(_PAUSE_SECONDS)
            reply = await client.post(COMPLETION, completion_body(rng, prompt, 4) | {"model": name})
            return reply.first_token_seconds, reply.timing("prompt_n")

        session = random_ids(rng, n_tokens)
        await turn("a", session)
        first_load, _ = await turn("b", random_ids(rng, 8))
        returning, n_computed = await turn("a", session + random_ids(rng, 32))
        cold_swaps = [(await turn("ba"[n % 2], random_ids(rng, 8)))[0] for n in range(n_swaps)]
        return {
            RETURNING: returning,
            COLD: median(cold_swaps),
            FIRST_LOAD: first_load,
            COMPUTED: n_computed,
        }

    def contender(family: str, program: Command) -> Contender:
        def measure(rng: Random) -> Sample:
            with tempfile.TemporaryDirectory() as folder:
                for name in _NAMES:
                    Path(folder, f"{name}.gguf").symlink_to(rig.model)
                flags = "--models-dir", folder, "--models-max", 1, "-np", 1, "-c", 8192
                command = "env", f"LLAMA_CACHE={folder}", *program, *flags, "-t", threads
                with serving(command) as server:
                    return uvloop.run(workload(Client([server]), rng))

        return Contender(family, "", measure)

    threads = rig.placements(1)[0].threads
    return Row(
        f"room for one of two models, and a conversation of {n_tokens} tokens",
        [contender(OURS, SLOTPOOL), contender(PEER, (rig.peer,))],
        [Target(RETURNING, 3, PEER), Target(COLD, 1, PEER), Target(FIRST_LOAD, None, PEER)],
    )


def replicas(rig: Rig) -> Row:
    """Measure replicas that follow a moving load, against two fixed cards for each model."""
    seconds = rig.size(36, 2)

    async def workload(client: Client, rng: Random) -> Sample:
        async def keep_asking(name: str, until: float) -> int:
            n = 0
            while time.perf_counter() < until:
                body = completion_body(rng, random_ids(rng, 8), 32) | {"model": name}
                n += sum(at < until for at in (await client.post(COMPLETION, body)).token_times)
            return n

        async def phase(name: str, after: float) -> int:
            await asyncio.sleep(after)
            until = time.perf_counter() + seconds
            return sum(await asyncio.gather(*(keep_asking(name, until) for _ in range(6 * _SLOTS))))

        for name in _NAMES:
            await client.post(
                COMPLETION, completion_body(rng, random_ids(rng, 8), 4) | {"model": name}
            )
        return {RATE: sum(await asyncio.gather(phase("a", 0), phase("b", seconds))) / (2 * seconds)}

    def contender(family: str, top_options: str, model_options: tuple[str, str]) -> Contender:
        def measure(rng: Random) -> Sample:
            with tempfile.TemporaryDirectory() as folder:
                write_hollow_model(Path(folder, "m.gguf"), SHAPES["thin-8b"])
                tables = (
                    f'[[models]]\nmodel = "m.gguf"\nalias = "{name}"\n{more}\n'
                    for name, more in zip(_NAMES, model_options, strict=True)
                )
                config = Path(folder, "pool.toml")
                config.write_text("\n".join([top_options, *tables]))
                variables = _CARDS.environment | {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}
                flags = "--config", config, "-np", _SLOTS, "-c", 4096, "-t", 1
                with serving(with_environment(variables, (*SLOTPOOL, *flags))) as server:
                    return uvloop.run(workload(Client([server]), rng))

        return Contender(family, "", measure)

    return Row(
        f"simulated GPU: four cards, and a load that moves to another model after {seconds} s",
        [
            contender(OURS, "models-max = 2", ("", "")),
            contender(_FIXED, "", ('gpus = "0,1"', 'gpus = "2,3"')),
        ],
        [Target(RATE, 1.5, _FIXED)],
    )
