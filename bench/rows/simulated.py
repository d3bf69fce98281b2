"""The workloads of `gpu_loads` on a simulated GPU, where a batch costs every server the same."""

from collections.abc import Callable, Mapping
from random import Random

from bench.cards import SimulatedCards
from bench.client import COMPLETION, Client, Json, sum_timing
from bench.processes import with_environment
from bench.prompts import DRAFTS, RATE
from bench.report import OURS, PEER, Metric, Target
from bench.rig import Rig, ServerShape, server_contender, with_warm_up
from bench.row import Contender, Row, Sample
from bench.rows.gpu_loads import (
    PEER_MODES,
    SCHEMA,
    Load,
    Script,
    completion_body,
    run_clients,
    streams,
    warm_up_schema,
)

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
    """Measure what one request that needs a whole row of logits costs 63 other streams."""
    n = rig.size(256, 8)
    kinds: dict[str, Json] = {
        "a plain one": {},
        "log-probabilities": {"n_probs": 5},
        "top_k 0": {"top_k": 0},
        "a schema": {"json_schema": SCHEMA, "ignore_eos": False},
        "GBNF": {"grammar": "root ::= [0-9]+"},
    }
    body = completion_body(Random(0), [9], n)
    contenders = [
        contender(rig, f"beside {name}", "", 64, streams(63, n), body | fields)
        for name, fields in kinds.items()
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
    """Return a contender that runs a script, beside the request `uncounted` if there is one."""
    card = SimulatedCards(rig, "llama-8b")

    async def workload(client: Client, rng: Random) -> Sample:
        requests = script(rng)
        await warm_up_schema(client, requests)
        beside = await client.start(COMPLETION, uncounted) if uncounted else None
        if beside:
            await beside.wait_for_events(1)
        before = card.counts()
        replies, seconds = await run_clients(client, requests)
        used = card.counts().since(before)
        n = sum_timing(replies, "predicted_n")
        if beside:
            beside.disconnect()
        return {
            RATE: n / seconds,
            HOST: (seconds * 1e3 - used.busy_us / 1e3) / used.passes,
            STEPS: used.passes,
            UP: used.bytes_up / 1e6,
            DOWN: used.bytes_down / 1e6,
            DRAFTS: sum_timing(replies, "draft_n_accepted"),
        }

    shape = ServerShape(n_slots, n_slots * _CELLS_A_SLOT)
    flags = *mode.split(), *shape.flags
    [command] = card.peers(*flags) if family == PEER else [card.ours(*flags)]
    return server_contender(
        family, mode, [with_environment(environment or {}, command)], with_warm_up(workload)
    )
