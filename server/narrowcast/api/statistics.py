"""Triton's statistics, read from the series that Prometheus scrapes, so that they cost a request nothing."""

import time
from collections.abc import Iterable

from narrowcast.metrics import Histogram
from narrowcast.registry import rollout
from narrowcast.registry.catalog import Catalog, split_name
from narrowcast.registry.models import Slot
from narrowcast_client.protos.inference_pb2 import ModelStatistics, ModelStatisticsResponse, StatisticDuration


def statistics(catalog: Catalog, asked: str, version: str) -> ModelStatisticsResponse:
    """An entry for each version, summed over its precisions unless the name picks one."""
    name, only = split_name(asked)
    reply = ModelStatisticsResponse()
    for model in [catalog.model(name)] if asked else catalog.listed():
        routing = model.routing
        for number in (
            [rollout.require_version(model.name, routing, version)] if version else routing.versions
        ):
            slots = known.slots.values() if (known := model.versions.get(number)) else ()
            entry = reply.model_stats.add(name=asked or model.name, version=str(number))
            _fill(entry, (slot for slot in slots if only in ("", slot.precision)))
    return reply


def _fill(entry: ModelStatistics, slots: Iterable[Slot]) -> None:
    stages = entry.inference_stats
    for field in stages.DESCRIPTOR.fields:  # perf_analyzer reads each of them
        getattr(stages, field.name).SetInParent()
    for slot in slots:
        metrics = slot.metrics
        _add(stages.success, metrics.request_duration_seconds)
        _add(stages.queue, metrics.queue_duration_seconds)
        _add(stages.compute_infer, metrics.compute_duration_seconds)
        stages.fail.count += sum(metrics.failures.values())
        batches, rows = metrics.batch_size.count, metrics.batch_size.total
        entry.execution_count += batches
        entry.inference_count += round(rows)
        if batches and (variant := slot.variant):
            moment = time.time() - (time.monotonic() - variant.last_used)
            entry.last_inference = max(entry.last_inference, round(moment * 1000))
    # The engine's time includes moving tensors in and out.
    stages.compute_input.count = stages.compute_output.count = stages.compute_infer.count


def _add(duration: StatisticDuration, histogram: Histogram) -> None:
    duration.count += histogram.count
    duration.ns += round(histogram.total * 1e9)
