"""Which cores each worker gets."""

import logging
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from protocol.launch.facts import LaunchError
from protocol.launch.layout import Group
from protocol.launch.model import ModelSettings, Numa
from worker.probe.host import Core, Cpus

log = logging.getLogger("slotpool")


class Claim(NamedTuple):
    settings: ModelSettings
    gpus: Group
    computes: bool  # on the CPU, wholly or in part


class Allotment(NamedTuple):
    cpus: tuple[int, ...]  # empty for all that the launcher may use
    threads: int  # for what it computes on the CPU


def allot(claims: Sequence[Claim], cpus: Cpus) -> list[Allotment]:
    """Workers that compute divide the physical cores. The others stay near their GPUs."""
    allowed = [_allowed(claim.settings, cpus) for claim in claims]
    n_computing = sum(claim.computes for claim in claims)
    if n_computing > len(cpus.cores):
        log.warning("%d CPU workers must share %d cores", n_computing, len(cpus.cores))
    allotments = []
    for n, (claim, cores) in enumerate(zip(claims, allowed, strict=True)):
        given = claim.settings.threads
        if claim.computes:
            rivals = [
                at for at, rival in enumerate(claims) if rival.computes and allowed[at] == cores
            ]
            own = _part(cores, rivals.index(n), len(rivals))
            threads = min(len(own), cpus.quota // n_computing)
        else:
            near = set(chain.from_iterable(gpu.cores for gpu in claim.gpus))
            own = [core for core in cores if core[0] in near] or cores
            threads = min(len(own), cpus.quota) // len(claims)
        # Threads that spin for each other must not share a CPU, and --numa spreads them itself.
        if given > len(_logical(own)) or claim.settings.numa is not Numa.DISABLED:
            own = cores
        allotments.append(Allotment(_logical(own), given if given > 0 else max(threads, 1)))
    return allotments


def _allowed(settings: ModelSettings, cpus: Cpus) -> Sequence[Core]:
    if not (mask := {*settings.cpu_mask, *settings.cpu_range}):
        return cpus.cores
    cores = [own for core in cpus.cores if (own := tuple(cpu for cpu in core if cpu in mask))]
    if not cores:
        offered = ",".join(map(str, _logical(cpus.cores)))
        raise LaunchError(f"--cpu-mask and --cpu-range name none of this process's CPUs: {offered}")
    return cores


def _part(cores: Sequence[Core], index: int, n: int) -> Sequence[Core]:
    if n > len(cores):
        return [cores[index % len(cores)]]
    return cores[len(cores) * index // n : len(cores) * (index + 1) // n]


def _logical(cores: Sequence[Core]) -> tuple[int, ...]:
    return tuple(sorted(chain.from_iterable(cores)))
