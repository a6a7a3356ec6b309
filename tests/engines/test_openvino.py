"""What keeps OpenVINO from handing back old memory, and from holding on to more and more."""

import os
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
from ml_dtypes import bfloat16

from benchmarks import exported
from narrowcast.engines.base import RunPlan
from narrowcast.engines.cpu import CpuDevice
from narrowcast.engines.staging import stage
from narrowcast.errors import InvalidInput, Refused
from narrowcast.graph.files import load_model
from narrowcast.graph.signature import read_signature
from narrowcast.memory import return_free_memory
from narrowcast.precision.prepare import prepare
from tests.engines.helpers import loaded, model_of, normal
from tests.test_exported import FORMS

CPU = CpuDevice(1)
SHAPES = 2000 if os.environ.get("SOAK") else 300
W = normal(8, 8, seed=1)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def resident():
    return_free_memory()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_an_output_that_no_layer_writes_is_refused(tmp_path):
    model = model_of(
        "(float[n, 8] x) => (float[n, 8] y, float[n, 8] m) { y = Cast<to=1>(x) m = MatMul(x, w) }", w=W
    )
    with (
        pytest.raises(Refused, match="would not write the output 'y'"),
        loaded(model, CPU, "openvino", tmp_path),
    ):
        pass


def test_parts_pass_on_what_later_ones_need_and_keep_the_signature(tmp_path):
    body = """{ a = Atan(x)  m = MatMul(a, w)  s = Shape(m)  t = Softsign(m)  f = Reshape(t, flat)
        r = Reshape(f, s)  p = MatMul(r, w)  y = Add(p, a)  v, top = TopK(y, one) }"""
    outputs = "int64[n, 1] top, float[n, 8] y, float[n, 8] m, int64[2] s, double[1] d, float[8, 8] w"
    model = model_of(
        f"(float[n, 8] x, double[1] d) => ({outputs}) {body}", w=W, flat=np.array([-1]), one=np.array([1])
    )
    graph = stage(model, CPU, RunPlan(engine="openvino"), tmp_path / "parts")
    assert [part.engine for part in graph.plan.parts] == ["onnxruntime", "openvino"] * 2 + ["onnxruntime"]
    assert read_signature(load_model(graph.path)) == read_signature(model)
    with closing(CPU.load(graph)) as parts, loaded(model, CPU, "onnxruntime", tmp_path) as whole:
        for rows in (3, 1, 7):
            feeds = {"x": normal(rows, 8, seed=rows), "d": np.array([1 + 1e-12])}
            actual, expected = parts.run(feeds), whole.run(feeds)
            assert list(actual) == list(expected) and actual["d"] == feeds["d"]
            for name, array in expected.items():
                np.testing.assert_allclose(actual[name], array, atol=1e-5, strict=True)
        assert {"m_node", "p_node"} <= parts.execution().precisions.keys()


def test_integers_that_only_onnxruntime_reads_have_no_limit(tmp_path):
    body = "{ m = MatMul(x, w)  h = Mul(key, huge)  y = Add(count, count) }"
    text = f"(float[n, 8] x, int64[n] key, int64[n] count) => (float[n, 8] m, int64[n] h, int64[n] y) {body}"
    graph = stage(model_of(text, w=W, huge=np.array(1 << 40)), CPU, RunPlan(engine="openvino"), tmp_path)
    assert graph.plan.exact_up_to == {"count": 1 << 23}


def test_a_mask_may_hold_infinities(tmp_path):
    body = "{ s = MatMul(x, w)  a = Add(s, mask)  p = Softmax(a)  m = MatMul(p, w)  y = Relu(m) }"
    model = model_of(f"(float[n, 8] x, float[n, 8] mask) => (float[n, 8] y) {body}", w=W)
    mask = np.float32([[0, -3e38, *[-np.inf] * 6]])
    with loaded(model, CPU, "openvino", tmp_path) as predictor:
        y = predictor.run({"x": normal(1, 8), "mask": mask})["y"]
        np.testing.assert_allclose(y[0], np.maximum(W[0], 0), atol=1e-6)
        with pytest.raises(InvalidInput, match="not finite"):
            predictor.run({"x": normal(1, 8), "mask": np.full((1, 8), -np.inf, np.float32)})


@pytest.mark.parametrize(("name", "exporter", "attention"), [form for form in FORMS if "tiny" in form[0]])
def test_an_exported_network_is_taken_whole(name, exporter, attention, tmp_path):
    model = prepare(ir.from_proto(exported.model(name, exporter, attention=attention)))
    graph, feeds = (
        stage(model, CPU, RunPlan(engine="openvino"), tmp_path / "whole"),
        exported.inputs(name, 3, 9),
    )
    assert not graph.plan.parts
    with closing(CPU.load(graph)) as theirs, loaded(model, CPU, "onnxruntime", tmp_path) as ours:
        for output, array in ours.run(feeds).items():
            np.testing.assert_allclose(theirs.run(feeds)[output], array, atol=1e-3)


def attention():
    body = """{ h = Cast<to=16>(x)  q = MatMul(h, w)  k = Transpose<perm=[0, 2, 1]>(h)  s = MatMul(q, k)
        f = Cast<to=1>(s)  p = Softmax(f)  c = Cast<to=16>(p)  o = MatMul(c, h)  y = Cast<to=1>(o) }"""
    model = model_of(f"(float[n, t, 32] x) => (float[n, t, 32] y) {body}", w=normal(32, 32).astype(bfloat16))
    return model, lambda step: normal(1 + step // 200, 1 + step % 200, 32)


def convolutions():
    body = "{ h = Cast<to=16>(x)  c = Conv(h, k)  r = Relu(c)  d = Conv(r, k)  y = Cast<to=1>(d) }"
    kernel = normal(8, 8, 3, 3).astype(bfloat16)
    model = model_of(f"(float[1, 8, h, w] x) => (float[1, 8, a, b] y) {body}", opset=22, k=kernel)
    return model, lambda step: normal(1, 8, 8 + step // 45, 8 + step % 45)


@on_linux
@pytest.mark.parametrize("network", [attention, convolutions])
def test_memory_levels_off_over_many_shapes(network, tmp_path):
    model, request = network()
    with loaded(model, CPU, "openvino", tmp_path, precision="bf16") as predictor:
        predictor.run({"x": request(0)})
        start, growth = resident(), []
        for step in range(SHAPES):
            predictor.run({"x": request(step)})
            if step % 50 == 49:
                growth.append(resident() - start)
    print(f"\n{network.__name__}, {SHAPES} shapes: at most {max(growth) >> 20} MiB more")
    assert max(growth) < 200 << 20


@on_linux
def test_failures_hold_no_weights_even_while_their_errors_are_kept(tmp_path):
    """The screen is off, as for a failure that it cannot foresee, so each costs a compilation."""
    weight = normal(2048, 2048)
    body = "{ m = MatMul(x, w)  y = Add(m, b) }"
    model = model_of(f"(float[n, 2048] x, float[k, 2048] b) => (float[n, 2048] y) {body}", w=weight)
    good, errors = {"x": normal(2, 2048), "b": normal(2, 2048)}, []
    with loaded(model, CPU, "openvino", tmp_path) as predictor, pytest.MonkeyPatch.context() as patch:
        patch.setattr("narrowcast.engines.ov_program._screen", lambda path: lambda shapes: "")
        predictor.run(good)
        start = resident()
        for _ in range(12):
            with pytest.raises(InvalidInput) as caught:
                predictor.run(good | {"b": normal(3, 2048)})
            errors.append(caught.value)
            predictor.run(good)
        assert resident() - start < 3 * weight.nbytes


@pytest.mark.parametrize("equation", ["ij,kj->ik", "ij,kj->", "ij,kj->kji", "...j,...j->...", "ij,kj"])
def test_an_empty_einsum_does_not_end_the_process(equation, tmp_path):
    model = model_of(
        f'(float[a, b] x, float[c, d] z) => (float[] y) {{ y = Einsum<equation="{equation}">(x, z) }}'
    )
    model.graph.outputs[0].shape = None
    assert not CPU.takes_untouched(model, "onnxruntime")
    with loaded(model, CPU, "onnxruntime", tmp_path) as predictor:
        for shape in [(2, 3), (0, 3), (2, 0)]:
            x = normal(*shape)
            if not x.size and ("." in equation or "->" not in equation):
                with pytest.raises(InvalidInput, match="Einsum 'y_node' cannot take an empty operand"):
                    predictor.run({"x": x, "z": x})
            else:
                y = predictor.run({"x": x, "z": x})["y"]
                np.testing.assert_allclose(y, np.einsum(equation, x, x), atol=1e-5, strict=True)
    assert ir.to_proto(model).graph.node[0].op_type == "Einsum"
