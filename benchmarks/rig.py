"""Cores, turn-taking and the file of results."""

import json
import os
import statistics
import subprocess
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from narrowcast.engines.cores import cpu_flags, cpu_name

ROOT = Path(__file__).parent.parent
CACHE = ROOT / ".cache"
WORK = CACHE / "bench"
LOAD_CORE, SERVER_CORE = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))
PINNED = ("taskset", "--cpu-list", str(SERVER_CORE))
FLAGS = {"avx2", "avx512f", "avx_vnni", "avx512_vnni", "avx512_bf16", "amx_int8", "amx_bf16"}


class Wrong(Exception):
    """A wrong answer or a failed call. Whoever gave it gets no figure."""


@contextmanager
def on_server_core():
    os.sched_setaffinity(0, {SERVER_CORE})
    try:
        yield
    finally:
        os.sched_setaffinity(0, {LOAD_CORE})


def seconds_of(call):
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def looping(call, items=1):
    """A runner that calls again and again. Each call does `items` requests."""

    def run(count):
        calls = range(-(-count // items))
        return len(calls) * items / sum(seconds_of(call) for _ in calls)

    return run


def warm_up(run):
    """Returns a first estimate of the rate."""
    count = 2
    while count / (rate := run(count)) < 0.05:
        count *= 4
    return rate


def machine():
    versions = {name: metadata.version(name) for name in ("openvino", "grpcio", "onnxruntime-gpu")}
    return {"cpu": cpu_name(), "flags": sorted(cpu_flags() & FLAGS), "versions": versions}


def figure(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


@dataclass
class Bench:
    path: Path
    models: list[str]
    seconds: float
    rounds: int
    alone: bool
    section: str = ""
    failures: list[str] = field(default_factory=list)

    def __post_init__(self):
        self.results = json.loads(self.path.read_text()) if self.path.exists() else {}
        if self.results.get("machine") != machine():  # one file never mixes machines
            self.results = {"machine": machine(), "rows": {}, "variants": {}}
        describe = ["git", "-C", ROOT, "describe", "--always", "--dirty"]
        self.commit = subprocess.run(describe, capture_output=True, text=True).stdout.strip()

    def race(self, row, entrants, least=1):
        """Times the entrants in turns.

        An entrant is a function that checks the answers and returns a runner. A runner sends a count of
        requests, at least `least`, and returns how many were answered a second.
        """
        runners, rates = {}, {}
        runs = {name: [] for name in entrants}
        for name, enter in entrants.items():
            with self.attempt(f"{row}: {name}"):
                run = enter()
                rates[name], runners[name] = warm_up(run), run
        for turn in range(self.rounds):
            for name in list(runners)[:: -1 if turn % 2 else 1]:
                with self.attempt(f"{row}: {name}"):
                    rates[name] = runners[name](max(least, round(rates[name] * self.seconds)))
                    runs[name].append(rates[name])
        self.record(row, "requests/s", {name: r if len(r) == self.rounds else [] for name, r in runs.items()})

    @contextmanager
    def attempt(self, what):
        """Goes on after a failure, which then fails the command."""
        try:
            yield
        except Exception as error:
            self.failures.append(f"{what}: {type(error).__name__}: {error}")
            print("FAILED", self.failures[-1], flush=True)

    def record(self, row, unit, runs):
        """`runs` has a list of values by name. An empty one is a failure."""
        shown = (f"{name} {figure(statistics.median(r)) if r else 'failed'}" for name, r in runs.items())
        print(f"{row} ({unit}): {', '.join(shown)}", flush=True)
        method = {"commit": self.commit, "rounds": self.rounds, "seconds": self.seconds}
        self.results["rows"][row] = {"section": self.section, "unit": unit, "runs": runs, **method}
        if not self.alone:
            self.path.write_text(json.dumps(self.results, indent=1))
