"""One variant's waiting requests, and the choice of which run together."""

import bisect
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from narrowcast.engines.base import Predictor
from narrowcast.errors import Exhausted, NarrowcastError
from narrowcast.metrics import VariantMetrics
from narrowcast.serving.binding import Layout
from narrowcast.tensors import Tensors


class Retired(Exception):
    """The variant was unloaded between finding it and queueing; look it up again."""


class Work(ABC):
    """Feeds for a predictor. Exactly one of `succeed` and `fail` is called, and neither may block."""

    feeds: Tensors
    layout: Layout
    rank: float = float("inf")  # lower goes first
    counted = True  # false for the server's own checks, which stay out of the traffic's metrics
    queued = started = ended = 0.0

    def obstacle(self, now: float) -> NarrowcastError | None:
        """Why it should no longer run."""
        return None

    @abstractmethod
    def succeed(self, outputs: Tensors) -> None: ...

    @abstractmethod
    def fail(self, error: NarrowcastError) -> None: ...


Dropped = list[tuple[Work, NarrowcastError]]


@dataclass(frozen=True)
class QueueLimits:
    requests: int
    size: int
    batch_rows: int
    batch_size: int
    slice_size: int | None


class Queue:
    """Not thread-safe: the scheduler's lock guards it."""

    def __init__(self, predictors: list[Predictor], limits: QueueLimits, metrics: VariantMetrics) -> None:
        self.predictors = predictors
        self.idle = list(predictors)
        self.metrics = metrics
        self.waiting: list[Work] = []
        self.clock = 0.0  # compute time received, for fair shares
        self.last_seconds = float("inf")  # of the latest batch
        self.instant: Layout | None = None  # that batch's, if it was one request and took next to no time
        self.on_drained: Callable[[], None] | None = None  # set once it takes no more work
        self.limits = limits
        self._size = 0

    @property
    def running(self) -> int:
        return len(self.predictors) - len(self.idle)

    def push(self, work: Work) -> None:
        if self.on_drained:
            raise Retired
        waiting, limits = self.waiting, self.limits
        if len(waiting) >= limits.requests:
            raise Exhausted(f"the queue is full: {limits.requests} requests are waiting (--max-queue)")
        if waiting and self._size + work.layout.size > limits.size:
            raise Exhausted(f"the queue is full: it holds at most {limits.size} bytes (--max-queue-size)")
        self._size += work.layout.size
        self.metrics.queue_depth += 1
        if waiting and work.rank < waiting[-1].rank:
            bisect.insort(waiting, work, key=lambda other: other.rank)
        else:
            waiting.append(work)

    def take(self, now: float, dropped: Dropped) -> list[Work]:
        """The first live request, however large, and those behind it that can join it."""
        batch: list[Work] = []
        left: list[Work] = []
        key, rows, size = None, 0, 0
        for position, work in enumerate(self.waiting):
            layout = work.layout
            if batch:
                if key is None or rows >= self.limits.batch_rows:
                    left += self.waiting[position:]
                    break
                if (
                    layout.batch_key != key
                    or rows + layout.rows > self.limits.batch_rows
                    or size + layout.size > self.limits.batch_size
                ):
                    left.append(work)
                    continue
            self._size -= layout.size
            self.metrics.queue_depth -= 1
            if error := work.obstacle(now):
                dropped.append((work, error))
            else:
                batch.append(work)
                key, rows, size = layout.batch_key, rows + layout.rows, size + layout.size
        self.waiting = left
        return batch

    def purge(self, now: float, dropped: Dropped) -> None:
        """Frees the places of expired and cancelled requests."""
        left = []
        for work in self.waiting:
            if error := work.obstacle(now):
                dropped.append((work, error))
                self._size -= work.layout.size
                self.metrics.queue_depth -= 1
            else:
                left.append(work)
        self.waiting = left
