"""Writes the metrics in Prometheus's text format. No label comes from a client's text."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from importlib.metadata import version
from itertools import accumulate, product
from typing import TypeVar

from prometheus_client import PROCESS_COLLECTOR, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from gateway.generation.catalog import ServedModel
from gateway.pool.model import ModelPool
from gateway.pool.stats import BOUNDS, Miss, Rejection
from gateway.telemetry import series, vllm_labels
from gateway.telemetry.series import Series, SlotView, TierView, WorkerView
from gateway.telemetry.usage import UsageRows
from protocol.drafts import DraftSource
from protocol.launch.engine import engine_commit
from protocol.model_status import GpuUse
from protocol.results import Tier

T = TypeVar("T")
_VERSION = version("slotpool")
Outcomes = Mapping[tuple[str, str, str], int]  # by model, route and outcome


@dataclass(frozen=True, slots=True)
class Snapshot:
    """All that one scrape reads, cut down to what its caller may see."""

    models: Sequence[ServedModel]
    pools: Sequence[ModelPool]
    outcomes: Outcomes
    usage: UsageRows
    reload_failed: bool
    gpus: Sequence[GpuUse]
    is_whole: bool  # whether it has the series that belong to no model


def scrape(snapshot: Snapshot) -> bytes:
    return generate_latest(_Families(snapshot))


def scrape_load(pools: Sequence[ModelPool], shown_adapters: Set[str]) -> bytes:
    """Write vLLM's gauges, each as one series for all these models together."""
    return generate_latest(_LoadFamilies(pools, shown_adapters))


class _LoadFamilies(Collector):
    def __init__(self, pools: Sequence[ModelPool], shown_adapters: Set[str]) -> None:
        self._pools = pools
        self._shown_adapters = shown_adapters

    def collect(self) -> Iterator[Metric]:
        yield from _vllm_families([], [([], self._pools)])
        if self._shown_adapters:
            yield from _adapter_families(self._pools, self._shown_adapters)


class _Families(Collector):
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._models = snapshot.pools

    def collect(self) -> Iterator[Metric]:
        models = [([model.name], model) for model in self._models]
        workers = [
            ([m.name, str(w.status.worker)], WorkerView(m, w))
            for m in self._models
            for w in m.workers.present
        ]
        slots = [
            ([*labels, str(s.id)], SlotView(*view, s))
            for labels, view in workers
            for s in view.worker.slots
        ]
        yield from _families(series.OF_SLOTS, ["model", "worker", "slot"], slots)
        yield from _families(series.OF_WORKERS, ["model", "worker"], workers)
        yield from _families(series.OF_MODELS, ["model"], models)
        statuses = [([m.name, s], (m, s)) for m in self._snapshot.models for s in series.STATUSES]
        yield from _families(series.OF_STATUSES, ["model", "status"], statuses)
        tiers = [([m.name, tier.value], TierView(m, tier)) for m in self._models for tier in Tier]
        yield from _families(series.OF_TIERS, ["model", "tier"], tiers)
        misses = [([m.name, miss.value], (m, miss)) for m in self._models for miss in Miss]
        yield from _families(series.OF_MISSES, ["model", "cause"], misses)
        sources = [([m.name, s.value], (m, s)) for m in self._models for s in DraftSource]
        yield from _families(series.OF_DRAFT_SOURCES, ["model", "source"], sources)
        rejections = [([m.name, r.value], (m, r)) for m in self._models for r in Rejection]
        yield from _families(series.OF_REJECTIONS, ["model", "cause"], rejections)
        yield from self._gpus()
        yield from self._histograms()
        yield from self._requests()
        keys = [([name, model], totals) for name, model, totals in self._snapshot.usage]
        yield from _families(series.OF_KEYS, ["key", "model"], keys)
        # Dashboards made for llama-server expect these without labels.
        yield from _families(series.LLAMA_SERVER, ["model"] if len(models) > 1 else [], models)
        yield from _vllm_families(["model_name"], [([m.name], [m]) for m in self._models])
        yield from _adapter_families(self._models, {m.name for m in self._snapshot.models})
        if self._snapshot.is_whole:
            yield from self._server()

    def _server(self) -> Iterator[Metric]:
        named = [([gpu.name, gpu.description], gpu) for gpu in self._snapshot.gpus]
        yield from _families(series.OF_GPUS, ["gpu"], named)
        yield from _families(series.OF_NAMED_GPUS, ["gpu", "name"], named)
        yield from _families(series.OF_RELOADS, [], [([], self._snapshot.reload_failed)])
        versions = [_VERSION, engine_commit()]
        yield from _families(series.OF_BUILDS, ["version", "llama_cpp"], [(versions, None)])
        yield from PROCESS_COLLECTOR.collect()

    def _gpus(self) -> Iterator[Metric]:
        gpus, shown = self._snapshot.gpus, {model.name for model in self._models}
        shares = [([g.name, m], n) for g in gpus for m, n in g.models.items() if m in shown]
        yield from _families(series.OF_GPU_SHARES, ["gpu", "model"], shares)

    def _histograms(self) -> Iterator[Metric]:
        bounds = [*(str(float(bound)) for bound in BOUNDS), "+Inf"]
        for name, help, read in series.HISTOGRAMS:
            family = HistogramMetricFamily(name, help, labels=["model"])
            for model in self._models:
                buckets = list(zip(bounds, accumulate(read(model).buckets), strict=True))
                family.add_metric([model.name], buckets, read(model).sum)
            yield family

    def _requests(self) -> Iterator[Metric]:
        requests = CounterMetricFamily(
            "slotpool_requests_total", "Requests that ended.", labels=["model", "route", "outcome"]
        )
        shown = {model.name for model in self._snapshot.models}
        if self._snapshot.is_whole:
            shown.add("")
        outcomes = self._snapshot.outcomes
        routes = dict.fromkeys((model, route) for model, route, _ in outcomes if model in shown)
        # Every outcome starts at 0, because rate() cannot see the first value of a new series.
        for (name, route), outcome in product(routes, series.OUTCOMES):
            requests.add_metric([name, route, outcome], outcomes.get((name, route, outcome), 0))
        refusals = CounterMetricFamily(
            "slotpool_refusals_total",
            "Requests that the queue turned away.",
            labels=["model", "reason"],
        )
        for model in self._models:
            refusals.add_metric([model.name, "queue_full"], model.stats.queue_full)
            refusals.add_metric([model.name, "queue_timeout"], model.stats.queue_timeouts)
        yield from (requests, refusals)


def _vllm_families(
    names: list[str], rows: Sequence[tuple[list[str], Sequence[ModelPool]]]
) -> Iterator[Metric]:
    yield from _families(series.VLLM, names, rows)
    caches = [(labels + vllm_labels.describe_cache(pools), None) for labels, pools in rows]
    yield from _families(series.VLLM_CACHE, names + vllm_labels.CACHE_LABELS, caches)


def _adapter_families(pools: Sequence[ModelPool], shown: Set[str]) -> Iterator[Metric]:
    labels = vllm_labels.describe_adapters(pools, shown)
    rows = [(labels, None)] if labels else []
    yield from _families(series.VLLM_ADAPTERS, vllm_labels.ADAPTER_LABELS, rows)


def _families(
    table: Iterable[Series[T]], names: list[str], rows: Sequence[tuple[list[str], T]]
) -> Iterator[Metric]:
    for name, help, read in table:
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(name, help, labels=names)
        for labels, row in rows:
            family.add_metric(labels[: len(names)], float(read(row)))
        yield family
