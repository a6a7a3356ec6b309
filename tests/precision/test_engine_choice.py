"""Which engine serves a precision, with and without `--engine`."""

import onnx
import pytest

import narrowcast
from narrowcast.errors import Exhausted, InvalidInput, Refused
from narrowcast_client import ClientError
from tests import harness
from tests.networks import dense, matrix, normal, relative
from tests.precision.converting import convert
from tests.precision.simulated import Accelerator
from tests.precision.test_pace import searched
from tests.precision.test_search import tower, variant
from tests.precision.traps import X, model_of


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
@pytest.mark.parametrize(("pace", "winner"), [(0.5, "other"), (2, "plain")])
def test_on_an_accelerator_the_faster_engine_wins(precision, pace, winner, tmp_path, monkeypatch):
    report = searched(tmp_path, Accelerator(monkeypatch, {"plain": 1, "other": pace}), precision)
    assert report.engine == winner
    assert sum(note.startswith(f"tried {precision} on") for note in report.notes) == 2


@pytest.mark.parametrize("failure", [Refused("it needs a range"), Exhausted("it needs more memory")])
def test_an_engine_that_cannot_load_is_passed_over_with_a_note(failure, tmp_path, monkeypatch):
    report = searched(tmp_path, Accelerator(monkeypatch, {"plain": 1, "other": failure}), "fp16")
    assert report.engine == "plain" and f"tried fp16 on other: {failure}" in report.notes


def test_an_engine_that_always_uses_tf32_is_no_candidate_for_fp32(tmp_path, monkeypatch):
    device = Accelerator(monkeypatch, {"plain": 1, "other": 0.5})
    assert searched(tmp_path, device).engine == "other"
    assert {one.plan.engine for one in device.loads if one.plan.precision == "fp32"} == {"plain"}


@pytest.mark.parametrize("precision", ["tf32", "fp16", "auto"])
@pytest.mark.parametrize("engine", ["plain", "Other"])
def test_only_the_named_engine_is_tried(precision, engine, tmp_path, monkeypatch):
    device = Accelerator(monkeypatch, {"plain": 0.5, "Other": 0.5} | {engine: 0.75})
    assert searched(tmp_path, device, precision, engine=engine.upper()).engine == engine
    assert {one.plan.engine for one in device.loads if one.plan.precision != "fp32"} == {engine}


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
def test_int8_on_each_of_the_cpus_engines(engine, tmp_path):
    said = []
    report = convert(tmp_path, dense(), precision="int8", engine=engine, progress=said.append).report
    assert report.engine == engine
    assert {line.split(" on ")[1] for line in said if line.startswith("timing")} == {engine}


@pytest.mark.parametrize(
    ("precision", "engine", "cause"),
    [
        ("auto", "tvm", "no engine 'tvm' on cpu; the engines here are onnxruntime, openvino"),
        ("fp16", "tensorrt", "no engine 'tensorrt' on cpu; the engines here are onnxruntime, openvino"),
        (
            "fp16",
            "openvino",
            "openvino runs .*int8, auto, but not fp16; for fp16 the engines are onnxruntime",
        ),
        ("fp32", "openvino", "but not fp32; for fp32 the engines are onnxruntime"),
        ("int8", "openvino,onnxruntime", "one name"),
        ("int8", 3, "takes names"),
    ],
)
def test_a_wrong_engine_fails_before_the_model_is_read(precision, engine, cause, tmp_path):
    with pytest.raises(InvalidInput, match=cause):
        narrowcast.convert(
            tmp_path / "absent.onnx", tmp_path / "out.onnx", precision=precision, engine=engine
        )


def test_a_served_version_keeps_its_engine(tmp_path):
    onnx.save(dense(), path := tmp_path / "net.onnx")
    x, recipe = normal(2, 32), {"precision": "int8,fp32", "engine": "openvino"}

    def engines(server):
        return {one["precision"]: one["engine"] for one in server.client.report("net")["variants"]}

    with harness.Server(
        path, "--precision", "int8,fp32", "--engine", "openvino", store=tmp_path / "s"
    ) as server:
        assert engines(server) == {"int8": "openvino", "fp32": "onnxruntime"}
    with harness.Server(store=tmp_path / "s") as server:
        client = server.client
        assert engines(server) == {"int8": "openvino", "fp32": "onnxruntime"}
        assert relative(client.infer("net:fp32", {"x": x})["y"], x @ matrix(32, 32)) < 1e-5
        with pytest.raises(ClientError, match="for fp16 the engines are onnxruntime"):
            client.infer("net:fp16", {"x": x})
        with pytest.raises(ClientError, match="the engines here are") as caught:
            client.upload("net", path, engine="tvm")
        assert caught.value.code == "INVALID_ARGUMENT"
        assert not client.upload("net", path, **recipe).created
        assert client.upload("net", path, **recipe | {"engine": "onnxruntime"}).version == 2
        assert engines(server) == {"int8": "onnxruntime", "fp32": "onnxruntime"}


class Loose(Accelerator):
    """Its faster engine may lower any node."""

    def __init__(self, monkeypatch):
        super().__init__(monkeypatch, {"plain": 1, "loose": 0.5})

    def keeps_fp32(self, engine):
        return engine != "loose"


USUAL = model_of("h = MatMul(x, a)  y = Softmax(h)")
LARGE = model_of("h = MatMul(x, a)  y = Mul(h, k)", k=1e6)


@pytest.mark.parametrize(
    ("model", "options", "engine"),
    [
        (USUAL, {}, "loose"),
        (USUAL, {"black_list": "Softmax"}, "plain"),
        (USUAL, {"black_list": "Conv"}, "loose"),
        (LARGE, {}, "plain"),
        (LARGE, {"engine": "loose"}, "loose"),
    ],
)
def test_an_engine_that_may_lower_any_node_gets_no_graph_that_needs_fp32(
    model, options, engine, tmp_path, monkeypatch
):
    report = variant(tmp_path, model, X, "fp16", Loose(monkeypatch), **options)[1]
    assert report.engine == engine
    consequence = "may run in fp16" if engine == "loose" else "must stay fp32"
    assert any("loose picks each layer's precision" in note and consequence in note for note in report.notes)


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (USUAL, {"black_list": "Softmax"}, "must stay fp32"),
        (tower(3, fragile=1), {}, "not repaired, since loose picks"),
    ],
)
def test_naming_such_an_engine_overrules_neither_the_lists_nor_the_check(
    model, options, cause, tmp_path, monkeypatch
):
    with pytest.raises(Refused, match=cause):
        variant(tmp_path, model, X, "fp16", Loose(monkeypatch), engine="loose", **options)
