"""Prints a soak's figures, and finds its problems."""

import asyncio
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import median

import aiohttp

from bench.soak.faults import Faults, Interrupted
from bench.soak.monitor import Monitor, ResourceUse
from bench.soak.nodes import Nodes
from bench.soak.traffic import Outcomes

_ALLOWED_MIB = 8
_ALLOWED_CHILDREN = 4  # spare processes, and those of swaps and reloads, come and go


def report_replies(outcomes: Outcomes, faults: Faults) -> list[str]:
    """Print how the requests ended and what interrupted them, and return the problems."""
    print(f"{outcomes.right.total()} right: {_list(outcomes.right)}")
    print(f"{len(outcomes.failures)} wrong or failed")
    print(f"{outcomes.cut_off.total()} cut off with a killed gateway: {_list(outcomes.cut_off)}")
    print(f"{faults.n_child_kills} kills of a child, and {faults.n_gateway_kills} of a gateway")
    print(f"{faults.n_reloads} reloads")
    counts = {work: faults.interrupted[work] for work in Interrupted}
    print("the aimed kills interrupted", ", ".join(f"{n} {work}" for work, n in counts.items()))
    problems = [f"no {work} were interrupted" for work, n in counts.items() if not n]
    if outcomes.failures:
        problems.append("a reply failed or was corrupted")
    return problems


def _list(counts: Counter[str]) -> str:
    return ", ".join(f"{n} {name}" for name, n in sorted(counts.items())) or "none"


def report_growth(samples: Mapping[str, Sequence[ResourceUse]], n_clients: int) -> list[str]:
    """Compare each process's second quarter of the run with its last, and return what grew."""
    problems = []
    for name, series in samples.items():
        quarter = len(series) // 4
        warm = _find_medians(series[quarter : 2 * quarter])
        last = _find_medians(series[-quarter:])
        print(f"the {name} that is never killed, after the warm-up and at the end:")
        print(f"  memory {warm.memory:.1f} and {last.memory:.1f} MiB")
        print(f"  open files {warm.files:g} and {last.files:g}")
        print(f"  children {warm.children:g} and {last.children:g}")
        has_grown = {
            "memory": last.memory - warm.memory > _ALLOWED_MIB,
            "open files": last.files - warm.files > n_clients,
            "children": last.children - warm.children > _ALLOWED_CHILDREN,
        }
        problems += [f"the {name}'s {what} grew" for what, found in has_grown.items() if found]
    return problems


def _find_medians(samples: Sequence[ResourceUse]) -> ResourceUse:
    return ResourceUse(*map(median, zip(*samples, strict=True)))


async def report_nodes(nodes: Nodes, session: aiohttp.ClientSession) -> list[str]:
    """Print the steady node's counters, and return the problems in both nodes' metrics and logs."""
    monitors = [Monitor(gateway, session) for gateway in (nodes.steady, nodes.victim)]

    async def total(name: str) -> float:
        return sum([await monitor.total(name) for monitor in monitors])

    for _ in range(100):  # the last disconnects take a step to free their slots
        if not (n_busy := await total("vllm:num_requests_running")):
            break
        await asyncio.sleep(0.1)
    steady = monitors[0]
    print("on the steady node:")
    print(f"  {await steady.total('slotpool_model_loads_total'):g} loads of a model")
    for tier in ("host", "disk"):
        n_hits = await steady.total("slotpool_cache_tier_hits_total", tier=tier)
        print(f"  {n_hits:g} tasks loaded their cache from the {tier} tier")
    logged = await asyncio.to_thread(nodes.read_logs)
    checks = {
        "a slot was left busy": n_busy,
        "a reload was refused": await total("slotpool_reload_failed"),
        "a process outlived its gateway": nodes.n_orphans,
        "a tier could not be written": "cannot write to" in logged,
        "a node logged a traceback": "Traceback" in logged,
    }
    return [problem for problem, found in checks.items() if found]
