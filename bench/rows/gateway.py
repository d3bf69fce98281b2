"""The gateway alone, on scripted workers: its cost for a token, and for a request."""

import asyncio
import sys
from random import Random
from statistics import median

from bench.client import CHAT, Client, Json
from bench.collector import collecting
from bench.processes import Command, with_environment
from bench.prompts import random_words
from bench.report import OURS, Metric, Target
from bench.rig import Rig, server_contender
from bench.row import Contender, Row, Sample

EVENTS = Metric("events/CPU s")
DELIVERED = Metric("events/s")
EVENT_BYTES = Metric("bytes an event")
RSS = Metric("RSS (MB)", lower_is_better=True)
IDLE = Metric("idle first token (ms)", lower_is_better=True)
COST = Metric("CPU µs a request", lower_is_better=True)

_WRITER = "bare writer"
_FLAT = 0.8  # a cost is flat if it grows by no more than a quarter
_SLOTS = 25  # of each worker that streams
# Many streams, few streams, events a second in all, and seconds: in full, and for --quick.
_STREAM_SIZES = (1000, 100, 5000, 4.0), (100, 25, 2000, 0.5)
_EXPORT_SECONDS = 0.2
_CHUNK_FRAMING = 6  # bytes around an event


def _gateway_command(n_workers: int, n_slots: int, pace: float) -> Command:
    return sys.executable, "-m", "bench.scripted.gateway", n_workers, n_slots, pace


def _chat(n_tokens: int, question: str, system: str = "Be brief.") -> Json:
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    return {"messages": messages, "stream": True, "max_tokens": n_tokens}


def streams(rig: Rig) -> Row:
    """Measure the cost of an event, with many open streams and with few.

    Both get the same events a second in all, so that only the number of open streams differs.
    """
    many, few, events_a_second, seconds = rig.size(*_STREAM_SIZES)
    with_few = f"{OURS} at {few} streams"
    sizes: list[float] = []  # bytes an event: the gateway runs first, and the writer copies it

    async def measure_many(client: Client, rng: Random) -> Sample:
        idle = await _idle_first_token(client, rng)
        sample = await _measure_streams(client, rng, many, seconds)
        sizes.append(sample[EVENT_BYTES])
        return sample | {IDLE: idle * 1000}

    def writer(rng: Random) -> Sample:
        size = round(sizes[-1]) - _CHUNK_FRAMING
        pace = many / events_a_second
        command = sys.executable, "-m", "bench.scripted.writer", many, many // _SLOTS, size, pace
        return server_contender(
            _WRITER, "", [command], lambda c, rng: _measure_streams(c, rng, many, seconds)
        ).measure(rng)

    def gateway(n_streams: int) -> list[Command]:
        return [_gateway_command(n_streams // _SLOTS, _SLOTS, n_streams / events_a_second)]

    return Row(
        f"the gateway alone, with {many:,} open streams",
        [
            server_contender(OURS, "", gateway(many), measure_many),
            Contender(_WRITER, "", writer),
            server_contender(
                with_few,
                "",
                gateway(few),
                lambda client, rng: _measure_streams(client, rng, few, seconds),
            ),
        ],
        [
            Target(EVENTS, 0.7, _WRITER),
            Target(EVENTS, _FLAT, with_few),
            Target(RSS, 300),
            Target(IDLE, 3),
        ],
    )


async def _measure_streams(client: Client, rng: Random, n_streams: int, seconds: float) -> Sample:
    [server] = client.servers
    calls = [await client.start(CHAT, _chat(-1, random_words(rng, 16))) for _ in range(n_streams)]
    for call in calls:
        await call.wait_for_events(4)

    def counters() -> tuple[float, float, float]:
        return server.cpu_seconds, sum(c.n_events for c in calls), sum(c.n_bytes for c in calls)

    before = counters()
    await asyncio.sleep(seconds)
    cpu, n_events, n_bytes = (now - then for now, then in zip(counters(), before, strict=True))
    sample = {
        EVENTS: n_events / cpu,
        DELIVERED: n_events / seconds,  # below the pace, the machine did not keep up
        EVENT_BYTES: n_bytes / n_events,
        RSS: server.megabytes,
    }
    for call in calls:
        call.disconnect()
    return sample


async def _idle_first_token(client: Client, rng: Random) -> float:
    times = []
    for _ in range(50):
        await asyncio.sleep(0.005)
        times.append((await client.post(CHAT, _chat(1, random_words(rng, 16)))).first_token_seconds)
    return median(times)


def routing(rig: Rig) -> Row:
    """Measure the CPU time of a request, with 2 workers and with 64."""
    n_clients = 8
    n_each = rig.size(128, 16)

    async def workload(client: Client, rng: Random) -> Sample:
        systems = [random_words(rng, 400) for _ in range(64)]

        async def send(n: int) -> None:
            for _ in range(n):
                await client.post(CHAT, _chat(1, random_words(rng, 48), rng.choice(systems)))

        [server] = client.servers
        await asyncio.gather(*(send(n_each // 2) for _ in range(n_clients)))  # fills the index
        before = server.cpu_seconds
        await asyncio.gather(*(send(n_each) for _ in range(n_clients)))
        return {COST: (server.cpu_seconds - before) / (n_clients * n_each) * 1e6}

    few, many = "2 workers", "64 workers"
    return Row(
        "the gateway's cost to route a request",
        [
            server_contender(few, "", [_gateway_command(2, 4, 1.0)], workload),
            server_contender(many, "", [_gateway_command(64, 4, 1.0)], workload),
        ],
        [Target(COST, _FLAT, few, subject=many)],
    )


def tracing(rig: Rig) -> Row:
    """Measure what traces cost the `gateway` row, and what they cost a request.

    That row's streams never end, so only the second figure includes making and exporting spans.
    """
    n_streams, _, events_a_second, seconds = rig.size(*_STREAM_SIZES)
    n_clients = n_streams // 10
    n_each = rig.size(15, 4)
    command = _gateway_command(n_streams // _SLOTS, _SLOTS, n_streams / events_a_second)

    async def workload(client: Client, rng: Random) -> Sample:
        async def send(n: int) -> None:
            for _ in range(n):
                await client.post(CHAT, _chat(1, random_words(rng, 16)))

        async def cpu_seconds_after(n: int) -> float:
            await asyncio.gather(*(send(n) for _ in range(n_clients)))
            await asyncio.sleep(3 * _EXPORT_SECONDS)
            return client.servers[0].cpu_seconds

        before = await cpu_seconds_after(1)
        cost = (await cpu_seconds_after(n_each) - before) / (n_clients * n_each)
        sample = await _measure_streams(client, rng, n_streams, 2 * seconds)
        return {EVENTS: sample[EVENTS], RSS: sample[RSS], COST: cost * 1e6}

    def traced(rng: Random) -> Sample:
        with collecting() as collector:
            variables = {
                "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}",
                "OTEL_BSP_SCHEDULE_DELAY": str(round(_EXPORT_SECONDS * 1000)),
            }
            commands = [with_environment(variables, command)]
            sample = server_contender(OURS, "", commands, workload).measure(rng)
        if not collector.n_exports:
            raise SystemExit("the gateway sent no traces")
        return sample

    untraced = "no traces"
    return Row(
        f"the gateway alone with traces, and {n_streams:,} open streams",
        [Contender(OURS, "", traced), server_contender(untraced, "", [command], workload)],
        [Target(EVENTS, 0.97, untraced), Target(COST, None, untraced)],
    )
