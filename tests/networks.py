"""Small ONNX models for tests of the server, written in ONNX's text syntax."""

import numpy as np
import onnx
from onnx import numpy_helper


def network(text, opset=18, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> net {text}')
    for name, value in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    for position, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}_{position}"
    return model


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def matrix(rows, columns, seed=0):
    return normal(rows, columns, seed=seed + 1000) / np.float32(rows**0.5)


def dense(seed=0, width=32):
    """y = x @ matrix(width, width, seed)"""
    return network(
        f"(float[n, {width}] x) => (float[n, {width}] y) {{ y = MatMul(x, w) }}", w=matrix(width, width, seed)
    )


def scaled(factor):
    """y = factor * x, so an answer tells which version gave it."""
    return network("(float[n, 4] x) => (float[n, 4] y) { y = Mul(x, k) }", k=np.float32(factor))


def slow():
    """Runs for as long as `steps` says: about 1 microsecond each. y = x + steps."""
    return network(
        """(double[n] x, int64 steps) => (double[n] y) {
            y = Loop(steps, , x) <body = body (int64 i, bool go, double[n] a) => (bool on, double[n] b) {
                on = Identity(go)
                b = Add(a, one)
            }>
        }""",
        one=np.float64(1),
    )


def heavy(layers=24, width=512):
    """Rows are independent, and even one takes long enough for others to queue behind it."""
    steps = "\n".join(f"m{i} = MatMul(h{i}, w) h{i + 1} = Tanh(m{i})" for i in range(layers))
    return network(
        f"(float[n, t, {width}] h0) => (float[n, t, {width}] h{layers}) {{ {steps} }}", w=matrix(width, width)
    )


def relative(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
