"""The soak's verdicts: which failures a gateway's kill excuses, and what counts as growth."""

import asyncio
from random import Random
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from bench.soak.client import Client
from bench.soak.monitor import ResourceUse
from bench.soak.nodes import Gateway
from bench.soak.report import report_growth
from bench.soak.traffic import Outcomes


async def answer(request):
    ending = request.match_info["ending"]
    if ending == "status":
        return web.Response(status=503)
    response = web.StreamResponse()
    await response.prepare(request)
    await response.write(b'data: {"error": "no"}\n\n' if ending == "event" else b"data: {}\n\n")
    if ending == "broken":
        request.transport.close()
    return response


async def count_outcomes(ending, was_killed):
    app = web.Application()
    app.router.add_post("/{ending}", answer)
    outcomes = Outcomes()
    async with TestServer(app) as server, aiohttp.ClientSession() as session:
        gateway = Gateway(SimpleNamespace(url=f"http://127.0.0.1:{server.port}"), was_killed)
        client = Client(session, None, Random(0), "key", gateway)
        await outcomes.record("chat", client.post(f"/{ending}", {"stream": True}))
    return outcomes.right.total(), outcomes.cut_off.total(), len(outcomes.failures)


@pytest.mark.parametrize(
    ("ending", "was_killed", "counts"),
    [
        ("whole", True, (1, 0, 0)),
        ("broken", True, (0, 1, 0)),
        ("broken", False, (0, 0, 1)),
        ("status", True, (0, 0, 1)),
        ("event", True, (0, 0, 1)),
    ],
)
def test_only_a_broken_connection_to_a_killed_gateway_is_excused(ending, was_killed, counts):
    assert asyncio.run(count_outcomes(ending, was_killed)) == counts


def test_growth_after_the_warm_up_is_a_problem():
    samples = {
        "gateway": [ResourceUse(50 + min(n, 50), 30, 9) for n in range(200)],
        "worker": [ResourceUse(50 + n / 10, 30, 1) for n in range(200)],
    }
    assert report_growth(samples, n_clients=24) == ["the worker's memory grew"]
