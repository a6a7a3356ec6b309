"""One variant's waiting requests, and the choice of which run together."""

import bisect
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from narrowcast.engines.base import Padding, Predictor
from narrowcast.engines.padded import padded_length
from narrowcast.errors import Exhausted, NarrowcastError
from narrowcast.metrics import VariantMetrics
from narrowcast.serving.binding import Layout
from narrowcast.serving.lengths import Text, fullest_batch
from narrowcast.tensors import Tensors
from narrowcast.workers.repeats import Repeats

_BATCHES_IN_VIEW = 4  # how far down the queue a batch looks for texts of similar lengths


class Retired(Exception):
    """The variant was unloaded between finding it and queueing; look it up again."""


class Work(ABC):
    """Feeds for a predictor. Exactly one of `succeed` and `fail` is called, and neither may block."""

    feeds: Tensors
    layout: Layout
    text: Text | None = None  # where its queue may pad it
    rank: float = float("inf")  # lower goes first
    counted = True  # false for the server's own checks, which stay out of the traffic's metrics
    queued = started = ended = 0.0

    @property
    def deadline(self) -> float | None:
        return None

    @property
    def abandoned(self) -> bool:
        """Whether nobody waits for it any more, so that even a run under way is of no use."""
        return False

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
    padding: Padding | None = None  # with which requests of different lengths may share a batch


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
        self.overruns: Repeats[float] = Repeats()  # requests that were cut short, and after how long
        self.limits = limits
        self._size = 0

    @property
    def running(self) -> int:
        return len(self.predictors) - len(self.idle)

    def as_text(self, work: Work) -> Text | None:
        """Needs no lock."""
        padding, (rows, size, key, _) = self.limits.padding, work.layout
        if padding and key is not None and (length := padded_length(work.feeds, padding)):
            return Text(rows, work.feeds[padding.mask].size, length, size)
        return None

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
        waiting = self.waiting
        while waiting and (error := waiting[0].obstacle(now)):
            dropped.append((self._pop(0), error))
        if len(waiting) < 2:
            return [self._pop(0)] if waiting else []
        chosen = self._similar() if waiting[0].text else self._alike()
        first, *others = [self._pop(position) for position in reversed(chosen)][::-1]
        batch = [first]
        for work in others:
            if error := work.obstacle(now):
                dropped.append((work, error))
            else:
                batch.append(work)
        return batch

    def _pop(self, position: int) -> Work:
        work = self.waiting.pop(position)
        self._size -= work.layout.size
        self.metrics.queue_depth -= 1
        return work

    def _alike(self) -> list[int]:
        """The positions of the first request, and of those with its shapes."""
        chosen, (rows, size, key, _), limits = [0], self.waiting[0].layout, self.limits
        for position in range(1, len(self.waiting) if key is not None else 0):
            if rows >= limits.batch_rows:
                break
            work = self.waiting[position]
            more_rows, more_size, other, _ = work.layout
            fits = rows + more_rows <= limits.batch_rows and size + more_size <= limits.batch_size
            if other == key and fits and not work.text:
                chosen.append(position)
                rows, size = rows + more_rows, size + more_size
        return chosen

    def _similar(self) -> list[int]:
        """The positions of the first request, and of texts that are worth padding to one length with it."""
        in_view = self.waiting[: _BATCHES_IN_VIEW * self.limits.batch_rows]
        texts = {position: work.text for position, work in enumerate(in_view) if work.text}
        positions = list(texts)
        chosen = fullest_batch(list(texts.values()), self.limits.batch_rows, self.limits.batch_size)
        return [positions[index] for index in chosen]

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
