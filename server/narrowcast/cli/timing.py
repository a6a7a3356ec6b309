"""A closed loop of callers against a server, for `bench` and `demo`."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass


@dataclass(frozen=True)
class Timing:
    per_second: float
    p50_ms: float
    p99_ms: float


def measure(calls: dict[str, Callable[[], object]], seconds: float, concurrency: int) -> dict[str, Timing]:
    """Runs each call for `seconds`, in turns, so that a passing disturbance does not fall on one alone."""
    turns = 4
    latencies: dict[str, list[float]] = {name: [] for name in calls}
    elapsed = dict.fromkeys(calls, 0.0)

    def loop(name: str, until: float) -> None:
        while True:
            started = time.perf_counter()
            calls[name]()
            latencies[name].append((ended := time.perf_counter()) - started)
            if ended >= until:
                return

    with ThreadPoolExecutor(concurrency) as callers:
        for call in calls.values():
            call()  # loads the variant
        for name in [*calls] * turns:
            started = time.perf_counter()
            for caller in [callers.submit(loop, name, started + seconds / turns) for _ in range(concurrency)]:
                caller.result()
            elapsed[name] += time.perf_counter() - started

    timings = {}
    for name, times in latencies.items():
        centiles = statistics.quantiles(times, n=100, method="inclusive")
        timings[name] = Timing(len(times) / elapsed[name], centiles[49] * 1e3, centiles[98] * 1e3)
    return timings
