"""Replays a share of live requests on fp32, and notices a variant that no longer holds.

Live inputs stay in memory, a few at a time, and are never written anywhere.
"""

import logging
import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from narrowcast.errors import NarrowcastError
from narrowcast.metrics import VariantMetrics
from narrowcast.precision.compare import relative_error
from narrowcast.serving.binding import Layout
from narrowcast.serving.queue import Retired, Work
from narrowcast.tensors import Tensors

_log = logging.getLogger(__name__)

_WINDOW = 32  # replays that are judged together
_EVIDENCE = 20  # replays needed to demote
_KEPT_BYTES = 16 << 20
_WORST = 1e3  # stands in for an error that is not finite
_QUIET = 0.02  # seconds without traffic that count as idle time
# Under load a replay waits this many times its own duration, so it takes that small a share of the device.
_PAUSE, _PAUSE_WHEN_SUSPECT = 200, 10


class _Replay(Work):
    counted = False

    def __init__(self, feeds: Tensors, layout: Layout) -> None:
        self.feeds, self.layout = feeds, layout._replace(batch_key=None)
        self.future: Future[Tensors] = Future()

    def succeed(self, outputs: Tensors) -> None:
        self.future.set_result(outputs)

    def fail(self, error: NarrowcastError) -> None:
        self.future.set_exception(error)


class DriftWatch:
    """`observe` is for any thread; the rest is the monitor's."""

    def __init__(
        self,
        tolerance: float,
        share: float,
        metrics: VariantMetrics,
        run_on_fp32: Callable[[Work], None],
        quiet_for: Callable[[], float],
        demote: Callable[[float], None],
    ) -> None:
        self._tolerance, self._share, self._metrics = tolerance, share, metrics
        self._run_on_fp32, self._quiet_for, self._demote = run_on_fp32, quiet_for, demote
        self._recent: deque[tuple[Tensors, Layout, Tensors]] = deque(maxlen=_WINDOW)
        self._errors: deque[float] = deque(maxlen=_WINDOW)
        self._credit = 1.0 if share else 0.0  # replays owed
        self._not_before = 0.0

    def observe(self, feeds: Tensors, layout: Layout, outputs: Tensors) -> None:
        if self._share:
            self._credit = min(self._credit + self._share, _WINDOW)
            size = layout.size + sum([array.nbytes for array in outputs.values()])
            if size * _WINDOW > _KEPT_BYTES and size * len(self._recent) > _KEPT_BYTES:
                self._recent.clear()
            self._recent.append((feeds, layout, outputs))

    def forget(self) -> None:
        self._recent.clear()
        self._errors.clear()

    def step(self) -> bool:
        """Replays one request if one is due, and says whether it did."""
        if not self._recent or not (self._credit >= 1 or self._suspect()):
            return False
        if time.monotonic() < self._not_before and self._quiet_for() < _QUIET:
            return False
        self._credit = max(self._credit - 1, 0)
        try:
            feeds, layout, served = self._recent.pop()
            replay = _Replay(feeds, layout)
            self._run_on_fp32(replay)
            reference = replay.future.result()
        except (IndexError, NarrowcastError, Retired):  # the twin is busy or away; a later one will do
            self._not_before = time.monotonic() + 1
            return False
        errors = [relative_error(reference[name], served[name]) for name in reference]
        self._record(max(error if error < _WORST else _WORST for error in errors))
        pause = _PAUSE_WHEN_SUSPECT if self._suspect() else _PAUSE
        self._not_before = time.monotonic() + pause * (replay.ended - replay.started)
        return True

    def _record(self, error: float) -> None:
        self._errors.append(error)
        errors = list(self._errors)
        self._metrics.live_error = overall = math.sqrt(sum(each * each for each in errors) / len(errors))
        self._metrics.replays += 1
        if len(errors) >= _EVIDENCE and self._suspect():
            self._demote(overall)
            self.forget()

    def _suspect(self) -> bool:
        """Half of the replays are over tolerance, or a quarter are far over: one odd request is not drift."""
        errors = list(self._errors)
        over = sum(error > self._tolerance for error in errors)
        far_over = sum(error > 3 * self._tolerance for error in errors)
        return bool(errors) and (2 * over >= len(errors) or 4 * far_over >= len(errors))


class DriftMonitor:
    """One thread that replays for every watch that is still in use."""

    def __init__(self) -> None:
        self._watches: weakref.WeakSet[DriftWatch] = weakref.WeakSet()
        self._lock = threading.Lock()
        threading.Thread(target=self._run, name="drift", daemon=True).start()

    def add(self, watch: DriftWatch) -> None:
        with self._lock:
            self._watches.add(watch)

    def _run(self) -> None:
        while True:
            try:
                if self._round():
                    continue
            except Exception:
                _log.exception("could not replay a request on fp32")
            time.sleep(0.05)

    def _round(self) -> bool:
        with self._lock:
            watches = list(self._watches)
        return sum(watch.step() for watch in watches) > 0
