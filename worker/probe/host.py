"""The machine: its cards, and the cores and memory within this process's affinity and cgroup."""

import math
import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from protocol.launch.facts import LaunchError

_LEAST_FILES = 64
_MAKERS = {"0x10de": "NVIDIA", "0x1002": "AMD", "0x8086": "Intel"}

Core = tuple[int, ...]  # the logical CPUs of one physical core


class Cpus(NamedTuple):
    cores: tuple[Core, ...]
    quota: int  # how many threads can run at once


def available_cpus(root: Path = Path("/")) -> Cpus:
    allowed = os.sched_getaffinity(0)
    cores = set()
    for cpu in allowed:
        siblings = _read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.add(tuple(sorted(set(_cpu_list(siblings)) & allowed | {cpu})))
    return Cpus(tuple(sorted(cores)), max(1, int(min(len(cores), cpu_quota(root)))))


def cpu_quota(root: Path) -> float:
    quotas = [math.inf]
    for folder in _cgroup_folders(root, "cpu"):
        words = _read(folder / "cpu.max").split()
        quota, period = words or (
            _read(folder / "cpu.cfs_quota_us"),
            _read(folder / "cpu.cfs_period_us"),
        )
        if quota.isdigit():
            quotas.append(int(quota) / int(period))
    return min(quotas)


def available_memory(root: Path = Path("/")) -> int:
    free = [psutil.virtual_memory().available]
    for folder in _cgroup_folders(root, "memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit.isdigit():
            # Footprint counts the page cache, which gives way; anonymous and shared memory do not.
            stats = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
            own = int(stats.get("anon") or stats.get("total_rss") or 0)
            free.append(int(limit) - own - int(stats.get("shmem", 0)))
    return max(min(free), 0)


def raise_file_limit() -> None:
    """A stream is a file."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= most < _LEAST_FILES:
        raise LaunchError(f"ulimit -n allows {most} open files, and a start takes {_LEAST_FILES}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def gpu_makers(root: Path = Path("/")) -> set[str]:
    """Of the display controllers and accelerators on the PCI bus, with or without a driver."""
    cards = [
        card
        for card in root.glob("sys/bus/pci/devices/*")
        if _read(card / "class").startswith(("0x03", "0x12"))
    ]
    return {maker for card in cards if (maker := _MAKERS.get(_read(card / "vendor")))}


def cores_near(pci_id: str) -> tuple[int, ...]:
    return _cpu_list(_read(Path("/sys/bus/pci/devices") / pci_id.lower() / "local_cpulist"))


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, in version 2 and in version 1."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / part for part in (own, *own.parents))


def _cpu_list(text: str) -> tuple[int, ...]:
    spans = [span.split("-") for span in text.split(",") if span]
    return tuple(cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1))


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text().strip()
    return ""
