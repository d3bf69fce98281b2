"""Kill one of two workers in mid-stream. A grammar dictates the reply, so it is known exactly."""

import os
import re
import signal
from itertools import pairwise
from pathlib import Path

import orjson
import uvloop

from bench.card.server import get, on_the_card, ready_workers
from bench.client import COMPLETION, BadReply, Client, Json, Reply
from bench.processes import Running

TEXT = ",".join(map(str, range(200)))  # the made-up vocabulary has a token for each character
_EVENTS_BEFORE = 20


async def _stream_through_a_death(server: Running) -> tuple[Reply, Json]:
    workers = {worker["id"]: worker for worker in ready_workers(server)}
    body = {"prompt": "Count", "grammar": f'root ::= "{TEXT}"', "speculative.n_max": 0}
    call = await Client([server]).start(COMPLETION, body | {"stream": True})
    await call.flowing(_EVENTS_BEFORE)
    slots = orjson.loads(get(server, "/slots"))
    if not (busy := [slot["worker"] for slot in slots if slot["is_processing"]]):
        raise BadReply("the reply ended before its worker could be killed")
    os.kill(workers[busy[0]]["pid"], signal.SIGKILL)
    return await call.reply(), workers[busy[0]]


def check(model: Path) -> None:
    with on_the_card(model, 2, "-np", 2, "-c", 4096) as server:
        reply, killed = uvloop.run(_stream_through_a_death(server))
        if reply.text != TEXT:
            raise BadReply(f"the reply is not the numbers up to 199, but {reply.text!r}")
        if not re.search(r"^slotpool_failovers_total\S* [1-9]", get(server, "/metrics"), re.M):
            raise BadReply("the reply is whole, but it never moved to the other worker")
        workers = ready_workers(server)
    pause = max(later - earlier for earlier, later in pairwise(reply.token_times))
    print(f"Workers on {' and '.join(worker['device'] for worker in workers)}.")
    print(f"Worker {killed['id']} got SIGKILL in mid-stream, and has loaded again.")
    print(f"All {len(TEXT)} characters came, in order. The longest pause was {pause:.2f} s.")
