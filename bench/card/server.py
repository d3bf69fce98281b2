"""Start a slotpool server, and check that all its workers are ready and on a GPU."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import orjson

from bench.cards import ALL_LAYERS
from bench.client import BadReply, Json
from bench.processes import SLOTPOOL, ServerProcess, serving

TIMEOUT_SECONDS = 300


def wait_for_workers(server: ServerProcess) -> list[Json]:
    """Wait until every worker is ready, and return the list in /workers."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while True:
        workers: list[Json] = orjson.loads(server.get("/workers", TIMEOUT_SECONDS))
        if all(worker["state"] == "ready" for worker in workers):
            return workers
        if time.monotonic() > deadline:
            raise BadReply(f"not every worker became ready: {workers}")
        time.sleep(0.1)


@contextmanager
def serving_on_gpu(model: Path, n_workers: int, *flags: object) -> Iterator[ServerProcess]:
    """Run slotpool until the block ends. Raise `BadReply` if a worker is on the CPU."""
    with serving((*SLOTPOOL, "-m", model, "--workers", n_workers, *ALL_LAYERS, *flags)) as server:
        if any(worker["device"] == "CPU" for worker in wait_for_workers(server)):
            raise BadReply(f"a worker is on the CPU:\n{server.log.read_text()[-2000:]}")
        yield server
