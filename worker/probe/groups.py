"""Groups GPUs into workers: as the flags say, or else the fewest that hold the model."""

import re
from collections.abc import Callable, Mapping, Sequence

from protocol.launch.facts import Gpu, LaunchError
from protocol.launch.layout import Demand, Group
from protocol.launch.model import ModelSettings, SplitMode


def wants_gpus(settings: ModelSettings) -> bool:
    return not (_is_none(settings.devices) or settings.n_gpu_layers == 0)


def chosen_gpus(settings: ModelSettings, gpus: Sequence[Gpu]) -> list[Gpu]:
    """Return the GPUs that the flags allow. By default, discrete ones exclude integrated ones."""
    if not wants_gpus(settings):
        return []
    if settings.devices:
        return list(find_gpus("--device", settings.devices, gpus))
    if settings.gpus and max(settings.gpus) >= len(gpus):
        raise LaunchError(f"--gpus names number {max(settings.gpus)}, but {_describe_gpus(gpus)}")
    discrete = [gpu for gpu in gpus if not gpu.integrated]
    chosen = [gpus[number] for number in settings.gpus] or discrete or list(gpus)
    main = settings.main_gpu
    uses_one_gpu = _given_group_size(settings) <= 1 and settings.split_mode is SplitMode.NONE
    if chosen and uses_one_gpu and main is not None:
        if main >= len(chosen):
            raise LaunchError(f"--main-gpu names number {main}, but {_describe_gpus(gpus)}")
        return [chosen[main]]
    return chosen


def draft_group(demand: Demand, worker_gpus: Group, gpus: Sequence[Gpu]) -> Group:
    """Return the draft model's GPUs: by default the worker's first, as one is the quickest."""
    settings = demand.settings
    drafts = settings.draft_model or demand.files.draft_path
    if not drafts or _is_none(settings.draft_devices) or settings.draft_gpu_layers == 0:
        return ()
    return find_gpus("--device-draft", settings.draft_devices, gpus) or worker_gpus[:1]


def projector_group(demand: Demand, worker_gpus: Group, gpus: Sequence[Gpu]) -> Group:
    """Return the projector's GPU, if it has one: by default the worker's first."""
    settings = demand.settings
    names = (settings.projector_device,) if settings.projector_device else ()
    if not (demand.files.projector_path and settings.projector_offload) or _is_none(names):
        return ()
    return find_gpus("--mmproj-device", names, gpus) or worker_gpus[:1]


def find_gpus(flag: str, names: Sequence[str], gpus: Sequence[Gpu]) -> Group:
    """Return the GPUs that a flag names. Raise LaunchError for an unknown or unusable one."""
    by_name = {gpu.name.lower(): gpu for gpu in gpus}
    for name in names:
        if name.lower() not in by_name:
            raise LaunchError(f"{flag} names {name}, but {_describe_gpus(gpus)}")
        if error := by_name[name.lower()].error:
            raise LaunchError(f"{flag} names {name}, which is not usable: {error}")
    return tuple(dict.fromkeys(by_name[name.lower()] for name in names))


def group_gpus(
    settings: ModelSettings,
    gpus: Sequence[Gpu],
    free_bytes: Mapping[str, int],
    holds_model: Callable[[Group], bool],
) -> list[Group]:
    """Divide the chosen GPUs into groups, one for each worker. The CPU is one empty group."""
    chosen = chosen_gpus(settings, gpus)
    usable = [gpu for gpu in chosen if not gpu.error]
    if chosen and not usable:
        bad = chosen[0]
        raise LaunchError(f"no GPU is usable ({bad.name}: {bad.error}); pass -ngl 0 for the CPU")
    size = len(usable) if settings.devices else _given_group_size(settings)
    n_gpus = size if usable else 0
    if len(settings.tensor_split) > max(n_gpus, 1):
        raise LaunchError(
            f"--tensor-split has {len(settings.tensor_split)} shares, but a worker has"
            f" {n_gpus} GPUs; set --gpus-per-worker or --device"
        )
    if wants_gpus(settings) and size > max(len(usable), 1):
        raise LaunchError(f"a worker needs {size} GPUs of those chosen, but {_describe_gpus(gpus)}")
    if not usable:
        return [()]
    if size > 1 and settings.split_mode is SplitMode.NONE:  # llama.cpp uses only the main GPU.
        main = settings.main_gpu or 0
        if main >= size:
            raise LaunchError(f"--main-gpu names number {main}, but a worker has {size} GPUs")
        return [(group[main],) for group in _split_into_groups(usable, size)]
    if size:
        return _split_into_groups(usable, size)
    if settings.split_mode is SplitMode.TENSOR:  # It is for speed, even if one GPU would do.
        return _split_into_groups(usable, max(len(usable) // max(settings.workers, 1), 1))
    return _group_by_memory(settings, usable, free_bytes, holds_model)


def _group_by_memory(
    settings: ModelSettings,
    usable: Sequence[Gpu],
    free_bytes: Mapping[str, int],
    holds_model: Callable[[Group], bool],
) -> list[Group]:
    """Return the smallest groups that hold the model, or else groups as large as allowed."""
    usable = [gpu for gpu in usable if free_bytes[gpu.name] > 0] or usable
    by_memory = sorted(usable, key=lambda gpu: -round(free_bytes[gpu.name] / 2**30))
    min_workers = max(settings.workers, 1)
    min_size = min(_min_group_size(settings), len(usable))
    max_size = 1 if settings.split_mode is SplitMode.NONE else max(len(usable) // min_workers, 1)
    sizes = range(min_size, max_size + 1)

    def in_order(group: Sequence[Gpu]) -> Group:
        return tuple(sorted(group, key=usable.index))

    def holds(group: Sequence[Gpu]) -> bool:
        return holds_model(in_order(group))

    greedy = _take_groups(by_memory, sizes, holds, best_fit=False)
    best_fit = _take_groups(by_memory, sizes, holds, best_fit=True)
    found = max(greedy, best_fit, key=len)
    if len(found) < min(min_workers, len(usable)):
        found = _split_into_groups(by_memory, max(max_size, min_size))
    best = [in_order(group) for group in found[: settings.workers or None]]
    return sorted(best, key=lambda group: usable.index(group[0]))


def _take_groups(
    by_memory: Sequence[Gpu], sizes: range, holds: Callable[[Sequence[Gpu]], bool], best_fit: bool
) -> list[Group]:
    """Take groups of each size in turn from the GPUs with the most memory, while they hold.

    With `best_fit`, a group ends with the smallest GPU that will do, which may leave enough for
    another group.
    """
    groups = []
    left = list(by_memory)
    for size in sizes:
        while len(left) >= size and holds(left[:size]):
            group = left[:size]
            if best_fit and size > 1:
                smallest_first = reversed(left[size - 1 :])
                group[-1] = next(gpu for gpu in smallest_first if holds([*group[:-1], gpu]))
            groups.append(tuple(group))
            left = [gpu for gpu in left if gpu not in group]
    return groups


def _split_into_groups(gpus: Sequence[Gpu], size: int) -> list[Group]:
    """Cut the GPUs into consecutive groups of `size`, and drop any that are left over."""
    return [tuple(gpus[at : at + size]) for at in range(0, len(gpus) - size + 1, size)]


def _given_group_size(settings: ModelSettings) -> int:
    """Return the GPUs per worker that the flags set, or 0. As in llama-server, -ts sets it too."""
    given = settings.gpus_per_worker
    n_shares = len(settings.tensor_split)
    return n_shares if given <= 1 < n_shares else given


def _min_group_size(settings: ModelSettings) -> int:
    """Return the fewest GPUs that a worker needs in order to have every one that -ot names."""
    numbers = [re.search(r"\d{1,2}$", buffer) for _, buffer in settings.tensor_overrides]
    return max((int(number[0]) + 1 for number in numbers if number), default=1)


def _is_none(names: Sequence[str]) -> bool:
    return [name.lower() for name in names] == ["none"]


def _describe_gpus(gpus: Sequence[Gpu]) -> str:
    return f"this machine offers {', '.join(gpu.name for gpu in gpus) or 'no GPU'}"
