"""What short-lived children find out for the launcher."""

from dataclasses import dataclass

from worker.models.header import Header


class LaunchError(Exception):
    """The command cannot start. The message says why, in one line."""


@dataclass(frozen=True, slots=True)
class ModelFiles:
    path: str
    header: Header
    draft_path: str = ""
    draft_header: Header | None = None


@dataclass(frozen=True, slots=True)
class Gpu:
    name: str  # as llama-server's --device spells it
    description: str = ""
    free: int = 0
    cores: tuple[int, ...] = ()  # those near it
    selector: str = ""  # its entry in CUDA_VISIBLE_DEVICES; empty for another back end
    error: str = ""
    kv_rows: bool = True  # whether attention in a unified cache reads only a sequence's own cells


@dataclass(frozen=True, slots=True)
class Sighting:
    """What one process sees."""

    gpus: tuple[Gpu, ...]
    cuda_build: bool
