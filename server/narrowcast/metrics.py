"""Prometheus series. Labels come only from variants that exist, never from what a caller typed."""

import threading
from collections.abc import Callable, Iterable

from prometheus_client import REGISTRY, Counter, Gauge, Histogram, disable_created_metrics
from prometheus_client.metrics import MetricWrapperBase
from prometheus_client.metrics_core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

disable_created_metrics()  # type: ignore[no-untyped-call]

_LABELS = ("model", "version", "precision")
_SECONDS = (1e-4, 2.5e-4, 5e-4, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
_PER_VARIANT: list[MetricWrapperBase] = []


def _counter(name: str, meaning: str, *labels: str) -> Counter:
    _PER_VARIANT.append(counter := Counter(f"narrowcast_{name}", meaning, _LABELS + labels))
    return counter


def _gauge(name: str, meaning: str, *labels: str) -> Gauge:
    _PER_VARIANT.append(gauge := Gauge(f"narrowcast_{name}", meaning, _LABELS + labels))
    return gauge


def _histogram(name: str, meaning: str, buckets: tuple[float, ...] = _SECONDS) -> Histogram:
    _PER_VARIANT.append(histogram := Histogram(f"narrowcast_{name}", meaning, _LABELS, buckets=buckets))
    return histogram


_REQUESTS = _counter("requests_total", "Inference requests by status code", "code")
_FALLBACKS = _counter("fallbacks_total", "Requests that fp32 answered in this variant's place", "reason")
_REPLAYS = _counter("replays_total", "Live requests replayed on fp32")
_LATENCY = _histogram("request_duration_seconds", "From arrival to the answer, for requests that succeed")
_QUEUE = _histogram("queue_duration_seconds", "Time that a request waited for a predictor")
_COMPUTE = _histogram("compute_duration_seconds", "Time in the engine, per batch")
_BATCH = _histogram("batch_size", "Rows per batch", (1, 2, 4, 8, 16, 32, 64, 128, 256))
_DEPTH = _gauge("queue_depth", "Requests waiting for a predictor")
_LOADED = _gauge("loaded", "1 while the variant is in memory")
_LOAD_TIME = _gauge("load_duration_seconds", "Time of the latest load and warm-up")
_CONVERSION_TIME = _gauge("conversion_duration_seconds", "Time that converting and checking took")
_WEIGHTS = _gauge("weight_bytes", "Weights in memory")
_TWIN = _gauge("twin_weight_bytes", "fp32 weights in memory only to back the lowered variants")
_ERROR = _gauge("measured_error", "Relative error against fp32 on the samples, on the worst output")
_TOLERANCE = _gauge("tolerance", "The error that the variant is held to")
_LIVE_ERROR = _gauge("live_error", "Relative error against fp32 on recently replayed requests")
_DEMOTED = _gauge("demoted", "1 while fp32 answers for a variant that drifted")
_INFO = _gauge("variant_info", "What runs the variant", "executed", "engine", "device")

UNROUTED = Counter("narrowcast_unrouted_requests_total", "Calls refused before reaching a variant", ["code"])
CONVERSIONS = Counter("narrowcast_conversions_total", "Variants built by this process", ["outcome"])


class VariantMetrics:
    """One variant's series, looked up once. They outlive unloading, and end with `remove`."""

    def __init__(self, model: str, version: int, precision: str) -> None:
        self.labels = labels = (model, str(version), precision)
        self._lock = threading.Lock()
        self._removed = False
        self.succeeded = _REQUESTS.labels(*labels, "OK")
        self.failures = 0
        self.latency = _LATENCY.labels(*labels)
        self.queue_time = _QUEUE.labels(*labels)
        self.compute_time = _COMPUTE.labels(*labels)
        self.batch_size = _BATCH.labels(*labels)
        self.queue_depth = _DEPTH.labels(*labels)
        self.loaded = _LOADED.labels(*labels)
        self.load_time = _LOAD_TIME.labels(*labels)
        self.conversion_time = _CONVERSION_TIME.labels(*labels)
        self.weight_bytes = _WEIGHTS.labels(*labels)
        self.twin_bytes = _TWIN.labels(*labels)
        self.measured_error = _ERROR.labels(*labels)
        self.tolerance = _TOLERANCE.labels(*labels)
        self.replays = _REPLAYS.labels(*labels)
        self.live_error = _LIVE_ERROR.labels(*labels)
        self.demoted = _DEMOTED.labels(*labels)

    def failed(self, code: str) -> None:
        self.failures += 1
        self._touch(lambda: _REQUESTS.labels(*self.labels, code).inc())

    def fell_back(self, reason: str) -> None:
        self._touch(lambda: _FALLBACKS.labels(*self.labels, reason).inc())

    def describe(self, executed: str, engine: str, device: str) -> None:
        self._touch(lambda: _INFO.labels(*self.labels, executed, engine, device).set(1))

    def remove(self) -> None:
        with self._lock:
            self._removed = True
            for family in _PER_VARIANT:
                family.remove_by_labels(dict(zip(_LABELS, self.labels, strict=True)))

    def _touch(self, update: Callable[[], None]) -> None:
        # A request that ends after its model was deleted must not bring a series back.
        with self._lock:
            if not self._removed:
                update()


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
