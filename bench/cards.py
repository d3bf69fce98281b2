"""The GPUs of a row, simulated or real, and the commands that serve a model on them."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from bench.client import BadReply
from bench.hollow_model import write_hollow_model
from bench.processes import Command, with_environment
from bench.rig import Rig
from bench.shapes import SHAPES
from tests.simgpu.cards import H100_PCIE, RTX_4090
from tests.simgpu.device import Counts, SimulatedGpus

H100 = SimulatedGpus(mib=(80_500,), computes=False, card=H100_PCIE)
DESKTOP = SimulatedGpus(mib=(23_500,), computes=False, card=RTX_4090)
ALL_LAYERS = ("-ngl", 999)  # so that a card that is too small fails, and no CPU is measured


def title_prefix(simulated: bool) -> str:
    return SimulatedCards.title if simulated else RealCard.title


@cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


@cache
def hollow_model(shape: str) -> Path:
    """Return a file with this model's shape and no weights, which lasts as long as the process."""
    return write_hollow_model(Path(_folder().name, f"{shape}.gguf"), SHAPES[shape])


class SimulatedCards:
    """Simulated GPUs of one kind. The same work takes the same time, whichever server sends it."""

    title = "simulated GPU: "

    def __init__(self, rig: Rig, shape: str, gpu: SimulatedGpus = H100, n_cards: int = 1) -> None:
        self._rig = rig
        self.model = hollow_model(shape)
        self.n_cards = n_cards
        self.mib = gpu.mib[0]
        self._counts = Path(_folder().name, "counts")
        self._counts.touch()
        self._gpus = replace(gpu, mib=gpu.mib * n_cards, counts=self._counts)

    def ours(self, *flags: object, n_workers: int | None = None) -> Command:
        """Return slotpool's command, by default with a worker on each card."""
        command = self._rig.slotpool_command(self.model, n_workers or self.n_cards, *flags)
        return self._on_cards(range(self.n_cards), command)

    def peers(self, *flags: object, n_workers: int | None = None) -> list[Command]:
        """Return the command of a llama-server in the place of each worker."""
        cards_per_worker = self.n_cards // (n_workers or self.n_cards)
        devices = ",".join(f"CUDA{n}" for n in range(cards_per_worker))
        program = self._rig.peer, "-m", self.model, "-dev", devices, "-t", 1, *flags
        firsts = range(0, self.n_cards, cards_per_worker)
        return [self._on_cards(range(first, first + cards_per_worker), program) for first in firsts]

    def counts(self) -> Counts:
        """Return the work that the cards have done so far."""
        return Counts.read(self._counts)

    def _on_cards(self, cards: Sequence[int], command: Command) -> Command:
        variables = self._gpus.environment | {"CUDA_VISIBLE_DEVICES": ",".join(map(str, cards))}
        return with_environment(variables, command)


class RealCard:
    """The machine's first GPU, with the model that the benchmark was given."""

    title = ""
    n_cards = 1

    def __init__(self, rig: Rig) -> None:
        if not rig.gpus:
            raise BadReply("this row needs a GPU, and none was found")
        self._rig = rig
        self.model = rig.model
        self.mib = rig.gpus[0].free >> 20

    def ours(self, *flags: object) -> Command:
        return self._rig.slotpool_command(self.model, 1, *ALL_LAYERS, *flags)

    def peers(self, *flags: object) -> list[Command]:
        return self._rig.peer_commands(self.model, 1, *ALL_LAYERS, *flags)

    def counts(self) -> Counts | None:
        return None


Cards = SimulatedCards | RealCard
