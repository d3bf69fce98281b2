"""Which GPUs work together: as the flags say, or else the fewest that hold the model."""

import re
from collections.abc import Callable, Mapping, Sequence

from protocol.launch.facts import Gpu, LaunchError
from protocol.launch.layout import Demand, Group
from protocol.launch.model import ModelSettings, SplitMode

Holds = Callable[[Group], bool]


def wants_gpus(settings: ModelSettings) -> bool:
    return not (_is_none(settings.devices) or settings.n_gpu_layers == 0)


def chosen_gpus(settings: ModelSettings, gpus: Sequence[Gpu]) -> list[Gpu]:
    """Those that the flags allow. An integrated one must be named to work beside a discrete one."""
    if not wants_gpus(settings):
        return []
    if settings.devices:
        return list(named("--device", settings.devices, gpus))
    if settings.gpus and max(settings.gpus) >= len(gpus):
        raise LaunchError(f"--gpus names number {max(settings.gpus)}, but {_offer(gpus)}")
    discrete = [gpu for gpu in gpus if not gpu.integrated]
    chosen = [gpus[number] for number in settings.gpus] or discrete or list(gpus)
    main, alone = settings.main_gpu, _given_size(settings) <= 1
    if chosen and alone and settings.split_mode is SplitMode.NONE and main is not None:
        if main >= len(chosen):
            raise LaunchError(f"--main-gpu names number {main}, but {_offer(gpus)}")
        return [chosen[main]]
    return chosen


def draft_group(demand: Demand, own: Group, gpus: Sequence[Gpu]) -> Group:
    """A small model is quickest on one GPU."""
    settings = demand.settings
    drafts = settings.draft_model or demand.files.draft_path
    if not drafts or _is_none(settings.draft_devices) or settings.draft_gpu_layers == 0:
        return ()
    return named("--device-draft", settings.draft_devices, gpus) or own[:1]


def projector_group(demand: Demand, own: Group, gpus: Sequence[Gpu]) -> Group:
    settings = demand.settings
    names = (settings.projector_device,) if settings.projector_device else ()
    if not (demand.files.projector_path and settings.projector_offload) or _is_none(names):
        return ()
    return named("--mmproj-device", names, gpus) or own[:1]


def named(flag: str, names: Sequence[str], gpus: Sequence[Gpu]) -> Group:
    by_name = {gpu.name.lower(): gpu for gpu in gpus}
    for name in names:
        if name.lower() not in by_name:
            raise LaunchError(f"{flag} names {name}, but {_offer(gpus)}")
        if error := by_name[name.lower()].error:
            raise LaunchError(f"{flag} names {name}, which is not usable: {error}")
    return tuple(dict.fromkeys(by_name[name.lower()] for name in names))


def group_gpus(
    settings: ModelSettings, gpus: Sequence[Gpu], free_bytes: Mapping[str, int], holds: Holds
) -> list[Group]:
    """Distinct groups of the chosen GPUs. If none holds the model, they are as large as allowed."""
    chosen = chosen_gpus(settings, gpus)
    usable = [gpu for gpu in chosen if not gpu.error]
    if chosen and not usable:
        bad = chosen[0]
        raise LaunchError(f"no GPU is usable ({bad.name}: {bad.error}); pass -ngl 0 for the CPU")
    size = len(usable) if settings.devices else _given_size(settings)
    if len(settings.tensor_split) > max(size if usable else 0, 1):
        raise LaunchError(
            f"--tensor-split has {len(settings.tensor_split)} shares, but a worker has"
            f" {size if usable else 0} GPUs; set --gpus-per-worker or --device"
        )
    if wants_gpus(settings) and size > max(len(usable), 1):
        raise LaunchError(f"a worker needs {size} GPUs of those chosen, but {_offer(gpus)}")
    if not usable:
        return [()]
    if size > 1 and settings.split_mode is SplitMode.NONE:  # llama.cpp uses only the main one
        if (main := settings.main_gpu or 0) >= size:
            raise LaunchError(f"--main-gpu names number {main}, but a worker has {size} GPUs")
        return [(group[main],) for group in _in_turn(usable, size)]
    if size:
        return _in_turn(usable, size)
    if settings.split_mode is SplitMode.TENSOR:  # it is asked for speed, even if one GPU would do
        return _in_turn(usable, max(len(usable) // max(settings.workers, 1), 1))
    usable = [gpu for gpu in usable if free_bytes[gpu.name] > 0] or usable
    roomiest = sorted(usable, key=lambda gpu: -round(free_bytes[gpu.name] / 2**30))
    most = 1 if settings.split_mode is SplitMode.NONE else len(usable) // max(settings.workers, 1)
    sizes = range(min(_least_size(settings), len(usable)), max(most, 1) + 1)

    def in_order(group: Sequence[Gpu]) -> Group:
        return tuple(sorted(group, key=usable.index))

    found = max(
        (_smallest(roomiest, sizes, lambda g: holds(in_order(g)), thrifty) for thrifty in (0, 1)),
        key=len,
    )
    if len(found) < min(max(settings.workers, 1), len(usable)):
        found = _in_turn(roomiest, max(most, sizes.start))
    best = [in_order(group) for group in found[: settings.workers or None]]
    return sorted(best, key=lambda group: usable.index(group[0]))


def _smallest(roomiest: Sequence[Gpu], sizes: range, holds: Holds, thrifty: int) -> list[Group]:
    """A thrifty group ends with the smallest GPU that will do, and may leave enough for another."""
    groups, left = [], list(roomiest)
    for size in sizes:
        while len(left) >= size and holds(tuple(left[:size])):
            lasts = left[size - 1 :][::-1] if thrifty and size > 1 else [left[size - 1]]
            groups.append(next(g for last in lasts if holds(g := (*left[: size - 1], last))))
            left = [gpu for gpu in left if gpu not in groups[-1]]
    return groups


def _in_turn(gpus: Sequence[Gpu], size: int) -> list[Group]:
    return [tuple(gpus[at : at + size]) for at in range(0, len(gpus) - size + 1, size)]


def _given_size(settings: ModelSettings) -> int:
    """llama-server's users set it by the number of shares."""
    given, n_shares = settings.gpus_per_worker, len(settings.tensor_split)
    return n_shares if given <= 1 < n_shares else given


def _least_size(settings: ModelSettings) -> int:
    """-ot can name a worker's second GPU, or a later one."""
    numbers = [re.search(r"\d{1,2}$", buffer) for _, buffer in settings.tensor_overrides]
    return max((int(number[0]) + 1 for number in numbers if number), default=1)


def _is_none(names: Sequence[str]) -> bool:
    return [name.lower() for name in names] == ["none"]


def _offer(gpus: Sequence[Gpu]) -> str:
    return f"this machine offers {', '.join(gpu.name for gpu in gpus) or 'no GPU'}"
