"""What speculation gains for an agent, and what it costs where there is nothing to copy."""

import tempfile
import weakref
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from pathlib import Path
from random import Random

import uvloop

from bench import agent
from bench.cards import title_prefix
from bench.client import COMPLETION, Client, Json, Reply, sum_timing
from bench.metrics import read_metric
from bench.patches import with_costs, with_replies
from bench.processes import ServerProcess, serving, with_environment
from bench.prompts import DRAFTS, RATE, random_words, varied_fields
from bench.report import OURS, PEER, Metric, Target
from bench.rig import Rig, ServerShape, Workload, server_contender, with_warm_up
from bench.row import Contender, Row, Sample
from bench.rows import gpu_loads
from bench.rows.simulated import contender

TOKENS, STEPS, DRAFTED = Metric("tokens"), Metric("steps"), Metric("drafted")
# A line through the times of the simulated H100's batches of up to 64 tokens.
_STEP_SECONDS = 6.7e-3
_TOKEN_SECONDS = 45e-6
_BATCHES = [(n, _STEP_SECONDS + n * _TOKEN_SECONDS) for n in (1, 512)]
_N_SPECIAL = 300  # ids below this may end a reply of the simulated model
_PLAIN = f"{OURS} without drafts"
_OFF = "--spec-type none"
_NGRAMS = f"{PEER} n-gram"
_TUNED = f"{PEER} tuned"
_PEER_MODES = {
    _NGRAMS: ["ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache"],
    _TUNED: [
        f"ngram-simple --spec-ngram-simple-size-n {n} --spec-ngram-simple-size-m {m}"
        for n, m in ((2, 15), (4, 7))
    ],
}
_GAIN = 2.2
_LITTLE_LOSS = 0.98
_SHAPE = ServerShape(n_slots=4, n_ctx=8192)
_ESSAYS = (
    "Tell a story about a lighthouse keeper.",
    "Explain how rivers shape valleys.",
    "Write a letter to a friend about a trip to Spain.",
)

Script = Callable[[Client, Random], Coroutine[None, None, list[Reply]]]


async def agent_script(rig: Rig, client: Client, _rng: Random) -> list[Reply]:
    replies = []
    fields = {"temperature": 0, "n_predict": 160, "stop": agent.STOPS}
    for session in rig.size(agent.SESSIONS, (agent.SESSIONS[0][:1],)):
        transcript = agent.SYSTEM
        for turn in agent.turns(session):
            body = fields | {"prompt": transcript + turn, "stream": True}
            replies.append(await client.post(COMPLETION, body))
            transcript += turn + replies[-1].text
    return replies


async def prose_script(rig: Rig, client: Client, rng: Random) -> list[Reply]:
    replies = []
    fields = {"n_predict": rig.size(128, 8), "stream": True}
    for essay in _ESSAYS:
        chat = {"messages": [{"role": "user", "content": essay}]}
        [(_, templated)] = (await client.post("/apply-template", chat)).events
        body = fields | templated | {"seed": rng.getrandbits(31)}
        replies.append(await client.post(COMPLETION, body))
    return replies


def agent_row(rig: Rig, *, simulated: bool = False) -> Row:
    """Measure drafting on an agent's sessions.

    If `simulated`, the real model runs on the CPU, and each step is counted at an H100's time.
    """
    workload = with_warm_up(partial(_measure_generation, partial(agent_script, rig), simulated))
    contenders = _ours(rig, _SHAPE, workload, with_costs(_BATCHES) if simulated else {})
    for family, modes in _PEER_MODES.items():
        for mode in modes:
            flags = *_SHAPE.flags, "--metrics", "--spec-type", *mode.split()
            variant = " ".join(word for word in mode.split() if not word.startswith("--"))
            commands = rig.peer_commands(rig.model, 1, *flags)
            contenders.append(server_contender(family, f"({variant})", commands, workload))
    targets = [Target(RATE, _GAIN, _PLAIN), Target(RATE, 1.3, _NGRAMS), Target(RATE, None, _TUNED)]
    return Row(f"{title_prefix(simulated)}an agent's calls and edits", contenders, targets)


def prose_row(rig: Rig) -> Row:
    workload = with_warm_up(partial(_measure_generation, partial(prose_script, rig), False))
    contenders = _ours(rig, _SHAPE, workload, {})
    return Row("fresh prose", contenders, [Target(RATE, _LITTLE_LOSS, _PLAIN)])


def replayed_agent_row(rig: Rig) -> Row:
    return _replay_row(rig, partial(agent_script, rig), "an agent's calls and edits", None)


def replayed_prose_row(rig: Rig) -> Row:
    return _replay_row(rig, partial(prose_script, rig), "fresh prose", _LITTLE_LOSS)


def many_row(rig: Rig) -> Row:
    async def workload(client: Client, rng: Random) -> Sample:
        requests = [
            [{"prompt": random_words(rng, 4)} | varied_fields(rng, rig.size(16, 2))]
            for _ in range(64)
        ]
        replies, seconds = await gpu_loads.run_clients(client, requests)
        return {
            RATE: sum_timing(replies, "predicted_n") / seconds,
            DRAFTED: sum_timing(replies, "draft_n"),
        }

    shape = ServerShape(64, 8192)
    contenders = _ours(rig, shape, with_warm_up(workload), {})
    return Row("64 streams", contenders, [Target(RATE, _LITTLE_LOSS, _PLAIN)])


def simulated_many_row(rig: Rig) -> Row:
    """Measure 64 streams on the simulated GPU itself, since the host's time is what matters."""
    load = gpu_loads.many(rig)
    contenders = [
        contender(rig, family, mode, load.n_slots, load.script)
        for family, mode in ((OURS, ""), (_PLAIN, _OFF))
    ]
    return Row(f"simulated GPU: {load.title}", contenders, [Target(RATE, _LITTLE_LOSS, _PLAIN)])


class _Recorder(Client):
    """A client that records the tokens of each completion's prompt and reply."""

    def __init__(self, servers: Sequence[ServerProcess]) -> None:
        super().__init__(servers)
        self.prompts: list[list[int]] = []
        self.replies: list[list[int]] = []

    async def post(self, path: str, body: Json, key: str = "") -> Reply:
        reply = await super().post(path, body, key)
        if path == COMPLETION:
            text = {"content": body["prompt"], "add_special": True}
            self.prompts.append(_shifted_ids(await super().post("/tokenize", text)))
            self.replies.append(_shifted_ids(reply))
        return reply


def _shifted_ids(reply: Reply) -> list[int]:
    """Return a reply's token ids, shifted past the simulated model's special tokens."""
    return [_N_SPECIAL + token for _, event in reply.events for token in event.get("tokens", ())]


def _replay_row(rig: Rig, script: Script, title: str, bound: float | None) -> Row:
    """Record the real model's replies, and replay them on the simulated GPU to count host time."""
    with serving(rig.slotpool_command(rig.model, 1, *_SHAPE.flags, *_OFF.split())) as server:
        recorder = _Recorder([server])
        uvloop.run(script(recorder, Random(0)))
    folder = tempfile.TemporaryDirectory()
    environment = with_replies(recorder.replies, Path(folder.name, "replies.json"))
    requests = [
        gpu_loads.completion_body(Random(0), prompt, len(reply)) | {"seed": n}
        for n, (prompt, reply) in enumerate(zip(recorder.prompts, recorder.replies, strict=True))
    ]
    contenders = [
        contender(rig, family, mode, _SHAPE.n_slots, lambda _: [requests], None, environment)
        for family, mode in ((OURS, ""), (_PLAIN, _OFF))
    ]
    row = Row(f"simulated GPU: {title}, replayed", contenders, [Target(RATE, bound, _PLAIN)])
    weakref.finalize(row, folder.cleanup)
    return row


def _ours(
    rig: Rig, shape: ServerShape, workload: Workload, variables: dict[str, str]
) -> list[Contender]:
    command = with_environment(variables, rig.slotpool_command(rig.model, 1, *shape.flags))
    return [
        server_contender(OURS, "", [command], workload),
        server_contender(_PLAIN, "", [(*command, *_OFF.split())], workload),
    ]


async def _measure_generation(
    script: Script, simulated: bool, client: Client, rng: Random
) -> Sample:
    """Run a script and measure its generation, leaving out each prompt and its first token."""
    n_before = _n_decodes(client)
    replies = await script(client, rng)
    n_steps = _n_decodes(client) - n_before - len(replies)
    n_tokens = sum_timing(replies, "predicted_n") - len(replies)
    n_drafted = sum_timing(replies, "draft_n")
    seconds = sum(reply.seconds - reply.first_token_seconds for reply in replies)
    if simulated:
        seconds = n_steps * _STEP_SECONDS + (n_steps + n_drafted) * _TOKEN_SECONDS
    counts = {TOKENS: n_tokens, STEPS: n_steps, DRAFTED: n_drafted}
    return {RATE: n_tokens / seconds, **counts, DRAFTS: sum_timing(replies, "draft_n_accepted")}


def _n_decodes(client: Client) -> int:
    return int(read_metric(client.servers[0], "llamacpp:n_decode_total")[0])
