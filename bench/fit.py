"""Where slotpool and llama-server put hollow models, on sets of simulated cards.

python -m bench.fit [MODEL ...]
"""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from unittest.mock import patch

from bench.hollow_model import write_hollow_model
from bench.shapes import SHAPES
from gateway.control.launcher.discovery import discover
from gateway.control.launcher.probes import arrange_models
from protocol.launch.facts import ModelFiles
from protocol.launch.layout import MIB, Demand, Layout, Machine
from protocol.launch.model import ModelSettings
from scripts import native
from tests.simgpu.device import CARDS, SimulatedGpus
from worker.models.header import read_header

_RAM = 2**40  # so that every model may spill: llama-server's fit does not look at RAM


async def _ours(model: Path) -> Sequence[Layout]:
    demand = Demand(ModelSettings(model=str(model)), ModelFiles(str(model), read_header(model)))
    return (await arrange_models([demand], Machine(tuple(await discover()), _RAM), ())).workers[0]


_MODELS = """
    llama-8b llama-70b qwen3-30b-a3b gemma3-27b qwen3.5-27b gpt-oss-120b deepseek-v3
""".split()  # noqa: SIM905


def _peers(model: Path, n_cards: int) -> tuple[int, int]:
    """Its weights on the GPUs, and the least that it leaves on one, as its router asks a child."""
    role = {"LLAMA_SERVER_CHILD_ROLE": "measure", "LLAMA_SERVER_ROUTER_PORT": "1"}
    devices = ",".join(f"CUDA{n}" for n in range(n_cards))
    command = [str(native.peer()), "-m", str(model), "-dev", devices]
    said = subprocess.run(command, env=os.environ | role, capture_output=True, check=True).stdout
    fitted = json.loads(said[said.index(b"{") :])["payload"]["max"]
    cards = [device for device in fitted["devices"] if device["kind"] == "device"]
    left = min(card["free"] - card["model"] - card["context"] - card["compute"] for card in cards)
    return sum(card["model"] for card in cards), left


def main() -> None:
    print("| Model | Cards | Workers | MiB on GPUs | The peer's | Least left | The peer's |")
    print("|---" * 7 + "|")
    n_behind = 0
    for name in sys.argv[1:] or _MODELS:
        with tempfile.TemporaryDirectory() as folder:
            model = write_hollow_model(Path(folder, f"{name}.gguf"), SHAPES[name])
            for cards, mib in CARDS.items():
                with patch.dict(os.environ, SimulatedGpus(mib, computes=False).environment):
                    workers, (theirs, spare) = asyncio.run(_ours(model)), _peers(model, len(mib))
                ours = min(sum(used.weights for used in each.measured[:-1]) for each in workers)
                n_behind += ours // MIB < theirs // MIB and spare >= 0
                left = min(gpu.free - w.usage[gpu.name].own for w in workers for gpu in w.gpus)
                figures = len(workers), *(n // MIB for n in (ours, theirs, left, spare))
                print(f"| {name} | {cards} | {' | '.join(f'{n:,}' for n in figures)} |", flush=True)
    print(f"\nSimulated. The peer fits more on the GPUs in {n_behind} cases.")


if __name__ == "__main__":
    main()
