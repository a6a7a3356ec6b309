"""onnxruntime's CUDA provider on the stand-in: every way in which it launches work is seen."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from cupy.cuda import Memory, runtime

from tests.gpu_sim.ledger import Ledger
from tests.gpu_sim.support import RELAXED, THREAD_LOCAL, new_stream, nodes_of, on_another_thread, session_of
from tests.networks import dense, network, normal

HALVES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
WIDTH = 128


def between_casts(kind, nodes, **shapes):
    """Runs `nodes` from `h` to `out`, between casts to and from `kind`. `shapes` are those of its weights."""
    to = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(HALVES[kind]))
    model = network(
        f"""(float[2, 16, {WIDTH}] x, int32[2, 16] ids) => (float[2, 16, {WIDTH}] y) {{
            h = Cast<to = {to}>(x)  {nodes}  y = Cast<to = 1>(out)
        }}""",
        opset=22,
        **{name: normal(*shape).astype(HALVES[kind]) for name, shape in shapes.items()},
    )
    model.graph.output[0].type.tensor_type.ClearField("shape")
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


FEEDS = {"x": normal(2, 16, WIDTH), "ids": np.ones((2, 16), np.int32)}
PACKED = {"w": (WIDTH, 3 * WIDTH), "b": (3 * WIDTH,)}
ATTENTION = "out = com.microsoft.Attention<num_heads = 2>(h, w, b)"
HEADS = "out = com.microsoft.MultiHeadAttention<num_heads = 2>(h, h, h)"
CONV, FILTERS = "out = Conv(h, w, b)", {"w": (16, 16, 1), "b": (16,)}
FLASH, CUTLASS, CUDNN, UNFUSED = ({"sdpa_kernel": flag} for flag in (1, 2, 8, 16))

# The nodes, their weights, the provider's options, and what they launch.
CASES = [
    ("out = MatMul(h, w)", {"w": (WIDTH, WIDTH)}, {}, {"cublasGemmEx": 1}),
    (ATTENTION, PACKED, FLASH, {"cublasGemmEx": 1, "AddBiasTranspose": 1, "flash_fwd": 1}),
    (HEADS, {}, CUDNN, {"cudnnBackendExecute": 1}),
    (HEADS, {}, CUTLASS, {"attention_kernel": 1}),
    (HEADS, {}, UNFUSED, {"Transpose": 4, "cublasGemmStridedBatchedEx": 2, "Softmax": 1}),
    ("out = com.microsoft.SkipLayerNormalization(h, h, b, b)", {"b": (WIDTH,)}, {}, {"SkipLayerNorm": 1}),
    ("out = com.microsoft.BiasGelu(h, b)", {"b": (WIDTH,)}, {}, {"BiasGelu": 1}),
    (CONV, FILTERS, {}, {"cudnnBackendExecute": 1, "cudnnAddTensor": 1}),
    (CONV, FILTERS, {"fuse_conv_bias": 1}, {"cudnnBackendExecute": 1}),
]
ONLY_FP16 = [
    (CONV, FILTERS, {"prefer_nhwc": 1, "fuse_conv_bias": 1}, {"cudnnBackendExecute": 1, "Transpose": 2}),
    (
        "out, mask = com.microsoft.EmbedLayerNormalization(ids, , w, w, , b, b)",
        {"w": (32, WIDTH), "b": (WIDTH,)},
        {},
        {"EmbedLayerNorm": 1},
    ),
    (
        "axes = Constant<value_ints = [0]>() row = ReduceMax<keepdims = 0>(h, axes)"
        " out = com.microsoft.GemmFloat8<dtype = 10>(row, w)",
        {"w": (WIDTH, WIDTH)},
        {},
        {"cudnnReduceTensor": 1, "cublasLtMatmul": 1},
    ),
]


@pytest.mark.parametrize(
    ("kind", "nodes", "weights", "options", "expected"),
    [*((kind, *case) for kind in HALVES for case in CASES), *(("float16", *case) for case in ONLY_FP16)],
)
def test_every_launch_is_counted(gpu, kind, nodes, weights, options, expected):
    session = session_of(between_casts(kind, nodes, **weights), **options)
    with gpu.counting() as counts:
        session.run(None, FEEDS)
    assert {part: counts.kernels_named(part) for part in expected} == expected
    assert counts.launches - counts.kernels_named("OP_Cast") == sum(expected.values())


@pytest.mark.parametrize(
    ("at", "message"),
    [("OP_Cast", "illegal memory access"), ("cublas", "CUBLAS failure"), ("cudnn", "CUDNN")],
)
def test_a_sticky_error_can_first_be_seen_by_a_library(gpu, at, message):
    model = between_casts("float16", "c = Conv(h, f) out = MatMul(c, w)", f=(16, 16, 1), w=(WIDTH, WIDTH))
    session = session_of(model)
    session.run(None, FEEDS)
    gpu.break_gpus(at=at)
    runtime.deviceSynchronize()  # nothing has failed yet
    with pytest.raises(Exception, match=message):
        session.run(None, FEEDS)
    with pytest.raises(runtime.CUDARuntimeError, match="cudaErrorIllegalAddress"):
        runtime.deviceSynchronize()
    gpu.mend_gpus()


@pytest.mark.parametrize("mode", [THREAD_LOCAL, RELAXED])
def test_a_run_is_captured_while_another_thread_works_and_needs_its_session(gpu, expect_fault, mode):
    stream, x, y = new_stream(), Memory(256), Memory(256)
    model = network("(float[2, 32] x) => (float[2, 32] y) { a = Add(x, k) y = Tanh(a) }", k=normal(32))
    session, other = session_of(model, user_compute_stream=stream.ptr), session_of(dense())
    binding, options = session.io_binding(), onnxruntime.RunOptions()
    binding.bind_input("x", "cuda", 0, np.float32, (2, 32), x.ptr)
    binding.bind_output("y", "cuda", 0, np.float32, (2, 32), y.ptr)
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    session.run_with_iobinding(binding, options)

    stream.begin_capture(mode)
    session.run_with_iobinding(binding, options)
    with gpu.counting() as meanwhile:
        on_another_thread(lambda: other.run(None, {"x": normal(1 << 14, 32)}))
    graph = stream.end_capture()
    assert meanwhile.allocations["device"] and meanwhile.launches == 1
    with gpu.counting() as counts:
        graph.launch(stream)
        stream.synchronize()
    assert (len(nodes_of(graph)), counts.replays, counts.launches) == (2, {2: 1}, 1)

    del session, binding
    with expect_fault("freed memory is used by onnxruntime"):
        graph.launch(stream)
        stream.synchronize()


def test_a_process_exits_cleanly_with_everything_still_open():
    program = """if True:
        import narrowcast
        from tests.gpu_sim.support import *
        from tests.networks import dense, normal

        stream, host, device = new_stream(), pinned(8), cupy.cuda.Memory(8)
        session = session_of(dense())
        session.run(None, {"x": normal(2, 32)})
        stream.begin_capture()
        launch(stream, device)
        graph = stream.end_capture()
        graph.launch(stream)
    """
    child = subprocess.Popen([sys.executable, "-c", program])
    assert child.wait() == 0
    assert Ledger(child.pid).counts().launches == 2
