"""What hashing a large model's file adds to its first start, and to its second."""

import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from random import Random

from bench.hollow_model import write_hollow_model
from bench.patches import with_costs, without_digests
from bench.processes import serving, with_environment
from bench.report import OURS, Metric, Target
from bench.rig import Rig
from bench.row import Contender, Row, Sample
from bench.shapes import SHAPES

FIRST = Metric("first start (s)", lower_is_better=True)
SECOND = Metric("second start (s)", lower_is_better=True)
_UNHASHED = f"{OURS} with no hashing"
_COSTS = with_costs([(1, 0.05), (512, 5.0)])  # given, since measuring them would dominate the start
_BLOCK_BYTES = 2**24


def row(rig: Rig) -> Row:
    shape = replace(SHAPES["qwen3-30b-a3b"], n_layers=rig.size(14, 1))

    def contender(family: str, environment: dict[str, str]) -> Contender:
        def measure(_: Random) -> Sample:
            with tempfile.TemporaryDirectory() as folder:
                model = write_hollow_model(Path(folder, "hollow.gguf"), shape)
                model = _copy_without_holes(model, Path(folder, "model.gguf"))
                variables = environment | {"SLOTPOOL_CACHE": folder}
                command = rig.slotpool_command(model, 1, "-c", 512, "-np", 1)
                command = with_environment(variables, command)
                sample = {}
                for metric in (FIRST, SECOND):
                    started = time.perf_counter()
                    with serving(command):
                        sample[metric] = time.perf_counter() - started
                return sample

        return Contender(family, "", measure)

    return Row(
        "two starts of a 5 GB model",
        [contender(OURS, _COSTS), contender(_UNHASHED, _COSTS | without_digests())],
        [Target(SECOND, 0.97, _UNHASHED), Target(FIRST, None, _UNHASHED)],
    )


def _copy_without_holes(sparse: Path, copy: Path) -> Path:
    """Write out every byte of a sparse file, since its holes would not be read."""
    with sparse.open("rb") as source, copy.open("wb") as target:
        while block := source.read(_BLOCK_BYTES):
            target.write(block)
        target.flush()
        os.fsync(target.fileno())
    sparse.unlink()
    return copy
