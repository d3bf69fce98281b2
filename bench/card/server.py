"""A slotpool whose workers are all ready, and all on a GPU."""

import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import orjson

from bench.cards import ALL_LAYERS
from bench.client import BadReply, Json
from bench.processes import SLOTPOOL, Running, serving

_PATIENCE = 300


def get(server: Running, path: str) -> str:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(server.url + path, timeout=_PATIENCE) as response:
        return str(response.read(), "utf-8")


def ready_workers(server: Running) -> list[Json]:
    deadline = time.monotonic() + _PATIENCE
    while True:
        workers: list[Json] = orjson.loads(get(server, "/workers"))
        if all(worker["state"] == "ready" for worker in workers):
            return workers
        if time.monotonic() > deadline:
            raise BadReply(f"not every worker became ready: {workers}")
        time.sleep(0.1)


@contextmanager
def on_the_card(model: Path, n_workers: int, *flags: object) -> Iterator[Running]:
    with serving((*SLOTPOOL, "-m", model, "--workers", n_workers, *ALL_LAYERS, *flags)) as server:
        if any(worker["device"] == "CPU" for worker in ready_workers(server)):
            raise BadReply(f"a worker is on the CPU:\n{server.log.read_text()[-2000:]}")
        yield server
