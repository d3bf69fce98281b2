"""What speculation gains for an agent, and what it costs where there is nothing to copy."""

import tempfile
import urllib.request
import weakref
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from pathlib import Path
from random import Random

import uvloop
from prometheus_client.parser import text_string_to_metric_families

from bench import agent
from bench.client import COMPLETION, Client, Json, Reply, total
from bench.patches import with_costs, with_replies
from bench.processes import Running, serving
from bench.prompts import DRAFTS, varied, words
from bench.report import OURS, PEER, Metric, Target
from bench.rig import Rig, Shape, Workload, served, warmed
from bench.row import Contender, Row, Sample
from bench.rows import gpu_loads
from bench.rows.gpu_loads import RATE
from bench.rows.simulated import contender

TOKENS, STEPS, DRAFTED = Metric("tokens"), Metric("steps"), Metric("drafted")
_STEP, _TOKEN = 6.7e-3, 45e-6  # seconds: a line through the simulated H100's batches, up to 64
_BATCHES = [(n, _STEP + n * _TOKEN) for n in (1, 512)]
_SPECIAL = 300  # ids below this may end a reply of the simulated model
_PLAIN, _OFF = f"{OURS} without drafts", "--spec-type none"
_NGRAMS, _TUNED = f"{PEER} n-gram", f"{PEER} tuned"
_PEER_MODES = {
    _NGRAMS: ["ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache"],
    _TUNED: [
        f"ngram-simple --spec-ngram-simple-size-n {n} --spec-ngram-simple-size-m {m}"
        for n, m in ((2, 15), (4, 7))
    ],
}
_GAIN, _LITTLE_LOSS = 2.2, 0.98
_SHAPE = Shape(n_slots=4, n_ctx=8192)
_ESSAYS = (
    "Tell a story about a lighthouse keeper.",
    "Explain how rivers shape valleys.",
    "Write a letter to a friend about a trip to Spain.",
)

Script = Callable[[Client, Random], Coroutine[None, None, list[Reply]]]


async def agent_script(rig: Rig, client: Client, _rng: Random) -> list[Reply]:
    replies, fields = [], {"temperature": 0, "n_predict": 160, "stop": agent.STOPS}
    for session in rig.size(agent.SESSIONS, (agent.SESSIONS[0][:1],)):
        transcript = agent.SYSTEM
        for turn in agent.turns(session):
            body = fields | {"prompt": transcript + turn, "stream": True}
            replies.append(await client.post(COMPLETION, body))
            transcript += turn + replies[-1].text
    return replies


async def prose_script(rig: Rig, client: Client, rng: Random) -> list[Reply]:
    replies, fields = [], {"n_predict": rig.size(128, 8), "stream": True}
    for essay in _ESSAYS:
        chat = {"messages": [{"role": "user", "content": essay}]}
        [(_, templated)] = (await client.post("/apply-template", chat)).events
        body = fields | templated | {"seed": rng.getrandbits(31)}
        replies.append(await client.post(COMPLETION, body))
    return replies


def agent_row(rig: Rig, *, simulated: bool = False) -> Row:
    """If simulated, the real model runs on the CPU, and each step counts at the device's time."""
    workload = warmed(partial(_generating, partial(agent_script, rig), simulated), _SHAPE)
    contenders = _ours(rig, _SHAPE, workload, with_costs(_BATCHES) if simulated else {})
    for family, modes in _PEER_MODES.items():
        for mode in modes:
            flags = *_SHAPE.flags, "--metrics", "--spec-type", *mode.split()
            variant = " ".join(word for word in mode.split() if not word.startswith("--"))
            commands = rig.peer_commands(rig.model, 1, *flags)
            contenders.append(served(family, f"({variant})", commands, workload))
    targets = [Target(RATE, _GAIN, _PLAIN), Target(RATE, 1.3, _NGRAMS), Target(RATE, None, _TUNED)]
    return Row(f"{'simulated GPU: ' * simulated}an agent's calls and edits", contenders, targets)


def prose_row(rig: Rig) -> Row:
    workload = warmed(partial(_generating, partial(prose_script, rig), False), _SHAPE)
    contenders = _ours(rig, _SHAPE, workload, {})
    return Row("fresh prose", contenders, [Target(RATE, _LITTLE_LOSS, _PLAIN)])


def replayed_agent_row(rig: Rig) -> Row:
    return _replayed(rig, partial(agent_script, rig), "an agent's calls and edits", None)


def replayed_prose_row(rig: Rig) -> Row:
    return _replayed(rig, partial(prose_script, rig), "fresh prose", _LITTLE_LOSS)


def many_row(rig: Rig) -> Row:
    async def workload(client: Client, rng: Random) -> Sample:
        asks = [[{"prompt": words(rng, 4)} | varied(rng, rig.size(16, 2))] for _ in range(64)]
        replies, seconds = await gpu_loads.play(client, asks)
        return {RATE: total(replies, "predicted_n") / seconds, DRAFTED: total(replies, "draft_n")}

    shape = Shape(64, 8192)
    contenders = _ours(rig, shape, warmed(workload, shape), {})
    return Row("64 streams", contenders, [Target(RATE, _LITTLE_LOSS, _PLAIN)])


def simulated_many_row(rig: Rig) -> Row:
    """This one does run on the simulated device, as the host's time is what matters."""
    load = gpu_loads.many(rig)
    contenders = [
        contender(rig, family, mode, load.n_slots, load.script)
        for family, mode in ((OURS, ""), (_PLAIN, _OFF))
    ]
    return Row(f"simulated GPU: {load.title}", contenders, [Target(RATE, _LITTLE_LOSS, _PLAIN)])


class _Recorder(Client):
    """It keeps the tokens of each completion, as ids that are ordinary in the simulated model."""

    def __init__(self, servers: Sequence[Running]) -> None:
        super().__init__(servers)
        self.prompts: list[list[int]] = []
        self.replies: list[list[int]] = []

    async def post(self, path: str, body: Json, key: str = "") -> Reply:
        reply = await super().post(path, body, key)
        if path == COMPLETION:
            text = {"content": body["prompt"], "add_special": True}
            self.prompts.append(_ordinary(await super().post("/tokenize", text)))
            self.replies.append(_ordinary(reply))
        return reply


def _ordinary(reply: Reply) -> list[int]:
    return [_SPECIAL + token for _, event in reply.events for token in event.get("tokens", ())]


def _replayed(rig: Rig, script: Script, title: str, bound: float | None) -> Row:
    """The real model's replies, said again on the simulated device, so that host time counts."""
    with serving(rig.slotpool_command(rig.model, 1, *_SHAPE.flags, *_OFF.split())) as server:
        uvloop.run(script(heard := _Recorder([server]), Random(0)))
    folder = tempfile.TemporaryDirectory()
    environment = with_replies(heard.replies, Path(folder.name, "replies.json"))
    asks = [
        gpu_loads.ask(Random(0), prompt, len(reply)) | {"seed": n}
        for n, (prompt, reply) in enumerate(zip(heard.prompts, heard.replies, strict=True))
    ]
    contenders = [
        contender(rig, family, mode, _SHAPE.n_slots, lambda _: [asks], None, environment)
        for family, mode in ((OURS, ""), (_PLAIN, _OFF))
    ]
    row = Row(f"simulated GPU: {title}, replayed", contenders, [Target(RATE, bound, _PLAIN)])
    weakref.finalize(row, folder.cleanup)
    return row


def _ours(rig: Rig, shape: Shape, workload: Workload, variables: dict[str, str]) -> list[Contender]:
    command = (
        "env",
        *map("=".join, variables.items()),
        *rig.slotpool_command(rig.model, 1, *shape.flags),
    )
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
        seconds = n_steps * _STEP + (n_steps + n_drafted) * _TOKEN
    counts = {TOKENS: n_tokens, STEPS: n_steps, DRAFTED: n_drafted}
    return {RATE: n_tokens / seconds, **counts, DRAFTS: total(replies, "draft_n_accepted")}


def _n_decodes(client: Client) -> int:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{client.servers[0].url}/metrics") as page:
        families = text_string_to_metric_families(page.read().decode())
    samples = (sample for family in families for sample in family.samples)
    return int(next(each.value for each in samples if each.name == "llamacpp:n_decode_total"))
