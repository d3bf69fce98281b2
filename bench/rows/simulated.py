"""On a simulated GPU, which takes the same time for the same batch whoever sends it."""

import asyncio
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from random import Random

from bench.client import COMPLETION, BadReply, Client, Json, Reply, total
from bench.hollow_model import write_hollow_model
from bench.report import OURS, PEER, Metric, Target
from bench.rig import Rig, Shape, served, warmed
from bench.row import Contender, Row, Sample
from bench.shapes import SHAPES
from tests.simgpu.device import Counts, SimulatedGpus

RATE = Metric("tokens/s")
HOST = Metric("host ms a step", lower_is_better=True)
STEPS = Metric("steps")
UP, DOWN = Metric("MB up", lower_is_better=True), Metric("MB down", lower_is_better=True)

# A guess at an H100 with an 8B model.
_GPU = SimulatedGpus(mib=(80_500,), computes=False, step_us=4500, token_us=85, gb_s=25)
_CELLS_A_SLOT = 4096
_MODES = ("-kvu -bs", "-kvu", "-no-kvu -bs", "-no-kvu")
_SCHEMA = {
    "type": "object",
    "properties": {
        "id": {"type": "integer", "minimum": 0, "maximum": 99},
        "note": {"type": "string"},
    },
    "required": ["id", "note"],
    "additionalProperties": False,
}

Script = Callable[[Random], list[list[Json]]]  # what each client asks, in order


def one(rig: Rig) -> Row:
    return _row(rig, "one stream", 4, _streams(1, rig.size(512, 16)), 1)


def many(rig: Rig) -> Row:
    return _row(rig, "64 streams", 64, _streams(64, rig.size(256, 8)), 1.5)


def penalty(rig: Rig) -> Row:
    script = _streams(64, rig.size(256, 8), presence_penalty=1.5)
    return _row(rig, "64 streams with a presence penalty", 64, script, 1.5)


def schema(rig: Rig) -> Row:
    script = _streams(64, rig.size(64, 4), json_schema=_SCHEMA, ignore_eos=False)
    return _row(rig, "64 streams under a JSON schema", 64, script, None)


def turnover(rig: Rig) -> Row:
    n_clients, n_asks = rig.size((32, 3), (4, 2))

    def script(rng: Random) -> list[list[Json]]:
        shared = _tokens(rng, 1000)
        return [
            [_ask(rng, shared + _tokens(rng, 500), rng.randint(50, 250)) for _ in range(n_asks)]
            for _ in range(n_clients)
        ]

    return _row(rig, f"turnover of {n_clients * n_asks} long prompts", 32, script, 2)


def whole_rows(rig: Rig) -> Row:
    """What one request that needs a whole row of logits costs the 63 others."""
    n, folder = rig.size(256, 8), tempfile.TemporaryDirectory()
    kinds: dict[str, Json] = {
        "a plain one": {},
        "log-probabilities": {"n_probs": 5},
        "top_k 0": {"top_k": 0},
        "a schema": {"json_schema": _SCHEMA, "ignore_eos": False},
        "GBNF": {"grammar": "root ::= [0-9]+"},
    }
    contenders = [
        _contender(
            rig, folder, f"beside {name}", "", 64, _streams(63, n), _ask(Random(0), [9], n) | odd
        )
        for name, odd in kinds.items()
    ]
    first, *others = (contender.family for contender in contenders)
    targets = [Target(RATE, None, first, subject=family) for family in others]
    return Row("simulated GPU: 63 streams, beside one of another kind", contenders, targets)


def _tokens(rng: Random, n: int) -> list[int]:
    return [rng.randrange(300, SHAPES["thin-8b"].n_vocab) for _ in range(n)]


def _ask(rng: Random, prompt: list[int], n_tokens: int) -> Json:
    """With the default samplers."""
    fields = {"stream": True, "ignore_eos": True, "seed": rng.getrandbits(31)}
    return fields | {"prompt": prompt, "n_predict": n_tokens}


def _streams(n_streams: int, n_tokens: int, **fields: object) -> Script:
    return lambda rng: [[_ask(rng, _tokens(rng, 8), n_tokens) | fields] for _ in range(n_streams)]


def _row(rig: Rig, title: str, n_slots: int, script: Script, bound: float | None) -> Row:
    folder = tempfile.TemporaryDirectory()  # it lives as long as the contenders do
    contenders = [_contender(rig, folder, OURS, "", n_slots, script)]
    contenders += [_contender(rig, folder, PEER, mode, n_slots, script) for mode in _MODES]
    return Row(f"simulated GPU: {title}", contenders, [Target(RATE, bound, PEER)])


def _contender(
    rig: Rig,
    folder: tempfile.TemporaryDirectory[str],
    family: str,
    mode: str,
    n_slots: int,
    script: Script,
    uncounted: Json | None = None,
) -> Contender:
    model, counts = Path(folder.name, "thin8b.gguf"), Path(folder.name, "counts")
    if not model.exists():
        write_hollow_model(model, SHAPES["thin-8b"])
        counts.touch()

    async def workload(client: Client, rng: Random) -> Sample:
        async def ask_all(asks: list[Json]) -> list[Reply]:
            return [await client.post(COMPLETION, ask) for ask in asks]

        clients, path = script(rng), Path(folder.name, counts.name)
        if "json_schema" in clients[0][0]:  # whatever is built at a first schema
            await client.post(COMPLETION, clients[0][0] | {"json_schema": {"type": "boolean"}})
        beside = uncounted and await client.start(COMPLETION, uncounted)
        if beside:
            await beside.flowing(1)
        before, started = Counts.read(path), time.perf_counter()
        replies = [reply for own in await asyncio.gather(*map(ask_all, clients)) for reply in own]
        seconds = max(reply.sent + reply.seconds for reply in replies) - started
        used, n = Counts.read(path).since(before), total(replies, "predicted_n")
        if beside:
            beside.hang_up()
        if n < sum(ask["n_predict"] for asks in clients for ask in asks if ask["ignore_eos"]):
            raise BadReply(f"only {n} tokens came")
        return {
            RATE: n / seconds,
            HOST: (seconds * 1e3 - used.busy_us / 1e3) / used.passes,
            STEPS: used.passes,
            UP: used.bytes_up / 1e6,
            DOWN: used.bytes_down / 1e6,
        }

    shape = Shape(n_slots, n_slots * _CELLS_A_SLOT)
    variables = replace(_GPU, counts=counts).environment | {"CUDA_VISIBLE_DEVICES": "0"}
    env = ["env", *(f"{name}={value}" for name, value in variables.items())]
    program = rig.slotpool_command(model, 1)
    if family == PEER:
        program = (rig.peer, "-m", model, "-dev", "CUDA0", "-t", 1, *mode.split())
    return served(family, mode, [(*env, *program, *shape.flags)], warmed(workload, shape))
