"""Divide the host's CPU cores among its workers."""

import logging
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from protocol.launch.facts import LaunchError
from protocol.launch.layout import Group
from protocol.launch.model import ModelSettings, Numa
from worker.probe.host import Core, Cpus

log = logging.getLogger("slotpool")


class CoreClaim(NamedTuple):
    """A worker that needs cores."""

    settings: ModelSettings
    gpus: Group
    computes: bool  # on the CPU, wholly or in part


class Allotment(NamedTuple):
    """The CPUs and threads that a worker gets."""

    cpus: tuple[int, ...]  # empty for all that the launcher may use
    threads: int  # for what it computes on the CPU


def allot_cores(claims: Sequence[CoreClaim], cpus: Cpus) -> list[Allotment]:
    """Return each worker's CPUs and threads.

    The workers that compute divide the physical cores. The others stay near their GPUs.
    """
    allowed = [_allowed_cores(claim.settings, cpus) for claim in claims]
    prefill_seconds = [n for n, claim in enumerate(claims) if claim.computes]
    if len(prefill_seconds) > len(cpus.cores):
        log.warning("%d CPU workers must share %d cores", len(prefill_seconds), len(cpus.cores))
    allotments = []
    for n, claim in enumerate(claims):
        if claim.computes:
            sharing = [other for other in prefill_seconds if allowed[other] == allowed[n]]
            cores = _nth_part(allowed[n], sharing.index(n), len(sharing))
            threads = min(len(cores), cpus.quota // len(prefill_seconds))
        else:
            near = set(chain.from_iterable(gpu.cores for gpu in claim.gpus))
            cores = [core for core in allowed[n] if core[0] in near] or allowed[n]
            threads = min(len(cores), cpus.quota) // len(claims)
        given = claim.settings.threads
        # Threads that spin for each other must not share a CPU, and --numa spreads them itself.
        if given > len(_logical_cpus(cores)) or claim.settings.numa is not Numa.DISABLED:
            cores = allowed[n]
        allotments.append(Allotment(_logical_cpus(cores), given if given > 0 else max(threads, 1)))
    return allotments


def _allowed_cores(settings: ModelSettings, cpus: Cpus) -> Sequence[Core]:
    mask = {*settings.cpu_mask, *settings.cpu_range}
    if not mask:
        return cpus.cores
    masked = [tuple(cpu for cpu in core if cpu in mask) for core in cpus.cores]
    if not any(masked):
        offered = ",".join(map(str, _logical_cpus(cpus.cores)))
        raise LaunchError(f"--cpu-mask and --cpu-range name none of this process's CPUs: {offered}")
    return [core for core in masked if core]


def _nth_part(cores: Sequence[Core], index: int, n_parts: int) -> Sequence[Core]:
    if n_parts > len(cores):
        return [cores[index % len(cores)]]
    return cores[len(cores) * index // n_parts : len(cores) * (index + 1) // n_parts]


def _logical_cpus(cores: Sequence[Core]) -> tuple[int, ...]:
    return tuple(sorted(chain.from_iterable(cores)))
