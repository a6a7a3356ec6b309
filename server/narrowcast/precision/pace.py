"""Times drafts against fp32, in turns, so that other load slows both."""

import copy
import itertools
import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial

from narrowcast.engines.base import Device, Predictor
from narrowcast.engines.cpu import CpuDevice
from narrowcast.errors import Exhausted
from narrowcast.memory import return_free_memory
from narrowcast.tensors import ShapeRange, Tensors

_TIMED_SECONDS = 0.3
_LEAST_TURNS, _NOISY_TURNS, _MOST_TURNS = 3, 15, 100
# Weights that fit in the caches take about ten runs to win them back from the other predictor.
_LEAST_RUNS, _MOST_RUNS, _TURN_SECONDS = 3, 12, 0.06
FULL_BATCH = 32  # rows
_FEWEST_ROWS, _BATCH_SECONDS = 4, 0.1  # as in service, a slow model's batches are smaller
_SETTLING_RUNS = 3  # a device may record a shape only once it has recurred

Run = Callable[[], object]
Retype = Callable[[Tensors], Tensors]


class Pacer(ABC):
    def __init__(self, device: Device, fp32: Callable[[Device], Predictor]) -> None:
        self.device = device  # on which to load what is timed
        self._load_fp32 = partial(fp32, device)
        self._clock = time.perf_counter

    @abstractmethod
    def speedup(self, predictor: Predictor, retype: Retype) -> float:
        """Over fp32. `retype` turns a sample into what `predictor` takes."""

    def release(self) -> bool:
        """Frees what it keeps between timings, and says whether there was any."""
        return False

    def _compare(self, turns: Iterable[tuple[Run, Run]]) -> float:
        ratios: list[float] = []
        end = time.perf_counter() + _TIMED_SECONDS
        for fp32, rival in itertools.islice(turns, _MOST_TURNS):
            ratios.append(self._seconds(fp32) / self._seconds(rival))
            if time.perf_counter() > end and _settled(ratios):
                break
        return statistics.median(ratios)

    def _seconds(self, run: Run) -> float:
        times: list[float] = []
        while len(times) < (_MOST_RUNS if sum(times) < _TURN_SECONDS else _LEAST_RUNS):
            start = self._clock()
            run()
            times.append(self._clock() - start)
        return max(min(times), 1e-6)


class CorePacer(Pacer):
    """For the CPU: one sample at a time, on one thread, in CPU time.

    Conversions run beside traffic. There, threads wait on each other, and wall time means nothing.
    """

    def __init__(
        self, device: CpuDevice, fp32: Callable[[Device], Predictor], samples: Sequence[Tensors]
    ) -> None:
        super().__init__(_one_thread(device), fp32)
        self._clock = _cpu_clock()
        self._samples = samples

    def speedup(self, predictor: Predictor, retype: Retype) -> float:
        return_free_memory()
        with closing(self._load_fp32()) as fp32:
            fp32.run(self._samples[0])
            predictor.run(retype(self._samples[0]))
            return self._compare(
                (partial(fp32.run, feeds), partial(predictor.run, retype(feeds)))
                for feeds in itertools.cycle(self._samples)
            )


class BatchPacer(Pacer):
    """For any other device: warmed up as in service, on one batch of at most `rows` rows.

    A lone row would time launches, which a lower precision does not shorten. The batch never changes, since
    each new shape is planned for anew. fp32 stays loaded, since loading it takes seconds.
    """

    def __init__(
        self, device: Device, fp32: Callable[[Device], Predictor], samples: Sequence[Tensors], rows: int
    ) -> None:
        super().__init__(device, fp32)
        self._parts = _batch(samples, rows, device.batch_bytes)
        self._batch_limit = rows
        self._fp32: Predictor | None = None
        self._warm: Predictor | None = None  # the last rival, which may be timed again
        self._sized = False

    def speedup(self, predictor: Predictor, retype: Retype) -> float:
        fp32 = self._baseline()
        parts = [retype(feeds) for feeds in self._parts]
        if predictor is not self._warm:
            predictor.warm_up(parts[0], self._batch_limit)
            self._warm = predictor
        return self._compare(itertools.repeat((_warm_run(fp32, self._parts), _warm_run(predictor, parts))))

    def release(self) -> bool:
        fp32, self._fp32 = self._fp32, None
        if fp32 is not None:
            fp32.close()
        return fp32 is not None

    def _baseline(self) -> Predictor:
        if self._fp32 is None:
            self._fp32 = fp32 = self._load_fp32()
            try:
                fp32.warm_up(self._parts[0], self._batch_limit)
                while not self._sized and self._too_large(fp32):
                    self._parts = self._parts[: len(self._parts) // 2]
            except BaseException:
                self.release()
                raise
            self._sized = True  # for good, or one candidate's figure would not compare with the next's
        return self._fp32

    def _too_large(self, fp32: Predictor) -> bool:
        try:
            run = _warm_run(fp32, self._parts)
        except Exhausted:
            if len(self._parts) == 1:
                raise
            return True
        return len(self._parts) >= 2 * _FEWEST_ROWS and self._seconds(run) > _BATCH_SECONDS


def pacer_for(
    device: Device,
    fp32: Callable[[Device], Predictor],
    samples: Sequence[Tensors],
    ranges: Mapping[str, ShapeRange],
    independent_rows: bool,
) -> Pacer:
    if isinstance(device, CpuDevice):
        return CorePacer(device, fp32, samples)
    rows = min([FULL_BATCH, *(span.max[0] for span in ranges.values())]) if independent_rows else 1
    return BatchPacer(device, fp32, samples, rows)


def _batch(samples: Sequence[Tensors], rows: int, most_bytes: int) -> list[Tensors]:
    """Requests of the median one's shape: as many as fit both limits, and at least one."""
    median = sorted(samples, key=_size)[len(samples) // 2]
    if rows == 1:
        return [median]
    count = min(rows // max(len(next(iter(median.values()))), 1), most_bytes // max(_size(median), 1))
    alike = [feeds for feeds in samples if _shapes(feeds) == _shapes(median)]
    return list(itertools.islice(itertools.cycle(alike), max(count, 1)))


def _size(feeds: Tensors) -> int:
    return sum(array.nbytes for array in feeds.values())


def _shapes(feeds: Tensors) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in feeds.items()}


def _warm_run(predictor: Predictor, parts: Sequence[Tensors]) -> Run:
    run = partial(predictor.run_batch, parts) if len(parts) > 1 else partial(predictor.run, parts[0])
    for _ in range(_SETTLING_RUNS):
        run()
    return run


def _one_thread(device: CpuDevice) -> CpuDevice:
    if device.threads > 1:
        device = copy.copy(device)
        device.threads = device.slots = 1
    return device


def _cpu_clock() -> Callable[[], float]:
    """Some sandboxes count CPU time only in ticks of 10 ms, too coarse to time one inference."""
    return time.process_time if len({time.process_time() for _ in range(1000)}) > 10 else time.perf_counter


def _settled(ratios: list[float]) -> bool:
    """On a busy host the turns disagree, and it takes more of them."""
    if len(ratios) < _LEAST_TURNS:
        return False
    low, _, high = statistics.quantiles(ratios)
    return high < 1.1 * low or len(ratios) >= _NOISY_TURNS
