"""Reads this host's PCI cards, and the cores and memory that affinity and cgroups allow."""

import math
import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from protocol.launch.facts import LaunchError

_MIN_OPEN_FILES = 64
_GPU_CLASSES = ("0x03", "0x12")  # PCI display controllers and accelerators
_VENDORS = {"0x10de": "NVIDIA", "0x1002": "AMD", "0x8086": "Intel"}

Core = tuple[int, ...]  # the logical CPUs of one physical core


class Cpus(NamedTuple):
    """The physical cores that this process may run on."""

    cores: tuple[Core, ...]
    quota: int  # how many threads can run at once


def available_cpus(root: Path = Path("/")) -> Cpus:
    allowed = os.sched_getaffinity(0)
    cores = set()
    for cpu in allowed:
        siblings = _read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.add(tuple(sorted(set(_parse_cpu_list(siblings)) & allowed | {cpu})))
    return Cpus(tuple(sorted(cores)), max(1, int(min(len(cores), cpu_quota(root)))))


def cpu_quota(root: Path) -> float:
    """Return how many CPUs' worth of time the cgroups allow, or infinity."""
    quotas = [math.inf]
    for folder in _cgroup_folders(root, "cpu"):
        if limit := _read(folder / "cpu.max"):
            quota, period = limit.split()
        else:  # cgroup version 1
            quota = _read(folder / "cpu.cfs_quota_us")
            period = _read(folder / "cpu.cfs_period_us")
        if quota.isdigit():
            quotas.append(int(quota) / int(period))
    return min(quotas)


def available_memory(root: Path = Path("/")) -> int:
    """Return the bytes of RAM that are available, within the limits of the cgroups."""
    free = [psutil.virtual_memory().available]
    for folder in _cgroup_folders(root, "memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit.isdigit():
            # The page cache can be reclaimed, so only anonymous and shared memory count as used.
            stats = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
            anonymous = int(stats.get("anon") or stats.get("total_rss") or 0)
            free.append(int(limit) - anonymous - int(stats.get("shmem", 0)))
    return max(min(free), 0)


def raise_file_limit() -> None:
    """Raise the limit on open files as far as allowed, since each connection takes one."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard_limit < _MIN_OPEN_FILES:
        raise LaunchError(
            f"ulimit -n allows {hard_limit} open files, and a start takes {_MIN_OPEN_FILES}"
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def gpu_vendors(root: Path = Path("/")) -> set[str]:
    """Return the vendors of the GPUs on the PCI bus, whether or not they have a driver."""
    cards = root.glob("sys/bus/pci/devices/*")
    vendors = {_read(c / "vendor") for c in cards if _read(c / "class").startswith(_GPU_CLASSES)}
    return {name for vendor, name in _VENDORS.items() if vendor in vendors}


def cores_near(pci_id: str) -> tuple[int, ...]:
    """Return the logical CPUs on a PCI device's NUMA node."""
    return _parse_cpu_list(_read(Path("/sys/bus/pci/devices") / pci_id.lower() / "local_cpulist"))


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and its ancestors, in version 2 and 1."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            cgroup = Path(path.lstrip("/"))
            for folder in (cgroup, *cgroup.parents):
                yield root / "sys/fs/cgroup" / controllers / folder


def _parse_cpu_list(text: str) -> tuple[int, ...]:
    spans = [span.split("-") for span in text.split(",") if span]
    return tuple(cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1))


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text().strip()
    return ""
