"""The input and output of placement, which chooses each worker's GPUs and sizes."""

from collections.abc import Callable
from dataclasses import dataclass

from protocol.launch.facts import Gpu, ModelFiles
from protocol.launch.model import ModelSettings
from protocol.launch.spec import Offload, Sizes

HOST = "CPU"  # stands for the host's RAM among the names of devices
MIB = 2**20

Group = tuple[Gpu, ...]  # the GPUs of one worker; none for a CPU worker


@dataclass(frozen=True, slots=True)
class Machine:
    """The GPUs and the RAM on which models may be placed."""

    gpus: tuple[Gpu, ...]
    free_ram: int

    @property
    def free(self) -> dict[str, int]:
        """The free bytes of each device, by name."""
        return {gpu.name: gpu.free for gpu in self.gpus} | {HOST: self.free_ram}


@dataclass(frozen=True, slots=True)
class Demand:
    """A model to place. `n_ctx` and `groups` are set for one that already has workers."""

    settings: ModelSettings
    files: ModelFiles
    n_ctx: int = 0  # that each slot must have
    groups: tuple[tuple[str, ...], ...] = ()  # the names of each worker's GPUs
    share: float = 1  # the part of a device that it may fill, unless a useful context needs more


@dataclass(frozen=True, slots=True)
class Footprint:
    """One worker's bytes on one device."""

    weights: int = 0
    cache: int = 0  # keys, values and recurrent states
    compute: int = 0
    mapped: int = 0  # the part of the weights that stays in the file's pages, which workers share

    @property
    def own(self) -> int:
        """The bytes that this worker does not share with others."""
        return self.weights - self.mapped + self.cache + self.compute


@dataclass(frozen=True, slots=True)
class Layout:
    """The GPUs, sizes and measured memory of one worker."""

    gpus: Group
    draft_gpus: Group
    sizes: Sizes
    offload: Offload
    measured: tuple[Footprint, ...] = ()  # on `all_gpus`, and then on the host
    projector_gpus: Group = ()  # one at the most

    @property
    def all_gpus(self) -> Group:
        return tuple(dict.fromkeys(self.gpus + self.draft_gpus + self.projector_gpus))

    @property
    def usage(self) -> dict[str, Footprint]:
        """The worker's footprint on each device, by name."""
        return dict(zip([*(gpu.name for gpu in self.all_gpus), HOST], self.measured, strict=True))


@dataclass(frozen=True, slots=True)
class Arrangement:
    """Probe to launcher: the layout of every worker, in answer to a `PlacementRequest`."""

    workers: tuple[tuple[Layout, ...], ...]  # of each model
    left: tuple[tuple[str, int], ...]  # bytes that then stay free on each device
    warnings: tuple[str, ...]


Measure = Callable[[Demand, Layout], tuple[Footprint, ...]]
"""Measures a worker's memory on each device. The same arguments always give the same result."""


def label(gpus: Group | list[Gpu]) -> str:
    """Join the names of GPUs, as in CUDA0,CUDA1."""
    return ",".join(gpu.name for gpu in gpus)


def format_mib(n_bytes: int) -> str:
    """Format bytes as MiB for a message."""
    return f"{round(n_bytes / MIB):,} MiB"
