"""The kills and reloads of a soak. Each aimed kill first starts the work that it will interrupt."""

import asyncio
import os
import signal
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from enum import StrEnum
from functools import partial
from itertools import cycle

import psutil

from bench.soak.client import Client
from bench.soak.monitor import Monitor
from bench.soak.pool import CHAT, HYBRID
from bench.soak.stored import BackgroundResponse, Batch
from bench.soak.traffic import Outcomes
from bench.soak.work import long_chat

_POLL_SECONDS = 0.1
_KILLS_AN_EDIT = 3
_EXTRA_TRIES = 5


class Interrupted(StrEnum):
    """The kinds of work that a run must interrupt, or it shows nothing about them."""

    CHAT_TASK = "tasks of the chat model"
    HYBRID_TASK = "tasks of the hybrid model"
    BACKGROUND = "background responses"
    BATCH = "batches"


class Faults:
    """Kills and reloads the nodes' processes, except the steady gateway and one of its workers."""

    def __init__(
        self, client: Client, outcomes: Outcomes, checks: asyncio.TaskGroup, spared: psutil.Process
    ) -> None:
        self._client = client
        self._nodes = client.nodes
        self._random = client.random
        self._outcomes = outcomes
        self._checks = checks
        self._spared = spared
        self.interrupted: Counter[Interrupted] = Counter()
        self.n_child_kills = 0
        self.n_gateway_kills = 0
        self.n_reloads = 0

    async def run(self, interval: float, end: float) -> None:
        """Cause faults until the time `end`, and then any kind that has not hit its work yet."""
        on_victim = cycle((self._kill_gateway, self._kill_hybrid_worker, self._reload_victim))
        async with asyncio.TaskGroup() as loops:
            loops.create_task(self._repeat(self._kill_steady_child, interval, end))
            loops.create_task(self._repeat(self._edit_steady, _KILLS_AN_EDIT * interval, end))
            loops.create_task(self._repeat(lambda: next(on_victim)(), interval, end))
        kills = {
            Interrupted.CHAT_TASK: self._kill_chat_worker,
            Interrupted.HYBRID_TASK: self._kill_hybrid_worker,
            Interrupted.BACKGROUND: self._kill_gateway,
            Interrupted.BATCH: self._kill_gateway,
        }
        for work, kill in kills.items():
            for _ in range(_EXTRA_TRIES):
                if not self.interrupted[work]:
                    await kill()

    async def _repeat(self, fault: Callable[[], Awaitable[None]], mean: float, end: float) -> None:
        due = time.monotonic()
        while (due := max(due + mean * self._random.uniform(0.5, 1.5), time.monotonic())) < end:
            await asyncio.sleep(due - time.monotonic())
            await fault()

    async def _edit_steady(self) -> None:
        self._nodes.edit_steady()
        self.n_reloads += 1

    async def _reload_victim(self) -> None:
        """Reload with no edit, which replaces every worker."""
        self._nodes.victim.server.process.send_signal(signal.SIGHUP)
        self.n_reloads += 1

    async def _kill_steady_child(self) -> None:
        """Kill mostly a worker that is generating, and otherwise any child but the spared one."""
        if self._random.random() < 0.7:
            await self._kill_chat_worker()
        else:
            children = self._nodes.steady.server.process.children()
            self._kill_one([child.pid for child in children if child != self._spared])

    async def _kill_chat_worker(self) -> None:
        client = replace(self._client, gateway=self._nodes.steady, model=CHAT)
        self.interrupted[Interrupted.CHAT_TASK] += await self._kill_worker(client)

    async def _kill_hybrid_worker(self) -> None:
        client = replace(self._client, gateway=self._nodes.victim, model=HYBRID)
        self.interrupted[Interrupted.HYBRID_TASK] += await self._kill_worker(client)

    async def _kill_worker(self, client: Client) -> int:
        """Kill a worker that is generating, and return how many tasks failed over."""
        monitor = Monitor(client.gateway, client.session)
        count_failovers = partial(monitor.total, "slotpool_failovers_total", model=client.model)
        before = await count_failovers()
        reply = self._check(f"{client.model} long_chat", long_chat(client))
        while not reply.done():
            if pids := await monitor.generating_pids(client.model):
                self._kill_one(pids)
                break
            await asyncio.sleep(_POLL_SECONDS)
        while not reply.done() and await count_failovers() == before:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        return int(await count_failovers() - before)

    def _kill_one(self, pids: list[int]) -> None:
        with suppress(ProcessLookupError):
            os.kill(self._random.choice(pids), signal.SIGKILL)
            self.n_child_kills += 1

    async def _kill_gateway(self) -> None:
        """Kill the victim while it has a batch's lines, a background response and a plain chat."""
        client = replace(self._client, gateway=self._nodes.victim, model=HYBRID)
        monitor = Monitor(client.gateway, client.session)
        batch = await Batch.start(client)
        batch_check = self._check(f"{HYBRID} batch", batch.check())
        had_lines = False
        while not (had_lines or batch_check.done()):
            await asyncio.sleep(_POLL_SECONDS)
            had_lines = await monitor.total("slotpool_batch_tasks") > 0

        self._check(f"{HYBRID} long_chat", long_chat(client))
        response = await BackgroundResponse.start(client, client.long_text())
        response_check = self._check(f"{HYBRID} long background", response.check())
        while not (response.text_so_far or response_check.done()):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)

        await self._nodes.kill_victim()
        self.n_gateway_kills += 1
        if (await response.fetch())["status"] == "in_progress":
            self.interrupted[Interrupted.BACKGROUND] += 1
        if had_lines and (await batch.fetch())["status"] == "in_progress":
            self.interrupted[Interrupted.BATCH] += 1
        await self._nodes.restart_victim()

    def _check(self, name: str, request: Awaitable[None]) -> asyncio.Task[None]:
        return self._checks.create_task(self._outcomes.record(name, request))
