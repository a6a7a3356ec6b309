"""Small models with requests unlike their samples, on which an engine leaks, errs or ends the process."""

from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from narrowcast.engines.cpu import CpuDevice
from narrowcast.precision.recipe import TOLERANCES
from narrowcast_client import InvalidArgument
from tests.engines.helpers import model_of, normal
from tests.harness import Server
from tests.odd_requests import answers_to, fault, reference_for

RNG = np.random.default_rng(0)


class Trap(NamedTuple):
    model: onnx.ModelProto
    usual: dict  # a shape stands for random values
    odd: list  # what each changes of the usual request
    precision: str = "bf16"

    def request(self, **changes):
        return {
            name: RNG.standard_normal(value).astype(np.float32) if isinstance(value, tuple) else value
            for name, value in (self.usual | changes).items()
        }


def proto(text, **weights):
    return ir.to_proto(model_of(text, 17, **{name: np.asarray(one) for name, one in weights.items()}))


def kernel(*shape):
    return normal(*shape) / np.float32(np.sqrt(np.prod(shape[1:])))


def recurrent(op, gates):
    text = f"""(float[n, t, 8] x) => (float[1, n, 8] last) {{
        steps = Transpose<perm=[1, 0, 2]>(x)  each, last = {op}<hidden_size=8>(steps, w, w) }}"""
    odd = [{"x": (2, 0, 8)}, {"x": (0, 5, 8)}, {"x": (0, 0, 8)}]
    return Trap(proto(text, w=kernel(1, 8 * gates, 8)), {"x": (1, 5, 8)}, odd, "fp32")


def beside_a_product(kind, nodes, odd, **weights):
    text = (
        f"(float[n, 8] x, float[n, 6] z) => (float[n, 8] m, {kind}[n, k] y) {{ m = MatMul(x, w)  {nodes} }}"
    )
    model = proto(text, w=kernel(8, 8), **weights)
    return Trap(model, {"x": (1, 8), "z": (1, 6)}, [{"z": np.float32([row])} for row in odd])


TRAPS = {
    "gru": recurrent("GRU", 3),
    "lstm": recurrent("LSTM", 4),
    "rnn": recurrent("RNN", 1),
    "swapped-corners": Trap(
        proto(
            """(float[1, 3, 12, 12] x, float[r, 4] boxes, int64[r] of) => (float[r, 4, 2, 2] y) {
            features = Conv(x, k)  y = RoiAlign<output_height=2, output_width=2>(features, boxes, of) }""",
            k=kernel(4, 3, 1, 1),
        ),
        {"x": (1, 3, 12, 12), "boxes": np.float32([[1, 2, 5, 6]]), "of": np.array([0])},
        [
            {"boxes": np.float32([[10, 11, 1, 3]])},
            {"boxes": np.float32([[8, 1, 2, 4]])},
            {"boxes": (0, 4), "of": np.zeros(0, np.int64)},
        ],
    ),
    "empty-image": Trap(
        proto(
            """(float[n, 3, h, w] x) => (float[n, 4, 6, 6] y) { front = Shape<end=2>(x)
            size = Concat<axis=0>(front, square)  r = Resize<mode="linear">(x, "", "", size)
            y = Conv(r, k) }""",
            k=kernel(4, 3, 3, 3),
            square=[8, 8],
        ),
        {"x": (1, 3, 10, 10)},
        [{"x": (1, 3, 0, 0)}, {"x": (1, 3, 0, 4)}, {"x": (0, 3, 10, 10)}],
    ),
    "emptied-inside": Trap(
        proto(
            """(float[n, t, 8] x) => (float[n, 8, 8] y) { rest = Slice(x, one, end, one)
            turned = Transpose<perm=[0, 2, 1]>(rest)  m = MatMul(rest, w)  y = MatMul(turned, m) }""",
            w=kernel(8, 8),
            one=[1],
            end=[1000],
        ),
        {"x": (1, 5, 8)},
        [{"x": (1, 1, 8)}],
    ),
    "emptied-by-value": Trap(
        proto(
            """(float[t, 8] x, bool[t] keep) => (float[8, 8] y) { kept = Compress<axis=0>(x, keep)
            turned = Transpose(kept)  m = MatMul(kept, w)  y = MatMul(turned, m) }""",
            w=kernel(8, 8),
        ),
        {"x": (3, 8), "keep": np.ones(3, bool)},
        [{"keep": np.zeros(3, bool)}],
    ),
    "window-in-the-padding": Trap(
        proto(
            """(float[n, 4, h, w] x) => (float[n, 4, a, b] y) { c = Conv(x, k)
            y = MaxPool<kernel_shape=[2, 2], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1>(c) }""",
            k=kernel(4, 4, 1, 1),
        ),
        {"x": (1, 4, 8, 8)},
        [{"x": (1, 4, 7, 3)}],
    ),
    "ties": beside_a_product("int64", "best, y = TopK(z, four)", [[2, 0, 2, 0, 0, 2], [0] * 6], four=[4]),
    "small-norm": beside_a_product("float", "y = LpNormalization(z)", [[0, 5e-6, 0, 12e-6, 0, 0], [0] * 6]),
    "nan-inside": Trap(
        proto(
            """(float[n, 8] x) => (float[n, 8] y) { length = ReduceL2<axes=[1]>(x)  unit = Div(x, length)
            m = MatMul(unit, w)  r = Relu(m)  y = Add(r, b) }""",
            w=kernel(8, 8),
            b=normal(8),
        ),
        {"x": (1, 8)},
        [{"x": np.zeros((1, 8), np.float32)}],
    ),
}


@pytest.mark.parametrize("name", TRAPS)
def test_an_odd_request_gets_what_onnxruntime_gives_it_alone(name, server):
    trap = TRAPS[name]
    samples = [trap.request() for _ in range(32)]
    report = server.upload(f"trap-{name}", trap.model, precision=trap.precision, samples=samples).report
    (variant,) = (one for one in report["variants"] if one["default"])
    assert variant["engine"] == CpuDevice().engines(trap.precision)[0]
    assert server.client.infer(f"trap-{name}", trap.request()).precision == trap.precision
    reference, odd = reference_for(trap.model), [trap.request(**changes) for changes in trap.odd]
    for place, answer in answers_to(server.client, f"trap-{name}", odd, trap.request):
        assert not fault(answer, reference(odd[place]), TOLERANCES[trap.precision]), place


def test_an_empty_sequence_is_named_as_the_cause(server):
    server.upload("trap-cause", TRAPS["gru"].model)
    with pytest.raises(InvalidArgument, match="GRU 'each_node' cannot take an empty sequence"):
        server.client.infer("trap-cause", [normal(1, 0, 8)])


def test_failing_requests_cost_no_memory():
    text = "(float[n, 1024] x, float[k, 1024] b) => (float[n, 1024] y) { m = MatMul(x, w)  y = Add(m, b) }"
    good = {"x": normal(2, 1024), "b": normal(2, 1024)}
    with Server() as server:
        server.upload("m", proto(text, w=kernel(1024, 1024)), precision="bf16", samples=[good] * 2)
        before = server.resident_bytes()
        for step in range(1000):
            with pytest.raises(InvalidArgument):
                server.client.infer(
                    "m", {"x": normal(2 + step % 10, 1024), "b": normal(12 + step // 10, 1024)}
                )
            if step % 10 == 0:
                assert server.client.infer("m", good).precision == "bf16"
        growth = server.resident_bytes() - before
    print(f"\n1,000 failures: {growth >> 20} MiB more")
    assert growth < 200 << 20
