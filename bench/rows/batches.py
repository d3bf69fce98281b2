"""Batches: what they cost live requests, how busy they keep a card, and their memory."""

import asyncio
import tempfile
import time
import weakref
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from random import Random
from statistics import mean

import aiohttp
import orjson

from bench.cards import SimulatedCards
from bench.client import COMPLETION, BadReply, Client, Json, Reply, sum_timing
from bench.report import OURS, Metric, Target
from bench.rig import Rig, ServerShape, Workload, server_contender, with_warm_up
from bench.row import Contender, Row, Sample
from bench.rows.gpu_loads import completion_body, random_tokens
from gateway.pool.backfill import QUIET_SECONDS
from tests.tiny import tiny_model

SPEED = Metric("a live stream's tokens/s")
FIRST_TOKEN = Metric("mean first token (ms)", lower_is_better=True)
AFTER_PAUSE = Metric("mean first token after a pause (ms)", lower_is_better=True)
LINES = Metric("lines/s")
IDLE = Metric("the card's idle time (%)", lower_is_better=True)
CACHED = Metric("prompt tokens that were cached (%)")
PEAK = Metric("the gateway's peak MB", lower_is_better=True)

_SHAPE = ServerShape(n_slots=32, n_ctx=32 * 4096)
_ENDPOINT = "/v1/completions"
_NO_BATCH = "slotpool with no batch"
_AS_REQUESTS = "slotpool with the lines as requests"
_SMALL_BATCH = "slotpool with a tenth of the lines"
_LINES_A_DOCUMENT = 10
_LIVE_CLIENTS = 4
_LIVE_PROMPT_TOKENS = 500
_POLL_SECONDS = 0.25


class _Batch:
    """A batch that is running on a server."""

    def __init__(self, session: aiohttp.ClientSession, id: str) -> None:
        self._session = session
        self._id = id

    async def fetch(self) -> Json:
        batch = await _read_json(await self._session.get(f"/v1/batches/{self._id}"))
        if batch["request_counts"]["failed"]:
            raise BadReply(f"a line of a batch failed: {batch}")
        return batch

    async def count_answered(self) -> int:
        return int((await self.fetch())["request_counts"]["completed"])

    async def wait_for(self, n_lines: int) -> None:
        while await self.count_answered() < n_lines:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)

    async def cancel(self) -> None:
        await _read_json(await self._session.post(f"/v1/batches/{self._id}/cancel"))

    async def read_usage(self) -> AsyncIterator[Json]:
        """Wait for the output file, and yield each of its lines' usage."""
        while not (id := (await self._fetch_any())["output_file_id"]):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        async with self._session.get(f"/v1/files/{id}/content") as response:
            async for line in response.content:
                yield orjson.loads(line)["response"]["body"]["usage"]

    async def _fetch_any(self) -> Json:
        return await _read_json(await self._session.get(f"/v1/batches/{self._id}"))


async def _read_json(response: aiohttp.ClientResponse) -> Json:
    if response.status != 200:
        raise BadReply(f"a request failed: {await response.text()}")
    return dict(await response.json())


@asynccontextmanager
async def _running_batch(client: Client, bodies: Iterable[Json]) -> AsyncIterator[_Batch]:
    async with aiohttp.ClientSession(client.servers[0].url) as session:
        with tempfile.TemporaryFile() as file:
            for number, body in enumerate(bodies):
                file.write(orjson.dumps({"custom_id": str(number), "body": body}) + b"\n")
            file.seek(0)
            form = {"purpose": "batch", "file": file}
            uploaded = await _read_json(await session.post("/v1/files", data=form))
        fields = {"input_file_id": uploaded["id"], "endpoint": _ENDPOINT}
        batch = await _read_json(await session.post("/v1/batches", json=fields))
        yield _Batch(session, batch["id"])


def _questions_on_documents(rng: Random, n_lines: int) -> Iterable[Json]:
    """Yield lines of 100 tokens of their own after one of many documents of 400, in no order."""
    documents = [random_tokens(rng, 400) for _ in range(n_lines // _LINES_A_DOCUMENT)]
    for document in rng.sample(documents * _LINES_A_DOCUMENT, n_lines):
        prompt = document + random_tokens(rng, 100)
        yield {"prompt": prompt, "max_tokens": rng.randint(50, 250), "ignore_eos": True}


def _contender(card: SimulatedCards, family: str, workload: Workload) -> Contender:
    return server_contender(family, "", [card.ours(*_SHAPE.flags)], with_warm_up(workload))


def _mean_first_token(replies: Iterable[Reply]) -> float:
    return 1000 * mean(reply.first_token_seconds for reply in replies)


def beside_live(rig: Rig) -> Row:
    """Measure live requests with and without a batch: first a steady load, then lone requests."""
    n_lines, n_asks, n_lone = rig.size((10_000, 4, 5), (200, 1, 1))
    card = SimulatedCards(rig, "llama-8b")

    async def ask(client: Client, rng: Random, pause: float, n_tokens: int) -> Reply:
        body = completion_body(rng, random_tokens(rng, _LIVE_PROMPT_TOKENS), n_tokens)
        await asyncio.sleep(pause)
        return await client.post(COMPLETION, body)

    async def run_steadily(client: Client, rng: Random) -> Sample:
        async def run_client(own: Random) -> list[Reply]:
            return [await ask(client, own, own.uniform(0, 1), 200) for _ in range(n_asks)]

        clients = [run_client(Random(rng.random())) for _ in range(_LIVE_CLIENTS)]
        replies = [reply for own in await asyncio.gather(*clients) for reply in own]
        seconds = sum(reply.seconds - reply.first_token_seconds for reply in replies)
        speed = sum_timing(replies, "predicted_n") / seconds
        return {SPEED: speed, FIRST_TOKEN: _mean_first_token(replies)}

    async def run_after_pauses(client: Client, rng: Random) -> Sample:
        """Ask only once a batch has had the whole card for a while."""
        pauses = [QUIET_SECONDS + rng.uniform(0.5, 1.5) for _ in range(n_lone)]
        return {AFTER_PAUSE: _mean_first_token([await ask(client, rng, it, 8) for it in pauses])}

    async def without_batch(client: Client, rng: Random) -> Sample:
        return await run_steadily(client, rng) | await run_after_pauses(client, rng)

    async def with_batch(client: Client, rng: Random) -> Sample:
        async with _running_batch(client, _questions_on_documents(Random(0), n_lines)) as batch:
            await batch.wait_for(1)
            n_before = await batch.count_answered()
            started = time.perf_counter()
            sample = await run_steadily(client, rng)
            n_answered = await batch.count_answered() - n_before
            sample[LINES] = n_answered / (time.perf_counter() - started)
            return sample | await run_after_pauses(client, rng)

    return Row(
        f"simulated GPU: {_LIVE_CLIENTS} live clients beside a batch of {n_lines:,} lines",
        [_contender(card, OURS, with_batch), _contender(card, _NO_BATCH, without_batch)],
        [
            Target(SPEED, 0.9, _NO_BATCH),
            Target(FIRST_TOKEN, 1 / 1.5, _NO_BATCH),
            Target(AFTER_PAUSE, 1 / 1.5, _NO_BATCH),
            Target(LINES, None),
        ],
    )


def alone(rig: Rig) -> Row:
    """Measure how busy a batch keeps the card, and how busy clients with its requests keep it."""
    n_lines, seconds = rig.size((10_000, 10), (200, 1))
    card = SimulatedCards(rig, "llama-8b")

    async def measure_idle_time() -> Sample:
        before = card.counts()
        started = time.perf_counter()
        await asyncio.sleep(seconds)
        busy_seconds = card.counts().since(before).busy_us / 1e6
        return {IDLE: 100 * (1 - busy_seconds / (time.perf_counter() - started))}

    async def as_batch(client: Client, rng: Random) -> Sample:
        async with _running_batch(client, _questions_on_documents(rng, n_lines)) as batch:
            await batch.wait_for(1)
            n_before = await batch.count_answered()
            sample = await measure_idle_time()
            sample[LINES] = (await batch.count_answered() - n_before) / seconds
            await batch.cancel()
            usages = [usage async for usage in batch.read_usage()]
        return sample | _cached_share(usages)

    async def as_requests(client: Client, rng: Random) -> Sample:
        bodies = _questions_on_documents(rng, n_lines)
        usages = []
        has_begun = asyncio.Event()

        async def keep_asking() -> None:
            for body in bodies:
                [(_, reply)] = (await client.post(_ENDPOINT, body)).events
                usages.append(reply["usage"])
                has_begun.set()

        async with asyncio.TaskGroup() as group:
            clients = [group.create_task(keep_asking()) for _ in range(2 * _SHAPE.n_slots)]
            await has_begun.wait()
            n_before = len(usages)
            sample = await measure_idle_time()
            for each in clients:
                each.cancel()
        return sample | {LINES: (len(usages) - n_before) / seconds} | _cached_share(usages)

    return Row(
        f"simulated GPU: a batch of {n_lines:,} lines alone",
        [_contender(card, OURS, as_batch), _contender(card, _AS_REQUESTS, as_requests)],
        [Target(IDLE, 10), Target(LINES, None, _AS_REQUESTS)],
    )


def _cached_share(usages: Sequence[Json]) -> Sample:
    n_cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    return {CACHED: 100 * n_cached / sum(usage["prompt_tokens"] for usage in usages)}


def memory(rig: Rig) -> Row:
    """Measure the gateway's memory from a batch's upload to its download, on a tiny model."""
    n_lines = rig.size(50_000, 1000)
    folder = tempfile.TemporaryDirectory()
    model = tiny_model(Path(folder.name, "tiny.gguf"))
    command = rig.slotpool_command(model, 1, *ServerShape(n_slots=64, n_ctx=4096).flags, "-t", 1)

    def make_body(rng: Random) -> Json:
        """Return a body of 1 KB, little of which is work for the model."""
        unused = rng.randbytes(500).hex()
        return {"prompt": rng.choices(range(256), k=4), "max_tokens": 1, "unused": unused}

    def contender(family: str, n: int) -> Contender:
        async def workload(client: Client, rng: Random) -> Sample:
            bodies = (make_body(rng) for _ in range(n))
            async with _running_batch(client, bodies) as batch:
                await batch.wait_for(n)
                if len([usage async for usage in batch.read_usage()]) != n:
                    raise BadReply("the output file lacks lines")
            return {PEAK: _read_peak_megabytes(client)}

        measured = server_contender(family, "", [command], workload)
        weakref.finalize(measured, lambda _folder: None, folder)  # it keeps the model's file
        return measured

    return Row(
        f"the gateway's memory over a batch of {n_lines:,} lines",
        [contender(OURS, n_lines), contender(_SMALL_BATCH, n_lines // 10)],
        [Target(PEAK, 1, _SMALL_BATCH)],
    )


def _read_peak_megabytes(client: Client) -> float:
    status = Path(f"/proc/{client.servers[0].process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
