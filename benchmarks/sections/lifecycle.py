"""From upload to serving, and back after a restart: time and memory."""

import re
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from benchmarks import engines, load, workloads
from benchmarks.peers.session import Session
from benchmarks.rig import looping, on_server_core, seconds_of, warm_up
from benchmarks.servers import US, Endpoint, Narrowcast

UPLOAD, PEAK = ("upload to serving", "s"), ("peak of the conversion", "MB")
RESTART, RESIDENT = ("restart", "s"), ("resident after a restart", "MB")
WEIGHTS = ("weights served", "MB")


def megabytes(pid, field):
    found = re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 / 1e6 if found else 0.0  # a zombie has none


def family(pid):
    yield pid
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in children.read_text().split():
            yield from family(child)


@contextmanager
def watching(pid):
    """Yields a list that gains the high-water marks of a process and of all that it starts."""
    peaks, done = [], threading.Event()

    def watch():
        while not done.wait(0.01):
            with suppress(OSError):  # one ended meanwhile
                peaks.extend(megabytes(member, "VmHWM") for member in family(pid))

    (thread := threading.Thread(target=watch)).start()
    try:
        yield peaks
    finally:
        done.set()
        thread.join()


def scrape(server):
    url = f"http://{server.addresses['metrics']}/metrics"
    return httpx.get(url, timeout=60, trust_env=False).raise_for_status().text


def restarts(bench, store, work, tolerance):
    """Each is timed up to the first answer."""
    figures = {RESTART: [], RESIDENT: []}
    for _ in range(bench.rounds):
        started = time.perf_counter()
        with Narrowcast(store) as server:
            answer = server.client.infer(work.name, work.feeds[0])
            figures[RESTART].append(time.perf_counter() - started)
            figures[RESIDENT].append(sum(megabytes(member, "VmRSS") for member in family(server.process.pid)))
        work.check([answer], 3 * tolerance)  # one row may be worse than the whole
    return figures


def life(bench, work, precision, tolerance=0.02):
    """One upload to an empty store, and restarts on what it left."""
    with Narrowcast.empty() as server:
        with watching(server.process.pid) as peaks:
            seconds = seconds_of(lambda: server.upload(work, precision, tolerance=tolerance))
        weights = re.search(rf'^narrowcast_weight_bytes{{.*"{precision}".*}} (\S+)', scrape(server), re.M)
    figures = {UPLOAD: [seconds], PEAK: [max(peaks)], WEIGHTS: [float(weights[1]) / 1e6]}
    return figures | restarts(bench, "empty", work, tolerance)


def record(bench, subject, lives):
    for measure, unit in next(iter(lives.values())):
        bench.record(f"{subject}, {measure}", unit, {name: one[measure, unit] for name, one in lives.items()})


def upload(bench):
    """ResNet-50 from upload to serving, its restart, and its memory"""
    work, lives = workloads.real("resnet50"), {}
    for precision in ("fp32", "bf16", "auto"):
        with bench.attempt(f"upload at {precision}"):
            lives[precision] = life(bench, work, precision)
    record(bench, work.name, lives)
    calls = {
        "one fp32 inference": lambda: work.session(work.feeds[0]),
        "onnxruntime's load": lambda: Session(work.path),
        "OpenVINO's load": lambda: engines.compile_bf16(work, work.feeds[0]),
    }
    with on_server_core():
        times = {name: [seconds_of(call) for _ in range(bench.rounds)] for name, call in calls.items()}
    bench.record("resnet50, engine alone", "s", times)
    bench.record("resnet50, file", "MB", {"fp32": [work.path.stat().st_size / 1e6]})


def scale(bench):
    """ten times the nodes, the weights and the models; a scrape with 200 variants"""
    grown = {
        "300 and 3,000 nodes": lambda times: workloads.deep("deep", 100 * times),
        "20 and 200 MB of weights": lambda times: workloads.dense("wide", 1000, 2500 * times, 1000),
    }
    for subject, make in grown.items():
        # So loose a tolerance needs no repair at either size, which keeps the work alike.
        record(bench, subject, {f"{times}x": life(bench, make(times), "bf16", 0.3) for times in (1, 10)})

    work, counts = workloads.matmul(), {"1x": 20, "10x": 200}
    for count in counts.values():
        with Narrowcast(f"models-{count}") as server:
            stored = {model.name for model in server.client.models()}
            for name in {work.name, *(f"copy{i}" for i in range(1, count))} - stored:
                server.upload(work, name=name)
    lives = {times: restarts(bench, f"models-{n}", work, workloads.ROUNDING) for times, n in counts.items()}
    record(bench, "20 and 200 models", lives)
    with Narrowcast("models-20") as few, Narrowcast("models-200") as many:

        def entrant(server):
            return lambda: load.unary(Endpoint(server.addresses["grpc"], "", work.name), work, 1)

        bench.race("20 and 200 models, 1 in flight", {"1x": entrant(few), "10x": entrant(many)})
        scrapes = looping(lambda: scrape(many))
        warm_up(scrapes)
        bench.record("a scrape with 200 variants", "s", {US: [1 / scrapes(3) for _ in range(bench.rounds)]})
