"""One transformer layer in ONNX's text form, with parts that a test can spell in other ways."""

import numpy as np

from tests.networks import matrix, normal
from tests.precision.traps import model_of

WIDTH, HEADS = 16, 2
LOWEST = float(np.finfo(np.float32).min)

PARTS = {
    "heads": """
        q0 = MatMul(x, wq)  q1 = Add(q0, bq)  q2 = Reshape(q1, split)  q = Transpose<perm = [0,2,1,3]>(q2)
        k0 = MatMul(x, wk)  k2 = Reshape(k0, split)  k = Transpose<perm = [0,2,3,1]>(k2)
        v0 = MatMul(x, wv)  v1 = Add(bv, v0)  v2 = Reshape(v1, split)  v = Transpose<perm = [0,2,1,3]>(v2)""",
    "scores": "raw = MatMul(q, k)  scores = Div(raw, three)",
    "mask": "masked = Identity(scores)",
    "softmax": "weights = Softmax<axis = -1>(masked)",
    "merge": "c0 = MatMul(weights, v)  c1 = Transpose<perm = [0,2,1,3]>(c0)  context = Reshape(c1, whole)",
    "middle": """o0 = MatMul(context, wo)  o1 = Add(o0, bo)  sum = Add(o1, x)
        middle = LayerNormalization(sum, gain, shift)  u0 = MatMul(middle, up)  u = Add(u0, bu)""",
    "activation": "g0 = Div(u, root)  g1 = Erf(g0)  g2 = Add(g1, one)  g3 = Mul(u, g2)  g = Mul(g3, half)",
    "end": """d0 = MatMul(g, down)  d1 = Add(d0, bd)  total = Add(middle, d1)
        y = LayerNormalization(total, gain, shift)""",
}
_CONSTANTS = {
    **{name: matrix(WIDTH, WIDTH, seed) for seed, name in enumerate(("wq", "wk", "wv", "wo"))},
    **{name: normal(WIDTH, seed=seed) / 4 for seed, name in enumerate(("bq", "bv", "bo", "bd", "shift"))},
    "gain": 1 + normal(WIDTH, seed=9) / 8,
    "up": matrix(WIDTH, 2 * WIDTH, 5),
    "bu": normal(2 * WIDTH, seed=6) / 4,
    "down": matrix(2 * WIDTH, WIDTH, 7),
    "split": np.array([0, 0, HEADS, WIDTH // HEADS]),
    "whole": np.array([0, 0, WIDTH]),
    "between": np.array([1, 2]),
    "zero": 0.0,
    "half": 0.5,
    "one": 1.0,
    "root": 2**0.5,
    "three": 3.0,
    "lowest": LOWEST,
    "nothing": -np.inf,
}


def layer(*, inputs="int64[n,t] mask", outputs="", constants=None, opset=18, **parts):
    io = f"(float[n,t,{WIDTH}] x, {inputs}) => (float[n,t,{WIDTH}] y{outputs})"
    return model_of("\n".join((PARTS | parts).values()), io=io, opset=opset, **_CONSTANTS | (constants or {}))


def odd_masks(tokens):
    """Whole, padded on each side, with holes, empty, and with values other than 0 and 1."""
    at = np.arange(tokens)
    rows = [at >= 0, at < tokens // 2, at > tokens // 2, at % 3 > 0, at < 0, at % 3, at % 2 * 2 - 1]
    return np.array(rows, np.int64)
