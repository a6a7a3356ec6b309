"""Moves variants between UNLOADED, LOADING, READY and FAILED, inside the memory budget."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from enum import Enum

from narrowcast.errors import Damaged, Exhausted, NarrowcastError, NotFound
from narrowcast.memory import usable_memory
from narrowcast.metrics import VariantMetrics
from narrowcast.registry.builder import Builder, Source
from narrowcast.registry.jobs import Watcher
from narrowcast.registry.models import Slot, Version
from narrowcast.registry.pools import Pool, Pools
from narrowcast.serving.binding import Binder
from narrowcast.serving.drift import DriftMonitor, DriftWatch
from narrowcast.serving.options import ServingOptions
from narrowcast.serving.queue import Queue, QueueLimits, Work
from narrowcast.serving.variant import Backing, Variant
from narrowcast.settings import Settings
from narrowcast.tracing import Tracer

_log = logging.getLogger(__name__)


def retry_time(started: float) -> float:
    """When to try again what has just failed, so that failing takes a small share of the time."""
    now = time.monotonic()
    return now + min(1 + 30 * (now - started), 600)


class Need(Enum):
    OPERATOR = "loads even past the budget, and retries a failed load at once"
    REQUEST = "may evict idle variants"
    TWIN = "loads even past the budget, since right answers depend on it, but evicts nothing"


class Loader:
    """Thread-safe. Only `prepare` blocks."""

    def __init__(
        self,
        builder: Builder,
        pools: Pools,
        settings: Settings,
        on_drift: Callable[[Slot], None],
        tracer: Tracer | None,
    ) -> None:
        self._builder, self._pools, self._settings = builder, pools, settings
        self._on_drift, self._tracer = on_drift, tracer
        self._budget = settings.memory_budget or usable_memory() * 3 // 4
        self._monitor = DriftMonitor()
        self._lock = threading.RLock()
        self._resident: set[Slot] = set()
        self._abandoned: set[Slot] = set()  # unloaded while they were loading

    def slot(self, version: Version, precision: str) -> Slot:
        with self._lock:
            if version.deleted:
                raise NotFound(f"version {version.number} of model {version.name!r} has been deleted")
            if precision not in version.slots:
                metrics = VariantMetrics(version.name, version.number, precision)
                version.slots = version.slots | {precision: Slot(version, precision, metrics)}
            return version.slots[precision]

    def ensure(self, slot: Slot, need: Need) -> Future[Variant]:
        """However many callers ask, there is one load."""
        future: Future[Variant] = Future()
        with self._lock:
            self._abandoned.discard(slot)
            if need in (Need.OPERATOR, Need.REQUEST) and not slot.asked_for:
                slot.asked_for = True
                self._publish(slot)
            if slot.variant:
                future.set_result(slot.variant)
            elif slot.loading:
                return slot.loading
            elif slot.error and need is not Need.OPERATOR and time.monotonic() < slot.retry_at:
                future.set_exception(type(slot.error)(str(slot.error)))
            else:
                slot.loading = future
                threading.Thread(
                    target=self._load, args=(slot, need, future), name="load", daemon=True
                ).start()
        return future

    def prepare(
        self,
        source: Source,
        precision: str,
        options: ServingOptions,
        watcher: Watcher,
        make_room: Callable[[int], None] | None = None,
    ) -> Pool:
        """Builds and warms a variant that takes no traffic yet."""

        def attempt() -> Pool:
            outcome = self._builder.build(source, [precision], watcher)[precision]
            assert outcome.build
            (make_room or self._evict_for)(outcome.build.report.weight_bytes)
            return self._pools.load(source.model, outcome, options)

        try:
            return attempt()
        except Damaged as damage:
            _log.warning("converting %s again: %s", precision, damage)
            self._builder.forget(source, precision)
            return attempt()

    def install(self, slot: Slot, pool: Pool) -> None:
        """Puts a prepared pool into service, unless the slot has one or is getting one."""
        with self._lock:
            slot.asked_for = True
            if not (slot.variant or slot.loading):
                self._start(slot, pool)
                return
            self._publish(slot)
        pool.close()

    def unload(self, slot: Slot) -> None:
        """Requests that are already queued still run."""
        with self._lock:
            variant, pool = slot.variant, slot.pool
            slot.variant = slot.pool = slot.error = None
            slot.asked_for, slot.weight_bytes = False, 0
            if slot.loading:
                self._abandoned.add(slot)
            self._resident.discard(slot)
            self._publish(slot)
            if variant and pool:
                if variant.backing:
                    variant.backing.drift.forget()
                pool.scheduler.retire(variant.queue, pool.close)
                self._drop_lone_twin(slot.version)

    def delete(self, version: Version) -> None:
        with self._lock:
            version.deleted = True
            for slot in version.slots.values():
                self.unload(slot)
                slot.metrics.remove()

    def set_demoted(self, slot: Slot, demoted: bool) -> None:
        with self._lock:
            slot.demoted = demoted
            slot.metrics.demoted = demoted
            if slot.variant:
                slot.variant.demoted = demoted

    def _load(self, slot: Slot, need: Need, future: Future[Variant]) -> None:
        version = slot.version
        watcher, started = Watcher(gone=lambda: version.deleted), time.monotonic()
        try:
            pool = self.prepare(
                version.source,
                slot.precision,
                version.manifest.options,
                watcher,
                lambda size: self._reserve(slot, size, need),
            )
        except Exception as cause:
            self._record_failure(
                slot, NotFound("it has been deleted") if version.deleted else cause, started, future
            )
            return
        with self._lock:
            slot.loading = None
            variant = self._start(slot, pool)
        _log.info("%s is ready", slot)
        future.set_result(variant)  # before any unload, so that work waiting for a twin gets into its queue
        with self._lock:
            if slot in self._abandoned or version.deleted:
                self._abandoned.discard(slot)
                self.unload(slot)
            self._drop_lone_twin(version)

    def _record_failure(self, slot: Slot, cause: Exception, started: float, future: Future[Variant]) -> None:
        known = cause if isinstance(cause, NarrowcastError) else None
        error = (type(known) if known else NarrowcastError)(f"{slot} cannot serve: {cause}")
        with self._lock:
            slot.loading, slot.weight_bytes = None, 0
            self._resident.discard(slot)
            self._abandoned.discard(slot)
            slot.error, slot.retry_at = error, retry_time(started)  # until then, requests get this error
        _log.warning("%s", error, exc_info=None if known else cause)
        future.set_exception(error)

    def _start(self, slot: Slot, pool: Pool) -> Variant:
        build, settings, metrics = pool.build, self._settings, slot.metrics
        report = build.report
        pool.remote.serve_as(metrics)
        limits = QueueLimits(
            settings.max_queue,
            settings.max_queue_size,
            pool.batch_limit,
            pool.device.batch_bytes,
            build.slice_size,
            build.plan.added_padding,
        )
        queue = Queue(list(pool.predictors), limits, metrics)
        binder = Binder(build.signature, build.plan, slot.version.manifest.options, pool.batch_limit > 1)
        backing = None if slot.precision == "fp32" else self._backing(slot, pool)
        variant = Variant(
            report.chosen, binder, queue, pool.scheduler, settings.max_message_size, backing, self._tracer
        )
        variant.demoted = slot.demoted

        metrics.load_duration_seconds = pool.load_seconds
        metrics.conversion_duration_seconds = report.seconds
        metrics.measured_error = report.error
        metrics.tolerance = report.tolerance
        metrics.runs_as = report.executed, report.engine, report.device
        slot.pool, slot.variant, slot.error, slot.weight_bytes = pool, variant, None, report.weight_bytes
        self._resident.add(slot)
        self._publish(slot)
        return variant

    def _backing(self, slot: Slot, pool: Pool) -> Backing:
        def twin() -> Future[Variant]:
            try:
                return self.ensure(self.slot(slot.version, "fp32"), Need.TWIN)
            except NotFound as deleted:
                future: Future[Variant] = Future()
                future.set_exception(deleted)
                return future

        def replay(work: Work) -> None:
            twin().result().adopt(work)

        def demote(error: float) -> None:
            _log.warning(
                "%s drifted to an error of %.3g on live traffic; fp32 answers for it now", slot, error
            )
            self.set_demoted(slot, True)
            self._on_drift(slot)

        tolerance, share = pool.build.report.tolerance, self._settings.replay_share
        drift = DriftWatch(tolerance, share, slot.metrics, replay, pool.scheduler.quiet_for, demote)
        self._monitor.add(drift)
        return Backing(twin, drift, pool.build.plan.exact_up_to)

    def _reserve(self, slot: Slot, size: int, need: Need) -> None:
        with self._lock:
            if need is not Need.TWIN:
                self._evict_for(size, only_if_enough=need is Need.REQUEST)
            if need is Need.REQUEST and size > self._free():
                raise Exhausted(
                    f"its {size} bytes of weights do not fit the {max(self._free(), 0)} that "
                    "default and busy variants leave free (--memory-budget)"
                )
            slot.weight_bytes = size
            self._resident.add(slot)

    def _evict_for(self, size: int, only_if_enough: bool = False) -> None:
        with self._lock:
            idle = {
                slot: variant.last_used
                for slot in self._resident
                if (variant := slot.variant)
                and slot.precision != slot.version.default
                and not variant.scheduler.busy(variant.queue)
            }
            if only_if_enough and size > self._free() + sum(slot.weight_bytes for slot in idle):
                return
            for slot in sorted(idle, key=idle.__getitem__):
                if size <= self._free():
                    break
                _log.info("evicting %s to stay inside the memory budget", slot)
                self.unload(slot)

    def _free(self) -> int:
        return self._budget - self._pools.extra_bytes() - sum(slot.weight_bytes for slot in self._resident)

    def _drop_lone_twin(self, version: Version) -> None:
        twin = version.slots.get("fp32")
        backed = any(slot.variant for slot in version.slots.values() if slot is not twin)
        if twin and twin.variant and not twin.asked_for and not backed:
            self.unload(twin)

    def _publish(self, slot: Slot) -> None:
        held = slot.weight_bytes if slot.variant else 0
        slot.metrics.loaded = slot.variant is not None
        slot.metrics.weight_bytes = held if slot.asked_for else 0
        slot.metrics.twin_weight_bytes = 0 if slot.asked_for else held
