"""What is particular to the CPU's two engines."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
from ml_dtypes import bfloat16

from narrowcast.engines.base import RunPlan
from narrowcast.engines.cpu import CpuDevice
from narrowcast.engines.ort import reference
from narrowcast.engines.staging import stage
from narrowcast.errors import InvalidInput, Refused
from narrowcast.memory import return_free_memory
from tests.engines.helpers import loaded, model_of, normal

CPU = CpuDevice()
BOTH = pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
W, V = normal(64, 64, seed=1) / 8, normal(64, 64, seed=2) / 8


def half_bf16():
    """`high` is fp32 arithmetic, and `low` is bf16."""
    body = "{ high = MatMul(x, w) narrow = Cast<to=16>(high) low = MatMul(narrow, v) }"
    return model_of(
        f"(float[n, 64] x) => (float[n, 64] high, bfloat16[n, 64] low) {body}", w=W, v=V.astype(bfloat16)
    )


@BOTH
def test_a_mixed_graph_runs_as_typed_or_wider(engine, tmp_path):
    if engine not in CPU.engines("bf16"):
        pytest.skip("this CPU would emulate bf16")
    x, model = normal(5, 64), half_bf16()
    before = ir.to_proto(model)
    with loaded(model, CPU, engine, tmp_path, precision="bf16") as predictor:
        outputs, execution = predictor.run({"x": x}), predictor.execution()
    assert ir.to_proto(model) == before
    np.testing.assert_allclose(outputs["high"], x @ W, atol=1e-5)
    assert outputs["low"].dtype == bfloat16
    np.testing.assert_allclose(outputs["low"].astype(np.float32), x @ W @ V, atol=0.04)
    in_bf16 = engine == "openvino" and CPU.native("bf16")
    assert execution.precisions["high_node"] == "fp32"
    if in_bf16 or engine == "onnxruntime":  # a few CPUs without AVX-512 convert bf16 on the fly
        assert execution.precisions["low_node"] == ("bf16" if in_bf16 else "fp32")
    assert execution.widened == (execution.precisions["low_node"] == "fp32")


def test_onnxruntime_widens_bf16_in_branches_constants_and_ports(tmp_path):
    model = model_of(
        """(bfloat16[2] x, bool c, int64 big) => (bfloat16[2] y, bfloat16[2] w, bfloat16[2] x, int64 next) {
            two = Constant<value=bfloat16[1] {16384}>()
            doubled = Mul(x, two)
            y = If(c) <then_branch = a () => (bfloat16[2] p) { p = Add(doubled, w) },
                       else_branch = b () => (bfloat16[2] q) { q = Sub(x, w) }>
            next = Add(big, big)
        }""",
        w=np.array([0.5, 4], bfloat16),
    )
    ir.save(model, tmp_path / "upload.onnx")
    feeds = {"x": np.array([1, 2], bfloat16), "c": np.array(True), "big": np.array(1700000000123)}
    with (
        loaded(model, CPU, "onnxruntime", tmp_path, precision="bf16") as staged,
        closing(reference(tmp_path / "upload.onnx")) as plain,
    ):
        for predictor in (staged, plain):
            outputs = predictor.run(feeds)
            assert [array.tolist() for array in outputs.values()] == [
                [2.5, 8],
                [0.5, 4],
                [1, 2],
                3400000000246,
            ]
            assert [array.dtype for array in outputs.values()] == [bfloat16] * 3 + [np.int64]


@pytest.mark.parametrize(
    "text",
    [
        "(double[2] x) => (double[2] y) { y = Mul(x, x) }",
        "(float[2] x) => (int64[2] y) { y = Cast<to=7>(x) }",
    ],
)
def test_openvino_never_sees_what_it_would_narrow(text, tmp_path):
    with pytest.raises(Refused, match="y_node"):
        stage(model_of(text), CPU, RunPlan(engine="openvino"), tmp_path)


@BOTH
def test_quantized_weights_do_not_make_an_engine_quantize_activations(engine, tmp_path):
    codes = np.random.default_rng(0).integers(-127, 128, (256, 64), np.int8)
    scale, x = np.full(64, 0.01, np.float32), normal(4, 256)
    body = "{ w = DequantizeLinear(codes, scale) y = MatMul(x, w) }"
    model = model_of(f"(float[n, 256] x) => (float[n, 64] y) {body}", codes=codes, scale=scale)
    with loaded(model, CPU, engine, tmp_path) as predictor:
        np.testing.assert_allclose(predictor.run({"x": x})["y"], x @ (codes * scale), atol=1e-3)


@BOTH
def test_int8_arithmetic_is_reported(engine, tmp_path):
    body = """{ q = QuantizeLinear(x, s, zero) d = DequantizeLinear(q, s, zero)
        w = DequantizeLinear(codes, s, nil) c = Conv(d, w)
        r = QuantizeLinear(c, s, zero) y = DequantizeLinear(r, s, zero) }"""
    weights = {"s": np.array(0.1, np.float32), "zero": np.array(0, np.uint8), "nil": np.array(0, np.int8)}
    weights["codes"] = np.random.default_rng(0).integers(-60, 60, (16, 16, 3, 3), np.int8)
    model = model_of(f"(float[1, 16, 8, 8] x) => (float[1, 16, 6, 6] y) {body}", opset=13, **weights)
    with loaded(model, CPU, engine, tmp_path, precision="int8") as predictor:
        execution = predictor.execution()
    assert not execution.widened
    assert "int8" in execution.precisions.values()


def test_arithmetic_on_shapes_needs_no_staged_copy():
    body = "{ s = Shape(x) rows = Size(x) y = Div(rows, s) half = Div(x, two) }"
    model = model_of(f"(int64[n] x) => (int64[1] y, int64[n] half) {body}", two=np.array(2))
    assert CPU.takes_untouched(model, "onnxruntime")


@pytest.mark.parametrize(("threads", "slots"), [(1, 1), (8, 1), (9, 2), (32, 4)])
def test_more_cores_give_more_slots(threads, slots):
    assert CpuDevice(threads).slots == slots


@BOTH
def test_predictors_that_share_weights_run_at_once(engine, tmp_path):
    device = CpuDevice(9)
    pool = device.load_pool(stage(half_bf16(), device, RunPlan(engine=engine), tmp_path))

    def work(index):
        for seed in range(20):
            x = normal(1 + seed % 3, 64, seed=100 * index + seed)
            outputs = pool[index].run({"x": x})
            np.testing.assert_allclose(outputs["high"], x @ W, atol=1e-5)
            assert outputs["low"].dtype == bfloat16
        with pytest.raises(InvalidInput, match="'x'"):
            pool[index].run({"x": normal(1, 3)})

    with ThreadPoolExecutor(2) as threads:
        assert len(list(threads.map(work, range(len(pool))))) == 2


def positioned():
    """Like a text model: a row may be no longer than the table of positions. `size` reshapes the result."""
    body = """{ r = Relu(x)  n = Shape<start=1>(x)  p = Slice(table, zero, n)  t = Tanh(p)  s = Add(r, t)
        m = MatMul(unit, s)  y = Reshape(m, size) }"""
    weights = {"table": W[0], "zero": np.array([0]), "unit": np.ones((1, 1), np.float32)}
    return model_of(f"(float[1, n] x, int64[2] size) => (float[k, l] y) {body}", **weights)


@pytest.mark.parametrize("threads", [1, 2, 9])
@pytest.mark.parametrize("bad", [(65, -1), (9, 7)], ids=["by shape", "by value"])
def test_a_failed_run_neither_gets_the_last_answer_nor_spoils_the_next(threads, bad, tmp_path):
    device = CpuDevice(threads)
    pool = device.load_pool(stage(positioned(), device, RunPlan(engine="openvino"), tmp_path))

    def work(index):
        for seed in range(6):
            x = normal(1, 8, seed=10 * index + seed)
            y = pool[index].run({"x": x, "size": np.array([1, -1])})["y"]
            np.testing.assert_allclose(y, np.maximum(x, 0) + np.tanh(W[0, :8]), atol=1e-5)
            if index == 0 and (seed == 0 or len(pool) == 1 or bad[1] == -1):
                with pytest.raises(InvalidInput, match="'x'"):
                    pool[index].run({"x": normal(1, bad[0]), "size": np.array([1, bad[1]])})

    with ThreadPoolExecutor(2) as callers:
        list(callers.map(work, range(len(pool))))


@pytest.mark.skipif(sys.platform != "linux", reason="sets the affinity")
def test_a_run_fails_where_openvino_takes_fewer_threads_than_it_is_given(tmp_path):
    graph = stage(positioned(), CPU, RunPlan(engine="openvino"), tmp_path)
    result = run_python(f"""
import os, numpy as np
os.sched_setaffinity(0, {{min(os.sched_getaffinity(0))}})
from narrowcast.engines.base import Graph, RunPlan
from narrowcast.engines.cpu import CpuDevice
from pathlib import Path
plan = RunPlan.model_validate_json({graph.plan.model_dump_json()!r})
predictor = CpuDevice(2).load(Graph(Path({str(graph.path)!r}), plan))
for length in (8, 65):
    print(predictor.run({{"x": np.ones((1, length), np.float32), "size": np.array([1, -1])}})["y"].shape)
""")
    assert result.stdout == "(1, 8)\n" and "InvalidInput" in result.stderr


def test_shapes_that_cannot_fit_do_not_have_the_graph_compiled_again_and_again(tmp_path, monkeypatch):
    from narrowcast.engines import ov_program

    with loaded(positioned(), CPU, "openvino", tmp_path) as predictor:
        compilations, compile_ = [], ov_program.Compiled
        monkeypatch.setattr(ov_program, "Compiled", lambda *terms: compilations.append(1) or compile_(*terms))
        for length in range(65, 70):
            with pytest.raises(InvalidInput):
                predictor.run({"x": normal(1, length), "size": np.array([1, -1])})
            predictor.run({"x": normal(1, 8), "size": np.array([1, -1])})
    assert len(compilations) == 1


def test_openvino_rounds_a_products_input_to_the_nearest_bf16(tmp_path):
    if not CPU.native("bf16"):
        pytest.skip("this CPU has no bf16 instructions")
    body = "{ narrow = Cast<to=16>(x) y = MatMul(narrow, w) }"
    model = model_of(f"(float[n, 64] x) => (bfloat16[n, 64] y) {body}", w=np.eye(64).astype(bfloat16))
    x = normal(300, 64) * np.float32([[1e-25], [1], [1e9]]).repeat(100, axis=0)
    with loaded(model, CPU, "openvino", tmp_path, precision="bf16") as predictor:
        assert np.mean(predictor.run({"x": x})["y"] == x.astype(bfloat16)) > 0.999  # ties may go either way


@BOTH
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_pool_holds_its_weights_once_and_gives_them_back(engine, tmp_path):
    def resident():
        return_free_memory()
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    weight, device = normal(4096, 2048), CpuDevice(24)
    model = model_of("(float[n, 4096] x) => (float[n, 2048] y) { y = MatMul(x, w) }", w=weight)
    graph = stage(model, device, RunPlan(engine=engine), tmp_path)
    feeds = {"x": normal(1, 4096)}
    with closing(device.load(graph)) as first:  # pages in the runtime's own code
        first.run(feeds)
    gc.collect()  # or earlier tests' garbage may go while we measure
    start = resident()
    pool = device.load_pool(graph)
    for predictor in pool:
        predictor.warm_up(feeds, batch_limit=1)
    kept = [predictor.run(feeds) for predictor in pool]
    held = resident() - start
    for predictor in pool:
        predictor.close()
    assert len(kept) == 3
    assert weight.nbytes / 2 < held < 1.6 * weight.nbytes
    assert resident() - start < weight.nbytes / 2


def run_python(program, **env):
    return subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, env=os.environ | env
    )


def test_opening_the_cpu_loads_no_runtime():
    result = run_python(
        "import sys; from narrowcast.engines.devices import open_device; open_device('cpu').engines('bf16');"
        "print({'openvino', 'onnxruntime', 'onnx'} & set(sys.modules))"
    )
    assert (result.stdout, result.stderr) == ("set()\n", "")


def test_openvino_opens_no_socket_and_writes_nothing_at_home(tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    graph = stage(half_bf16(), CPU, RunPlan(engine="openvino"), tmp_path)
    program = f"""
import sys
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "urllib.Request"):
        print(event)
        raise OSError(event)
sys.addaudithook(refuse)
from narrowcast.engines.base import Graph, RunPlan
from narrowcast.engines.cpu import CpuDevice
CpuDevice().load(Graph({str(graph.path)!r}, RunPlan(engine="openvino")))
"""
    result = run_python(program, HOME=str(home), OPENVINO_TELEMETRY_OPTOUT="0", CI="")
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    assert not list(home.iterdir())


def test_without_openvino_a_load_is_refused_so_that_the_next_engine_is_tried(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    for module in ("ov", "ov_program"):
        monkeypatch.delitem(sys.modules, f"narrowcast.engines.{module}", raising=False)
    with (
        pytest.raises(Refused, match="openvino cannot be imported"),
        loaded(half_bf16(), CPU, "openvino", tmp_path),
    ):
        pass
    assert CPU.engines("bf16")[-1] == "onnxruntime"
