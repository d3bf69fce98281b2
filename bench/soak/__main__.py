"""Soak a pool on loopback: mixed clients, disconnects, model swaps, kills and reloads.

It fails on any failed or corrupted reply, on a slot left busy, and if the gateway's memory, open
files or children grow after the warm-up, which is the first quarter of the run.
"""

import argparse
import asyncio
import os
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from random import Random
from statistics import median

import aiohttp

from bench.processes import SLOTPOOL, ServerProcess, serving
from bench.soak import pool
from bench.soak.monitor import Monitor, ResourceUse
from bench.soak.work import KINDS, Client

_ALLOWED_MIB = 8
_ALLOWED_CHILDREN = 4  # spare processes, and those of swaps and reloads, come and go
_REQUEST_SECONDS = 600
_KILLS_A_RELOAD = 3


class Soak:
    """One run of the soak test: the clients' requests, the kills, the reloads and the samples."""

    def __init__(
        self, monitor: Monitor, clients: Sequence[Client], config: Path, options: argparse.Namespace
    ) -> None:
        self._monitor = monitor
        self._clients = clients
        self._config = config
        self._options = options
        self._end = time.monotonic() + options.seconds
        self.done: Counter[str] = Counter()
        self.faults: list[str] = []
        self.kills = self.reloads = 0
        self.samples: list[ResourceUse] = []

    async def run(self) -> None:
        background = [
            asyncio.create_task(job)
            for job in (self._kill_children(), self._reload_config(), self._sample_resources())
        ]
        await asyncio.gather(*map(self._send_requests, self._clients))
        for task in background:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task

    async def _send_requests(self, client: Client) -> None:
        while True:
            pause = client.random.uniform(0, 2 * self._options.pause)
            if pause >= self._end - time.monotonic():
                return
            await asyncio.sleep(pause)
            [kind] = client.random.choices(list(KINDS), list(KINDS.values()))
            try:
                await kind(client)
                self.done[kind.__name__] += 1
            except Exception as error:
                self.faults.append(f"{kind.__name__}: {error!r}")
                print(time.strftime("%X"), self.faults[-1], flush=True)

    async def _kill_children(self) -> None:
        """Keep killing children: mostly a worker that is generating, otherwise any child."""
        random = Random(self._options.seed)
        while True:
            await asyncio.sleep(self._options.kill_every * random.uniform(0.5, 1.5))
            pids = [child.pid for child in self._monitor.gateway.children()]
            if random.random() < 0.7:
                while not (pids := await self._monitor.generating_pids()):  # noqa: ASYNC110
                    await asyncio.sleep(0.1)
            with suppress(ProcessLookupError):
                os.kill(random.choice(pids), signal.SIGKILL)
                self.kills += 1

    async def _reload_config(self) -> None:
        """Keep reloading, in turn with no edit (which replaces every worker) and with one."""
        random = Random(f"{self._options.seed} edits")
        while True:
            await asyncio.sleep(_KILLS_A_RELOAD * self._options.kill_every)
            if self.reloads % 2:
                self._config.write_text(pool.config(random))
            self._monitor.gateway.send_signal(signal.SIGHUP)
            self.reloads += 1

    async def _sample_resources(self) -> None:
        while True:
            await asyncio.sleep(self._options.seconds / 200)
            self.samples.append(self._monitor.resource_use())


async def _soak(server: ServerProcess, config: Path, options: argparse.Namespace) -> list[str]:
    timeout = aiohttp.ClientTimeout(total=_REQUEST_SECONDS)
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(server.url, timeout=timeout, connector=connector) as session:
        clients = [
            Client(session, Random(f"{options.seed} {n}"), pool.KEYS[n % len(pool.KEYS)])
            for n in range(options.clients)
        ]
        for kind in KINDS:  # so that each model is downloaded before the clock starts
            await kind(clients[0])
        monitor = Monitor(server, session)
        soak = Soak(monitor, clients, config, options)
        await soak.run()
        return await _report(soak, monitor, server.log, options)


async def _report(
    soak: Soak, monitor: Monitor, log: Path, options: argparse.Namespace
) -> list[str]:
    """Print the run's figures, and return its problems."""
    for _ in range(100):  # the last disconnects take a step to free their slots
        if not (n_busy := await monitor.total("vllm:num_requests_running")):
            break
        await asyncio.sleep(0.1)
    failovers = await monitor.total("slotpool_failovers_total")
    loads = await monitor.total("slotpool_model_loads_total")
    hits = [await monitor.total("slotpool_cache_tier_hits_total", tier=t) for t in ("host", "disk")]
    quarter = len(soak.samples) // 4
    warm, last = (
        ResourceUse(*map(median, zip(*part, strict=True)))
        for part in (soak.samples[quarter : 2 * quarter], soak.samples[-quarter:])
    )
    print(f"{soak.done.total()} right replies in {options.seconds:g} s: {dict(soak.done)}")
    print(f"{len(soak.faults)} wrong or failed; {soak.kills} kills; {failovers:g} tasks resumed")
    print(f"{soak.reloads} reloads; {loads:g} loads of a model")
    print("{:g} tasks loaded their cache from the host tier, and {:g} from the disk".format(*hits))
    print("the gateway, after the warm-up and at the end:")
    print(f"  memory {warm.memory:.1f} and {last.memory:.1f} MiB")
    print(f"  open files {warm.files:g} and {last.files:g}")
    print(f"  children {warm.children:g} and {last.children:g}")
    logged = await asyncio.to_thread(log.read_text)
    checks = {
        "a reply failed or was corrupted": soak.faults,
        "no task was failed over, so the run shows nothing": not failovers,
        "a slot was left busy": n_busy,
        "a reload was refused": await monitor.total("slotpool_reload_failed"),
        "the gateway's memory grew": last.memory - warm.memory > _ALLOWED_MIB,
        "the gateway's open files grew": last.files - warm.files > options.clients,
        "the gateway's children grew": last.children - warm.children > _ALLOWED_CHILDREN,
        "a tier could not be written": "cannot write to" in logged,
        "the gateway logged a traceback": "Traceback" in logged,
    }
    return [problem for problem, found in checks.items() if found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3600)
    parser.add_argument("--clients", type=int, default=24)
    parser.add_argument("--pause", type=float, default=20, help="mean seconds between requests")
    parser.add_argument("--kill-every", type=float, default=30, help="mean seconds between kills")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "pool.toml")
        config.write_text(pool.config(Random(options.seed)))
        with serving([*SLOTPOOL, "--config", config]) as server:
            if problems := asyncio.run(_soak(server, config, options)):
                lines = server.log.read_text().splitlines()
                print(*(line for line in lines if "outcome=ok" not in line), sep="\n")
                sys.exit(f"The soak failed: {'; '.join(problems)}.")


if __name__ == "__main__":
    main()
