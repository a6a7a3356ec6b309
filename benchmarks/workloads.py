"""Models with the requests to send them, and the check of an answer."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from benchmarks.peers.session import Session
from benchmarks.rig import CACHE, WORK, Wrong, on_server_core
from narrowcast.precision.compare import relative_error

ROUNDING = 1e-4  # between two fp32 runs
MODELS = CACHE / "models"


@dataclass
class Workload:
    name: str
    path: Path
    feeds: list[dict]  # one request each; the first is the one that is timed
    samples: Path | dict | None = None  # for the converter, and none of them among `feeds`

    @cached_property
    def session(self):
        with on_server_core():
            return Session(self.path)

    @cached_property
    def expected(self):
        return [self.session(feed) for feed in self.feeds]

    def check(self, answers, tolerance=ROUNDING):
        """Holds the answers to the first feeds to `tolerance`. Returns the error of the worst output."""
        errors = []
        for name in self.expected[0]:
            wanted, got = ([one[name] for one in side[: len(answers)]] for side in (self.expected, answers))
            if [array.shape for array in wanted] != [array.shape for array in got]:
                raise Wrong(f"{name} has the shape {got[0].shape}, not {wanted[0].shape}")
            wanted, got = (np.concatenate(side, axis=None) for side in (wanted, got))
            if wanted.dtype == object:
                wanted = np.array([text.encode() for text in wanted], object)
            errors.append(relative_error(wanted, got))
        if not np.max(errors) <= tolerance:
            raise Wrong(f"the error is {np.max(errors):.3g}, over {tolerance}")
        return max(errors)


def real_models():
    """Those that `make models` has written."""
    return sorted(path.parent.name for path in MODELS.glob("*/model.onnx"))


def real(name):
    """Padding can be skipped, so the sentence that is timed is one of the median length."""
    folder = MODELS / name
    feeds = _rows(np.load(folder / "unseen.npz"))
    if "attention_mask" in feeds[0]:
        lengths = [feed["attention_mask"].sum() for feed in feeds]
        feeds.insert(0, feeds.pop(np.argsort(lengths, kind="stable")[len(feeds) // 2]))
    return Workload(name, folder / "model.onnx", feeds, folder / "samples.npz")


def mixed(name):
    """A text model's unpadded sentences. It has no feeds for any other model."""
    feeds = [dict(np.load(path)) for path in sorted((MODELS / name).glob("mixed/*.npz"))[:64]]
    return Workload(name, MODELS / name / "model.onnx", feeds)


def dense(name, *widths):
    """Seeded matrices, with a Relu between each and the next."""
    random = np.random.default_rng(0)
    steps, weights = ["h0 = MatMul(x, w0)"], {}
    for i, shape in enumerate(pairwise(widths)):
        weights[f"w{i}"] = random.standard_normal(shape, np.float32) * np.float32(2 / shape[0]) ** 0.5
        if i:
            steps.append(f"r{i} = Relu(h{i - 1}) h{i} = MatMul(r{i}, w{i})")
    return _generated(name, steps, weights, widths[0], widths[-1], random)


def deep(name, blocks, width=32):
    """Three nodes a block. The blocks are residual, so that values stay in range at any depth."""
    random = np.random.default_rng(0)
    steps, weights = ["h0 = Identity(x)"], {}
    for i in range(1, blocks + 1):
        weights[f"w{i}"] = random.standard_normal((width, width), np.float32) / np.float32(width)
        steps.append(f"m{i} = MatMul(h{i - 1}, w{i}) t{i} = Tanh(m{i}) h{i} = Add(h{i - 1}, t{i})")
    return _generated(name, steps, weights, width, width, random)


def matmul():
    return dense("matmul", 4, 4)


def negate(values):
    feed = {"x": np.random.default_rng(0).standard_normal((1, values), np.float32)}
    return Workload("negate", _write("negate", "(float[N, M] x) => (float[N, M] y) {y = Neg(x)}"), [feed])


def echo(strings):
    feed = {"x": np.array([[f"string number {i:010}".encode() for i in range(strings)]], object)}
    return Workload("echo", _write("echo", "(string[N, M] x) => (string[N, M] y) {y = Identity(x)}"), [feed])


def _generated(name, steps, weights, width, out, random):
    body = " ".join([*steps, f"y = Identity(h{len(steps) - 1})"])
    path = _write(name, f"(float[N, {width}] x) => (float[N, {out}] y) {{{body}}}", weights)
    unseen, samples = random.standard_normal((2, 128, width), np.float32)
    return Workload(name, path, _rows({"x": unseen}), {"x": samples})


def _write(name, graph, weights=None):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {name} {graph}')
    model.graph.initializer.extend(numpy_helper.from_array(w, key) for key, w in (weights or {}).items())
    onnx.save(model, path := WORK / f"{name}.onnx")
    return path


def _rows(arrays):
    arrays = dict(arrays)
    return [
        dict(zip(arrays, row, strict=True))
        for row in zip(*(a[:, None] for a in arrays.values()), strict=True)
    ]
