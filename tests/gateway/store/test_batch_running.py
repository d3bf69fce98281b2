"""How a node takes a batch in, and when it gives the lines that it runs to other nodes."""

import asyncio
from functools import partial
from types import SimpleNamespace

import pytest

from gateway.batches import feeder
from gateway.config.settings import ServerSettings
from gateway.generation.catalog import Catalog, ModelConfig
from gateway.http.body_memory import Claim
from gateway.http.caller import ANONYMOUS
from gateway.pool.admission import QueueLimits
from gateway.pool.backfill import QUIET_SECONDS
from gateway.pool.pool import Pool
from gateway.routes.batches.endpoints import ENDPOINTS
from gateway.routes.batches.intake import Intake
from gateway.routes.batches.splitting import JsonLines
from gateway.routes.call import Service
from gateway.store import batches, batches_lines, files
from gateway.store.batches import Batch
from gateway.store.batches_lines import Backlog, Room
from protocol.model import Purpose
from protocol.params import Params
from protocol.tasks import Completion
from protocol.tokens import pack
from tests.gateway.pool.scripted import ScriptedPool
from tests.server import PATIENCE

ROUTE = "/v1/completions"
BACKLOG = Backlog(ANONYMOUS.owner, "m", ROUTE)
LINE = b'{"custom_id": "a", "body": {}}\n'


class Node:
    """A service with one slot. Its feeder takes any moment without a slot for a stall."""

    def __init__(self, location, monkeypatch):
        self.scripted = ScriptedPool(1, n_slots=1)
        self.scripted.pool.tokenizer = SimpleNamespace(ready=True, expire_tasks=lambda *_: None)
        [self.worker] = self.scripted.workers
        pool = Pool(["m"], QueueLimits(10, 10), 10)
        pool.models["m"] = self.scripted.pool
        config = ModelConfig(purpose=Purpose.COMPLETION)
        catalog = Catalog(pool, {"m": config}, config, {"m": "m"})
        self.service = Service(ServerSettings(store=location), pool, catalog)
        self.claim = Claim(self.service.body_memory, ANONYMOUS.name)
        self.requests = []  # one for each start of a line
        self.n_rounds = 0
        self.n_offers = 0
        self.rival = None  # the id of a node that takes what is offered
        self._release = batches_lines.release
        self._find_lost = batches_lines.find_lost
        monkeypatch.setattr(batches_lines, "release", self._offer)
        monkeypatch.setattr(batches_lines, "find_lost", self._count_round)
        monkeypatch.setitem(ENDPOINTS, ROUTE, ENDPOINTS[ROUTE]._replace(answer=self._answer))
        for name in ("_STALL_SECONDS", "_HAND_OVER_SECONDS", "_SAVE_SECONDS"):
            monkeypatch.setattr(feeder, name, 0)

    async def take_in(self, blocks):
        service = self.service
        call = SimpleNamespace(
            id="id", service=service, settings=service.settings, caller=ANONYMOUS, claim=self.claim
        )
        times = {"created_at": 0, "expires_at": 2**40}
        batch = Batch(id="b", output_id="out", error_id="errors", endpoint=ROUTE, **times)
        await Intake(call, batch, "batch", 10).run(blocks, JsonLines().feed)

    async def start_line(self):
        async def blocks():
            yield LINE

        await self.take_in(blocks())
        feeding = asyncio.create_task(feeder.Feeder(self.service, BACKLOG).run())
        await until(lambda: self.worker.tasks)
        return feeding

    def pause_line(self):
        self.worker.step()
        self.scripted.submit()
        self.worker.step()

    async def count_succeeded(self):
        find = partial(batches.find, kind="batch", id="b", owner=ANONYMOUS.owner)
        return (await self.service.store.read(find)).n_succeeded

    async def _answer(self, _store, _fields, use):
        with use.submit([Completion(tokens=pack([1]), params=Params(n_predict=3))]) as request:
            self.requests.append(request)
            await request.results()
        return b"{}"

    def _offer(self, connection, **whose):
        self._release(connection, **whose)
        if self.rival:
            batches_lines.claim(connection, self.rival, BACKLOG, Room(10, 2**20), ())
        self.n_offers += 1

    def _count_round(self, connection, **whose):
        self.n_rounds += 1
        return self._find_lost(connection, **whose)


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


@pytest.fixture
async def node(tmp_path, monkeypatch):
    node = Node(str(tmp_path / "store.sqlite"), monkeypatch)
    yield node
    await node.service.store.close()


async def test_a_line_in_a_long_prefill_is_not_taken_for_stalled(node):
    feeding = await node.start_line()
    await until(lambda: node.n_rounds > 3 or feeding.done())
    assert node.n_offers == 0
    node.scripted.finish()
    await feeding
    assert (len(node.requests), await node.count_succeeded()) == (1, 1)


async def test_a_line_that_long_waits_for_live_requests_keeps_its_tokens(node):
    feeding = await node.start_line()
    node.pause_line()
    n_offers = node.n_offers
    await until(lambda: node.n_offers > n_offers + 1 or feeding.done())
    node.scripted.finish()
    node.scripted.now += QUIET_SECONDS
    node.scripted.pool.tick(QUIET_SECONDS)
    assert [task.resume.tokens for task in node.worker.tasks.values()] == [pack([0])]
    node.scripted.finish()
    await feeding
    assert (len(node.requests), await node.count_succeeded()) == (1, 1)


async def test_a_line_that_another_node_takes_is_stopped_here(node):
    feeding = await node.start_line()
    node.rival = "idle"
    node.pause_line()
    await feeding
    await until(lambda: node.requests[0].closed)
    assert await node.count_succeeded() == 0


async def test_a_long_line_takes_body_memory_while_it_arrives(node):
    claimed = []

    async def blocks():
        for block in [b" " * files.PART_BYTES] * 8 + [LINE]:
            yield block
            claimed.append(node.claim.n_bytes // files.PART_BYTES)

    await node.take_in(blocks())
    assert claimed == [3, 4, 5, 6, 7, 8, 9, 10, 2]
