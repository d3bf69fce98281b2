"""A row is a workload, the contenders that run it, and the targets that they are held to."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

from bench.report import Metric, Result, Series, Target, judge, outclassed

Sample = dict[Metric, float]


@dataclass(frozen=True)
class Contender:
    family: str
    variant: str
    measure: Callable[[Random], Sample]  # starts its own processes, and ends them


@dataclass(frozen=True)
class Row:
    title: str
    contenders: Sequence[Contender]
    targets: Sequence[Target]


def run(name: str, row: Row, n_runs: int) -> Result:
    """All contenders get the same random numbers in a run, and each run has a new one go first."""
    started = time.monotonic()
    series = [Series(contender.family, contender.variant, {}) for contender in row.contenders]
    turns = list(zip(row.contenders, series, strict=True))
    for number in range(n_runs):
        if number == 1:
            turns = [turn for turn in turns if not outclassed(turn[1], series, row.targets)]
        first = number % len(turns)
        for contender, own in turns[first:] + turns[:first]:
            for metric, value in contender.measure(Random(number)).items():
                own.values.setdefault(metric.name, []).append(value)
    verdicts = [judge(target, series) for target in row.targets]
    return Result(name, row.title, time.monotonic() - started, series, verdicts)
