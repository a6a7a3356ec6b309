"""Prometheus series. Labels come only from variants that exist, never from what a caller typed."""

import itertools
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from prometheus_client import REGISTRY, Counter, Gauge, disable_created_metrics
from prometheus_client.metrics_core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

disable_created_metrics()  # type: ignore[no-untyped-call]

UNROUTED = Counter("narrowcast_unrouted_requests_total", "Calls refused before reaching a variant", ["code"])
CONVERSIONS = Counter("narrowcast_conversions_total", "Variants built by this process", ["outcome"])
WORKERS = Gauge("narrowcast_workers", "Worker processes")
WORKER_MEMORY = Gauge("narrowcast_worker_memory_bytes", "Private resident memory of the workers together")
WORKER_DEATHS = Counter("narrowcast_worker_deaths_total", "Workers that crashed or were killed", ["cause"])

_LABELS = ("model", "version", "precision")
_SECONDS = (1e-4, 2.5e-4, 5e-4, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
# By their attributes in VariantMetrics, which are also their names.
_HISTOGRAMS = {
    "request_duration_seconds": "From arrival to the answer, for requests that succeed",
    "queue_duration_seconds": "Time that a request waited for a predictor",
    "compute_duration_seconds": "Time in the engine, per batch",
    "batch_size": "Rows per batch",
}
_GAUGES = {
    "queue_depth": "Requests waiting for a predictor",
    "loaded": "1 while the variant is in memory",
    "load_duration_seconds": "Time of the latest load and warm-up",
    "conversion_duration_seconds": "Time that converting and checking took",
    "weight_bytes": "Weights in memory",
    "twin_weight_bytes": "fp32 weights in memory only to back the lowered variants",
    "measured_error": "Relative error against fp32 on the samples, on the worst output",
    "tolerance": "The error that the variant is held to",
    "live_error": "Relative error against fp32 on recently replayed requests",
    "demoted": "1 while fp32 answers for a variant that drifted",
}


class Histogram:
    """A tenth of the cost of the library's, as it takes no lock: the GIL does not split these additions."""

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        bucket = bisect_left(self._bounds, value)
        self._counts[bucket] += 1
        self.total += value

    @property
    def count(self) -> int:
        return sum(self._counts)

    def buckets(self) -> list[tuple[str, int]]:
        names = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        return list(zip(names, itertools.accumulate(self._counts), strict=True))


class VariantMetrics:
    """One variant's numbers, read at each scrape. They outlive unloading, and end with `remove`."""

    def __init__(self, model: str, version: int, precision: str) -> None:
        self.labels = (model, str(version), precision)
        self.request_duration_seconds = Histogram(_SECONDS)  # its count is that of the code OK
        self.queue_duration_seconds = Histogram(_SECONDS)
        self.compute_duration_seconds = Histogram(_SECONDS)
        self.batch_size = Histogram((1, 2, 4, 8, 16, 32, 64, 128, 256))
        self.failures: defaultdict[str, int] = defaultdict(int)  # by code
        self.fallbacks: defaultdict[str, int] = defaultdict(int)  # by reason
        self.worker_failures: defaultdict[str, int] = defaultdict(int)  # by cause
        self.replays = self.graph_replays = 0
        self.queue_depth = self.weight_bytes = self.twin_weight_bytes = 0
        self.load_duration_seconds = self.conversion_duration_seconds = 0.0
        self.measured_error = self.tolerance = 0.0
        self.live_error: float | None = None  # no series until it has been measured
        self.loaded = self.demoted = False
        self.runs_as: tuple[str, str, str] | None = None  # executed precision, engine and device
        _VARIANTS.variants[self] = None

    def remove(self) -> None:
        _VARIANTS.variants.pop(self, None)


class _VariantCollector(Collector):
    def __init__(self) -> None:
        self.variants: dict[VariantMetrics, None] = {}

    def collect(self) -> Iterator[Metric]:
        variants = list(self.variants)
        for name, meaning in _HISTOGRAMS.items():
            histograms = HistogramMetricFamily(f"narrowcast_{name}", meaning, labels=_LABELS)
            for variant in variants:
                histogram = getattr(variant, name)
                histograms.add_metric(variant.labels, histogram.buckets(), histogram.total)
            yield histograms
        for name, meaning in _GAUGES.items():
            gauges = GaugeMetricFamily(f"narrowcast_{name}", meaning, labels=_LABELS)
            for variant in variants:
                if (value := getattr(variant, name)) is not None:
                    gauges.add_metric(variant.labels, float(value))
            yield gauges

        requests, fallbacks, replays, graph_replays, worker_failures = (
            CounterMetricFamily(f"narrowcast_{name}", meaning, labels=(*_LABELS, *more))
            for name, meaning, *more in (
                ("requests", "Inference requests by status code", "code"),
                ("fallbacks", "Requests that fp32 answered in this variant's place", "reason"),
                ("replays", "Live requests replayed on fp32"),
                ("graph_replays", "Batches that replayed a recorded run, such as a CUDA graph"),
                ("worker_failures", "Workers that this variant was found to have ended", "cause"),
            )
        )
        info = GaugeMetricFamily(
            "narrowcast_variant_info",
            "What runs the variant",
            labels=(*_LABELS, "executed", "engine", "device"),
        )
        for variant in variants:
            for code, count in ({"OK": variant.request_duration_seconds.count} | variant.failures).items():
                requests.add_metric((*variant.labels, code), count)
            for reason, count in variant.fallbacks.copy().items():
                fallbacks.add_metric((*variant.labels, reason), count)
            replays.add_metric(variant.labels, variant.replays)
            graph_replays.add_metric(variant.labels, variant.graph_replays)
            for cause, count in variant.worker_failures.copy().items():
                worker_failures.add_metric((*variant.labels, cause), count)
            if variant.runs_as:
                info.add_metric(variant.labels + variant.runs_as, 1)
        yield from (requests, fallbacks, replays, graph_replays, worker_failures, info)


REGISTRY.register(_VARIANTS := _VariantCollector())


class GpuCollector(Collector):
    """Reads (index, utilisation, used bytes, total bytes) of each GPU at scrape time."""

    def __init__(self, usage: Callable[[], Iterable[tuple[int, float, int, int]]]) -> None:
        self._usage = usage
        REGISTRY.register(self)

    def collect(self) -> Iterable[Metric]:
        families = (
            GaugeMetricFamily("narrowcast_gpu_utilization", "Share of time spent computing", labels=["gpu"]),
            GaugeMetricFamily("narrowcast_gpu_memory_used_bytes", "By all processes", labels=["gpu"]),
            GaugeMetricFamily("narrowcast_gpu_memory_total_bytes", "Installed", labels=["gpu"]),
        )
        for index, *values in self._usage():
            for family, value in zip(families, values, strict=True):
                family.add_metric([str(index)], value)
        return [family for family in families if family.samples]
