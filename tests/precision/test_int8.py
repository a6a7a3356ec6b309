"""The quantizer alone, with no repair to hide a fault, on both CPU engines."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from narrowcast.engines.base import Graph, RunPlan
from narrowcast.engines.cpu import CpuDevice
from narrowcast.engines.ort import reference
from narrowcast.engines.staging import stage
from narrowcast.errors import Refused
from narrowcast.graph.files import save_model, weight_bytes
from narrowcast.precision.edits import PINNED
from narrowcast.precision.int8 import Quantizer
from narrowcast.precision.prepare import prepare
from tests.networks import matrix, network, normal, relative

ENGINES = ("onnxruntime", "openvino")
ROWS = "(float[n,64] x) => (float[n,64] y)"
IMAGES = "(float[n,8,h,w] x) => (float[n,c,p,q] y)"
on_both = pytest.mark.parametrize("engine", ENGINES)


class Case:
    def __init__(
        self, folder, model, samples, *, engine=ENGINES[0], generated=False, saturates=None, rotate=False
    ):
        self.folder, self.engine, self.device = folder, engine, CpuDevice(1)
        if saturates is not None:
            self.device.saturates_int8 = saturates
        onnx.save(model, folder / "fp32.onnx")
        self.exact = reference(folder / "fp32.onnx")
        self.prepared = prepare(ir.from_proto(model))
        feeds = [{"x": row[None]} for row in samples]
        self.quantizer = Quantizer(
            self.prepared, feeds, generated=generated, device=self.device, engine=engine, rotate=rotate
        )

    def model(self, nodes=None):
        return self.quantizer.apply(self.quantizer.nodes if nodes is None else nodes)

    def ops(self, nodes=None):
        return [node.op_type for node in self.model(nodes).graph.all_nodes()]

    def load(self, nodes=None):
        model = self.model(nodes)
        save_model(model, self.folder / "checked.onnx")
        onnx.checker.check_model(self.folder / "checked.onnx", full_check=True)
        plan = RunPlan(engine=self.engine, precision="int8")
        graph = stage(model, self.device, plan, self.folder)
        # Without OpenVINO's guard against wild values, which would hide what the int8 nodes make of them.
        guards = {name: cause for name, cause in graph.plan.guards.items() if "not finite" not in cause}
        return self.device.load(Graph(graph.path, graph.plan.model_copy(update={"guards": guards})))

    def run(self, x, nodes=None):
        return self.load(nodes).run({"x": x})["y"]

    def error(self, x, nodes=None):
        expected, actual = self.exact.run({"x": x}), self.load(nodes).run({"x": x})
        return max(relative(actual[name], array) for name, array in expected.items())


def product(weight=None):
    weight = matrix(64, 64) if weight is None else weight
    return network(f"{ROWS} {{ y = MatMul(x, a) }}", a=weight)


def kernels(outputs, inputs, size=3, seed=0):
    return normal(outputs, inputs, size, size, seed=seed) / np.float32(size * inputs**0.5)


def images(count=16, seed=0):
    return normal(count, 8, 10, 10, seed=seed)


def residual_network():
    body = """c = Conv<pads = [1,1,1,1]>(x, k0, bias)  r = Relu(c)
        p = MaxPool<kernel_shape = [2,2], strides = [2,2]>(r)
        d = Conv<pads = [1,1,1,1]>(p, k1)  e = Relu(d)  f = Conv(e, k2, bias)  s = Add(f, p)  t = Relu(s)
        g = Conv(t, k3)  u = Add(g, t)  v = Relu(u)  y = GlobalAveragePool(v)"""
    loudness = np.float32(np.geomspace(1, 8, 16))[:, None, None, None]
    weights = {"k0": kernels(16, 8) * loudness, "k1": kernels(16, 16, seed=1), "bias": normal(16)}
    return network(f"{IMAGES} {{ {body} }}", k2=kernels(16, 16, 1, 2), k3=kernels(16, 16, 1, 3), **weights)


# Products


@on_both
def test_a_row_is_unchanged_by_a_loud_batch_mate(tmp_path, engine):
    case, x = Case(tmp_path, product(), normal(32, 64), engine=engine), normal(4, 64, seed=1)
    loud = x * np.float32([[300], [1], [1], [1]])
    predictor = case.load()
    assert "int8" in predictor.execution().precisions.values()
    np.testing.assert_array_equal(predictor.run({"x": loud})["y"][1:], predictor.run({"x": x})["y"][1:])
    assert 0.002 < case.error(x) < 0.02


@on_both
def test_zero_tiny_huge_and_non_finite_rows(tmp_path, engine):
    case = Case(tmp_path, product(), normal(32, 64), engine=engine)
    x = normal(3 + 3 * 64, 64, seed=1)
    x[:3] *= np.float32([[0], [1e-25], [1e25]])
    for index, poison in enumerate((np.nan, np.inf, -np.inf)):
        np.fill_diagonal(x[3 + 64 * index : 67 + 64 * index], poison)
    y, expected = case.run(x), case.exact.run({"x": x})["y"].astype(np.float64)
    assert not y[0].any()
    assert max(relative(y[row].astype(np.float64), expected[row]) for row in (1, 2)) < 0.02
    assert not np.isfinite(y[3:]).any()


def extreme_weights(*shape, pattern):
    """Weights along axis 1 that overflow 16 bits if an engine adds other pairs than those assumed."""
    signs = np.resize(np.float32(pattern), shape[1]).reshape(-1, *[1] * (len(shape) - 2))
    return np.float32(np.random.default_rng(0).uniform(0.9, 1, shape)) * signs


@on_both
@pytest.mark.parametrize("pattern", [(1,), (-1,), (1, 0), (1, 0, 0, 1)])
@pytest.mark.parametrize("inputs", [64, 63])
def test_products_do_not_saturate(tmp_path, engine, pattern, inputs):
    x = np.float32(np.random.default_rng(1).uniform(0.9, 1, (40, inputs)))
    weight = extreme_weights(16, inputs, pattern=pattern).T.copy()
    model = network(f"(float[n,{inputs}] x) => (float[n,16] y) {{ y = MatMul(x, a) }}", a=weight)
    assert Case(tmp_path, model, x[8:], engine=engine).error(x[:8]) < 0.005


@on_both
@pytest.mark.parametrize(("channels", "groups"), [(16, 1), (6, 1), (3, 1), (8, 2), (16, 16)])
def test_convolutions_do_not_saturate(tmp_path, engine, channels, groups):
    x = np.float32(np.random.default_rng(1).uniform(0.9, 1, (40, channels, 6, 6)))
    io = f"(float[n,{channels},6,6] x) => (float[n,16,4,4] y)"
    for pattern in [(1,), (1, 0)]:
        weight = extreme_weights(16, channels // groups, 3, 3, pattern=pattern)
        model = network(f"{io} {{ y = Conv<group = {groups}>(x, k) }}", k=weight)
        assert Case(tmp_path, model, x[8:], engine=engine).error(x[:8]) < 0.005


@pytest.mark.parametrize("saturates", [True, False])
def test_weights_use_the_bits_that_the_device_allows(tmp_path, saturates):
    case = Case(tmp_path, product(), normal(256, 64) @ matrix(64, 64, 3), saturates=saturates)
    arrays = (value.const_value.numpy() for value in case.model().graph.initializers.values())
    codes = next(array for array in arrays if array.shape == (64, 64)).astype(int)
    assert (np.abs(codes[::2] + codes[1::2]).max() <= 128) == saturates
    assert np.abs(codes).max() > 100


def test_samples_improve_on_plain_rounding(tmp_path):
    # One weight sets each column's scale, on a channel that is never used. The rest move together.
    weight = matrix(64, 64)
    weight[0] = 3
    x = normal(320, 6) @ matrix(6, 64, 1)
    x[:, 0] = 0
    fitted, plain = (Case(tmp_path, product(weight), rows).error(x[:64]) for rows in (x[64:], []))
    assert fitted < plain / 3


NORMS = {
    "fused": "h = LayerNormalization(x, gain, shift)",
    "spelled out": """m = ReduceMean(x, last)  c = Sub(x, m)  s = Mul(c, c)  v = ReduceMean(s, last)
        r = Sqrt(v)  u = Div(c, r)  g = Mul(u, gain)  h = Add(g, shift)""",
}


def outlier_network(norm, join="y = Add(q, k)"):
    gain = np.ones(64, np.float32)
    gain[:2] = 60
    weights = {name: matrix(64, 64, seed) / gain[:, None] for seed, name in enumerate("ab")}
    weights |= {"gain": gain, "shift": gain * normal(64), "bias": normal(64), "last": np.array([-1])}
    return network(
        f"{ROWS} {{ {norm}  p = MatMul(h, a)  q = Add(p, bias)  k = MatMul(h, b)  {join} }}", **weights
    )


@on_both
@pytest.mark.parametrize("norm", NORMS)
def test_outliers_are_smoothed_inside_the_norm(tmp_path, monkeypatch, engine, norm):
    # Otherwise the weights alone would reveal the outliers, and `plain` would be smoothed too.
    monkeypatch.setattr("narrowcast.precision.int8.dense.expecting_outliers", lambda form, _: form)
    x = normal(32, 64, seed=5)
    plain = Case(tmp_path, outlier_network(NORMS[norm]), [], engine=engine)
    case = Case(tmp_path, outlier_network(NORMS[norm]), normal(128, 64), engine=engine)
    assert case.error(x) < min(0.02, plain.error(x) / 5)
    assert case.ops().count("Mul") == plain.ops().count("Mul")
    assert case.ops().count("QuantizeLinear") == 1
    for node in case.quantizer.nodes:  # the other product still needs the norm as it was
        assert case.error(x, [node]) < 0.02


@pytest.mark.parametrize(("count", "generated"), [(0, False), (1, False), (4, False), (32, True)])
def test_an_outlier_channel_needs_few_samples_or_none(tmp_path, count, generated):
    loudness = np.where(np.arange(64) == 3, 200, 1).astype(np.float32)
    samples = normal(count, 64, seed=2) * (1 if generated else loudness)
    case = Case(tmp_path, product(matrix(64, 64) / loudness[:, None]), samples, generated=generated)
    assert case.error(normal(16, 64, seed=1) * loudness) < 0.04


def test_angles_from_positions_are_left_alone(tmp_path):
    body = "p = ArgMax<axis = 1>(x)  t = Cast<to = 1>(p)  r = MatMul(t, rates)  c = Cos(r)  y = MatMul(c, a)"
    model = network(f"{ROWS} {{ {body} }}", rates=normal(1, 64), a=matrix(64, 64))
    quantizer = Case(tmp_path, model, normal(8, 64)).quantizer
    assert quantizer.nodes == ("MatMul_4",) and "positions" in quantizer.skipped["MatMul_2"]


def test_a_norm_with_another_reader_is_left_alone(tmp_path):
    model = outlier_network(NORMS["fused"], "j = Add(q, k)  z = Div(h, gain)  y = Add(j, z)")
    assert Case(tmp_path, model, normal(128, 64)).error(normal(32, 64, seed=5)) < 0.02


def test_inputs_unlike_the_samples_are_not_clipped(tmp_path):
    case = Case(tmp_path, product(), np.abs(normal(64, 64)))
    assert case.error(-1000 * np.abs(normal(8, 64, seed=1))) < 0.15


FORMS = {
    "Gemm": ("y = Gemm<alpha = 0.5, beta = 2.0, transB = 1>(x, a, bias)", 18),
    "a vector": ("v = ReduceSum<keepdims = 0>(x, first)  h = MatMul(v, a)  y = Add(x, h)", 18),
    "rank 4": ("u = Unsqueeze(x, outer)  h = MatMul(u, a)  y = Squeeze(h, outer)", 13),
    "an old opset": ("h = MatMul(x, a)  y = Clip<min = -1.0, max = 9.0>(h)", 9),
    "a new opset": ("h = MatMul(x, a)  y = Add(bias, h)", 23),
    "a branch": (
        """s = ReduceSum<keepdims = 0>(x)  flag = Equal(s, s)  h = MatMul(x, b)
        y = If(flag) <then_branch = t () => (float[n,64] u) { u = MatMul(h, a) },
                      else_branch = e () => (float[n,64] v) { v = MatMul(x, a) }>""",
        18,
    ),
}


@on_both
@pytest.mark.parametrize("form", FORMS)
def test_forms_of_product(tmp_path, engine, form):
    body, opset = FORMS[form]
    weights = {"a": matrix(64, 64), "b": matrix(64, 64, 1), "bias": normal(64)}
    model = network(f"{ROWS} {{ {body} }}", opset, first=np.array([0]), outer=np.array([0, 1]), **weights)
    case = Case(tmp_path, model, normal(32, 64), engine=engine)
    assert case.quantizer.nodes and not case.quantizer.skipped
    assert 0.001 < case.error(normal(8, 64, seed=1)) < 0.025


def test_empty_and_non_finite_samples_and_an_empty_request(tmp_path):
    samples = normal(40, 3, 64)
    samples[0, 0, 0] = np.nan
    model = network("(float[n,t,64] x) => (float[n,t,64] y) { y = MatMul(x, a) }", a=matrix(64, 64))
    case = Case(tmp_path, model, [*samples, samples[0, :0]])
    assert case.error(normal(2, 5, 64, seed=1)) < 0.02
    assert case.run(normal(2, 0, 64)).shape == (2, 0, 64)


def test_a_shared_weight_is_stored_once(tmp_path):
    model = network(f"{ROWS} {{ h = MatMul(x, a)  g = MatMul(h, a)  y = MatMul(g, a) }}", a=matrix(64, 64))
    case = Case(tmp_path, model, normal(32, 64))
    assert weight_bytes(case.model()) < 64 * 64 * 1.5
    assert case.error(normal(8, 64, seed=1)) < 0.03


def test_what_cannot_be_quantized_is_skipped_with_a_reason(tmp_path):
    body = """h = MatMul(x, x)  w = DequantizeLinear(codes, scale)  g = MatMul(h, w)
        f = MatMul(g, infinite)  e = Gemm<transA = 1>(f, a)  d = Cast<to = 11>(e)
        c = MatMul(d, double)  y = Cast<to = 1>(c)"""
    weights = {"codes": np.ones((64, 64), np.int8), "scale": np.array(1, np.float32), "a": matrix(64, 64)}
    weights |= {"infinite": np.full((64, 64), np.inf, np.float32), "double": np.eye(64)}
    quantizer = Case(tmp_path, network(f"{ROWS} {{ {body} }}", **weights), []).quantizer
    causes = ("constant", "already", "finite", "transposed", "fp32")
    assert not quantizer.nodes
    assert all(cause in reason for cause, reason in zip(causes, quantizer.skipped.values(), strict=True))


def wide_product(shape="n"):
    text = f"(float[{shape},256] x) => (float[{shape},256] y) {{ y = MatMul(x, a) }}"
    return network(text, a=matrix(256, 256))


def spiky(*shape, seed=0):
    """Each row has a large value in a channel of its own, so no smoothing can help."""
    x = normal(*shape, 256, seed=seed)
    return np.where(x == x.max(axis=-1, keepdims=True, initial=0), 8 * x, x)


@on_both
def test_rotation_evens_out_rows_that_smoothing_cannot(tmp_path, engine):
    samples, x = spiky(16, 8), spiky(3, 5, seed=1)
    plain, rotated = (
        Case(tmp_path, wide_product("n,t"), samples, engine=engine, rotate=on) for on in (False, True)
    )
    assert rotated.error(x) < 0.7 * plain.error(x)
    predictor, loud = rotated.load(), x * np.float32([300, np.nan, 1])[:, None, None]
    assert "int8" in predictor.execution().precisions.values()
    together = predictor.run({"x": loud})["y"]
    np.testing.assert_array_equal(together[2], predictor.run({"x": x})["y"][2])
    assert np.isnan(together[1]).all()


def test_rotated_rows_may_be_empty_or_alone(tmp_path):
    case = Case(tmp_path, wide_product("n,t"), spiky(16, 8), rotate=True)
    assert case.ops().count("MatMul") == 2
    assert case.run(spiky(2, 0)).shape == (2, 0, 256)
    assert case.error(spiky(1, 1, seed=1)) < 0.02


def test_rows_that_are_even_are_not_rotated(tmp_path):
    assert Case(tmp_path, wide_product(), normal(128, 256), rotate=True).ops().count("MatMul") == 1


# Convolutions


def test_convolutions_ask_for_real_samples(tmp_path):
    with pytest.raises(Refused, match="--samples"):
        Case(tmp_path, residual_network(), images(), generated=True)


@on_both
def test_a_residual_network_runs_in_int8_throughout(tmp_path, engine):
    case = Case(tmp_path, residual_network(), images(), engine=engine)
    precisions = case.load().execution().precisions
    for node in case.quantizer.nodes:  # onnxruntime adds a suffix
        assert "int8" in [precision for name, precision in precisions.items() if name.startswith(node)]
    assert case.error(images(seed=1)) < 0.02
    inner = [node for node in case.model().graph if node.op_type in ("Conv", "MaxPool", "QuantizeLinear")]
    assert all(PINNED in node.metadata_props for node in inner)


@on_both
def test_any_choice_of_convolutions_can_be_spared(tmp_path, engine):
    case, x = Case(tmp_path, residual_network(), images(), engine=engine), images(seed=1)
    assert case.error(x, []) < 1e-5  # balancing the channels changes no answer
    for spared in case.quantizer.nodes:
        chosen = set(case.quantizer.nodes) - {spared}
        assert case.error(x, chosen) < 0.02
        conv = next(node for node in case.model(chosen).graph if node.name == spared)
        assert conv.inputs[1].const_value.dtype == ir.DataType.FLOAT and PINNED not in conv.metadata_props


def test_one_sample_leaves_room_for_louder_inputs(tmp_path):
    model = network(
        f"{IMAGES} {{ c = Conv(x, a)  y = Conv(c, b) }}", a=kernels(8, 8), b=kernels(8, 8, seed=1)
    )
    assert Case(tmp_path, model, images(1), engine="openvino").error(2 * images(seed=1)) < 0.03


def test_the_given_model_is_left_unchanged(tmp_path):
    case = Case(tmp_path, residual_network(), images())
    case.model()
    assert ir.to_proto(case.prepared) == ir.to_proto(prepare(ir.from_proto(residual_network())))


CONVOLUTIONS = {
    "grouped, dilated and strided": """c = Conv(x, a)  r = LeakyRelu(c)
        y = Conv<group = 2, dilations = [2,1], strides = [1,2], auto_pad = "VALID">(r, half)""",
    "depthwise": """c = Conv(x, a)  r = Relu(c)  d = Conv<group = 8, auto_pad = "SAME_UPPER">(r, single)
        e = Clip(d, low, high)  y = Conv(e, b)""",
    "concatenated": "c = Conv(x, a)  d = Conv(x, b)  j = Concat<axis = 1>(c, d)  y = Conv(j, double)",
    "gated": """c = Conv(x, a)  p = GlobalAveragePool(c)  g = Conv(p, point)  s = Sigmoid(g)  m = Mul(c, s)
        y = Conv(m, b)""",
    "shared": "c = Conv(x, a)  r = Relu(c)  y = Conv(r, a)",
    "an output inside": "y = Conv(x, a)  r = Relu(y)  c = Conv(r, b)  z = Add(c, c)",
    "dead channels": "c = Conv(x, faint, bias)  r = Relu(c)  y = Conv(r, b)",
}


@on_both
@pytest.mark.parametrize("form", CONVOLUTIONS)
def test_forms_of_convolution(tmp_path, engine, form):
    weights = {"a": kernels(8, 8), "b": kernels(8, 8, seed=1), "half": kernels(8, 4), "single": kernels(8, 1)}
    weights |= {"double": kernels(8, 16), "point": kernels(8, 8, 1), "bias": np.abs(normal(8))}
    weights["faint"] = kernels(8, 8) * np.float32([0, 1e-12, *[1] * 6])[:, None, None, None]
    weights |= {"low": np.array(0, np.float32), "high": np.array(6, np.float32)}
    io = IMAGES.replace(" y)", " y, float[n,c,r,s] z)") if " z = " in CONVOLUTIONS[form] else IMAGES
    case = Case(tmp_path, network(f"{io} {{ {CONVOLUTIONS[form]} }}", **weights), images(32), engine=engine)
    assert not case.quantizer.skipped
    assert case.error(images(seed=1), []) < 1e-5
    assert 0.001 < case.error(images(seed=1)) < 0.04


@on_both
def test_a_one_dimensional_convolution(tmp_path, engine):
    body = "c = Conv<pads = [2,0]>(x, k)  r = Relu(c)  y = Conv(r, j)"
    weights = {"k": kernels(8, 8)[:, :, 0].copy(), "j": kernels(8, 8, seed=1)[:, :, 0].copy()}
    model = network(f"(float[n,8,t] x) => (float[n,8,u] y) {{ {body} }}", **weights)
    samples = [normal(8, 20 + seed, seed=seed) for seed in range(32)]
    assert Case(tmp_path, model, samples, engine=engine).error(normal(4, 8, 50, seed=99)) < 0.04


def test_a_convolution_that_sees_infinities_is_skipped(tmp_path):
    samples = images()
    samples[3, 0, 0, 0] = np.inf
    quantizer = Case(tmp_path, network(f"{IMAGES} {{ y = Conv(x, k) }}", k=kernels(8, 8)), samples).quantizer
    assert not quantizer.nodes and "not finite" in next(iter(quantizer.skipped.values()))


@pytest.mark.parametrize("build", [product, residual_network])
def test_tensorrt_gets_signed_codes_with_no_zero_point(tmp_path, build):
    x = np.abs(normal(40, 64)) if build is product else images(40)
    case = Case(tmp_path, build(), x[8:], engine="tensorrt")
    pairs = [node for node in case.model().graph if node.op_type.lower().endswith("quantizelinear")]
    zeros = [node.inputs[2].const_value.numpy() for node in pairs]
    assert zeros and all(zero.dtype == np.int8 and not zero.any() for zero in zeros)
    case.engine = "onnxruntime"  # the same arithmetic, on an engine that is here
    assert case.error(x[:8]) < 0.04
