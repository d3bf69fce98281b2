"""How a child sees some of the GPUs, and no others."""

import os
from collections.abc import Sequence

from protocol.launch.backends import NO_GPUS, VARIABLES
from protocol.launch.facts import Gpu
from protocol.launch.layout import HOST, Group, label
from protocol.launch.spec import Placement


def showing(gpus: Sequence[Gpu]) -> dict[str, str]:
    """Variables to set. For a GPU with no selector, the inherited one is left as it is."""
    environment = dict(NO_GPUS)
    for backend in {gpu.backend for gpu in gpus} & VARIABLES.keys():
        selectors = [gpu.selector for gpu in gpus if gpu.backend == backend]
        environment[VARIABLES[backend]] = ",".join(selectors)
        if not all(selectors):
            del environment[VARIABLES[backend]]
            if backend == "ROCm":  # whose user may have set CUDA's variable
                environment.pop(VARIABLES["CUDA"], None)
    return environment


def name_among(gpu: Gpu, shown: Sequence[Gpu]) -> str:
    """What ggml calls it in such a child."""
    own = [each for each in shown if each.backend == gpu.backend]
    number = [each.name for each in own].index(gpu.name)
    return f"{gpu.backend}{number}" if all(each.selector for each in own) else gpu.name


def isolated(
    gpus: Group, draft_gpus: Group = (), shown: Sequence[Gpu] = (), projector_gpus: Group = ()
) -> Placement:
    """For a child that sees its own GPUs, or else those that are `shown`."""
    shown = shown or list(dict.fromkeys(gpus + draft_gpus + projector_gpus))
    return Placement(
        label=label(gpus) or HOST,
        devices=tuple(name_among(gpu, shown) for gpu in gpus),
        draft_devices=tuple(name_among(gpu, shown) for gpu in draft_gpus),
        environment=tuple(showing(shown).items()),
        kv_rows=all(gpu.kv_rows for gpu in gpus),
        projector_device="".join(name_among(gpu, shown) for gpu in projector_gpus),
    )


def inherited(backend: str) -> str | None:
    own = os.environ.get(VARIABLES[backend])
    return (own or os.environ.get(VARIABLES["CUDA"]) or None) if backend == "ROCm" else own
