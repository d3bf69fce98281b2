"""What speculation gains for an agent, and what it costs where there is nothing to copy.

The simulated GPU makes no text. So for it the real model runs on the CPU, its drafts are chosen by
the simulated costs, and each step that it takes is counted at the simulated device's time.
"""

import os
import tempfile
import urllib.request
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from random import Random

from prometheus_client.parser import text_string_to_metric_families

from bench import agent
from bench.client import CHAT, COMPLETION, Client, Json, Reply, total
from bench.prompts import DRAFTS, varied, words
from bench.report import OURS, PEER, Metric, Target
from bench.rig import Rig, Shape, Workload, served, warmed
from bench.row import Contender, Row, Sample
from bench.rows import gpu_loads
from bench.rows.gpu_loads import RATE
from bench.rows.simulated import GPU, contender
from protocol.costs import Costs

TOKENS, STEPS, DRAFTED = Metric("tokens"), Metric("steps"), Metric("drafted")
SIMULATED_COSTS = Costs(
    tuple((n, (GPU.step_us + n * GPU.token_us) / 1e6) for n in (1, 512)), reshape=1e-3
)
_PLAIN, _OFF = f"{OURS} without drafts", "--spec-type none"
_NGRAMS, _TUNED = f"{PEER} n-gram", f"{PEER} tuned"
_PEER_MODES = {
    _NGRAMS: ["ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache"],
    _TUNED: [
        f"ngram-simple --spec-ngram-simple-size-n {n} --spec-ngram-simple-size-m {m}"
        for n, m in ((2, 15), (4, 7))
    ],
}
_LITTLE_LOSS = 0.98
_SHAPE = Shape(n_slots=4, n_ctx=8192)
_ESSAYS = (
    "Tell a story about a lighthouse keeper.",
    "Explain how rivers shape valleys.",
    "Write a letter to a friend about a trip to Spain.",
)

Script = Callable[[Client, Random], Awaitable[list[Reply]]]


def agent_row(rig: Rig, *, simulated: bool = False) -> Row:
    async def script(client: Client, _rng: Random) -> list[Reply]:
        replies, fields = [], {"temperature": 0, "n_predict": 160, "stop": agent.STOPS}
        for session in rig.size(agent.SESSIONS, (agent.SESSIONS[0][:1],)):
            transcript = agent.SYSTEM
            for turn in agent.turns(session):
                body = fields | {"prompt": transcript + turn, "stream": True}
                replies.append(await client.post(COMPLETION, body))
                transcript += turn + replies[-1].text
        return replies

    workload = warmed(partial(_generating, script, simulated), _SHAPE)
    contenders = _ours(rig, _SHAPE, workload, simulated)
    for family, modes in _PEER_MODES.items():
        for mode in modes:
            flags = *_SHAPE.flags, "--metrics", "--spec-type", *mode.split()
            variant = " ".join(word for word in mode.split() if not word.startswith("--"))
            commands = rig.peer_commands(rig.model, 1, *flags)
            contenders.append(served(family, f"({variant})", commands, workload))
    targets = [Target(RATE, 2.2, _PLAIN), Target(RATE, 1.3, _NGRAMS), Target(RATE, None, _TUNED)]
    return Row(f"{'simulated GPU: ' * simulated}an agent's calls and edits", contenders, targets)


def prose_row(rig: Rig, *, simulated: bool = False) -> Row:
    async def script(client: Client, rng: Random) -> list[Reply]:
        fields: Json = {"max_tokens": rig.size(128, 8), "stream": True, "seed": rng.getrandbits(31)}
        return [
            await client.post(CHAT, fields | {"messages": [{"role": "user", "content": essay}]})
            for essay in _ESSAYS
        ]

    workload = warmed(partial(_generating, script, simulated), _SHAPE)
    contenders, targets = (
        _ours(rig, _SHAPE, workload, simulated),
        [Target(RATE, _LITTLE_LOSS, _PLAIN)],
    )
    return Row(f"{'simulated GPU: ' * simulated}fresh prose", contenders, targets)


def many_row(rig: Rig) -> Row:
    async def workload(client: Client, rng: Random) -> Sample:
        asks = [[{"prompt": words(rng, 4)} | varied(rng, rig.size(16, 2))] for _ in range(64)]
        replies, seconds = await gpu_loads.play(client, asks)
        return {RATE: total(replies, "predicted_n") / seconds, DRAFTED: total(replies, "draft_n")}

    shape = Shape(64, 8192)
    contenders = _ours(rig, shape, warmed(workload, shape), simulated=False)
    return Row("64 streams", contenders, [Target(RATE, _LITTLE_LOSS, _PLAIN)])


def simulated_many_row(rig: Rig) -> Row:
    """This one does run on the simulated device, as the host's time is what matters."""
    load, folder = gpu_loads.many(rig), tempfile.TemporaryDirectory()
    contenders = [
        contender(rig, folder, family, mode, load.n_slots, load.script)
        for family, mode in ((OURS, ""), (_PLAIN, _OFF))
    ]
    return Row(f"simulated GPU: {load.title}", contenders, [Target(RATE, _LITTLE_LOSS, _PLAIN)])


def _ours(rig: Rig, shape: Shape, workload: Workload, simulated: bool) -> list[Contender]:
    bench = Path(agent.__file__).parent
    hooked = "env", f"PYTHONPATH={bench / 'hooks'}{os.pathsep}{bench.parent}"
    command = *hooked * simulated, *rig.slotpool_command(rig.model, 1, *shape.flags)
    return [
        served(OURS, "", [command], workload),
        served(_PLAIN, "", [(*command, *_OFF.split())], workload),
    ]


async def _generating(script: Script, simulated: bool, client: Client, rng: Random) -> Sample:
    """A reply's first token comes with its prompt, and neither is counted."""
    n_before = _n_decodes(client)
    replies = await script(client, rng)
    n_steps = _n_decodes(client) - n_before - len(replies)
    n_tokens, n_drafted = total(replies, "predicted_n") - len(replies), total(replies, "draft_n")
    seconds = sum(reply.seconds - reply.first_token_seconds for reply in replies)
    if simulated:
        seconds = (n_steps * GPU.step_us + (n_steps + n_drafted) * GPU.token_us) / 1e6
    counts = {TOKENS: n_tokens, STEPS: n_steps, DRAFTED: n_drafted}
    return {RATE: n_tokens / seconds, **counts, DRAFTS: total(replies, "draft_n_accepted")}


def _n_decodes(client: Client) -> int:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{client.servers[0].url}/metrics") as page:
        families = text_string_to_metric_families(page.read().decode())
    samples = (sample for family in families for sample in family.samples)
    return int(next(each.value for each in samples if each.name == "llamacpp:n_decode_total"))
