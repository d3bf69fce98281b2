"""What probes report to the launcher about a model's files and the machine's GPUs."""

from dataclasses import dataclass

from protocol.launch.header import Header
from protocol.launch.speculation import DraftFiles


class LaunchError(Exception):
    """The command cannot start. The message says why, in one line."""


@dataclass(frozen=True, slots=True)
class ModelFiles:
    """Probe to launcher: the local paths and GGUF headers of all that a model needs."""

    path: str
    header: Header
    draft_path: str = ""
    draft_header: Header | None = None
    adapters: tuple[Header, ...] = ()
    projector_path: str = ""
    projector_header: Header | None = None

    @property
    def tokenizer_bytes(self) -> int:
        """The memory of the tokenizer's copy of the projector, which counts images' cells."""
        return self.projector_header.weights_bytes if self.projector_header else 0

    @property
    def for_drafts(self) -> DraftFiles:
        """The facts from which the draft sources are chosen."""
        draft = self.draft_header
        if draft is None:
            return DraftFiles(self.header.has_head)
        return DraftFiles(self.header.has_head, draft.has_head, draft.runs_alone, draft.recurrent)


@dataclass(frozen=True, slots=True)
class Gpu:
    """One GPU, as a probe found it."""

    name: str  # as in llama-server's --device
    description: str = ""
    free: int = 0  # bytes
    cores: tuple[int, ...] = ()  # the CPU cores near it
    selector: str = ""  # its entry in its back end's list of visible devices, if it has one
    error: str = ""
    kv_rows: bool = True  # whether attention in a unified cache reads only a sequence's own cells
    backend: str = "CUDA"
    pci_id: str = ""
    integrated: bool = False


@dataclass(frozen=True, slots=True)
class DeviceList:
    """Probe to launcher: the GPUs and back ends that llama.cpp sees in one process."""

    gpus: tuple[Gpu, ...]
    backends: tuple[str, ...]
    problems: tuple[str, ...] = ()  # why a back end failed to load or to start
