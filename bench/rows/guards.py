"""What one caller's heavy requests cost another, and whether their cost grows with their size."""

import asyncio
import io
import os
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Container
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from random import Random
from typing import Any

import aiohttp
import orjson
import uvloop

from bench.client import CHAT, BadReply
from bench.heavy import BURSTS, HARMFUL, USUAL, Burst, Heavy
from bench.processes import ServerProcess, serving
from bench.random_model import write_random_model
from bench.report import Metric, Target
from bench.rig import Rig
from bench.row import Contender, Row, Sample
from scripts.native import llama_cpp_tree

HEALTH = Metric("/health ms", lower_is_better=True)
SHORT = Metric("short request ms", lower_is_better=True)
PEAK = Metric("peak MiB", lower_is_better=True)
KEPT = Metric("kept MiB", lower_is_better=True)
TENFOLD = Metric("tenfold ms", lower_is_better=True)
TIME_GROWTH = Metric("time growth", lower_is_better=True)
MEMORY_GROWTH = Metric("memory growth", lower_is_better=True)

_HARM_BOUNDS = {HEALTH: 250, SHORT: 2000, PEAK: 400}
_BURST_BOUNDS = {HEALTH: 1000, SHORT: 1000, PEAK: 800, KEPT: 50}
_GROWTH_BOUNDS = {TIME_GROWTH: 10, MEMORY_GROWTH: 10}
_FLAGS = "--api-key", "a,b", "-c", 8192, "-np", 2, "-kvu"
_HELLO = orjson.dumps({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1})
_STAY_SECONDS = 1.0  # a caller disconnects after this long, and measuring goes on as long again
_SETTLE_SECONDS = 1.5  # for the gateway to give memory back
_LEAST_RISE = 4.0  # MiB; a smaller one is served from memory that the gateway already has
_TIMEOUT = aiohttp.ClientTimeout(total=60)


def row(rig: Rig) -> Row:
    growing = {f"{heavy.size:,} {name}": heavy for name, heavy in USUAL.items()}
    cases = {name: partial(_measure_growth, heavy) for name, heavy in growing.items()}
    cases |= {name: partial(_measure_harm, heavy) for name, heavy in HARMFUL.items()}

    @cache
    def run_round(_: float) -> dict[str, Sample]:
        """Run all cases of a round on the same servers. The cache serves the later contenders."""

        async def run() -> dict[str, Sample]:
            async with _servers(rig) as (real, stand_in):
                samples = {
                    name: await cases[name](stand_in if heavy.on_stand_in else real)
                    for name, heavy in (growing | HARMFUL).items()
                }
                for name, burst in BURSTS.items():
                    samples[name] = await _measure_burst(burst, real)
                return samples

        return uvloop.run(run())

    def measure(name: str, rng: Random) -> Sample:
        return run_round(rng.random())[name]

    groups = [([*HARMFUL], _HARM_BOUNDS), ([*BURSTS], _BURST_BOUNDS), ([*growing], _GROWTH_BOUNDS)]
    return Row(
        "one caller's heavy requests, beside another's",
        [Contender(name, "", partial(measure, name)) for name in (*HARMFUL, *BURSTS, *growing)],
        [
            Target(metric, bound, subject=name)
            for names, bounds in groups
            for name in names
            for metric, bound in bounds.items()
        ],
    )


class _Gateway:
    """A running gateway, whose requests are timed and whose peak memory can be read."""

    def __init__(self, server: ServerProcess, session: aiohttp.ClientSession) -> None:
        self._url = server.url
        self._session = session
        self._status = Path(f"/proc/{server.process.pid}/status")

    async def time_request(
        self,
        path: str,
        data: bytes | None,
        key: str,
        statuses: Container[int] = (200,),
        encoding: str = "identity",
    ) -> float:
        """Send a request, and return the milliseconds until its whole reply has come."""
        started = time.perf_counter()
        headers = {"x-api-key": key, "Content-Encoding": encoding}
        try:
            async with self._session.request(
                "POST" if data else "GET",
                self._url + path,
                data=io.BytesIO(data) if data else None,
                headers=headers,
            ) as response:
                if response.status not in statuses:
                    raise BadReply(f"{path}: {response.status}: {(await response.text())[:500]}")
                async for _ in response.content.iter_any():
                    pass
        except (aiohttp.ClientError, TimeoutError) as error:
            raise BadReply(f"{path}: {error!r}") from None
        return (time.perf_counter() - started) * 1000

    def reset_peak(self) -> float:
        """Reset the peak of the gateway's resident memory, and return its present MiB."""
        self._status.with_name("clear_refs").write_text("5")
        return self.peak()

    def peak(self) -> float:
        return int(self._status.read_text().partition("VmHWM:")[2].split()[0]) / 1024


@asynccontextmanager
async def _servers(rig: Rig) -> AsyncIterator[tuple[_Gateway, _Gateway]]:
    """Start two servers: the real model, and a tiny stand-in whose log is never read.

    The real model gets Gemma 4's chat template.
    """
    template = llama_cpp_tree() / "models" / "templates" / "google-gemma-4-31B-it.jinja"
    with tempfile.TemporaryDirectory() as folder:
        small = write_random_model(Path(folder) / "random.gguf", 4096)
        pipe = Path(folder) / "log"
        os.mkfifo(pipe)
        unread = "sh", "-c", 'exec "$@" 2<>"$0"', pipe
        real_command = rig.slotpool_command(rig.model, 1, *_FLAGS, "--chat-template-file", template)
        small_command = replace(rig, threads=1).slotpool_command(small, 1, *_FLAGS)
        with serving(real_command) as real, serving([*unread, *small_command]) as stand_in:
            unlimited = aiohttp.TCPConnector(limit=0)
            async with aiohttp.ClientSession(timeout=_TIMEOUT, connector=unlimited) as session:
                gateways = _Gateway(real, session), _Gateway(stand_in, session)
                for gateway in gateways:
                    await gateway.time_request(CHAT, _HELLO, "b")
                yield gateways


async def _measure_harm(heavy: Heavy, gateway: _Gateway) -> Sample:
    data = orjson.dumps(heavy.body(heavy.size))
    send = partial(gateway.time_request, heavy.path, data, "a", (heavy.status,))

    async def leave() -> None:
        with suppress(TimeoutError, BadReply):  # one may be refused as too long before it leaves
            await asyncio.wait_for(send(), _STAY_SECONDS)
        await asyncio.sleep(_STAY_SECONDS)

    async def stay() -> None:
        for _ in range(heavy.n_times):
            await send()

    callers = [leave() for _ in range(heavy.n_leaving)] if heavy.n_leaving else [stay()]
    return await _measure_other_caller(asyncio.gather(*callers), gateway)


async def _measure_burst(burst: Burst, gateway: _Gateway) -> Sample:
    data = burst.data()

    async def send() -> None:
        request = gateway.time_request(burst.path, data, "a", (400,), burst.encoding)
        with suppress(TimeoutError):
            await asyncio.wait_for(request, burst.stay_seconds)

    before = gateway.reset_peak()
    sample = await _measure_other_caller(
        asyncio.gather(*[send() for _ in range(burst.n_bodies)]), gateway
    )
    await asyncio.sleep(_SETTLE_SECONDS)
    return sample | {KEPT: max(gateway.reset_peak() - before, 1)}


async def _measure_other_caller(load: asyncio.Future[Any], gateway: _Gateway) -> Sample:
    """Measure another caller's worst times, and the gateway's peak, until the load has ended."""

    async def worst(probe: Callable[[], Awaitable[float]], pause: float) -> float:
        times = [await probe()]
        while not load.done():
            await asyncio.sleep(pause)
            times.append(await probe())
        return max(times)

    gateway.reset_peak()
    _, health, short = await asyncio.gather(
        load,
        worst(partial(gateway.time_request, "/health", None, "b"), 0.01),
        worst(partial(gateway.time_request, CHAT, _HELLO, "b"), 0.1),
    )
    return {HEALTH: health, SHORT: short, PEAK: gateway.peak()}


async def _measure_growth(heavy: Heavy, gateway: _Gateway) -> Sample:
    """Measure how a request's time and memory grow when it is ten times as large."""

    async def cost(size: int) -> tuple[float, float]:
        data = orjson.dumps(heavy.body(size))
        before = gateway.reset_peak()
        best = min([await gateway.time_request(heavy.path, data, "a") for _ in range(2)])
        return best, max(gateway.peak() - before, _LEAST_RISE)

    usual, usual_rise = await cost(heavy.size)
    tenfold, rise = await cost(10 * heavy.size)
    return {TENFOLD: tenfold, TIME_GROWTH: tenfold / usual, MEMORY_GROWTH: rise / usual_rise}
