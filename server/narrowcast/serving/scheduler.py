"""Shares one device between variants, and runs their batches."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from narrowcast.engines.base import Device, Predictor
from narrowcast.errors import Expired, NarrowcastError
from narrowcast.lanes import Lane
from narrowcast.serving.preemption import PREEMPTION
from narrowcast.serving.queue import Dropped, Queue, Work
from narrowcast.serving.request import Start
from narrowcast.tensors import Tensors, join_rows
from narrowcast.workers.remote import Interrupted, RemotePredictor

_log = logging.getLogger(__name__)

_TICK = 0.05
# A batch older than this stops holding other variants back: the operating system shares the cores.
_QUANTUM = 0.1
# A variant whose batches are shorter than this never waits for another's.
_BRIEF = 0.002
_INSTANT = 0.0003
# For how long a submitting thread waits for the engine, before it leaves the batch to another.
_PATIENCE = {Start.HERE: _TICK, Start.HERE_IF_INSTANT: 0.005}
_OVERRUN_PAUSE = 10  # times as long as a request ran in vain, it is not tried again with as little time


@dataclass(slots=True, eq=False)
class _Batch:
    queue: Queue
    predictor: Predictor
    works: list[Work]
    started: float


class Scheduler:
    """Thread-safe. The next turn goes to the waiting variant that has had the least compute time.

    There is no batching timer: a batch is whatever queued while the predictors were busy.
    """

    def __init__(self, device: Device) -> None:
        self._slots = device.slots
        self._steady = device.name == "cpu"  # any other may have to wait, whatever the request
        self._lock = threading.Lock()
        self._backlog: dict[Queue, None] = {}
        self._running: list[_Batch] = []
        self._clock = 0.0
        self._last_traffic = 0.0
        self._workers = Lane("predictor")  # there are never more batches than predictors
        threading.Thread(target=self._keep_time, name="scheduler", daemon=True).start()

    def submit(self, queue: Queue, work: Work, start: Start = Start.WORKER) -> None:
        """Raises Exhausted or Retired."""
        dropped: Dropped = []
        work.text = queue.as_text(work)
        work.queued = now = time.monotonic()
        with self._lock:
            queue.push(work)
            if queue not in self._backlog:
                self._backlog[queue] = None
                queue.clock = max(queue.clock, self._clock)  # idle time earns no credit
            batch = None if start is Start.LATER else self._next(now, dropped)
        _fail(dropped)
        here = start is Start.HERE or (start is Start.HERE_IF_INSTANT and work.layout == queue.instant)
        if batch and here and batch.works[0] is work and _answers_soon(batch, _PATIENCE[start]):
            batch = self._run(batch)
        if batch:
            self._workers.submit(self._work, batch)

    def start_queued(self) -> None:
        dropped: Dropped = []
        with self._lock:
            while batch := self._next(time.monotonic(), dropped):
                self._workers.submit(self._work, batch)
        _fail(dropped)

    def retire(self, queue: Queue, on_drained: Callable[[], None]) -> None:
        """Takes no more work for the queue, and calls back once what it holds has run."""
        with self._lock:
            queue.on_drained = on_drained
            self._settle(queue)

    def busy(self, queue: Queue) -> bool:
        """A batch that is only handing out its answers does not count: its caller may be back already."""
        with self._lock:
            computing = (batch.queue for batch in self._running if not batch.works[-1].ended)
            return bool(queue.waiting) or queue in computing

    def quiet_for(self) -> float:
        """Seconds since the last request ran."""
        with self._lock:
            return 0.0 if self._running or self._backlog else time.monotonic() - self._last_traffic

    def _next(self, now: float, dropped: Dropped) -> _Batch | None:
        while True:
            queue = None
            for other in self._backlog:
                if other.idle and (queue is None or other.clock < queue.clock) and self._has_room(other, now):
                    queue = other
            if queue is None:
                return None
            works = queue.take(now, dropped)
            if not queue.waiting:
                del self._backlog[queue]
            if works:
                self._clock = max(self._clock, queue.clock)
                batch = _Batch(queue, self._least_loaded(queue.idle), works, now)
                self._running.append(batch)
                return batch
            self._settle(queue)

    def _has_room(self, queue: Queue, now: float) -> bool:
        if len(self._running) < self._slots or queue.last_seconds < _BRIEF:
            return True
        others = sum(batch.queue is not queue and now - batch.started < _QUANTUM for batch in self._running)
        return not others or others + queue.running < self._slots

    def _least_loaded(self, idle: list[Predictor]) -> Predictor:
        if len(idle) > 1:
            busy = [batch.predictor.place for batch in self._running]
            idle.sort(key=lambda predictor: -busy.count(predictor.place))
        return idle.pop()

    def _settle(self, queue: Queue) -> None:
        if queue.on_drained and not queue.waiting and not queue.running:
            self._workers.submit(queue.on_drained)

    def _work(self, batch: _Batch | None) -> None:
        while batch:
            batch = self._run(batch)

    def _run(self, batch: _Batch) -> _Batch | None:
        """Runs and answers a batch, and returns the one that takes its place."""
        queue = batch.queue
        for work in batch.works:
            if work.counted:
                queue.metrics.queue_duration_seconds.observe(batch.started - work.queued)
        try:
            self._execute(batch, batch.works, batch.started)
        except Exception:
            _log.exception("could not answer a batch")
            _fail([(work, NarrowcastError("internal error; see the server's log")) for work in batch.works])
        dropped: Dropped = []
        now = time.monotonic()
        with self._lock:
            self._running.remove(batch)
            queue.idle.append(batch.predictor)
            queue.last_seconds = now - batch.started
            # Where rows are independent there is no loop over the inputs, so their shapes set the time.
            layout = batch.works[0].layout
            quick = isinstance(batch.predictor, RemotePredictor) and batch.predictor.engine_seconds < _INSTANT
            instant = self._steady and quick and layout.batch_key is not None
            queue.instant = layout if instant and len(batch.works) == 1 else None
            queue.clock += queue.last_seconds
            if batch.works[0].counted:
                self._last_traffic = now
            self._settle(queue)
            following = self._next(now, dropped)
        _fail(dropped)
        return following

    def _execute(self, batch: _Batch, works: list[Work], started: float) -> None:
        try:
            if len(works) == 1:
                rows = works[0].layout.rows
                _refuse_overrun(batch.queue, works[0], started)
                answers = [_run_alone(batch.predictor, works[0], batch.queue.limits.slice_size)]
            else:
                PREEMPTION.crowded_at = started
                rows = sum([work.layout.rows for work in works])
                answers = batch.predictor.run_each([work.feeds for work in works])
        except Interrupted as cut:
            if len(works) == 1:
                batch.queue.overruns.remember(works[0].feeds, cut.seconds, _OVERRUN_PAUSE * cut.seconds)
            _fail([(work, work.obstacle(time.monotonic()) or cut) for work in works])
            return
        except Exception as error:
            if len(works) > 1:
                # Halving finds the request at fault, and also fits a batch that ran out of memory.
                self._execute(batch, works[: len(works) // 2], time.monotonic())
                self._execute(batch, works[len(works) // 2 :], time.monotonic())
                return
            if not isinstance(error, NarrowcastError):
                _log.exception("the engine failed")
                error = NarrowcastError(f"the engine failed: {error}")
            # The frames hold the requests, which will hold the error: a cycle that is seldom collected.
            error.__traceback__ = error.__context__ = None
            _fail([(work, error) for work in works])
            return
        ended = time.monotonic()
        if works[0].counted:
            batch.queue.metrics.compute_duration_seconds.observe(ended - started)
            batch.queue.metrics.batch_size.observe(rows)
        for work, outputs in zip(works, answers, strict=True):
            work.started, work.ended = started, ended
            work.succeed(outputs)

    def _keep_time(self) -> None:
        """Ends what nobody waits for, and starts requests whose turn came because another batch ran long."""
        while True:
            time.sleep(_TICK)
            dropped: Dropped = []
            now = time.monotonic()
            with self._lock:
                for batch in self._running:  # under the lock, its predictor cannot go to another batch
                    if all(work.abandoned for work in batch.works):
                        batch.predictor.cancel()
                for queue in list(self._backlog):
                    queue.purge(now, dropped)
                    if not queue.waiting:
                        del self._backlog[queue]
                        self._settle(queue)
            _fail(dropped)
            self.start_queued()
            PREEMPTION.adjust()


def _answers_soon(batch: _Batch, seconds: float) -> bool:
    """A transport's thread must not be held by a run that hangs, or by a worker's restart."""
    predictor, queue, (work, *others) = batch.predictor, batch.queue, batch.works
    plain = not (others or queue.overruns.recall(work.feeds) or _is_sliced(work, queue.limits.slice_size))
    return plain and isinstance(predictor, RemotePredictor) and predictor.begin(work.feeds, seconds)


def _refuse_overrun(queue: Queue, work: Work, now: float) -> None:
    """Or a caller who repeats a request that never ends would hold its model all the time."""
    if work.deadline is not None and (ran := queue.overruns.recall(work.feeds)) and work.deadline - now < ran:
        raise Expired(
            f"the deadline is too near: the same request has just run for {ran:.2f} s and not finished"
        )


def _is_sliced(work: Work, slice_size: int | None) -> bool:
    rows, size, key, _ = work.layout
    return key is not None and slice_size is not None and size > slice_size and rows > 1


def _run_alone(predictor: Predictor, work: Work, slice_size: int | None) -> Tensors:
    """Activations grow with the rows, so a very large request whose rows are independent runs in slices."""
    rows, size, *_ = work.layout
    if slice_size is None or not _is_sliced(work, slice_size):
        return predictor.run(work.feeds)
    step = max(rows * slice_size // size, 1)
    parts = [
        predictor.run({name: array[start : start + step] for name, array in work.feeds.items()})
        for start in range(0, rows, step)
    ]
    return join_rows(parts)


def _fail(dropped: Dropped) -> None:
    for work, error in dropped:
        work.fail(error)
