"""Soak two nodes on loopback: mixed clients, disconnects, model swaps, kills and reloads.

It fails on any failed or corrupted reply, and on a slot left busy. Only a request whose connection
ends with a killed gateway is counted apart. One gateway and one worker are never killed. It fails
if their memory, open files or children grow after the warm-up, which is the run's first quarter.
"""

import argparse
import asyncio
import sys
import time
from collections.abc import Mapping
from random import Random

import aiohttp
import psutil

from bench.soak import pool
from bench.soak.client import Client
from bench.soak.faults import Faults
from bench.soak.monitor import Monitor, ResourceUse, measure_resources
from bench.soak.nodes import Nodes, is_alive, running_nodes
from bench.soak.report import report_growth, report_nodes, report_replies
from bench.soak.traffic import Outcomes, send_requests, warm_up
from tests.postgres import find_initdb

_REQUEST_SECONDS = 600
_N_SAMPLES = 200


async def _soak(nodes: Nodes, options: argparse.Namespace) -> list[str]:
    """Run the soak, print its figures, and return its problems."""
    timeout = aiohttp.ClientTimeout(total=_REQUEST_SECONDS)
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(timeout=timeout, connector=connector) as session:

        def make_client(number: int) -> Client:
            key = pool.KEYS[number % len(pool.KEYS)]
            return Client(session, nodes, Random(f"{options.seed} {number}"), key, nodes.steady)

        own_client = make_client(options.clients)
        await warm_up(own_client)
        [worker] = await Monitor(nodes.steady, session).list_workers(pool.HYBRID)
        spared = {"gateway": nodes.steady.server.process, "worker": psutil.Process(worker["pid"])}
        outcomes = Outcomes()
        start = time.monotonic()
        end = start + options.seconds
        async with asyncio.TaskGroup() as tasks:
            faults = Faults(own_client, outcomes, tasks, spared["worker"])
            tasks.create_task(faults.run(options.kill_every, end))
            for number in range(options.clients):
                tasks.create_task(send_requests(make_client(number), outcomes, options.pause, end))
            samples = await _sample_resources(spared, options.seconds)

        print(f"The last reply ended after {time.monotonic() - start:.0f} s.")
        return [
            *report_replies(outcomes, faults),
            *await report_nodes(nodes, session),
            *report_growth(samples, options.clients),
        ]


async def _sample_resources(
    processes: Mapping[str, psutil.Process], seconds: float
) -> dict[str, list[ResourceUse]]:
    samples: dict[str, list[ResourceUse]] = {name: [] for name in processes}
    start = time.monotonic()
    for number in range(1, _N_SAMPLES + 1):
        await asyncio.sleep(start + seconds * number / _N_SAMPLES - time.monotonic())
        for name, process in processes.items():
            if not is_alive(process):
                raise RuntimeError(f"the {name} that is never killed has ended")
            samples[name].append(measure_resources(process))
    return samples


def _print_logs(nodes: Nodes) -> None:
    print(*(line for line in nodes.read_logs().splitlines() if "outcome=ok" not in line), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3600)
    parser.add_argument("--clients", type=int, default=24)
    parser.add_argument("--pause", type=float, default=20, help="mean seconds between requests")
    parser.add_argument(
        "--kill-every", type=float, default=30, help="mean seconds between faults on each node"
    )
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if not find_initdb():
        sys.exit("The soak needs PostgreSQL's programs, but initdb was not found.")
    with running_nodes() as nodes:
        try:
            problems = asyncio.run(_soak(nodes, options))
        except Exception:
            _print_logs(nodes)
            raise
        if problems:
            _print_logs(nodes)
            sys.exit(f"The soak failed: {'; '.join(problems)}.")


if __name__ == "__main__":
    main()
