"""What the host and disk tiers save after a restart and among agents, and what they cost."""

import asyncio
import signal
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random
from typing import TypeVar

import uvloop

from bench.cards import SimulatedCards, title_prefix
from bench.client import COMPLETION, Client, Reply, sum_timing
from bench.metrics import read_metric
from bench.processes import Command, ServerProcess, serving_all
from bench.prompts import RATE, random_ids
from bench.report import OURS, PEER, Metric, Target
from bench.rig import Rig, ServerShape, warm_up
from bench.row import Contender, Row, Sample
from bench.rows.chats import COMPUTED
from bench.rows.gpu_loads import completion_body, run_clients

T = TypeVar("T")

FIRST_TOKEN = Metric("first token (s)", lower_is_better=True)
EXCESS = Metric("times the fewest possible", lower_is_better=True)
_BY_HAND = f"{PEER}, saved and restored by the client"
_OFF = f"{OURS} with no tiers"
# With -1, its "no limit", the peer keeps only as many tokens as its context has.
_PEER_CACHES = ("--cache-ram", 8192, "--cache-reuse", 256)


@dataclass(frozen=True)
class RunSetup:
    """The setup of one run, which builds its commands for real devices or simulated ones."""

    rig: Rig
    shape: ServerShape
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

    def run_warm(
        self, servers: Sequence[ServerProcess], work: Callable[[Client], Awaitable[T]]
    ) -> T:
        """Warm the servers up, and return the result of `work`."""

        async def run() -> T:
            client = Client(servers)
            await warm_up(client, self.shape.n_workers)
            return await work(client)

        return uvloop.run(run())

    @property
    def _cards(self) -> SimulatedCards:
        return SimulatedCards(self.rig, "llama-8b", n_cards=self.shape.n_workers)


def restart(rig: Rig, *, simulated: bool = False) -> Row:
    """Measure the first token of a long conversation that goes on after a restart."""
    n_tokens = rig.size(8000, 600)

    def measure(family: str, setup: RunSetup, rng: Random) -> Sample:
        session = random_ids(rng, n_tokens)
        file = {"filename": "session"}
        if family == OURS:
            commands = setup.ours("--cache-dir", setup.folder)
        else:
            commands = setup.peers("--slot-save-path", setup.folder)

        async def before(client: Client) -> None:
            session.extend(await _complete(client, session, 8))
            if family == _BY_HAND:
                await client.post("/slots/0?action=save", file)

        async def after(client: Client) -> Sample:
            seconds = 0.0
            if family == _BY_HAND:
                seconds = (await client.post("/slots/0?action=restore", file)).seconds
            body = completion_body(rng, session + random_ids(rng, 32), 8)
            reply = await client.post(COMPLETION, body)
            seconds += reply.first_token_seconds
            return {FIRST_TOKEN: seconds, COMPUTED: reply.timing("prompt_n")}

        if family == PEER:  # it saves nothing by itself, so its first run is skipped
            session += random_ids(rng, 8)
        else:
            with serving_all(commands) as servers:
                setup.run_warm(servers, before)
        with serving_all(commands) as servers:
            return setup.run_warm(servers, after)

    contender = partial(_contender, rig, ServerShape(1, 8192), simulated)
    return Row(
        _title(f"a session of {n_tokens} tokens goes on after a restart", simulated),
        [contender(family, "", partial(measure, family)) for family in (OURS, PEER, _BY_HAND)],
        [Target(FIRST_TOKEN, None if simulated else 20, PEER), Target(FIRST_TOKEN, None, _BY_HAND)],
    )


def agents(rig: Rig, *, simulated: bool = False) -> Row:
    """Count the prompt tokens computed for many agents on few slots, across a reload."""
    shape = ServerShape(n_slots=2, n_ctx=4096, n_workers=2)
    n_sessions, n_turns, n_system, n_first = rig.size((16, 6, 300, 500), (8, 3, 64, 64))

    def measure(layout: str, setup: RunSetup, rng: Random) -> Sample:
        """Run llama-server in this layout, or slotpool if the layout is empty.

        A session stays with one llama-server, which suits its cache best.
        """
        system = random_ids(rng, n_system)
        half = n_turns // 2
        sessions = [system.copy() for _ in range(n_sessions)]
        sizes = [[n_first, *rng.choices(range(70, 130), k=n_turns - 1)] for _ in sessions]
        additions = [[random_ids(rng, n) for n in turn_sizes] for turn_sizes in sizes]
        # A reply's last token is first computed with the next prompt.
        fewest = n_system + sum(map(sum, sizes)) + n_sessions * (n_turns - 1)
        replies: list[Reply] = []

        async def run_turns(turns: range, client: Client) -> None:
            async def agent(number: int, session: list[int]) -> None:
                pinned = Client([client.servers[number % len(client.servers)]])
                for turn in turns:
                    session += additions[number][turn]
                    session += await _complete(pinned, session, 16, replies)

            await asyncio.gather(*map(agent, range(n_sessions), sessions))

        async def run_with_reload(client: Client) -> float:
            [server] = client.servers
            before = _n_computed(server)
            await run_turns(range(half), client)
            server.process.send_signal(signal.SIGHUP)
            await run_turns(range(half, n_turns - 1), client)
            while "the reload is complete" not in server.log.read_text():  # noqa: ASYNC110
                await asyncio.sleep(0.1)
            await run_turns(range(n_turns - 1, n_turns), client)
            return _n_computed(server) - before  # includes what moved streams recomputed

        if layout:
            for turns in range(half), range(half, n_turns):
                with serving_all(setup.peers(layout)) as servers:
                    setup.run_warm(servers, partial(run_turns, turns))
            n: float = sum_timing(replies, "prompt_n")
        else:
            with serving_all(setup.ours()) as servers:
                n = setup.run_warm(servers, run_with_reload)
        return {EXCESS: n / fewest, COMPUTED: n}

    contender = partial(_contender, rig, shape, simulated)
    return Row(
        _title(f"{n_sessions} agents of {n_turns} turns on 4 slots, with a reload", simulated),
        [
            contender(PEER if layout else OURS, layout, partial(measure, layout))
            for layout in ("", "-kvu", "-no-kvu")
        ],
        [Target(EXCESS, 1.05), Target(COMPUTED, None, PEER)],
    )


def no_reuse(rig: Rig, *, simulated: bool = False) -> Row:
    """Measure what the tiers cost when no prompt shares anything with another."""
    n_slots, n_asks, n_prompt, n_reply = (32, 6, 500, 150) if simulated else (4, 4, 300, 32)
    n_slots, n_asks = rig.size((n_slots, n_asks), (2, 2))

    def measure(
        commands: Callable[[RunSetup], list[Command]], setup: RunSetup, rng: Random
    ) -> Sample:
        lengths = range(n_reply // 2, 3 * n_reply // 2)
        requests = [
            [
                completion_body(rng, random_ids(rng, n_prompt), rng.choice(lengths))
                for _ in range(n_asks)
            ]
            for _ in range(n_slots)
        ]
        with serving_all(commands(setup)) as servers:
            replies, seconds = setup.run_warm(servers, lambda client: run_clients(client, requests))
        return {RATE: sum_timing(replies, "predicted_n") / seconds}

    contender = partial(_contender, rig, ServerShape(n_slots, 1024 * n_slots), simulated)
    return Row(
        _title(f"{n_slots * n_asks} prompts of {n_prompt} tokens, none like another", simulated),
        [
            contender(OURS, "", partial(measure, lambda s: s.ours("--cache-dir", s.folder))),
            contender(_OFF, "", partial(measure, lambda s: s.ours("--cache-ram", 0))),
            contender(PEER, "-kvu", partial(measure, lambda s: s.peers("-kvu"))),
            contender(PEER, "-no-kvu", partial(measure, lambda s: s.peers("-no-kvu"))),
        ],
        [Target(RATE, 0.97, _OFF), Target(RATE, None, PEER)],
    )


def _contender(
    rig: Rig,
    shape: ServerShape,
    simulated: bool,
    family: str,
    variant: str,
    measure: Callable[[RunSetup, Random], Sample],
) -> Contender:
    """Return a contender that gets a new setup, with an empty folder, for each run."""

    def run(rng: Random) -> Sample:
        with tempfile.TemporaryDirectory() as folder:
            return measure(RunSetup(rig, shape, simulated, Path(folder)), rng)

    return Contender(family, variant, run)


async def _complete(
    client: Client, prompt: list[int], n_tokens: int, replies: list[Reply] | None = None
) -> list[int]:
    """Return the tokens generated for a prompt. Append the reply to `replies`, if given."""
    body = completion_body(Random(len(prompt)), prompt, n_tokens)
    reply = await client.post(COMPLETION, body | {"stream": False, "return_tokens": True})
    if replies is not None:
        replies.append(reply)
    return list(reply.events[-1][1]["tokens"])


def _n_computed(server: ServerProcess) -> float:
    return sum(read_metric(server, "llamacpp:prompt_tokens_total"))


def _title(text: str, simulated: bool) -> str:
    return title_prefix(simulated) + text
