"""Random graphs at each precision in a real server, under odd requests. `make soak` tries many more.

A graph has a product for the converter to lower, and beside it two branches that stay in fp32. Ops whose
results jump, such as TopK, read only exact values, so that no rounding can excuse a different answer.
"""

import os
from collections import Counter

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

from narrowcast.precision.recipe import TOLERANCES
from narrowcast_client import ClientError
from tests.harness import Server
from tests.odd_requests import answers_to, fault, reference_for
from tests.op_cases import (
    END,
    ODD_SHAPES,
    PORTS,
    SHARED,
    UNSHARED,
    USUAL_SHAPE,
    VALUES,
    Builder,
    TooOld,
    results_of,
    tensor,
)

FIRST = int(os.environ.get("FIRST_GRAPH", "0"))
GRAPHS = int(os.environ.get("GRAPHS", "200" if os.environ.get("SOAK") else "5"))
PRECISIONS = ("fp32", "fp16", "bf16", "int8")
FAIR_REFUSALS = ("has an error of", "nothing in this model can be")
CASES = SHARED | UNSHARED


def starting(*words):
    return [name for name in SHARED if name.startswith(words)]


# These keep the layout, so any case can follow them.
MOVES = [*starting("MaxPool", "Pad"), "Abs", "Concat", "Neg", "Relu", "Slice", "Slice and pad", "Tile"]
SMOOTH = [*MOVES, *starting("AveragePool", "LeakyRelu", "Resize to"), "HardSwish", "Sigmoid", "Tanh"]
PRODUCTS = [*(name for name in starting("Conv") if "one dimension" not in name), "MatMul"]
# The converter would lower these wherever they stood.
_ROUNDED = (
    "Conv",
    "Einsum",
    "Gemm",
    "MatMul",
    "Slice and convolve",
    "Slice and multiply",
    "attention",
    "three dimensions",
)
EXACT = [[name for name in cases if not name.startswith(_ROUNDED)] for cases in (SHARED, UNSHARED)]
ENDINGS = [*SMOOTH, *starting("Einsum", "Gemm", "GlobalAveragePool", "ReduceMax", "Softmax", "Slice and")]
# fp16 and int8 hold only near the samples' range, and nothing yet checks that a request lies there. So their
# products get usual values, and no pool before them, whose range would change with the request's size.
BEFORE_PRODUCTS = [name for name in SMOOTH if "Pool" not in name]
WITHIN_THE_SAMPLES = ("usual", "ties")


def random_graph(rng):
    """The model, the names of its cases, and its lowered outputs. It answers a usual request finitely."""

    def some(names, most):
        return [str(name) for name in rng.choice(names, rng.integers(most + 1))]

    def chain(names, value):
        for name in names:
            results = results_of(CASES[name], g, value, g.Neg(g.Slice(value, [-1], [-END], [1], [-1])))
            value = results[0]
        return results

    while True:
        g = Builder(int(rng.choice([13, 17, 18, 21, 23])), seed=int(rng.integers(1 << 30)))
        lowered = [*some(BEFORE_PRODUCTS, 1), str(rng.choice(PRODUCTS)), *some(SMOOTH, 1), *some(ENDINGS, 1)]
        exact = [[*some(MOVES, 1), str(rng.choice(EXACT[rng.random() < 0.3]))] for _ in range(2)]
        try:
            rounded = chain(lowered, "x")
            model = g.model(PORTS, [*rounded, *(name for names in exact for name in chain(names, "z"))])
            reference = reference_for(model)
        except (TooOld, NoKernel):
            continue
        trials = [reference(request(rng, USUAL_SHAPE)) for _ in range(8)]
        if all(one and all(a.size and np.isfinite(a).all() for a in one.values()) for one in trials):
            return model, [lowered, *exact], rounded


def request(rng, shape, x="usual", z="usual"):
    return {"x": tensor(rng, shape, x), "z": tensor(rng, shape, z)}


def odd_requests(rng, precision):
    kinds = list(VALUES)
    for_products = kinds if precision in ("fp32", "bf16") else WITHIN_THE_SAMPLES
    unseen = [(rng.integers(1, 4), 4, *rng.integers(1, 13, 2)) for _ in range(3)]
    odd = [request(rng, shape, z=rng.choice(WITHIN_THE_SAMPLES)) for shape in (*ODD_SHAPES, *unseen)]
    return odd + [request(rng, USUAL_SHAPE, rng.choice(for_products), kind) for kind in kinds]


def sensitivity(reference, feeds, expected, names, tolerance):
    """How far fp32's own answer moves when x is off by the tolerance. A small answer can be mostly that."""
    rng, x, moved = np.random.default_rng(0), feeds["x"], dict.fromkeys(names, 0.0)
    for _ in range(3 if expected else 0):
        noise = tolerance * np.abs(x).mean(dtype=float) * rng.standard_normal(x.shape) if x.size else 0
        other = reference(feeds | {"x": (x + noise).astype(np.float32)})
        for name in names:
            gap = np.nan_to_num(other[name].astype(float) - expected[name], nan=0, posinf=0, neginf=0)
            moved[name] = max(moved[name], np.linalg.norm(gap))
    return moved


def upload(server, name, model, precision, samples, *, on_openvino):
    """For int8 in so small a graph, timing would always pick onnxruntime."""
    if precision == "int8" and on_openvino:
        try:
            return server.upload(name, model, precision=precision, samples=samples, engine="openvino").report
        except ClientError as error:
            if "on openvino does not run" not in str(error):  # it declines these very samples
                raise
    return server.upload(name, model, precision=precision, samples=samples).report


@pytest.mark.timeout(300 + 20 * GRAPHS)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_each_request_gets_what_onnxruntime_gives_it_alone():
    counts, faults = Counter(), []
    with Server() as server:
        for seed in range(FIRST, FIRST + GRAPHS):
            rng = np.random.default_rng(seed)
            model, cases, rounded = random_graph(rng)
            reference, samples = reference_for(model), [request(rng, USUAL_SHAPE) for _ in range(24)]
            for precision in PRECISIONS:
                name, tolerance = f"g{seed}-{precision}", TOLERANCES[precision]
                try:
                    report = upload(server, name, model, precision, samples, on_openvino=seed % 3 != 2)
                except ClientError as error:
                    counts["refused", precision] += 1
                    if precision == "fp32" or not any(cause in str(error) for cause in FAIR_REFUSALS):
                        faults.append(f"graph {seed} {cases} in {precision}: {error!r}")
                    continue
                counts["served", precision] += 1
                counts["served on", next(one["engine"] for one in report["variants"] if one["default"])] += 1
                odd = odd_requests(rng, precision)
                expected = [reference(feeds) for feeds in odd]
                slack = [
                    sensitivity(reference, *pair, rounded, tolerance)
                    for pair in zip(odd, expected, strict=True)
                ]
                for place, answer in answers_to(
                    server.client, name, odd, lambda rng=rng: request(rng, USUAL_SHAPE)
                ):
                    counts["answered in", getattr(answer, "precision", "error")] += 1
                    if wrong := fault(answer, expected[place], tolerance, slack[place]):
                        shape = odd[place]["x"].shape
                        faults.append(
                            f"graph {seed} {cases} in {precision}, request {place} {shape}: {wrong}"
                        )
                server.client.delete(name)
    print(f"\n{GRAPHS} graphs: " + ", ".join(f"{n} {' '.join(what)}" for what, n in sorted(counts.items())))
    assert not faults, "\n".join(dict.fromkeys(faults))
    for precision in PRECISIONS:
        assert counts["served", precision] >= GRAPHS / 2
        assert counts["answered in", precision] >= GRAPHS
