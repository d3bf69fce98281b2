"""Real traffic: a trace of chats, or agents' sessions that branch, on three kinds of model."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from random import Random
from typing import NamedTuple

import numpy as np

from bench import traces
from bench.cards import Cards, RealCard, SimulatedCards
from bench.client import COMPLETION, BadReply, Client, Reply, sum_timing
from bench.processes import Command
from bench.prompts import RATE
from bench.report import OURS, PEER, Metric, Target
from bench.rig import Rig, server_contender, with_warm_up
from bench.row import Contender, Row, Sample
from bench.rows.chats import COMPUTED
from bench.rows.gpu_loads import completion_body
from bench.traces import TracedRequest

SECONDS = Metric("seconds", lower_is_better=True)
FIRST = Metric("first token (s)", lower_is_better=True)
FIRST_P99 = Metric("its p99", lower_is_better=True)
GAP = Metric("gap (ms)", lower_is_better=True)
GAP_P99 = Metric("its p99 (ms)", lower_is_better=True)
EXCESS = Metric("times the fewest", lower_is_better=True)
BUSY = Metric("busy share")
IDLE = Metric("idle share", lower_is_better=True)

_CLIENTS_A_CARD = 12
_HOST_MIB = 8192  # of each side
_SEARCH_REQUESTS, _CARD_REQUESTS = 40, 24
_SPARE_MIB = 4000  # of a card, for the peer's buffers


class ModelKind(NamedTuple):
    """A kind of model, with its memory sizes, its targets and llama-server's flags for it."""

    shape: str
    weights_mib: int
    token_kib: int  # of its full-attention layers
    slot_mib: int  # of a recurrent state or a window
    speedup: float  # the target, against the peer
    excess: float  # the limit on prompt tokens computed, as a multiple of the fewest possible
    peer_flags: tuple[str, ...]  # what `search` tries, with the best first


_KEEPING = "-np 16 -kvu --no-cache-idle-slots"
_FLAGS = (
    f"{_KEEPING} -b 8192",
    _KEEPING,
    "-np 16 -kvu",
    "-np 16 -kvu -ub 2048",
    "-np 16 -no-kvu",
    "-np 16 -no-kvu -b 8192",
)
# Each of the peer's checkpoints takes RAM beside its --cache-ram: 320 MiB for the window model.
_WINDOW_FLAGS = (
    "-np 12 -kvu --no-cache-idle-slots -ctxcp 2 --cache-ram 0 -b 8192",
    "-np 8 -kvu -ctxcp 2",
    "-np 8 -no-kvu -ctxcp 2",
    "-np 12 -no-kvu -ctxcp 2 --cache-ram 0",
    "-np 12 -no-kvu -ctxcp 2 --cache-ram 0 -b 8192",
    "-np 16 -no-kvu -ctxcp 0 --cache-ram 0",
)
KINDS = {
    "dense": ModelKind("llama-8b", 8200, 128, 0, 2, 1.05, _FLAGS),
    "hybrid": ModelKind("qwen3.5-9b", 4900, 32, 51, 1.6, 1.15, _FLAGS),
    "window": ModelKind("gemma3-12b", 6400, 64, 480, 1.6, 1.15, _WINDOW_FLAGS),
}

Script = Callable[[Random], list[TracedRequest]]


def chats(kind: ModelKind, rig: Rig) -> Row:
    """Replay a trace of chats on two simulated cards."""
    cards = SimulatedCards(rig, kind.shape, n_cards=2)
    script = partial(_chats, rig, rig.size(None, 4))
    targets = [Target(RATE, kind.speedup, PEER), Target(EXCESS, kind.excess), Target(IDLE, 0.15)]
    return _row(f"{_source(rig)}, on {kind.shape}", cards, kind, script, targets)


def agents(kind: ModelKind, rig: Rig) -> Row:
    """Replay agents' sessions that branch on two simulated cards."""
    n_sessions, n_context = rig.size((4, 30_000), (1, 4096))
    script = partial(traces.generate_agents, n_sessions=n_sessions, n_context=n_context)
    title = f"{n_sessions} agents' sessions of {n_context} tokens that branch, on {kind.shape}"
    cards = SimulatedCards(rig, kind.shape, n_cards=2)
    return _row(title, cards, kind, script, [Target(RATE, None, PEER), Target(EXCESS, None)])


def on_the_card(kind: ModelKind, rig: Rig) -> Row:
    """Replay the start of the trace of chats on a real GPU."""
    script = partial(_chats, rig, rig.size(_CARD_REQUESTS, 4))
    targets = [Target(RATE, None, PEER), Target(EXCESS, kind.excess)]
    return _row(f"the start of {_source(rig)}", RealCard(rig), kind, script, targets)


def search(kind: ModelKind, rig: Rig) -> Row:
    """Run the start of the trace with each of the peer's flags."""
    cards = SimulatedCards(rig, kind.shape, n_cards=2)
    script = partial(_chats, rig, rig.size(_SEARCH_REQUESTS, 4))
    peers = [_peer(cards, kind, flags, script) for flags in kind.peer_flags]
    title = f"{cards.title}the peer's flags for {kind.shape}"
    return Row(title, peers, [Target(RATE, None, subject=PEER)])


def _source(rig: Rig) -> str:
    return "a generated trace" if rig.trace is None else "the given trace"


def _chats(rig: Rig, n_requests: int | None, rng: Random) -> list[TracedRequest]:
    return list(rig.trace or traces.generate_chats(rng))[:n_requests]


def _row(title: str, cards: Cards, kind: ModelKind, script: Script, targets: list[Target]) -> Row:
    def measure(rng: Random) -> Sample:
        command = cards.ours("--cache-ram", _HOST_MIB)
        return _replay_contender(cards, [command], script(rng)).measure(rng)

    contenders = [Contender(OURS, "", measure), _peer(cards, kind, kind.peer_flags[0], script)]
    return Row(cards.title + title, contenders, targets)


def _peer(cards: Cards, kind: ModelKind, flags: str, script: Script) -> Contender:
    def measure(rng: Random) -> Sample:
        requests = script(rng)
        sized = _size_peer_flags(cards, kind, flags.split(), requests)
        commands = cards.peers("-bs", "--cache-ram", _HOST_MIB // cards.n_cards, *sized)
        return _replay_contender(cards, commands, requests).measure(rng)

    return Contender(PEER, flags, measure)


def _size_peer_flags(
    cards: Cards, kind: ModelKind, flags: list[str], requests: Sequence[TracedRequest]
) -> list[object]:
    """Add sizes to the peer's flags: all cells that fit, and slots as long as the trace needs."""
    _, most_slots, layout, *others = flags
    n_slots = int(most_slots)
    cache_mib = cards.mib - kind.weights_mib - _SPARE_MIB - n_slots * kind.slot_mib
    n_cells = cache_mib * 1024 // kind.token_kib // 256 * 256
    longest = math.ceil(max(each.n_prompt + each.n_reply + 1 for each in requests) / 256) * 256
    if layout == "-kvu":
        sizes = ["-c", min(n_cells, n_slots * longest), "--kv-unified-per-slot", longest]
    else:
        n_slots = max(min(n_slots, n_cells // longest), 1)
        sizes = ["-c", n_slots * longest]
    return ["-np", n_slots, layout, *sizes, *others]


def _replay_contender(
    cards: Cards, commands: Sequence[Command], requests: list[TracedRequest]
) -> Contender:
    async def workload(client: Client, rng: Random) -> Sample:
        replay = _Replay(client, requests, rng)
        before = cards.counts()
        started = time.perf_counter()
        replies = await replay.run(_CLIENTS_A_CARD * cards.n_cards)
        seconds = max(reply.sent + reply.seconds for reply in replies) - started
        sample = _summarize(requests, replies, seconds)
        if before and (after := cards.counts()):
            busy = after.since(before).busy_us / 1e6 / seconds / cards.n_cards
            sample |= {BUSY: busy, IDLE: 1 - busy}
        return sample

    return server_contender("", "", commands, with_warm_up(workload, cards.n_cards))


class _Replay:
    """A replay, in which each client sends the first request whose earlier turn has ended.

    With several servers, a conversation stays on the one that was least busy when it began.
    """

    def __init__(self, client: Client, requests: list[TracedRequest], rng: Random) -> None:
        self._requests = requests
        self._bodies = [completion_body(rng, each.tokens, each.n_reply) for each in requests]
        self._earlier = traces.earlier_turns(requests)
        self._n_open = {Client([server]): 0 for server in client.servers}
        self._assigned: dict[int, Client] = {}
        self._unsent = list(range(len(requests)))
        self._replies: dict[int, Reply] = {}
        self._answered = asyncio.Condition()

    async def run(self, n_clients: int) -> list[Reply]:
        await asyncio.gather(*(self._run_client() for _ in range(n_clients)))
        return [self._replies[index] for index in range(len(self._requests))]

    def _ready(self) -> list[int]:
        return [n for n in self._unsent if self._earlier[n] in (None, *self._replies)]

    async def _run_client(self) -> None:
        while True:
            async with self._answered:
                await self._answered.wait_for(lambda: self._ready() or not self._unsent)
                if not self._unsent:
                    return
                index = self._ready()[0]
                self._unsent.remove(index)
            least_busy = min(self._n_open, key=self._n_open.__getitem__)
            client = self._assigned.setdefault(self._requests[index].conversation, least_busy)
            self._n_open[client] += 1
            self._replies[index] = await client.post(COMPLETION, self._bodies[index])
            self._n_open[client] -= 1
            async with self._answered:
                self._answered.notify_all()


def _summarize(requests: list[TracedRequest], replies: list[Reply], seconds: float) -> Sample:
    n_tokens = sum_timing(replies, "predicted_n")
    n_wanted = sum(each.n_reply for each in requests)
    if n_tokens != n_wanted:
        raise BadReply(f"{n_tokens} tokens came, where {n_wanted} were asked for")
    firsts = [reply.first_token_seconds for reply in replies]
    gaps = [1e3 * (b - a) for reply in replies for a, b in pairwise(reply.token_times)] or [0.0]
    n_computed = sum_timing(replies, "prompt_n")
    return {
        SECONDS: seconds,
        RATE: n_tokens / seconds,
        FIRST: float(np.median(firsts)),
        FIRST_P99: float(np.percentile(firsts, 99)),
        GAP: float(np.median(gaps)),
        GAP_P99: float(np.percentile(gaps, 99)),
        COMPUTED: n_computed,
        EXCESS: n_computed / traces.fewest_tokens(requests),
    }
