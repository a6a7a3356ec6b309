"""A loaded variant: the path of one request from its checks to its answer."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass

from narrowcast.errors import Cancelled, Expired, NarrowcastError, TooLarge
from narrowcast.serving.answer import Answer
from narrowcast.serving.binding import Binder, Layout, as_declared
from narrowcast.serving.drift import DriftWatch
from narrowcast.serving.finite import all_finite
from narrowcast.serving.queue import Queue, Retired, Work
from narrowcast.serving.request import Request, Response, Start
from narrowcast.serving.scheduler import Scheduler
from narrowcast.serving.window import Postponed
from narrowcast.tensors import Tensors
from narrowcast.tracing import Tracer

_FLOATS = ("FP16", "BF16", "FP32", "FP64")


@dataclass(frozen=True)
class Backing:
    """What keeps a lowered variant's answers right in service."""

    twin: Callable[[], "Future[Variant]"]  # the same version in fp32, loaded on demand
    drift: DriftWatch
    exact_up_to: Mapping[str, int]


class Variant:
    """Thread-safe."""

    def __init__(
        self,
        answers_as: str,
        binder: Binder,
        queue: Queue,
        scheduler: Scheduler,
        max_output_size: int,
        backing: Backing | None = None,
        tracer: Tracer | None = None,
    ) -> None:
        self.answers_as = answers_as
        self.binder = binder
        self.queue = queue
        self.scheduler = scheduler
        self.max_output_size = max_output_size
        self.backing = backing
        self.tracer = tracer
        self.demoted = False
        self.last_used = time.monotonic()
        self.text_outputs = [spec.name for spec in binder.signature.outputs if spec.datatype == "BYTES"]
        self._float_inputs = [spec.name for spec in binder.signature.inputs if spec.datatype in _FLOATS]
        self._float_outputs = [spec.name for spec in binder.signature.outputs if spec.datatype in _FLOATS]

    def submit(self, request: Request, start: Start = Start.WORKER) -> Answer:
        """Raises InvalidInput, Exhausted or Retired; any later error is the answer's."""
        request.inputs = self.binder.read(request.inputs)
        call = _Call(self, request, *self.binder.bind(request.inputs, request.outputs))
        self.last_used = request.arrived
        if self.backing and (reason := self._needs_fp32(call.feeds, call.layout, self.backing)):
            call.fall_back(reason)
        else:
            self.scheduler.submit(self.queue, call, start)
        return call.answer

    def adopt(self, work: Work) -> None:
        """Queues work that was bound for another variant of the same version."""
        self.last_used = time.monotonic()
        work.feeds = as_declared(work.feeds, self.binder.signature.inputs)
        self.scheduler.submit(self.queue, work)

    def overflowed(self, outputs: Tensors) -> bool:
        return not _finite(outputs, self._float_outputs)

    def _needs_fp32(self, feeds: Tensors, layout: Layout, backing: Backing) -> str:
        if self.demoted:
            return "demoted"
        if layout.uneven:
            return "uneven_axes"
        if not _finite(feeds, self._float_inputs):  # lowered kernels do not all pass NaN and infinity on
            return "non_finite_input"
        for name, limit in backing.exact_up_to.items():
            values = feeds.get(name)
            if values is not None and values.size and max(int(values.max()), -int(values.min())) > limit:
                return "large_integer"
        return ""


def _finite(tensors: Tensors, names: list[str]) -> bool:
    for name in names:  # noqa: SIM110
        if name in tensors and not all_finite(tensors[name]):
            return False
    return True


class _Call(Work):
    """One request on its way. Metrics move before the answer does, so a caller can read its own."""

    def __init__(self, variant: Variant, request: Request, feeds: Tensors, layout: Layout) -> None:
        self.feeds, self.layout = feeds, layout
        if request.priority:
            self.rank = request.priority
        self.answer = Answer()
        self._variant, self._request = variant, request
        self._fallback = ""
        self._first_error: NarrowcastError | None = None

    @property
    def deadline(self) -> float | None:
        return self._request.deadline

    @property
    def abandoned(self) -> bool:
        return self.answer.outcome is not None

    def obstacle(self, now: float) -> NarrowcastError | None:
        request, cancelled = self._request, self.answer.outcome is not None
        if request.expired(now, cancelled):
            return Expired("the deadline passed before the request could be answered")
        if cancelled:
            return Cancelled("the caller went away")
        if request.window and not request.window.admits(request.place):
            return request.window.postpone(request)
        return None

    def succeed(self, outputs: Tensors) -> None:
        variant = self._variant
        if self._fallback:
            outputs = as_declared(outputs, variant.binder.signature.outputs)
            variant.queue.metrics.fallbacks[self._fallback] += 1
        elif variant.backing:
            if variant.overflowed(outputs):
                self.fall_back("non_finite_output")
                return
            if self._request.replay:
                variant.backing.drift.observe(self.feeds, self.layout, outputs)
        metrics = variant.queue.metrics
        outputs = variant.binder.present(outputs, self._request.outputs)
        if (size := sum([array.nbytes for array in outputs.values()])) > variant.max_output_size:
            limit = variant.max_output_size
            self._give_up(
                TooLarge(f"the outputs take {size} bytes; the limit is {limit} (--max-message-size)")
            )
            return
        if window := self._request.window:
            for name in variant.text_outputs:
                size += sum(map(len, outputs[name].flat)) if name in outputs else 0
            window.made(self._request.place, size)
        response = Response(
            metrics.labels[0],
            metrics.labels[1],
            "fp32" if self._fallback else variant.answers_as,
            outputs,
            self._fallback,
        )
        metrics.request_duration_seconds.observe(time.monotonic() - self._request.arrived)
        if variant.tracer:
            self._trace(variant.tracer, "OK")
        self.answer.settle(response)

    def fail(self, error: NarrowcastError) -> None:
        variant = self._variant
        if isinstance(error, Postponed):  # it counts when it comes again
            self.answer.settle(error)
            return
        if variant.backing and not self._fallback and not isinstance(error, Cancelled | Expired):
            # Engines differ in the odd shapes that they take, and fp32 is the judge of what is valid.
            self._first_error = error
            self.fall_back("engine_error")
            return
        if self._first_error and self._first_error.code == error.code:
            error = self._first_error
        self._give_up(error)

    def _give_up(self, error: NarrowcastError) -> None:
        variant = self._variant
        variant.queue.metrics.failures[error.code] += 1
        if variant.tracer:
            self._trace(variant.tracer, error.code)
        self.answer.settle(error)

    def fall_back(self, reason: str) -> None:
        assert self._variant.backing
        self._fallback = reason
        self._variant.backing.twin().add_done_callback(self._run_on_twin)

    def _run_on_twin(self, twin: Future[Variant]) -> None:
        try:
            twin.result().adopt(self)
        except Retired:
            self.fall_back(self._fallback)
        except NarrowcastError as error:
            self.fail(error)

    def _trace(self, tracer: Tracer, code: str) -> None:
        model, version, precision = self._variant.queue.metrics.labels
        stages = {"queue": (self.queued, self.started), "compute": (self.started, self.ended)}
        tracer.record(
            self._request.traceparent,
            {"model": model, "version": version, "precision": precision, "code": code},
            self._request.arrived,
            stages if self.ended else {},
        )
