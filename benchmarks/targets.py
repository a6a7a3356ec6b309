"""What each figure is held to, worked out from the recorded runs."""

import math
from dataclasses import dataclass
from statistics import geometric_mean, median

from benchmarks.engines import OPENVINO, ORT
from benchmarks.servers import AUTO, BATCHING, BF16, FP32, KSERVE, LOOSE, MLSERVER, TRITON, US

TRITONS = (TRITON, TRITON + BATCHING)
PYTHON_SERVERS = (KSERVE, MLSERVER, MLSERVER + BATCHING)
PEERS = TRITONS + PYTHON_SERVERS


@dataclass(frozen=True)
class Figure:
    """From medians, with the lowest and highest that any one round gives. NaN where a run is missing."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan


@dataclass(frozen=True)
class Target:
    work: str
    figure: Figure
    at_least: float | None = None
    at_most: float | None = None
    unit: str = "x"

    @property
    def met(self):
        if self.at_least is not None:
            return self.figure.value >= self.at_least
        return None if self.at_most is None else self.figure.value <= self.at_most


class Runs:
    def __init__(self, results):
        self.rows = results["rows"]
        real = [row.split(", ") for row, held in self.rows.items() if held["section"] == "real"]
        self.models = sorted({model for model, _ in real})
        self.text_models = sorted(model for model, load in real if load == "mixed lengths")

    def best(self, row, *names):
        """The runs of whichever has the highest median. One that failed leaves no best to name."""
        runs = [held for name, held in self.rows.get(row, {"runs": {}})["runs"].items() if name in names]
        return max(runs, key=median) if runs and all(runs) else []

    def ratio(self, row, ours, *theirs):
        return compare(self.best(row, ours), self.best(row, *theirs))


def compare(ours, theirs, how=lambda a, b: a / b):
    if not (ours and theirs):
        return Figure()
    paired = len(ours) == len(theirs)
    rounds = [how(a, b) for i, a in enumerate(ours) for j, b in enumerate(theirs) if i == j or not paired]
    return Figure(how(median(ours), median(theirs)), min(rounds), max(rounds))


def overall(figures, summary=geometric_mean):
    if not figures or any(math.isnan(figure.value) for figure in figures):
        return Figure()
    return Figure(*(summary([getattr(one, part) for one in figures]) for part in ("value", "low", "high")))


def real_targets(runs):
    rows = [f"{model}, {n} in flight" for model in runs.models for n in (1, 32)]

    def each(ours, *theirs):
        return [runs.ratio(row, ours, *theirs) for row in rows]

    for row in rows:
        yield Target(f"{row}: `auto` at 0.02 over the best peer", runs.ratio(row, AUTO, *PEERS), 2)
    yield Target("`auto` at 0.02 over the best peer, geometric mean", overall(each(AUTO, *PEERS)), 2.5)
    yield Target("`auto` at 0.05 over the best peer, geometric mean", overall(each(LOOSE, *PEERS)), 3)
    # Nothing repairs a model that is lowered by hand, so on some there is no right answer to time.
    by_hand = [runs.ratio(row, AUTO, OPENVINO) for row in rows if runs.best(row, OPENVINO)]
    yield Target(f"`auto` at 0.02 over {OPENVINO}, geometric mean", overall(by_hand), 1.2)
    yield Target(f"`auto` at 0.02 over {OPENVINO}, lowest", overall(by_hand, min), 0.95)
    yield Target("fp32 over the best peer, geometric mean", overall(each(FP32, *PEERS)))
    yield Target("fp32 over the best peer, lowest", overall(each(FP32, *PEERS), min), 1)
    yield Target(f"fp32 over {ORT}, lowest", overall(each(FP32, ORT), min), 0.95)
    for row in rows:
        if row.startswith(("minilm,", "resnet50,")):
            yield Target(f"{row}: bf16 over {ORT} (needs bf16 instructions)", runs.ratio(row, BF16, ORT), 1.8)
    for model in runs.text_models:
        row = f"{model}, mixed lengths"
        yield Target(f"{row}: `auto` at 0.02 over the best peer", runs.ratio(row, AUTO, *PEERS), 2.5)


def overhead_targets(runs):
    yield Target(
        "MLP, 32 in flight: `auto` over Triton", runs.ratio("MLP, 32 in flight", AUTO, *TRITONS), 1.3
    )
    one, many = "4x4 MatMul, 1 in flight", "4x4 MatMul, 32 in flight"
    for row in (one, many):
        yield Target(
            f"{row}: over the better of KServe and MLServer", runs.ratio(row, US, *PYTHON_SERVERS), 2
        )
    yield Target(f"{one}: mean latency over Triton's", runs.ratio(one, TRITON, US), at_most=1.3)
    yield Target(f"{many}: over Triton with batching", runs.ratio(many, US, TRITON + BATCHING))
    yield Target("4x4 MatMul, one stream: over Triton", runs.ratio("4x4 MatMul, one stream", US, *TRITONS), 1)
    loops = (f"tritonclient loop on {server}" for server in (US, TRITON))
    ratio = runs.ratio("4x4 MatMul, from Python", "infer_many", *loops)
    yield Target("4x4 MatMul: `infer_many` over the faster tritonclient loop", ratio, 5)
    for load in ("1 in flight", "4 in flight"):
        sockets = [f"4 MiB, {way}, {load}" for way in ("gRPC", "HTTP")]
        for row in sockets:
            yield Target(f"{row}: over Triton", runs.ratio(row, US, TRITON), 1)
        row = f"4 MiB, shared memory, {load}"
        ratio = overall([compare(runs.best(row, US), runs.best(other, TRITON)) for other in sockets], min)
        yield Target(f"{row}: over Triton's better of gRPC and HTTP", ratio, 3)
        yield Target(f"{row}: over Triton's own shared memory", runs.ratio(row, US, TRITON))


def lifecycle_targets(runs):
    def resnet(measure, name):
        return runs.best(f"resnet50, {measure}", name)

    for precision, limit in (("bf16", 400), ("auto", 4000)):
        took = compare(resnet("upload to serving", precision), resnet("engine alone", "one fp32 inference"))
        yield Target(f"resnet50: upload to serving at {precision}", took, None, limit, " fp32 inferences")
        peak = resnet("peak of the conversion", precision)
        over = compare(peak, resnet("file", "fp32"), lambda peak, size: peak - 4 * size)
        yield Target(f"resnet50: peak converting to {precision}, less 4x the model", over, None, 500, " MB")
    for precision, engine in (("fp32", "onnxruntime's load"), ("bf16", "OpenVINO's load")):
        over = compare(resnet("restart", precision), resnet("engine alone", engine), lambda a, b: a - b)
        yield Target(f"resnet50: restart at {precision}, less {engine}", over, None, 2, " s")
    for measure, limit in (("weights served", 0.6), ("resident after a restart", None)):
        yield Target(
            f"resnet50: {measure}, bf16 over fp32",
            runs.ratio(f"resnet50, {measure}", "bf16", "fp32"),
            None,
            limit,
        )
    starting = ("restart", "resident after a restart")
    converting = ("upload to serving", "peak of the conversion", *starting)
    grown = {
        "300 and 3,000 nodes": converting,
        "20 and 200 MB of weights": converting,
        "20 and 200 models": starting,
    }
    for subject, measures in grown.items():
        worst = overall([runs.ratio(f"{subject}, {measure}", "10x", "1x") for measure in measures], max)
        yield Target(f"{subject}: the most that a time or memory grows", worst, at_most=12)
    latency = runs.ratio("20 and 200 models, 1 in flight", "1x", "10x")
    yield Target("20 and 200 models: growth of mean latency (5% is allowed for noise)", latency, at_most=1.05)
