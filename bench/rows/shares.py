"""Callers that compete for four slots, on this machine or on the simulated GPU."""

import asyncio
import tempfile
import time
import weakref
from collections import Counter
from pathlib import Path
from random import Random

from bench.cards import H100, hollow_model, title_prefix
from bench.client import COMPLETION, KEYS, Client, Json, sum_timing
from bench.processes import Command, with_environment
from bench.prompts import RATE, random_words, varied_fields
from bench.report import OURS, PEER, Metric, Target
from bench.rig import LAYOUTS, Rig, ServerShape, Workload, server_contender, with_warm_up
from bench.row import Contender, Row, Sample
from bench.rows.gpu_loads import PEER_MODES

FIRST_TOKEN = Metric("the light key's first token (s)", lower_is_better=True)
RATIO = Metric("tokens of weight 3 for each of weight 1")
ERROR = Metric("its distance from 3 (%)", lower_is_better=True)
_SHAPE = ServerShape(n_slots=4, n_ctx=4096)
_ONE_KEY = "slotpool with one key"
_HEAVY, _LIGHT = KEYS[:2]


class _Servers:
    """A builder of contenders, on this machine's devices or on a simulated GPU."""

    def __init__(self, rig: Rig, simulated: bool) -> None:
        self._rig = rig
        self._simulated = simulated
        self._folder = tempfile.TemporaryDirectory()
        self.title = title_prefix(simulated)
        self._model = hollow_model("llama-8b") if simulated else rig.model
        self._variables = H100.environment if simulated else {}

    def path(self, name: str) -> Path:
        return Path(self._folder.name, name)

    def ours(self, family: str, workload: Workload, *flags: object) -> Contender:
        return self._contender(
            family, "", self._rig.slotpool_command(self._model, 1, *flags), workload
        )

    def peers(self, workload: Workload, *flags: object) -> list[Contender]:
        [program] = self._rig.peer_commands(self._model, 1, *flags)
        modes = list(LAYOUTS)
        if self._simulated:
            program = (self._rig.peer, "-m", self._model, "-dev", "CUDA0", "-t", 1, *flags)
            modes = list(PEER_MODES)
        return [self._contender(PEER, mode, (*program, *mode.split()), workload) for mode in modes]

    def _contender(self, family: str, mode: str, command: Command, workload: Workload) -> Contender:
        command = with_environment(self._variables, (*command, *_SHAPE.flags))
        contender = server_contender(family, mode, [command], with_warm_up(workload))
        # The finalizer holds the folder, so its files last as long as the contender.
        weakref.finalize(contender, lambda _folder: None, self._folder)
        return contender


def _body(rng: Random, n_words: int, n_tokens: int) -> Json:
    return {"prompt": random_words(rng, n_words)} | varied_fields(rng, n_tokens)


def flood(rig: Rig, simulated: bool = False) -> Row:
    """Measure one request's wait behind many requests of another key."""
    n_requests, n_tokens = rig.size((24, 256 if simulated else 64), (8, 16))
    servers = _Servers(rig, simulated)
    flags = "--api-key", ",".join(KEYS)

    def beside(key: str) -> Workload:
        async def workload(client: Client, rng: Random) -> Sample:
            started = time.perf_counter()
            requests = [_body(rng, 16, n_tokens) for _ in range(n_requests)]
            batch = [await client.start(COMPLETION, body, _HEAVY) for body in requests]
            while sum(call.n_events > 1 for call in batch) < _SHAPE.n_slots:  # noqa: ASYNC110
                await asyncio.sleep(0.02)
            light = await client.post(COMPLETION, _body(rng, 16, 16), key)
            replies = [light, *[await call.reply() for call in batch]]
            rate = sum_timing(replies, "predicted_n") / (time.perf_counter() - started)
            return {FIRST_TOKEN: light.first_token_seconds, RATE: rate}

        return workload

    return Row(
        f"{servers.title}one request beside {n_requests} of another key",
        [
            servers.ours(OURS, beside(_LIGHT), *flags),
            servers.ours(_ONE_KEY, beside(_HEAVY), *flags),
            *servers.peers(beside(_LIGHT), *flags),
        ],
        [Target(FIRST_TOKEN, 20, PEER), Target(RATE, 0.95, _ONE_KEY), Target(RATE, None, PEER)],
    )


def weights(rig: Rig, simulated: bool = False) -> Row:
    """Measure how two busy keys of weights 1 and 3 divide the tokens."""
    seconds = rig.size(20 if simulated else 45, 2)
    servers = _Servers(rig, simulated)
    tables = [
        f'[[keys]]\nname = "weight-{weight}"\nkey = "{key}"\nweight = {weight}\n'
        for key, weight in ((_HEAVY, 1), (_LIGHT, 3))
    ]
    servers.path("keys.toml").write_text("".join(tables))

    async def workload(client: Client, rng: Random) -> Sample:
        tokens = Counter[str]()
        deadline = time.perf_counter() + seconds

        async def keep_asking(key: str, client_rng: Random) -> None:
            while time.perf_counter() < deadline:
                body = _body(client_rng, 8, client_rng.randint(16, 48))
                reply = await client.post(COMPLETION, body, key)
                if time.perf_counter() < deadline:
                    tokens[key] += reply.timing("prompt_n") + reply.timing("predicted_n")

        await asyncio.gather(*(keep_asking(key, Random(rng.random())) for key in KEYS[:2] * 6))
        ratio = tokens[_LIGHT] / max(tokens[_HEAVY], 1)
        return {RATIO: ratio, ERROR: max(abs(ratio / 3 - 1) * 100, 0.01)}

    return Row(
        f"{servers.title}two busy keys of weights 1 and 3",
        [servers.ours(OURS, workload, "--config", servers.path("keys.toml"))],
        [Target(ERROR, 10), Target(RATIO, None)],
    )
