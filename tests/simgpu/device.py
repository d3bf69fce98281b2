"""Simulated GPUs, on which unchanged llama.cpp runs, and so both slotpool and llama-server.

They show discovery, placement, host time, bytes copied and reads that come too early. They show
nothing of kernels, CUDA graphs or the cost of attention.
"""

import hashlib
import os
import struct
import subprocess
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path
from typing import NamedTuple

from scripts import native

_FOLDER = Path(__file__).parent
_COUNTS = struct.Struct("4q")
CARDS = {  # by their gigabytes, with the MiB that each has free
    "8": (7500,),
    "24": (23500,),
    "2x24": (23500,) * 2,
    "4x24": (23500,) * 4,
    "24+12": (23500, 11500),
    "80": (80500,),
    "8x80": (80500,) * 8,
}


class Counts(NamedTuple):
    """Totals of all processes that were given one file."""

    passes: int
    busy_us: int
    bytes_up: int
    bytes_down: int

    @classmethod
    def read(cls, path: Path) -> "Counts":
        return cls(*_COUNTS.unpack(path.read_bytes()))

    def since(self, before: "Counts") -> "Counts":
        return Counts(*(now - then for now, then in zip(self, before, strict=True)))


@dataclass(frozen=True)
class SimulatedGpus:
    mib: tuple[int, ...] = (4096,)  # of each card
    computes: bool = True  # with the CPU's kernels; if not, logits are noise and no weight is read
    step_us: int = 500  # a pass ends this long after its launch,
    token_us: int = 50  # and this much later for each token
    gb_s: int = 25  # between host and device
    kv_rows: bool = True  # cards before Turing lack this attention
    backend: str = "CUDA"  # or ROCm, or Vulkan
    n_integrated: int = 0  # the first cards
    hidden_mib: int = 0  # that a card reports as free, and does not give
    counts: Path | None = None  # an existing file, for `Counts.read`

    @property
    def environment(self) -> dict[str, str]:
        counted = {"SIM_COUNTS": str(self.counts)} if self.counts else {}
        return counted | {
            "GGML_BACKEND_PATH": str(plug_in()),
            "PATH": f"{_FOLDER}{os.pathsep}{os.environ['PATH']}",  # for nvidia-smi
            "SIM_MIB": ",".join(map(str, self.mib)),
            "SIM_BACKEND": self.backend,
            "SIM_INTEGRATED": str(self.n_integrated),
            "SIM_HIDDEN_MIB": str(self.hidden_mib),
            "SIM_COMPUTE": str(int(self.computes)),
            "SIM_STEP_US": str(self.step_us),
            "SIM_TOKEN_US": str(self.token_us),
            "SIM_GB_S": str(self.gb_s),
            "SIM_NO_KV_ROWS": str(int(not self.kv_rows)),
        }


def plug_in() -> Path:
    """Compiled on first use. It binds to whichever ggml the loading process has."""
    source = _FOLDER / "simgpu.c"

    def build(scratch: Path, _log: Path) -> Path:
        ggml = native.llama_cpp_tree() / "ggml"
        libraries = distribution(native.PACKAGE).locate_file("llama_cpp/lib")
        flags = ["-O2", "-shared", "-fPIC", f"-I{ggml}/include", f"-I{ggml}/src", f"-L{libraries}"]
        target = scratch / "simgpu.so"
        subprocess.run(["cc", *flags, source, "-lggml-base", "-lggml", "-o", target], check=True)
        return target

    digest = hashlib.sha256(source.read_bytes()).hexdigest()[:12]
    return native.cached(f"simgpu-{native.pinned_version()}-{digest}.so", build)
