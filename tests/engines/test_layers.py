"""Single ops through the converter and each engine, with static and dynamic shapes, against numpy."""

import numpy as np
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

from narrowcast.precision.offline import convert
from narrowcast.precision.prepare import prepare
from narrowcast.tensors import ShapeRange
from tests.engines.helpers import ENGINES, loaded, model_of, normal, target_or_skip

SCALE = np.array(0.7, np.float32)
# Each is a graph body, its weights, and the ops that should be left of it.
LAYERS = {
    "conv": ("y = Conv<pads=[1, 1, 1, 1]>(x, w)", {"w": normal(4, 3, 3, 3) / 5}, ["Conv"]),
    "conv_norm": (
        "c = Conv(x, w) y = BatchNormalization(c, one, b, b, one)",
        {"w": normal(4, 3, 1, 1), "one": np.ones(4, np.float32), "b": normal(4)},
        ["Conv"],
    ),
    "matmul": ("y = MatMul(x, w)", {"w": normal(16, 16) / 4}, ["MatMul"]),
    "max_pool": ("y = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x)", {}, ["MaxPool"]),
    "relu": ("y = Relu(x)", {}, ["Relu"]),
    "softmax": ("y = Softmax(x)", {}, ["Softmax"]),
    # The two ways in which frameworks export Dropout.
    "dropout_scaled_in_training": ("d = Dropout(x, p) y = Relu(d)", {"p": 1 - SCALE}, ["Relu"]),
    "dropout_scaled_at_inference": ("d = Dropout(x, p) y = Mul(d, k)", {"p": 1 - SCALE, "k": SCALE}, ["Mul"]),
}
RANGE = ShapeRange(min=(1, 3, 8, 16), opt=(1, 3, 16, 16), max=(4, 3, 16, 16))
TOLERANCES = {"fp32": 1e-5, "fp16": 1e-3}


def layer(name, dynamic):
    body, weights, _ = LAYERS[name]
    shape = "n, 3, h, 16" if dynamic else "1, 3, 16, 16"
    weights = {key: np.asarray(array, np.float32) for key, array in weights.items()}
    return model_of(f"(float[{shape}] x) => (float[?, ?, ?, ?] y) {{ {body} }}", opset=17, **weights)


@pytest.fixture(
    scope="module", params=[(n, p, d) for n in LAYERS for p in TOLERANCES for d in (False, True)], ids=str
)
def case(request, tmp_path_factory):
    name, precision, dynamic = request.param
    original = layer(name, dynamic)
    if precision == "fp32":
        return name, precision, dynamic, original, prepare(original)
    folder = tmp_path_factory.mktemp("layer")
    ir.save(original, folder / "in.onnx")
    white = LAYERS[name][2]
    shapes = {"x": RANGE} if dynamic else {}
    convert(folder / "in.onnx", folder / "out.onnx", precision="fp16", white_list=white, shapes=shapes)
    return name, precision, dynamic, original, ir.load(folder / "out.onnx")


def test_the_nodes_that_are_left(case):
    name, precision, _, _, model = case
    nodes = [node for node in model.graph if node.op_type != "Cast"]
    assert [node.op_type for node in nodes] == LAYERS[name][2]
    assert len(model.graph) - len(nodes) == (2 if precision == "fp16" else 0)


@pytest.mark.parametrize("target", [*ENGINES, ("cuda", "tensorrt")], ids="-".join)
def test_the_answers(case, target, tmp_path):
    _, precision, dynamic, original, model = case
    device, engine = target_or_skip(*target)
    if engine == "tensorrt" and engine not in device.engines(precision):
        pytest.skip("TensorRT is not installed, or is not offered for this precision")
    exact = ReferenceEvaluator(ir.to_proto(original))
    plan = {"precision": precision, "shapes": {"x": RANGE} if dynamic else {}}
    with loaded(model, device, engine, tmp_path, **plan) as predictor:
        for shape in (RANGE.min, RANGE.opt, RANGE.max) if dynamic else (RANGE.opt,):
            feeds = {"x": normal(*shape, seed=3)}
            actual, (expected,) = predictor.run(feeds)["y"], exact.run(None, feeds)
            assert (actual.dtype, actual.shape) == (np.float32, expected.shape)
            assert np.linalg.norm(actual - expected) <= TOLERANCES[precision] * np.linalg.norm(expected)
