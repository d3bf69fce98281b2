"""From samples to verdicts, and both as text. All of it is arithmetic on plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, NamedTuple

OURS, PEER, BARE = "slotpool", "llama-server", "bare loop"
_OUTCLASSED = 1.5


class Metric(NamedTuple):
    name: str
    lower_is_better: bool = False


@dataclass(frozen=True)
class Series:
    """One contender's runs. The variants of a family are settings of one program."""

    family: str
    variant: str
    values: dict[str, list[float]]  # by metric, one for each run

    @property
    def name(self) -> str:
        return f"{self.family} {self.variant}".strip()


@dataclass(frozen=True)
class Target:
    """With `against`, `bound` is how many times better the subject must be. Without, a limit."""

    metric: Metric
    bound: float | None  # None for a figure that is only reported
    against: str = ""
    subject: str = OURS


@dataclass(frozen=True)
class Verdict:
    label: str
    value: float  # a ratio, or for a limit the figure itself
    bound: float | None
    is_limit: bool
    spread: str = ""  # of a ratio: its lowest and highest round

    @property
    def margin(self) -> float | None:
        """From 1 upwards, the target is met."""
        if self.bound is None:
            return None
        return self.bound / self.value if self.is_limit else self.value / self.bound

    @property
    def result(self) -> str:
        return figure(self.value) if self.is_limit else f"{self.value:.2f}×"

    @property
    def goal(self) -> str:
        if self.bound is None:
            return "no target"
        return f"under {self.bound:g}" if self.is_limit else f"at least {self.bound:.2g}×"

    @property
    def outcome(self) -> str:
        return "" if self.margin is None else "met" if self.margin >= 1 else "MISSED"


@dataclass(frozen=True)
class Result:
    row: str
    title: str
    seconds: float
    series: list[Series]
    verdicts: list[Verdict]

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Result":
        series = [Series(**each) for each in saved["series"]]
        verdicts = [Verdict(**each) for each in saved["verdicts"]]
        return cls(saved["row"], saved["title"], saved["seconds"], series, verdicts)


def best(series: Sequence[Series], family: str, metric: Metric) -> tuple[Series, float]:
    """The family's variant with the best median of this metric, and that median."""
    runs = [(own, own.values[metric.name]) for own in series if own.family == family]
    n_runs = max(len(values) for _, values in runs)  # an outclassed variant has fewer
    medians = [(own, median(values)) for own, values in runs if len(values) == n_runs]
    return (min if metric.lower_is_better else max)(medians, key=lambda pair: pair[1])


def outclassed(own: Series, series: Sequence[Series], targets: Sequence[Target]) -> bool:
    """Whether another variant is so much better, by every target, that one run is enough."""

    def behind(metric: Metric) -> bool:
        ratio = median(own.values[metric.name]) / best(series, own.family, metric)[1]
        return (ratio if metric.lower_is_better else 1 / ratio) > _OUTCLASSED

    metrics = [target.metric for target in targets if target.against == own.family]
    return bool(metrics) and all(map(behind, metrics))


def judge(target: Target, series: Sequence[Series]) -> Verdict:
    metric = target.metric
    subject, ours = best(series, target.subject, metric)
    label = metric.name if target.subject == OURS else f"{metric.name}, {target.subject}"
    if not target.against:
        return Verdict(label, ours, target.bound, is_limit=True)
    # The runs of one round had the same prompts, and much the same machine.
    rival, _ = best(series, target.against, metric)
    rounds = zip(subject.values[metric.name], rival.values[metric.name], strict=True)
    ratios = [other / own if metric.lower_is_better else own / other for own, other in rounds]
    extremes = f"({min(ratios):.2f}–{max(ratios):.2f})"
    return Verdict(f"{label}, against {rival.name}", median(ratios), target.bound, False, extremes)


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def spread(values: Sequence[float]) -> str:
    low, high = figure(min(values)), figure(max(values))
    return low if low == high else f"{figure(median(values))} ({low}–{high})"


def as_text(result: Result) -> str:
    metrics = list(dict.fromkeys(name for own in result.series for name in own.values))
    table = [["", *metrics]] + [
        [own.name, *(spread(own.values[name]) if name in own.values else "" for name in metrics)]
        for own in result.series
    ]
    verdicts = [[v.label, v.result, v.spread, v.goal, v.outcome] for v in result.verdicts]
    heading = f"{result.row}: {result.title} [{result.seconds:.0f} s]"
    return "\n".join([heading, *_aligned(table), "", *_aligned(verdicts), ""])


def _aligned(lines: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  " + "   ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
