"""A request's values cannot make a tensor of any size."""

import numpy as np
import onnx_ir as ir
import pytest

from narrowcast.engines.base import RunPlan
from narrowcast.engines.cpu import CpuDevice
from narrowcast.engines.ort import reference
from narrowcast.engines.staging import stage
from narrowcast.errors import TooLarge
from tests.networks import network, normal
from tests.precision.converting import evaluate, save

GROWTHS = {
    "ConstantOfShape": "g = ConstantOfShape<value = float[1] {2}>(size)",
    "Expand": "m = ReduceMax(x)  g = Expand(m, size)",
    "Expand of a column": "c = Unsqueeze(x, last)  s = Div(size, four)  g = Expand(c, s)",
    "OneHot": "i = Cast<to = 7>(x)  a = Abs(i)  n = Squeeze(size)  g = OneHot(a, n, levels)",
    "Pad": "p = Concat<axis = 0>(size, size)  g = Pad(x, p)",
    "Pad along an axis": "p = Concat<axis = 0>(size, size)  g = Pad(x, p, , last)",
    "Range": "n = Squeeze(size)  r = Range(zero, n, one)  g = Cast<to = 1>(r)",
    "Resize": "g = Resize(x, , , size)",
    "Resize with empty scales": "g = Resize(x, , empty, size)",
    "Resize by scales": "f = Cast<to = 1>(size)  g = Resize(x, , f)",
    "Tile": "g = Tile(x, size)",
}


@pytest.mark.parametrize("growth", GROWTHS)
def test_a_size_past_the_limit_is_refused_and_others_are_unchanged(tmp_path, growth):
    text = f"(float[8] x, int64[1] size) => (float y) {{ {GROWTHS[growth]}  y = ReduceSum<keepdims = 0>(g) }}"
    model, device = (
        network(text, zero=0, one=1, four=4, last=[-1], levels=np.float32([0, 1]), empty=np.float32([])),
        CpuDevice(1),
    )
    assert not device.takes_untouched(ir.from_proto(model), "onnxruntime")
    predictor = device.load(stage(ir.from_proto(model), device, RunPlan(engine="onnxruntime"), tmp_path))
    feeds = {"x": normal(8), "size": np.array([16])}
    assert predictor.run(feeds) == {"y": pytest.approx(evaluate(model, feeds)[0], rel=1e-5)}
    with pytest.raises(TooLarge, match=f"{growth.split()[0]} .* for over 268,435,456 elements"):
        predictor.run(feeds | {"size": np.array([1 << 29])})


def test_the_reference_of_a_bf16_model_shows_no_guard(tmp_path):
    text = """(float[8] x, int64[1] size) => (float[n] y) {
        h = Cast<to = 16>(x)  d = Add(h, h)  f = Cast<to = 1>(d)  y = Tile(f, size) }"""
    path, _ = save(tmp_path, network(text))
    assert list(reference(path).run({"x": normal(8), "size": np.array([2])})) == ["y"]


def test_generated_inputs_stay_inside_the_limit(server):
    model = network("(float[1,3,4,5] x, int64[8] pads) => (float[?,?,?,?] y) { y = Pad(x, pads) }")
    server.upload("padded", model)
    assert server.client.infer("padded", [normal(1, 3, 4, 5), [1] * 8])["y"].shape == (3, 5, 6, 7)


def test_a_size_that_follows_a_shape_needs_no_guard():
    model = network("(float[n] x) => (float[n] y) { s = Shape(x)  y = ConstantOfShape(s) }")
    assert CpuDevice(1).takes_untouched(ir.from_proto(model), "onnxruntime")
