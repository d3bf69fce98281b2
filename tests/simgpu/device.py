"""Simulated GPUs, on which unchanged llama.cpp runs, and so both slotpool and llama-server.

They show discovery, placement, host time, bytes copied and reads that come too early. Each op takes
the time that its bytes and arithmetic would take on a named card. No CUDA kernel runs.
"""

import hashlib
import os
import struct
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gateway.engines.cache import cached
from gateway.engines.sources import BINDINGS_VERSION
from protocol.launch.engine import find_engine
from scripts import native
from tests.simgpu.cards import TEST_CARD, Card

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
    busy_us: int  # in kernels; copies do not count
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
    card: Card = TEST_CARD
    kv_rows: bool = True  # cards before Turing lack this attention
    backend: str = "CUDA"  # or ROCm, or Vulkan
    n_integrated: int = 0  # the first cards
    hidden_mib: int = 0  # that a card reports as free, and does not give
    counts: Path | None = None  # an existing file, for `Counts.read`

    @property
    def environment(self) -> dict[str, str]:
        counted = {"SIM_COUNTS": str(self.counts)} if self.counts else {}
        preloaded = {} if self.computes else {"LD_PRELOAD": str(_compiled("hollow.c"))}
        return {
            **counted,
            **preloaded,
            **self.card.environment,
            "GGML_BACKEND_PATH": str(plug_in()),
            "PATH": f"{_FOLDER}{os.pathsep}{os.environ['PATH']}",  # for nvidia-smi
            "SIM_MIB": ",".join(map(str, self.mib)),
            "SIM_BACKEND": self.backend,
            "SIM_INTEGRATED": str(self.n_integrated),
            "SIM_HIDDEN_MIB": str(self.hidden_mib),
            "SIM_COMPUTE": str(int(self.computes)),
            "SIM_NO_KV_ROWS": str(int(not self.kv_rows)),
        }


def plug_in() -> Path:
    """The ggml back end. It binds to whichever ggml the loading process has."""
    return _compiled("simgpu.c", "prices.c", libraries=("-lggml-base", "-lggml", "-lm"))


def _compiled(*names: str, libraries: tuple[str, ...] = ()) -> Path:
    """Compile these files into a shared library, on first use."""
    sources = [_FOLDER / name for name in names]

    def build(scratch: Path, _log: Path) -> Path:
        ggml = native.llama_cpp_tree() / "ggml"
        folder = find_engine().path
        flags = ["-O2", "-shared", "-fPIC", f"-I{ggml}/include", f"-I{ggml}/src", f"-L{folder}"]
        target = scratch / "library.so"
        subprocess.run(["cc", *flags, *sources, *libraries, "-o", target], check=True)
        return target

    text = b"".join(path.read_bytes() for path in [*sources, *sorted(_FOLDER.glob("*.h"))])
    digest = hashlib.sha256(text).hexdigest()[:12]
    return cached(f"sim-{sources[0].stem}-{BINDINGS_VERSION}-{digest}.so", build)
