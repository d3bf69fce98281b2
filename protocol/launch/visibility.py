"""Restricts a child process to some of the GPUs, and names them as that child sees them."""

import os
from collections.abc import Sequence

from protocol.launch.backends import NO_GPUS, VARIABLES
from protocol.launch.facts import Gpu
from protocol.launch.layout import HOST, Group, label
from protocol.launch.spec import Placement


def visibility_environment(gpus: Sequence[Gpu]) -> dict[str, str]:
    """Return the environment variables that hide all other GPUs from a child.

    If a GPU has no selector, its back end's variable is left as the child inherits it.
    """
    environment = dict(NO_GPUS)
    for backend in {gpu.backend for gpu in gpus} & VARIABLES.keys():
        selectors = [gpu.selector for gpu in gpus if gpu.backend == backend]
        if all(selectors):
            environment[VARIABLES[backend]] = ",".join(selectors)
        else:
            environment.pop(VARIABLES[backend], None)
            if backend == "ROCm":  # whose user may have set CUDA's variable
                environment.pop(VARIABLES["CUDA"], None)
    return environment


def device_name_in_child(gpu: Gpu, shown: Sequence[Gpu]) -> str:
    """Return ggml's name for a GPU in a child that sees only the GPUs in `shown`."""
    same_backend = [each for each in shown if each.backend == gpu.backend]
    number = [each.name for each in same_backend].index(gpu.name)
    return f"{gpu.backend}{number}" if all(each.selector for each in same_backend) else gpu.name


def make_placement(
    gpus: Group, draft_gpus: Group = (), shown: Sequence[Gpu] = (), projector_gpus: Group = ()
) -> Placement:
    """Return the placement of a child that sees the GPUs in `shown`, or by default only its own."""
    shown = shown or list(dict.fromkeys(gpus + draft_gpus + projector_gpus))
    return Placement(
        label=label(gpus) or HOST,
        devices=tuple(device_name_in_child(gpu, shown) for gpu in gpus),
        draft_devices=tuple(device_name_in_child(gpu, shown) for gpu in draft_gpus),
        environment=tuple(visibility_environment(shown).items()),
        kv_rows=all(gpu.kv_rows for gpu in gpus),
        projector_device="".join(device_name_in_child(gpu, shown) for gpu in projector_gpus),
    )


def inherited_devices(backend: str) -> str | None:
    """Return this process's list of visible devices for a back end, or None if it has none."""
    visible = os.environ.get(VARIABLES[backend])
    if backend == "ROCm" and not visible:  # HIP then reads CUDA's variable
        return os.environ.get(VARIABLES["CUDA"]) or None
    return visible
