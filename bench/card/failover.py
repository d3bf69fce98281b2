"""Kill one of two workers in mid-stream. A grammar dictates the reply, so it is known exactly."""

import os
import re
import signal
from itertools import pairwise
from pathlib import Path

import orjson
import uvloop

from bench.card.server import TIMEOUT_SECONDS, serving_on_gpu, wait_for_workers
from bench.client import COMPLETION, BadReply, Client, Json, Reply
from bench.processes import ServerProcess

TEXT = ",".join(map(str, range(200)))  # the made-up vocabulary has a token for each character
_EVENTS_BEFORE_KILL = 20


async def _stream_and_kill(server: ServerProcess) -> tuple[Reply, Json]:
    """Kill the worker of a running stream. Return the reply, and that worker's description."""
    workers = {worker["id"]: worker for worker in wait_for_workers(server)}
    body = {"prompt": "Count", "grammar": f'root ::= "{TEXT}"', "speculative.n_max": 0}
    call = await Client([server]).start(COMPLETION, body | {"stream": True})
    await call.wait_for_events(_EVENTS_BEFORE_KILL)
    slots = orjson.loads(server.get("/slots", TIMEOUT_SECONDS))
    busy = [slot["worker"] for slot in slots if slot["is_processing"]]
    if not busy:
        raise BadReply("the reply ended before its worker could be killed")
    os.kill(workers[busy[0]]["pid"], signal.SIGKILL)
    return await call.reply(), workers[busy[0]]


def check(model: Path) -> None:
    """Check that a reply survives the loss of its worker, and print how long it paused."""
    with serving_on_gpu(model, 2, "-np", 2, "-c", 4096) as server:
        reply, killed = uvloop.run(_stream_and_kill(server))
        if reply.text != TEXT:
            raise BadReply(f"the reply is not the numbers up to 199, but {reply.text!r}")
        metrics = server.get("/metrics", TIMEOUT_SECONDS)
        if not re.search(r"^slotpool_failovers_total\S* [1-9]", metrics, re.M):
            raise BadReply("the reply is whole, but it never moved to the other worker")
        workers = wait_for_workers(server)
    pause = max(later - earlier for earlier, later in pairwise(reply.token_times))
    print(f"Workers on {' and '.join(worker['device'] for worker in workers)}.")
    print(f"Worker {killed['id']} got SIGKILL in mid-stream, and has loaded again.")
    print(f"All {len(TEXT)} characters came, in order. The longest pause was {pause:.2f} s.")
