"""A row is a workload, the contenders that run it, and the targets that they are held to."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

from bench.report import Metric, Result, Series, Target, is_outclassed, judge

Sample = dict[Metric, float]


@dataclass(frozen=True)
class Contender:
    """One program with one set of flags. The variants of a family are settings of one program."""

    family: str
    variant: str
    measure: Callable[[Random], Sample]  # starts its own processes, and ends them


@dataclass(frozen=True)
class Row:
    """One benchmark, ready to run."""

    title: str
    contenders: Sequence[Contender]
    targets: Sequence[Target]


def run(name: str, row: Row, n_runs: int) -> Result:
    """Measure each contender in `n_runs` rounds, and compare the results with the targets.

    In a round, all contenders get the same random numbers. Each round has another one go first.
    Variants that are far behind after the first round are dropped.
    """
    started = time.monotonic()
    series = [Series(contender.family, contender.variant, {}) for contender in row.contenders]
    turns = list(zip(row.contenders, series, strict=True))
    for number in range(n_runs):
        if number == 1:
            turns = [turn for turn in turns if not is_outclassed(turn[1], series, row.targets)]
        first = number % len(turns)
        for contender, measured in turns[first:] + turns[:first]:
            for metric, value in contender.measure(Random(number)).items():
                measured.values.setdefault(metric.name, []).append(value)
    verdicts = [judge(target, series) for target in row.targets]
    return Result(name, row.title, time.monotonic() - started, series, verdicts)
