"""Soak a pool on loopback: mixed clients, random disconnects, and a process killed now and then.

It fails on any failed or corrupted reply, on a slot left busy, and if the gateway's memory or open
files grow after the warm-up, which is the first quarter of the run.
"""

import argparse
import asyncio
import os
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from random import Random
from statistics import median
from typing import Any

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from bench.processes import SLOTPOOL, Running, serving
from bench.soak.work import KINDS, Client

_POOL = """
threads = 1

[[models]]
alias = "chat"
hf-repo = "HuggingFaceTB/SmolLM2-135M-Instruct"
workers = 2
parallel = 4
ctx-size = 4096
cache-ram = 64
cache-dir = "cache"
cache-disk = "256M"

[[models]]
alias = "embedder"
hf-repo = "sentence-transformers/all-MiniLM-L6-v2"
embeddings = true

[[models]]
alias = "reranker"
hf-repo = "cross-encoder/ms-marco-MiniLM-L6-v2"
reranking = true
"""
_MIB = 2**20
_ALLOWED_GROWTH = 8 * _MIB
_REQUEST_SECONDS = 600


class Soak:
    def __init__(
        self, server: Running, session: aiohttp.ClientSession, options: argparse.Namespace
    ) -> None:
        self._server, self._session, self._options = server, session, options
        self._end = time.monotonic() + options.seconds
        self.done: Counter[str] = Counter()
        self.faults: list[str] = []
        self.kills = 0
        self.samples: list[tuple[int, int]] = []  # the gateway's memory and open files

    async def run(self) -> None:
        upkeep = [asyncio.create_task(job) for job in (self._kill(), self._sample())]
        await asyncio.gather(*map(self._work, range(self._options.clients)))
        for task in upkeep:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task

    async def total(self, name: str, **labels: str) -> float:
        async with self._session.get("/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        samples = (s for family in families for s in family.samples if s.name == name)
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    async def _work(self, number: int) -> None:
        client = Client(self._session, Random(f"{self._options.seed} {number}"))
        while (
            pause := client.random.uniform(0, 2 * self._options.pause)
        ) < self._end - time.monotonic():
            await asyncio.sleep(pause)
            kind = client.random.choice(KINDS)
            try:
                await kind(client)
                self.done[kind.__name__] += 1
            except Exception as error:
                self.faults.append(f"{kind.__name__}: {error!r}")
                print(self.faults[-1], flush=True)

    async def _kill(self) -> None:
        """Mostly a worker that is generating; otherwise any child, tokenizers included."""
        random = Random(self._options.seed)
        while True:
            await asyncio.sleep(self._options.kill_every * random.uniform(0.5, 1.5))
            if random.random() < 0.7:
                pid = await self._busy_worker()
            else:
                pid = random.choice(self._server.process.children()).pid
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
                self.kills += 1

    async def _busy_worker(self) -> int:
        while True:
            busy = {
                slot["worker"]
                for slot in await self._get("/slots")
                if slot["state"] == "generating"
            }
            for worker in await self._get("/workers"):
                if worker["id"] in busy and worker["pid"]:
                    return int(worker["pid"])
            await asyncio.sleep(0.1)

    async def _sample(self) -> None:
        gateway = self._server.process
        while True:
            await asyncio.sleep(self._options.seconds / 200)
            self.samples.append((gateway.memory_info().rss, gateway.num_fds()))

    async def _get(self, path: str) -> Any:
        async with self._session.get(path) as response:
            return await response.json()


async def _soak(server: Running, options: argparse.Namespace) -> list[str]:
    timeout = aiohttp.ClientTimeout(total=_REQUEST_SECONDS)
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(server.url, timeout=timeout, connector=connector) as session:
        soak = Soak(server, session, options)
        await soak.run()
        for _ in range(100):  # the last disconnects take a step to free their slots
            if not (n_busy := await soak.total("vllm:num_requests_running")):
                break
            await asyncio.sleep(0.1)
        failovers = await soak.total("slotpool_failovers_total")
        loads = [
            await soak.total("slotpool_cache_tier_hits_total", tier=t) for t in ("host", "disk")
        ]
    quarter = len(soak.samples) // 4
    warm, last = soak.samples[quarter : 2 * quarter], soak.samples[-quarter:]
    memory, files = (
        [median(sample[n] for sample in part) for part in (warm, last)] for n in (0, 1)
    )
    print(f"{soak.done.total()} right replies in {options.seconds:g} s: {dict(soak.done)}")
    print(f"{len(soak.faults)} wrong or failed; {soak.kills} kills; {failovers:g} tasks resumed")
    print("{:g} tasks loaded their cache from the host tier, and {:g} from the disk".format(*loads))
    print("the gateway, after the warm-up and at the end:")
    print(f"  memory {memory[0] / _MIB:.1f} and {memory[1] / _MIB:.1f} MiB")
    print(f"  open files {files[0]:g} and {files[1]:g}")
    checks = {
        "a reply failed or was corrupted": soak.faults,
        "no task was failed over, so the run shows nothing": not failovers,
        "a slot was left busy": n_busy,
        "the gateway's memory grew": memory[1] - memory[0] > _ALLOWED_GROWTH,
        "the gateway's open files grew": files[1] - files[0] > options.clients,
        "a tier could not be written": "cannot write to" in server.log.read_text(),
        "the gateway logged a traceback": "Traceback" in server.log.read_text(),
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
        (config := Path(folder, "pool.toml")).write_text(_POOL)
        with serving([*SLOTPOOL, "--config", config]) as server:
            if problems := asyncio.run(_soak(server, options)):
                print(
                    *(
                        line
                        for line in server.log.read_text().splitlines()
                        if "outcome=ok" not in line
                    ),
                    sep="\n",
                )
                sys.exit(f"The soak failed: {'; '.join(problems)}.")


if __name__ == "__main__":
    main()
