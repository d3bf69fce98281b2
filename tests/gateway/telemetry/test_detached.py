"""A request that no connection waits for is accounted for as any other is."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import replace

import pytest

from gateway.config.settings import ServerSettings
from gateway.generation.catalog import Catalog, ModelConfig
from gateway.http.body_memory import Claim
from gateway.http.caller import ANONYMOUS
from gateway.http.errors import ApiError
from gateway.pool.admission import QueueLimits
from gateway.pool.pool import Pool
from gateway.routes.call import Service
from gateway.routes.detached import DetachedCall
from protocol.model import Purpose
from protocol.model_status import ModelStatus

TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"
HEADERS = {"traceparent": f"00-{TRACE_ID}-00f067aa0ba902b7-01"}


@pytest.mark.parametrize(
    ("ending", "status", "error"),
    [
        ("served", 200, None),
        ("cancelled", 499, None),
        ("failed", 500, "model name=m failed to load: no room"),
        ("broken", 500, "an unexpected KeyError"),
    ],
)
async def test_its_line_has_its_wait_for_a_load_however_it_ends(caplog, ending, status, error):
    caplog.set_level(logging.INFO, "slotpool")
    pool = Pool(["m"], QueueLimits(10, 10), 10)
    pool.set_model_status("m", ModelStatus.UNLOADED, "")
    configs = {"m": ModelConfig(purpose=Purpose.COMPLETION)}
    catalog = Catalog(pool, configs, ModelConfig(), {"m": "m"}, on_demand=True)
    service = Service(ServerSettings(store="off"), pool, catalog)

    async def use_model(_use):
        if ending == "broken":
            raise KeyError("a prompt")

    call = DetachedCall(service, ANONYMOUS, "/v1/responses", {}, 2, HEADERS)
    running = asyncio.create_task(call.run("m", Purpose.COMPLETION, use_model))
    await asyncio.sleep(0)
    await asyncio.sleep(0.02)
    if ending == "cancelled":
        running.cancel()
    elif ending == "failed":
        pool.set_model_status("m", ModelStatus.FAILED, "no room")
    else:
        pool.set_model_status("m", ModelStatus.LOADED, "")
    with suppress(asyncio.CancelledError, ApiError, KeyError):
        await running

    [line] = [record.fields for record in caplog.records if record.msg == "request"]
    assert (line["status"], line.get("error")) == (status, error)
    assert (line["model"], line["trace_id"]) == ("m", TRACE_ID)
    assert line["load_ms"] > 10
    assert line["load_ms"] + line.get("prepare_ms", 0) == pytest.approx(line["total_ms"], abs=1)
    [(_, _, totals)] = service.usage.seen_by(ANONYMOUS)
    assert totals.waiting_seconds * 1000 == pytest.approx(line["load_ms"], abs=0.1)


async def test_the_files_of_waiting_lines_keep_no_memory_from_live_requests():
    pool = Pool(["m"], QueueLimits(10, 10), 10)
    config = ModelConfig(purpose=Purpose.COMPLETION)
    settings = ServerSettings(store="off", body_memory=4, queue_timeout=0)
    service = Service(settings, pool, Catalog(pool, {"m": config}, config, {"m": "m"}))
    holders = []
    may_end = asyncio.Event()

    async def hold_a_file(use):
        await use.claim.grow(2**20)
        holders.append(use)
        await may_end.wait()

    caller = replace(ANONYMOUS, is_batch=True)
    calls = [DetachedCall(service, caller, "/v1/responses", {}, 2) for _ in range(10)]
    lines = asyncio.gather(*(call.run("m", Purpose.COMPLETION, hold_a_file) for call in calls))
    await asyncio.sleep(0.01)
    assert len(holders) == 5  # the last one overdraws
    await Claim(service.body_memory, ANONYMOUS.name).grow(2**20)
    may_end.set()
    await lines
    assert len(holders) == 10
