"""What TensorRT is given. TensorRT itself does not run here: onnxruntime on the CPU stands in for it."""

import numpy as np
import onnx
import pytest

import narrowcast
from narrowcast.engines.base import RunPlan
from narrowcast.engines.cuda.device import CudaDevice
from narrowcast.engines.cuda.driver import Gpu
from narrowcast.engines.cuda.sessions import Sessions
from narrowcast.engines.ort import SessionPredictor, open_session, session_options
from narrowcast.engines.staging import stage
from narrowcast.errors import InvalidInput, Refused
from narrowcast.tensors import ShapeRange
from tests.engines.helpers import model_of, normal
from tests.networks import dense

AWKWARD = """(float[n, 3] "input:0", float[n, 3] "a,b") => (float[n, 3] y, float[n, 3] "a,b") {
    y = Sub("input:0", "a,b")
}"""


class OnCpu(CudaDevice):
    def __init__(self, tensorrt=101601, generation=9):
        super().__init__("cuda", [Gpu(0, "some GPU", generation, "")])
        self._tensorrt, self.rows = tensorrt, []

    def _load_on(self, gpu, graph, count):
        predictor = SessionPredictor(open_session(graph, session_options(graph.plan, threads=1)))
        run = predictor.run
        predictor.run = lambda feeds: self.rows.append(len(next(iter(feeds.values())))) or run(feeds)
        return [predictor]


def staged(text, folder, **plan):
    return stage(model_of(text), OnCpu(), RunPlan(engine="tensorrt", **plan), folder)


def options_of(graph):
    return Sessions(graph, 0).providers()[0][1]


def profile_of(graph):
    return [options_of(graph)[f"trt_profile_{end}_shapes"] for end in ("min", "opt", "max")]


@pytest.mark.parametrize("precision", ["tf32", "fp16", "bf16", "int8"])
def test_no_other_narrow_type_is_allowed(precision, tmp_path):
    graph = staged("(float[3] x) => (float[3] y) { y = Relu(x) }", tmp_path, precision=precision)
    options = options_of(graph)
    assert {one for one in ("fp16", "bf16", "int8") if f"trt_{one}_enable" in options} == {precision} - {
        "tf32"
    }
    assert options["trt_engine_cache_path"] == str(tmp_path / "cache")


def test_the_profile_is_the_range_and_other_inputs_share_its_rows(tmp_path):
    text = "(float[n, t] x, float[n, 1] k) => (float[n, t] y) { y = Mul(x, k) }"
    shapes = {"x": ShapeRange(min=(1, 3), opt=(2, 4), max=(8, 5))}
    graph = staged(text, tmp_path, shapes=shapes, independent_rows=True)
    assert profile_of(graph) == ["x:1x3,k:1x1", "x:2x4,k:2x1", "x:8x5,k:8x1"]


@pytest.mark.parametrize(("shape", "independent"), [("n, 3", False), ("n, t", True)])
def test_only_independent_rows_need_no_range(shape, independent, tmp_path):
    with pytest.raises(Refused, match="--shape x="):
        staged(
            f"(float[{shape}] x) => (float[{shape}] y) {{ y = Relu(x) }}",
            tmp_path,
            independent_rows=independent,
        )


def test_names_that_the_options_cannot_hold_get_aliases(tmp_path):
    graph = staged(AWKWARD, tmp_path, independent_rows=True)
    named = dict(entry.split(":") for entry in profile_of(graph)[2].split(","))
    assert named == {value.name: "64x3" for value in onnx.load(graph.path).graph.input}


@pytest.mark.parametrize(("rows", "runs"), [((2,), [2]), ((30, 34), [64]), ((100, 30), [64, 64, 2])])
def test_callers_see_neither_aliases_nor_a_limit_on_rows(rows, runs, tmp_path):
    device = OnCpu()
    predictor = device.load(staged(AWKWARD, tmp_path, independent_rows=True))
    left, right = np.split(normal(sum(rows), 6), 2, axis=1)
    parts = [
        {"input:0": one, "a,b": other}
        for one, other in zip(np.split(left, rows[:-1]), np.split(right, rows[:-1]), strict=True)
    ]
    predictor.warm_up({name: array[:1] for name, array in parts[0].items()}, 4)
    outputs = predictor.run_batch(parts)
    assert device.rows == [1, *runs] and outputs.keys() == {"y", "a,b"}
    np.testing.assert_array_equal(outputs["y"], left - right)
    np.testing.assert_array_equal(outputs["a,b"], right)


def test_a_guard_names_the_input_as_callers_do(tmp_path):
    text = """(int64[n] "ids:0") => (float[n] y) <float[2] table = {1, 2}> {
        at = Neg("ids:0")
        y = Gather(table, at)
    }"""
    graph = staged(text, tmp_path, independent_rows=True)
    assert graph.plan.guards and all("ids:0" in message for message in graph.plan.guards.values())


@pytest.mark.parametrize("present", [True, False])
def test_convert_writes_the_names_that_it_was_given(present, tmp_path, monkeypatch):
    device = OnCpu() if present else CudaDevice("cuda", [])
    monkeypatch.setattr("narrowcast.precision.offline.open_device", lambda *_, **__: device)
    model = dense()
    model.graph.input[0].name = model.graph.node[0].input[0] = "input:0"
    onnx.save(model, tmp_path / "in.onnx")
    report = narrowcast.convert(tmp_path / "in.onnx", tmp_path / "out.onnx", engine="tensorrt")
    assert (report.engine, report.lowered_share) == ("tensorrt", 1)
    assert [value.name for value in onnx.load(tmp_path / "out.onnx").graph.input] == ["input:0"]


def test_without_tensorrt_errors_say_how_to_install_it(tmp_path, monkeypatch):
    device, command = OnCpu(tensorrt=None), r'pip install "\.\[tensorrt\]"'
    monkeypatch.setattr("narrowcast.precision.offline.open_device", lambda *_, **__: device)
    with pytest.raises(Refused, match=command):
        device.engines("int8")
    with pytest.raises(InvalidInput, match=f"{command}.*the engines here are onnxruntime$"):
        narrowcast.convert(tmp_path / "in.onnx", tmp_path / "out.onnx", engine="tensorrt")


def test_tensorrt_is_offered_only_for_types_that_it_would_keep():
    offered = {
        generation: [
            one
            for one in ("fp32", "tf32", "fp16", "bf16")
            if "tensorrt" in OnCpu(generation=generation).engines(one)
        ]
        for generation in (7, 9)
    }
    assert offered == {7: ["fp16"], 9: ["tf32", "fp16", "bf16"]}
