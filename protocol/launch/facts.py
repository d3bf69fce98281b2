"""What short-lived children find out for the launcher."""

from dataclasses import dataclass

from protocol.launch.header import Header
from protocol.launch.speculation import DraftFiles


class LaunchError(Exception):
    """The command cannot start. The message says why, in one line."""


@dataclass(frozen=True, slots=True)
class ModelFiles:
    path: str
    header: Header
    draft_path: str = ""
    draft_header: Header | None = None
    adapters: tuple[Header, ...] = ()
    projector_path: str = ""
    projector_header: Header | None = None

    @property
    def tokenizer_bytes(self) -> int:
        """It loads a copy of the projector, to count the cells of images."""
        return self.projector_header.weights_bytes if self.projector_header else 0

    @property
    def for_drafts(self) -> DraftFiles:
        if not (draft := self.draft_header):
            return DraftFiles(self.header.has_head)
        return DraftFiles(self.header.has_head, draft.has_head, draft.runs_alone, draft.recurrent)


@dataclass(frozen=True, slots=True)
class Gpu:
    name: str  # as llama-server's --device spells it
    description: str = ""
    free: int = 0
    cores: tuple[int, ...] = ()  # those near it
    selector: str = ""  # its entry in its back end's list of visible devices, if it has one
    error: str = ""
    kv_rows: bool = True  # whether attention in a unified cache reads only a sequence's own cells
    backend: str = "CUDA"
    pci_id: str = ""
    integrated: bool = False


@dataclass(frozen=True, slots=True)
class DeviceList:
    """What one process sees."""

    gpus: tuple[Gpu, ...]
    backends: tuple[str, ...]
