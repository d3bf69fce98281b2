"""On a simulated GPU, which takes the same time for the same batch whoever sends it."""

from collections.abc import Callable, Mapping
from random import Random

from bench.cards import SimulatedCards
from bench.client import COMPLETION, Client, Json, total
from bench.prompts import DRAFTS
from bench.report import OURS, PEER, Metric, Target
from bench.rig import Rig, Shape, served, warmed
from bench.row import Contender, Row, Sample
from bench.rows.gpu_loads import PEER_MODES, RATE, SCHEMA, Load, Script, ask, play, prime, streams

HOST = Metric("host ms a step", lower_is_better=True)
STEPS = Metric("steps")
UP, DOWN = Metric("MB up", lower_is_better=True), Metric("MB down", lower_is_better=True)

_CELLS_A_SLOT = 4096


def row(load_for: Callable[[Rig], Load], rig: Rig) -> Row:
    load = load_for(rig)
    contenders = [
        contender(rig, family, mode, load.n_slots, load.script)
        for family, mode in [(OURS, ""), *((PEER, mode) for mode in PEER_MODES)]
    ]
    return Row(f"simulated GPU: {load.title}", contenders, [Target(RATE, load.bound, PEER)])


def whole_rows(rig: Rig) -> Row:
    """What one request that needs a whole row of logits costs the 63 others."""
    n = rig.size(256, 8)
    kinds: dict[str, Json] = {
        "a plain one": {},
        "log-probabilities": {"n_probs": 5},
        "top_k 0": {"top_k": 0},
        "a schema": {"json_schema": SCHEMA, "ignore_eos": False},
        "GBNF": {"grammar": "root ::= [0-9]+"},
    }
    contenders = [
        contender(rig, f"beside {name}", "", 64, streams(63, n), ask(Random(0), [9], n) | odd)
        for name, odd in kinds.items()
    ]
    first, *others = (each.family for each in contenders)
    targets = [Target(RATE, None, first, subject=family) for family in others]
    return Row("simulated GPU: 63 streams, beside one of another kind", contenders, targets)


def contender(
    rig: Rig,
    family: str,
    mode: str,
    n_slots: int,
    script: Script,
    uncounted: Json | None = None,
    environment: Mapping[str, str] | None = None,
) -> Contender:
    card = SimulatedCards(rig, "llama-8b")

    async def workload(client: Client, rng: Random) -> Sample:
        asks = script(rng)
        await prime(client, asks)
        beside = uncounted and await client.start(COMPLETION, uncounted)
        if beside:
            await beside.flowing(1)
        before = card.counts()
        replies, seconds = await play(client, asks)
        used, n = card.counts().since(before), total(replies, "predicted_n")
        if beside:
            beside.hang_up()
        return {
            RATE: n / seconds,
            HOST: (seconds * 1e3 - used.busy_us / 1e3) / used.passes,
            STEPS: used.passes,
            UP: used.bytes_up / 1e6,
            DOWN: used.bytes_down / 1e6,
            DRAFTS: total(replies, "draft_n_accepted"),
        }

    shape = Shape(n_slots, n_slots * _CELLS_A_SLOT)
    flags = *mode.split(), *shape.flags
    [command] = card.peers(*flags) if family == PEER else [card.ours(*flags)]
    env = "env", *map("=".join, (environment or {}).items())
    return served(family, mode, [(*env, *command)], warmed(workload, shape))
