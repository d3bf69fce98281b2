"""What the host and disk tiers save after a restart and among agents, and what they cost."""

import asyncio
import signal
import tempfile
import urllib.request
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random
from typing import TypeVar

import uvloop
from prometheus_client.parser import text_string_to_metric_families

from bench.cards import SimulatedCards
from bench.client import COMPLETION, Client, Reply, total
from bench.processes import Running, serving
from bench.report import OURS, PEER, Metric, Target
from bench.rig import Command, Rig, Shape, warmed
from bench.row import Contender, Row, Sample
from bench.rows.chats import COMPUTED
from bench.rows.gpu_loads import RATE, ask, play

T = TypeVar("T")

FIRST_TOKEN = Metric("first token (s)", lower_is_better=True)
EXCESS = Metric("times the fewest possible", lower_is_better=True)
_BY_HAND, _OFF = f"{PEER}, saved and restored by the client", f"{OURS} with no tiers"
# With -1, its "no limit", the peer keeps only as many tokens as its context has.
_PEER_CACHES = ("--cache-ram", 8192, "--cache-reuse", 256)


@dataclass(frozen=True)
class Stage:
    """One run's commands, on the machine's own devices or on simulated ones."""

    rig: Rig
    shape: Shape
    simulated: bool
    folder: Path  # empty at first

    def ours(self, *flags: object) -> list[Command]:
        flags = *self.shape.flags, *flags
        if self.simulated:
            return [self._cards.ours(*flags)]
        return [self.rig.slotpool_command(self.rig.model, self.shape.n_workers, *flags)]

    def peers(self, *flags: object) -> list[Command]:
        flags = *self.shape.flags, *_PEER_CACHES, *flags
        if self.simulated:
            return self._cards.peers("-bs", *flags)
        return self.rig.peer_commands(self.rig.model, self.shape.n_workers, *flags)

    def drive(self, servers: Sequence[Running], work: Callable[[Client], Awaitable[T]]) -> T:
        async def run() -> T:
            await warmed(_nothing, self.shape)(client := Client(servers), Random(0))
            return await work(client)

        return uvloop.run(run())

    @property
    def _cards(self) -> SimulatedCards:
        return SimulatedCards(self.rig, "llama-8b", n_cards=self.shape.n_workers)


def restart(rig: Rig, *, simulated: bool = False) -> Row:
    n_tokens = rig.size(8000, 600)

    def measure(family: str, stage: Stage, rng: Random) -> Sample:
        session, file = _tokens(rng, n_tokens), {"filename": "session"}
        commands = stage.peers("--slot-save-path", stage.folder)
        commands = stage.ours("--cache-dir", stage.folder) if family == OURS else commands

        async def before(client: Client) -> None:
            session.extend(await _turn(client, session, 8))
            if family == _BY_HAND:
                await client.post("/slots/0?action=save", file)

        async def after(client: Client) -> Sample:
            seconds = 0.0
            if family == _BY_HAND:
                seconds = (await client.post("/slots/0?action=restore", file)).seconds
            reply = await client.post(COMPLETION, ask(rng, session + _tokens(rng, 32), 8))
            seconds += reply.first_token_seconds
            return {FIRST_TOKEN: seconds, COMPUTED: reply.timing("prompt_n")}

        if family == PEER:  # unasked, it writes nothing that could outlive it
            session += _tokens(rng, 8)
        else:
            with _all_serving(commands) as servers:
                stage.drive(servers, before)
        with _all_serving(commands) as servers:
            return stage.drive(servers, after)

    staged = partial(_staged, rig, Shape(1, 8192), simulated)
    return Row(
        _title(f"a session of {n_tokens} tokens goes on after a restart", simulated),
        [staged(family, "", partial(measure, family)) for family in (OURS, PEER, _BY_HAND)],
        [Target(FIRST_TOKEN, None if simulated else 20, PEER), Target(FIRST_TOKEN, None, _BY_HAND)],
    )


def agents(rig: Rig, *, simulated: bool = False) -> Row:
    shape = Shape(n_slots=2, n_ctx=4096, n_workers=2)
    n_sessions, n_turns, n_system, n_first = rig.size((16, 6, 300, 500), (8, 3, 64, 64))

    def measure(layout: str, stage: Stage, rng: Random) -> Sample:
        """With no layout, ours. A session stays with one peer, which suits its cache best."""
        system, half = _tokens(rng, n_system), n_turns // 2
        sessions = [system.copy() for _ in range(n_sessions)]
        sizes = [[n_first, *rng.choices(range(70, 130), k=n_turns - 1)] for _ in sessions]
        news = [[_tokens(rng, n) for n in own] for own in sizes]
        # A reply's last token is first computed with the next prompt.
        fewest = n_system + sum(map(sum, sizes)) + n_sessions * (n_turns - 1)
        replies: list[Reply] = []

        async def talk(turns: range, client: Client) -> None:
            async def agent(number: int, session: list[int]) -> None:
                own = Client([client.servers[number % len(client.servers)]])
                for turn in turns:
                    session += news[number][turn]
                    session += await _turn(own, session, 16, replies)

            await asyncio.gather(*map(agent, range(n_sessions), sessions))

        async def talk_through_a_reload(client: Client) -> float:
            [server], before = client.servers, _n_computed(client.servers[0])
            await talk(range(half), client)
            server.process.send_signal(signal.SIGHUP)
            await talk(range(half, n_turns - 1), client)
            while "the reload is complete" not in server.log.read_text():  # noqa: ASYNC110
                await asyncio.sleep(0.1)
            await talk(range(n_turns - 1, n_turns), client)
            return _n_computed(server) - before  # with what moved streams computed again

        if layout:
            for turns in range(half), range(half, n_turns):
                with _all_serving(stage.peers(layout)) as servers:
                    stage.drive(servers, partial(talk, turns))
            n: float = total(replies, "prompt_n")
        else:
            with _all_serving(stage.ours()) as servers:
                n = stage.drive(servers, talk_through_a_reload)
        return {EXCESS: n / fewest, COMPUTED: n}

    staged = partial(_staged, rig, shape, simulated)
    return Row(
        _title(f"{n_sessions} agents of {n_turns} turns on 4 slots, with a reload", simulated),
        [
            staged(PEER if layout else OURS, layout, partial(measure, layout))
            for layout in ("", "-kvu", "-no-kvu")
        ],
        [Target(EXCESS, 1.05), Target(COMPUTED, None, PEER)],
    )


def no_reuse(rig: Rig, *, simulated: bool = False) -> Row:
    n_slots, n_asks, n_prompt, n_reply = (32, 6, 500, 150) if simulated else (4, 4, 300, 32)
    n_slots, n_asks = rig.size((n_slots, n_asks), (2, 2))

    def measure(commands: Callable[[Stage], list[Command]], stage: Stage, rng: Random) -> Sample:
        lengths = range(n_reply // 2, 3 * n_reply // 2)
        asks = [
            [ask(rng, _tokens(rng, n_prompt), rng.choice(lengths)) for _ in range(n_asks)]
            for _ in range(n_slots)
        ]
        with _all_serving(commands(stage)) as servers:
            replies, seconds = stage.drive(servers, lambda client: play(client, asks))
        return {RATE: total(replies, "predicted_n") / seconds}

    staged = partial(_staged, rig, Shape(n_slots, 1024 * n_slots), simulated)
    return Row(
        _title(f"{n_slots * n_asks} prompts of {n_prompt} tokens, none like another", simulated),
        [
            staged(OURS, "", partial(measure, lambda s: s.ours("--cache-dir", s.folder))),
            staged(_OFF, "", partial(measure, lambda s: s.ours("--cache-ram", 0))),
            staged(PEER, "-kvu", partial(measure, lambda s: s.peers("-kvu"))),
            staged(PEER, "-no-kvu", partial(measure, lambda s: s.peers("-no-kvu"))),
        ],
        [Target(RATE, 0.97, _OFF), Target(RATE, None, PEER)],
    )


def _staged(
    rig: Rig,
    shape: Shape,
    simulated: bool,
    family: str,
    variant: str,
    measure: Callable[[Stage, Random], Sample],
) -> Contender:
    def run(rng: Random) -> Sample:
        with tempfile.TemporaryDirectory() as folder:
            return measure(Stage(rig, shape, simulated, Path(folder)), rng)

    return Contender(family, variant, run)


@contextmanager
def _all_serving(commands: Sequence[Command]) -> Iterator[list[Running]]:
    with ExitStack() as stack:
        yield [stack.enter_context(serving(command)) for command in commands]


async def _turn(
    client: Client, prompt: list[int], n_tokens: int, replies: list[Reply] | None = None
) -> list[int]:
    body = ask(Random(len(prompt)), prompt, n_tokens) | {"stream": False, "return_tokens": True}
    reply = await client.post(COMPLETION, body)
    if replies is not None:
        replies.append(reply)
    return list(reply.events[-1][1]["tokens"])


async def _nothing(_client: Client, _rng: Random) -> Sample:
    return {}


def _n_computed(server: Running) -> float:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{server.url}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    samples = (sample for family in families for sample in family.samples)
    return sum(each.value for each in samples if each.name == "llamacpp:prompt_tokens_total")


def _tokens(rng: Random, n: int) -> list[int]:
    return rng.choices(range(300, 30_000), k=n)


def _title(text: str, simulated: bool) -> str:
    return "simulated GPU: " * simulated + text
