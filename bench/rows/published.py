"""The simulated cards against published runs of llama-bench on real ones.

The figures are from llama.cpp's pull requests 19378 (the 4090s with several cards), 15631 (Qwen3)
and 17505 (the 3090), and from XiongjieDai/GPU-Benchmarks-on-LLM-Inference (the A100 and H100).
"""

import os
import time
from functools import partial
from random import Random
from typing import NamedTuple
from unittest.mock import patch

from bench.cards import hollow_model
from bench.report import Metric, Target
from bench.rig import Rig, run_as_worker
from bench.row import Contender, Row, Sample
from protocol.launch.model import ModelSettings
from protocol.launch.spec import GatewayAddress, Offload, Placement, Sizes, WorkerSpec
from protocol.messages import Status
from tests.simgpu.cards import A100, H100_PCIE, RTX_3090, RTX_4090
from tests.simgpu.device import SimulatedGpus
from worker.engine.engine import Engine
from worker.engine.plan import Chunk, Plan

SIMULATED, PUBLISHED = Metric("tokens/s"), Metric("published")
ERROR = Metric("error", lower_is_better=True)

_CARDS = {"3090": RTX_3090, "4090": RTX_4090, "A100": A100, "H100": H100_PCIE}
_PASS, _BATCH = 512, 2048  # llama-bench's sizes
_STEPS, _PASSES = 24, 3  # how many are timed: steps of generation, and passes of a prompt


class Run(NamedTuple):
    """One published run of llama-bench, and its result."""

    card: str
    n_cards: int
    shape: str
    width: int  # tokens in a pass: 1 is generation, and 512 a prompt
    depth: int
    tokens_a_second: float


RUNS = (
    Run("4090", 2, "llama-8b-q4", 512, 0, 12_551),
    Run("4090", 2, "llama-8b-q4", 1, 0, 175),
    Run("4090", 2, "llama-8b-q4", 512, 65_536, 3155),
    Run("4090", 2, "llama-8b-q4", 1, 65_536, 67),
    Run("4090", 2, "gemma4-26b-a4b", 512, 0, 8682),
    Run("4090", 2, "gemma4-26b-a4b", 1, 0, 197),
    Run("4090", 2, "gemma4-26b-a4b", 512, 65_536, 3893),
    Run("4090", 2, "gemma4-26b-a4b", 1, 65_536, 146),
    Run("4090", 4, "gpt-oss-120b", 512, 0, 3822),
    Run("4090", 4, "gpt-oss-120b", 1, 0, 180),
    Run("4090", 4, "gpt-oss-120b", 512, 65_536, 2309),
    Run("4090", 4, "gpt-oss-120b", 1, 65_536, 119),
    Run("4090", 1, "qwen3-30b-a3b", 1, 0, 206),
    Run("4090", 1, "qwen3-30b-a3b", 4, 0, 365),
    Run("4090", 1, "qwen3-30b-a3b", 16, 0, 960),
    Run("4090", 1, "qwen3-30b-a3b", 64, 0, 2508),
    Run("3090", 1, "llama-8b-q4", 2, 32_768, 170),
    Run("3090", 1, "llama-8b-q4", 4, 32_768, 303),
    Run("3090", 1, "llama-8b-q4", 16, 32_768, 874),
    Run("3090", 1, "llama-8b-q4", 512, 32_768, 1448),
    Run("A100", 1, "llama2-7b-f16", 512, 0, 5106),
    Run("A100", 1, "llama2-7b-f16", 1, 0, 74),
    Run("H100", 1, "llama2-7b-f16", 512, 0, 7367),
    Run("H100", 1, "llama2-7b-f16", 1, 0, 83),
)


def row(rig: Rig) -> Row:
    runs = rig.size(RUNS, RUNS[:2])
    rates: dict[Run, float] = {}

    def measure(run: Run, _rng: Random) -> Sample:
        """Simulate a run with all that differ only in width, as their context is slow to fill."""
        if run not in rates:
            alike = [each for each in runs if each[:3] == run[:3] and each.depth == run.depth]
            rates.update(zip(alike, _simulate(alike), strict=True))
        rate = rates.pop(run)
        error = abs(rate / run.tokens_a_second - 1)
        return {SIMULATED: rate, PUBLISHED: run.tokens_a_second, ERROR: error}

    contenders = [Contender(_name(run), "", partial(measure, run)) for run in runs]
    targets = [Target(ERROR, 0.25, subject=each.family) for each in contenders]
    return Row("simulated GPU: the cards against published runs", contenders, targets)


def _name(run: Run) -> str:
    return f"{run.n_cards} x {run.card}, {run.shape}, {run.width} at {run.depth}"


def _simulate(runs: list[Run]) -> list[float]:
    card, n_cards, shape, _, depth, _ = runs[0]
    gpus = SimulatedGpus((80_500,) * n_cards, computes=False, card=_CARDS[card])
    n_ctx = depth + _BATCH
    placement = Placement(
        devices=tuple(f"CUDA{n}" for n in range(n_cards)),
        offload=Offload(shares=(1.0,) * n_cards),
        cores=tuple(os.sched_getaffinity(0)),
    )
    sizes = Sizes(1, n_ctx, n_ctx, unified=False, n_batch=_BATCH, n_ubatch=_PASS)
    path = str(hollow_model(shape))
    spec = WorkerSpec(
        Status("", 0, "", ""), GatewayAddress(""), path, ModelSettings(), sizes, placement
    )
    with patch.dict(os.environ, gpus.environment):
        return run_as_worker(spec, _measure_rates, depth, [run.width for run in runs])


def _measure_rates(spec: WorkerSpec, depth: int, widths: list[int]) -> list[float]:
    """Return the tokens a second for each width, timed as llama-bench does."""
    engine = Engine(spec, spec.path, drafts=True)  # whole rows

    def decode(position: int, n_tokens: int) -> float:
        started = time.perf_counter()
        engine.launch(Plan([Chunk(0, position, [300] * n_tokens, 1)], ()))
        engine.collect()
        return time.perf_counter() - started

    for position in range(0, depth, _BATCH):
        decode(position, _BATCH)
    context = engine.cache.save(0, partial=True)
    rates = []
    for width in widths:
        times = []
        n_repeats = _PASSES if width == _PASS else 1
        n_steps = 1 if width == _PASS else _STEPS
        for _ in range(n_repeats):
            times += [decode(depth + step * width, width) for step in range(n_steps)]
            engine.cache.rewind(0, depth, context)
        rates.append(width / sorted(times)[len(times) // 2])
    return rates
