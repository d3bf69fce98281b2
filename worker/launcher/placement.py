"""Which devices and cores each worker gets: pure functions of what was found."""

import logging
from collections.abc import Sequence
from itertools import chain

from worker.launcher.facts import Gpu, LaunchError
from worker.launcher.host import Core, Cpus
from worker.settings.model import ModelSettings, SplitMode
from worker.settings.spec import Placement
from worker.settings.values import AUTO

log = logging.getLogger("slotpool")

Group = tuple[Gpu, ...]  # the GPUs of one worker; none for a CPU worker
GPU_THREADS = 4  # enough to feed a device


def wants_gpus(settings: ModelSettings) -> bool:
    asked_for_none = [name.lower() for name in settings.devices] == ["none"]
    return not (asked_for_none or settings.n_gpu_layers == 0)


def group_gpus(settings: ModelSettings, gpus: Sequence[Gpu]) -> list[Group]:
    """A group for each worker. More workers than groups share them in turn."""
    groups = _distinct_groups(settings, gpus) if wants_gpus(settings) else [()]
    if len(settings.tensor_split) > max(len(groups[0]), 1):
        raise LaunchError(
            f"--tensor-split has {len(settings.tensor_split)} shares, but a worker has"
            f" {len(groups[0])} GPUs; set --gpus-per-worker or --device"
        )
    return [groups[n % len(groups)] for n in range(settings.workers or len(groups))]


def _distinct_groups(settings: ModelSettings, gpus: Sequence[Gpu]) -> list[Group]:
    by_name = {gpu.name.lower(): gpu for gpu in gpus}
    found = f"this machine offers {', '.join(gpu.name for gpu in gpus) or 'no GPU'}"
    if settings.devices:
        if unknown := [name for name in settings.devices if name.lower() not in by_name]:
            raise LaunchError(f"--device names {unknown[0]}, but {found}")
        return [tuple(by_name[name.lower()] for name in settings.devices)]
    if settings.gpus and max(settings.gpus) >= len(gpus):
        raise LaunchError(f"--gpus names number {max(settings.gpus)}, but {found}")
    chosen = [gpus[number] for number in settings.gpus] or list(gpus)
    size = settings.gpus_per_worker
    if size == 1 and chosen:
        size = max(len(settings.tensor_split), 1)  # as llama-server users write a split
        if settings.split_mode is SplitMode.NONE and settings.main_gpu is not None:
            if settings.main_gpu >= len(chosen):
                raise LaunchError(f"--main-gpu names number {settings.main_gpu}, but {found}")
            chosen = chosen[settings.main_gpu : settings.main_gpu + 1]
    if size > len(chosen) and (gpus or size > 1):
        raise LaunchError(f"a worker needs {size} GPUs of those chosen, but {found}")
    if not chosen:
        if settings.n_gpu_layers != AUTO:
            log.warning("--n-gpu-layers is set, but no GPU was found: the model runs on the CPU")
        return [()]
    chosen.sort(key=lambda gpu: size > 1 and bool(gpu.error))  # a bad GPU spoils its whole group
    if left_over := chosen[len(chosen) - len(chosen) % size :]:
        log.warning("%s stay unused, as workers take %d GPUs each", _label(left_over), size)
    return [tuple(chosen[at : at + size]) for at in range(0, len(chosen) - size + 1, size)]


def place(workers: Sequence[tuple[Group, int]], cpus: Cpus) -> list[Placement]:
    """Place all workers of a host. Each comes with its GPUs and its -t."""
    on_cpu = [threads for group, threads in workers if not group]
    if len(on_cpu) > len(cpus.cores):
        log.warning("%d CPU workers must share %d cores", len(on_cpu), len(cpus.cores))
    shares = iter(_share(cpus.cores, len(on_cpu)))
    fair = max(cpus.quota // max(len(on_cpu), 1), 1)
    placements = []
    for group, threads in workers:
        if group:
            placements.append(_near(group, threads, cpus, len(workers)))
            continue
        cores = next(shares)
        own = _logical(cores)
        if threads > len(own):  # threads that spin for each other must not share a CPU
            own = _logical(cpus.cores)
        placements.append(
            Placement(cores=own, threads=threads if threads > 0 else min(len(cores), fair))
        )
    return placements


def _share(cores: Sequence[Core], n: int) -> list[Sequence[Core]]:
    if n > len(cores):
        return [[cores[worker % len(cores)]] for worker in range(n)]
    return [cores[len(cores) * w // n : len(cores) * (w + 1) // n] for w in range(n)]


def _near(group: Group, threads: int, cpus: Cpus, n_workers: int) -> Placement:
    near = set(chain.from_iterable(gpu.cores for gpu in group))
    cores = [core for core in cpus.cores if core[0] in near]
    if len(cores) < max(threads, 1):
        cores = list(cpus.cores)
    few = max(min(GPU_THREADS, len(cores), cpus.quota // n_workers), 1)
    return Placement(
        label=_label(group),
        devices=tuple(f"CUDA{n}" if gpu.selector else gpu.name for n, gpu in enumerate(group)),
        cuda_visible=",".join(gpu.selector for gpu in group if gpu.selector),
        cores=_logical(cores),
        threads=threads if threads > 0 else few,
        kv_rows=all(gpu.kv_rows for gpu in group),
    )


def _logical(cores: Sequence[Core]) -> tuple[int, ...]:
    return tuple(sorted(chain.from_iterable(cores)))


def _label(gpus: Sequence[Gpu]) -> str:
    return ",".join(gpu.name for gpu in gpus)
