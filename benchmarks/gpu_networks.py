"""The speed and error of PyTorch's exports in fp16, against onnxruntime's `session.run` with its defaults."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from queue import SimpleQueue

import numpy as np
import onnx
import onnxruntime

from benchmarks import exported, gpu_callers
from narrowcast.cli.timing import measure
from narrowcast.engines.ort import reference
from narrowcast.precision.compare import relative_error
from narrowcast.registry.loader import Need
from narrowcast.registry.registry import Registry
from narrowcast.serving.request import Request
from narrowcast.settings import Settings
from tests.harness import Server

BATCH = 32
TARGET = 2.0  # on an H100: for throughput at that batch, and for latency at the pool
SENTENCES, MEDIAN_TOKENS, MOST_TOKENS = 128, 30, 128
CALLERS = 4


class Trial:
    """One network: its requests, fp32's answers to them on the CPU, and what has been measured."""

    def __init__(self, label, folder, seconds):
        self.name, _, exporter = label.partition(":")
        self.label, self.seconds, self.path = f"{self.name}-{exporter}", seconds, folder / f"{label}.onnx"
        onnx.save(exported.model(self.name, exporter), self.path)
        self.samples = folder / f"{label}.npz"
        np.savez(self.samples, **exported.inputs(self.name, 16))
        self.requests = {rows: [exported.inputs(self.name, rows, seed=rows)] for rows in (1, BATCH)}
        if exported.NETWORKS[self.name].vocabulary:
            lengths = np.random.default_rng(0).lognormal(np.log(MEDIAN_TOKENS), 0.5, SENTENCES)
            self.requests["mixed"] = [
                exported.inputs(self.name, 1, int(length), seed=place)
                for place, length in enumerate(lengths.clip(4, MOST_TOKENS))
            ]
        with closing(reference(self.path)) as fp32:
            self.expected = {kind: [*map(fp32.run, requests)] for kind, requests in self.requests.items()}
        self.error = 0.0
        self.latency, self.rows, self.mixed, self.facts = {}, {}, {}, {}

    def check(self, kind, answers):
        for place, answer in answers:
            for name, expected in self.expected[kind][place].items():
                self.error = float(np.maximum(self.error, relative_error(expected, answer[name])))

    def timed(self, run, kind, callers=1):
        requests = itertools.cycle(self.requests[kind])
        return measure({"": lambda: run(next(requests))}, self.seconds, callers)[""]

    def plain(self, provider):
        session = onnxruntime.InferenceSession(self.path, providers=[provider], enable_fallback=False)
        run = partial(session.run, None)
        self.latency["plain"] = self.timed(run, 1).p50_ms
        self.rows["plain"] = BATCH * self.timed(run, BATCH).per_second
        if "mixed" in self.requests:
            self.mixed["plain"] = self.timed(run, "mixed").per_second

    def upload(self, server):
        start = time.monotonic()
        server.client.upload(self.label, self.path, precision=["fp16"], samples=self.samples)
        self.facts["upload_seconds"] = time.monotonic() - start

    def served(self, server, callers):
        def rate(way, kind, count):
            per_second, answers = callers.rate(
                way, server.grpc, self.label, self.requests[kind], count, self.seconds
            )
            self.check(kind, answers)
            return per_second

        self.latency["grpc"] = self.timed(partial(server.client.infer, self.label), 1).p50_ms
        self.rows["grpc"] = BATCH * rate(gpu_callers.over_grpc, BATCH, gpu_callers.PROCESSES)
        self.rows["shared_memory"] = BATCH * rate(gpu_callers.in_shared_memory, BATCH, CALLERS)
        if "mixed" in self.requests:
            self.mixed["streams"] = rate(gpu_callers.in_a_stream, "mixed", CALLERS)
        self.facts["fallbacks"] = server.metric("fallbacks_total", model=self.label)

    def in_process(self, registry):
        slot = registry.catalog.find(self.label, "", "")
        predictors = registry.catalog.loader.ensure(slot, Need.REQUEST).result().queue.predictors
        idle = SimpleQueue()
        for predictor in predictors:
            idle.put(predictor)

        def pool(feeds):
            predictor = idle.get()
            try:
                return predictor.run(feeds)
            finally:
                idle.put(predictor)

        self.latency["pool"] = self.timed(pool, 1).p50_ms
        self.rows["pool"] = BATCH * self.timed(pool, BATCH, len(predictors)).per_second
        for kind in (1, BATCH):
            self.check(kind, [(0, pool(self.requests[kind][0]))])
        if "mixed" in self.requests:
            self._mixed_in_process(registry, slot.metrics)

    def _mixed_in_process(self, registry, metrics):
        def ask(feeds):
            return registry.submit(Request(self.label, feeds.items())).result().outputs

        def counts():
            return np.array([metrics.graph_replays, metrics.batch_size.count])

        for _ in range(2):  # the first round records the shapes
            before = counts()
            self.mixed["in_process"] = self.timed(ask, "mixed", BATCH).per_second
        replays, batches = counts() - before
        self.facts["mixed_replayed_share"] = replays / max(batches, 1)
        with ThreadPoolExecutor(BATCH) as threads:
            self.check("mixed", enumerate(threads.map(ask, self.requests["mixed"])))

    def summary(self):
        gains = {f"{way}_throughput": self.rows[way] / self.rows["plain"] for way in self.rows}
        gains["pool_latency"] = self.latency["plain"] / self.latency["pool"]
        del gains["plain_throughput"]
        return {
            "error": self.error,
            "batch_1_ms": self.latency,
            f"batch_{BATCH}_rows_per_second": self.rows,
            "mixed_lengths_per_second": self.mixed,
            "gains": gains,
            "under_target": [name for name, gain in gains.items() if gain < TARGET],
            **self.facts,
        }


def compare(labels, device, folder, seconds):
    """By label, as in "resnet50:dynamo". The pool is the server's own build, loaded from its store."""
    trials = [Trial(label, folder, seconds) for label in labels]
    arguments = "--device", device.name, "--shared-memory"
    with gpu_callers.Callers() as callers, Server(*arguments, store=folder / "store") as server:
        for trial in trials:
            trial.upload(server)
            trial.served(server, callers)
            print(trial.label, trial.facts, trial.latency, trial.rows, trial.mixed, flush=True)
    with closing(Registry(Settings(store=str(folder / "store"), device=device.name))) as registry:
        for trial in trials:
            trial.in_process(registry)
            trial.plain("CUDAExecutionProvider" if device.name.startswith("cuda") else "CPUExecutionProvider")
    return {trial.label: trial.summary() for trial in trials}
