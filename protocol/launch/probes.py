"""The requests that a launcher sends to a probe, and a download's progress."""

from dataclasses import dataclass

from protocol.launch.facts import Gpu
from protocol.launch.layout import Demand, Machine
from protocol.launch.spec import HeldFile


@dataclass(frozen=True, slots=True)
class PlacementRequest:
    """Launcher to probe: place these models on this machine."""

    demands: tuple[Demand, ...]
    machine: Machine
    held: tuple[HeldFile, ...]

    @property
    def shown(self) -> list[Gpu]:
        """The GPUs that the probe may see: those with no error."""
        return [gpu for gpu in self.machine.gpus if not gpu.error]


@dataclass(frozen=True, slots=True)
class DownloadRequest:
    """Gateway to probe: download a model from the hub."""

    repo: str  # as for -hf
    sidecars: tuple[str, ...]
    token: str


@dataclass(frozen=True, slots=True)
class DownloadProgress:
    """Probe to gateway: how many bytes of one file are downloaded. The first names no file."""

    name: str  # under which the model will be listed
    file: str = ""
    done: int = 0
    total: int = 0
