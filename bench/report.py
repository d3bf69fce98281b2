"""Compare measurements with targets, and format both as text. All functions here are pure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, NamedTuple

OURS, PEER, BARE = "slotpool", "llama-server", "bare loop"
_OUTCLASSED = 1.5  # a variant that is this many times worse than the best gets only one run


class Metric(NamedTuple):
    """A measured quantity. Its name heads a column of the report."""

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
    """A goal for one metric of the family `subject`.

    If `against` names another family, `bound` is how many times better the subject must be.
    Otherwise `bound` is an upper limit.
    """

    metric: Metric
    bound: float | None  # None for a figure that is only reported
    against: str = ""
    subject: str = OURS


@dataclass(frozen=True)
class Verdict:
    """A result, compared with its target."""

    label: str
    value: float  # a ratio, or for a limit the figure itself
    bound: float | None
    is_limit: bool
    spread: str = ""  # of a ratio: its lowest and highest round

    @property
    def margin(self) -> float | None:
        """How many times better than its target the result is. From 1 upwards, it is met."""
        if self.bound is None:
            return None
        return self.bound / self.value if self.is_limit else self.value / self.bound

    @property
    def result(self) -> str:
        return format_number(self.value) if self.is_limit else f"{self.value:.2f}×"

    @property
    def goal(self) -> str:
        if self.bound is None:
            return "no target"
        return f"under {self.bound:g}" if self.is_limit else f"at least {self.bound:.2g}×"

    @property
    def outcome(self) -> str:
        if self.margin is None:
            return ""
        return "met" if self.margin >= 1 else "MISSED"


@dataclass(frozen=True)
class Result:
    """All that one row measured, as `--json` saves it."""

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


def best_variant(series: Sequence[Series], family: str, metric: Metric) -> tuple[Series, float]:
    """Return the family's variant with the best median of this metric, and that median."""
    runs = [(each, each.values[metric.name]) for each in series if each.family == family]
    n_runs = max(len(values) for _, values in runs)  # an outclassed variant has fewer
    medians = [(variant, median(values)) for variant, values in runs if len(values) == n_runs]
    if metric.lower_is_better:
        return min(medians, key=lambda pair: pair[1])
    return max(medians, key=lambda pair: pair[1])


def is_outclassed(variant: Series, series: Sequence[Series], targets: Sequence[Target]) -> bool:
    """Return whether another variant is so much better, by every target, that one run is enough."""

    def is_behind(metric: Metric) -> bool:
        _, best = best_variant(series, variant.family, metric)
        ratio = median(variant.values[metric.name]) / best
        return (ratio if metric.lower_is_better else 1 / ratio) > _OUTCLASSED

    metrics = [target.metric for target in targets if target.against == variant.family]
    return bool(metrics) and all(map(is_behind, metrics))


def judge(target: Target, series: Sequence[Series]) -> Verdict:
    """Compare the best variant of the target's subject with its limit, or with its best rival."""
    metric = target.metric
    subject, ours = best_variant(series, target.subject, metric)
    label = metric.name if target.subject == OURS else f"{metric.name}, {target.subject}"
    if not target.against:
        return Verdict(label, ours, target.bound, is_limit=True)
    # The runs of one round had the same prompts, and much the same machine.
    rival, _ = best_variant(series, target.against, metric)
    rounds = zip(subject.values[metric.name], rival.values[metric.name], strict=True)
    ratios = [b / a if metric.lower_is_better else a / b for a, b in rounds]
    extremes = f"({min(ratios):.2f}–{max(ratios):.2f})"
    return Verdict(f"{label}, against {rival.name}", median(ratios), target.bound, False, extremes)


def format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def spread(values: Sequence[float]) -> str:
    """Format the median with the lowest and highest value, or one number if those look alike."""
    low, high = format_number(min(values)), format_number(max(values))
    return low if low == high else f"{format_number(median(values))} ({low}–{high})"


def as_text(result: Result) -> str:
    """Format a row's table of measurements, and its verdicts."""
    metrics = list(dict.fromkeys(name for variant in result.series for name in variant.values))
    table = [["", *metrics]]
    for each in result.series:
        cells = [spread(each.values[name]) if name in each.values else "" for name in metrics]
        table.append([each.name, *cells])
    verdicts = [[v.label, v.result, v.spread, v.goal, v.outcome] for v in result.verdicts]
    heading = f"{result.row}: {result.title} [{result.seconds:.0f} s]"
    return "\n".join([heading, *_align_columns(table), "", *_align_columns(verdicts), ""])


def _align_columns(lines: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  " + "   ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
