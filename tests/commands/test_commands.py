"""The command line, as a user runs it."""

import json
import re

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.harness import narrowcast
from tests.networks import dense, matrix, normal, relative


@pytest.fixture(scope="module")
def folder(server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands")
    onnx.save(dense(), folder / "net.onnx")
    np.savez(folder / "samples.npz", x=normal(64, 32).astype(np.float64))
    result = server.run(
        "upload", "cli", "net.onnx", "--precision", "bf16,fp32", "--samples", "samples.npz", cwd=folder
    )
    assert result.returncode == 0 and "cli version 1 serves" in result.stdout, result.stderr
    return folder


def test_models_prints_the_signature(server, folder):
    text = narrowcast("models", "cli", env={"NARROWCAST_SERVER": server.grpc}).stdout
    assert re.search(r"cli +1 +bf16 +\* +READY", text) and re.search(r"input +x +FP32 +\[-1, 32\]", text)
    assert json.loads(server.run("models", "cli", "--json").stdout)[0]["outputs"][0]["name"] == "y"


def test_report_as_table_json_and_page(server, folder):
    lowered = json.loads(server.run("report", "cli", "--json").stdout)["variants"][0]
    assert lowered["precision"] == "bf16" and 0 < lowered["error"] < 0.02
    assert "generated" not in lowered["samples"]
    assert (
        f"executed: {lowered['executed']}" in server.run("report", "cli").stdout
        or lowered["executed"] == "bf16"
    )
    assert "<svg" in server.run("report", "cli", "--html").stdout


def test_infer_takes_inputs_as_people_save_them(server, folder):
    x = normal(1, 32)
    np.savez_compressed(folder / "a.npz", x=x)
    np.save(folder / "b.npy", x[0].astype(np.float64) + 1e-12)
    (folder / "c.json").write_text(json.dumps({"x": x.tolist()}), encoding="utf-8-sig")
    body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 32], "data": x[0].tolist()}]}
    (folder / "d.json").write_text(json.dumps(body), encoding="utf-16")
    for name in ("a.npz", "b.npy", "c.json", "d.json"):
        answer = json.loads(server.run("infer", "cli:fp32", folder / name).stdout)
        assert answer["precision"] == "fp32" and relative(answer["outputs"]["y"], x @ matrix(32, 32)) < 1e-6
    server.run("infer", "cli", folder / "a.npz", "--output", folder / "out.npz")
    assert 0 < relative(np.load(folder / "out.npz")["y"], x @ matrix(32, 32)) < 0.02


def test_bench_times_each_precision(server, folder):
    before = server.metric("requests_total", model="cli", code="OK")
    timings = json.loads(server.run("bench", "cli", "--seconds", 0.1, "--json").stdout)
    assert list(timings) == ["bf16", "fp32"]
    assert all(each["per_second"] > 0 and each["p99_ms"] >= each["p50_ms"] for each in timings.values())
    assert server.metric("requests_total", model="cli", code="OK") > before + 16


def test_promote_unload_load_and_delete(server, folder):
    server.upload("managed", dense(1))
    server.upload("managed", dense(2))
    assert re.search(r"managed +1 +fp16 +\* +READY", server.run("promote", "managed:fp16", 1).stdout)
    assert "READY" not in server.run("unload", "managed").stdout
    assert "READY" in server.run("load", "managed").stdout
    assert "disagree" in server.run("delete", "managed", 1, "--version", 2).stderr
    server.run("delete", "managed", "--version", 2, env={"NARROWCAST_PRECISION": "bf16"})
    assert [each.version for each in server.client.models("managed")[0].versions] == [1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["upload", "m", "absent.onnx"], "absent.onnx"),
        (["upload", "m", "samples.npz"], "ONNX"),
        (["upload", "../x", "net.onnx"], "'../x'"),
        (["upload", "m", "net.onnx", "--black-list", "MatMull"], "MatMul"),
        (["upload", "m", "net.onnx", "--precision", "int8", "--tolerance", "1e-7"], "error"),
        (["infer", "cli", "net.onnx"], "net.onnx"),
        (["report", "[red]absent"], "'[red]absent'"),
    ],
)
def test_a_failure_exits_one_with_the_cause(server, folder, arguments, cause):
    result = server.run(*arguments, cwd=folder)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert cause in result.stderr.partition("error: ")[2]


def test_serve_exits_one_if_its_model_cannot_serve(folder):
    ports = ["--grpc-port=0", "--http-port=0", "--metrics-port=0"]
    result = narrowcast("serve", "net.onnx", "--precision", "int8", "--tolerance", "1e-7", *ports, cwd=folder)
    assert result.returncode == 1 and "error: int8" in result.stderr
    assert f"store: {folder / 'narrowcast-store'}" in result.stderr


def test_convert_writes_a_file_that_runs(folder):
    result = narrowcast("convert", "net.onnx", "half.onnx", "--precision", "fp16", cwd=folder)
    assert "run it with onnxruntime" in result.stdout, result.stderr
    assert onnx.load(folder / "half.onnx").graph.initializer[0].data_type == onnx.TensorProto.FLOAT16
    session = onnxruntime.InferenceSession(folder / "half.onnx", providers=["CPUExecutionProvider"])
    assert relative(session.run(None, {"x": normal(2, 32)})[0], normal(2, 32) @ matrix(32, 32)) < 0.01


def test_demo_measures_each_precision(tmp_path):
    result = narrowcast(
        "demo", "--seconds", 0.1, cwd=tmp_path, env={"NARROWCAST_ADMIN_TOKEN": "for another server"}
    )
    assert result.returncode == 0 and "Generated" in result.stdout, result.stderr
    for precision, bound in (("fp16", 0.01), ("bf16", 0.02), ("int8", 0.05)):
        assert 0 < float(re.search(rf"^{precision} .*x +(\S+)", result.stdout, re.MULTILINE)[1]) < bound
    assert not list(tmp_path.iterdir())
