"""Small fp32 models, each of a kind that converters get wrong. TRAPS maps a name to (model, feeds)."""

import numpy as np
import onnx

from tests.networks import matrix, network, normal

W = 16
X = {"x": normal(24, W, seed=7)}
IO = f"(float[n,{W}] x) => (float[n,{W}] y)"
TRAPS = {}


def model_of(body, io=IO, opset=18, after="", **weights):
    """`a` and `b` are square weights. A second product keeps something lowered whatever the trap lifts."""
    weights = {"a": matrix(W, W, 1), "b": matrix(W, W, 2)} | weights
    used = {name: np.asarray(array) for name, array in weights.items() if name in _words(body)}
    used = {name: array.astype(np.float32) if array.dtype == float else array for name, array in used.items()}
    model = network(f"{io} {{ {body} }}", opset, **used)
    if after:
        model.functions.append(onnx.parser.parse_function(after))
        model.opset_import.append(onnx.helper.make_opsetid("own", 1))
    return model


def _words(text):
    return set("".join(char if char.isalnum() or char == "_" else " " for char in text).split())


def trap(name, body, feeds=None, **options):
    TRAPS[name] = model_of(body, **options), X | (feeds or {})


def with_input(declared):
    return f"(float[n,{W}] x, {declared}) => (float[n,{W}] y)"


# Structure

trap(
    "nested branches capture an outer value",
    """h = MatMul(x, a)
    y = If(flag) <
        then_branch = outer () => (float[n,16] t) { t = If(flag) <
            then_branch = one () => (float[n,16] u) { p = MatMul(h, b)  u = Add(p, h) },
            else_branch = two () => (float[n,16] u) { u = Softplus(h) } > },
        else_branch = other () => (float[n,16] t) { p = MatMul(h, b)  t = Relu(p) } >""",
    {"flag": np.array(True)},
    io=with_input("bool flag"),
)
trap(
    "a loop adds small steps to a large state",
    """h = MatMul(x, a)  start = Add(x, far)
    end = Loop(trips, yes, start) <body = step (int64 i, bool go, float[n,16] s) => (bool on, float[n,16] t) {
        on = Identity(go)  d = MatMul(h, b)  t = Add(s, d) }>
    y = Sub(end, start)""",
    trips=np.array(5),
    yes=np.array(True),
    far=3000.0,
)
trap(
    "a loop overflows where no tap can see",
    """h = MatMul(x, a)
    y = Loop(trips, yes, h) <body = step (int64 i, bool go, float[n,16] s) => (bool on, float[n,16] t) {
        on = Identity(go)  d = MatMul(s, b)  e = Mul(d, big)  f = Mul(e, big)  g = Div(f, big)
        t = Div(g, big) }>""",
    trips=np.array(2),
    yes=np.array(True),
    big=900.0,
)
trap(
    "a scan carries state and stacks outputs",
    """h = MatMul(x, a)
    last, y = Scan(zero, h) <num_scan_inputs = 1, body = step (float[16] s, float[16] row)
        => (float[16] t, float[16] o) {
        m = MatMul(s, b)  u = Add(m, row)  t = Tanh(u)  o = Identity(t) }>""",
    zero=np.zeros(W),
)
trap(
    "a sequence holds lowered and fp32 tensors",
    """h = MatMul(x, a)  empty = SequenceEmpty()  one = SequenceInsert(empty, h)  two = SequenceInsert(one, x)
    first = SequenceAt(two, zero)  y = MatMul(first, b)""",
    zero=np.array(0),
)
trap(
    "an optional wraps a lowered tensor",
    "h = MatMul(x, a)  o = Optional(h)  g = OptionalGetElement(o)  y = MatMul(g, b)",
)
trap(
    "a function is called twice with an attribute",
    "h = own.Layer<slope = 0.1>(x, a)  y = own.Layer<slope = 0.3>(h, b)",
    after="""<domain: "own", opset_import: ["": 18]> Layer <slope> (v, w) => (r) {
        c = Constant<value_float = 1.5>()  m = MatMul(v, w)  s = Mul(m, c)
        r = LeakyRelu<alpha: float = @slope>(s) }""",
)
trap(
    "outputs in odd roles",
    "y = MatMul(x, a)  z = MatMul(y, b)  same = Identity(z)",
    io="(float[n,16] x) => (float[n,16] y, float[n,16] z, float[n,16] same, float[n,16] x, float[16,16] a)",
)
trap("an input has a default", "h = MatMul(x, a)  y = MatMul(h, b)", io=with_input(f"float[{W},{W}] b"))
trap("one weight feeds a lowered and an fp32 node", "h = MatMul(x, a)  e = Softmax(a)  y = MatMul(h, e)")
trap(
    "an old opset keeps operands in attributes",
    """h = MatMul(x, a)  c = Clip<min = -1.0, max = 1.0>(h)  u = Unsqueeze<axes = [0]>(c)
    s = Softmax<axis = 2>(u)
    q = Squeeze<axes = [0]>(s)  y = MatMul(q, b)""",
    opset=9,
)

# Types named in attributes, and other types

trap(
    "CastLike takes its type from a lowered value",
    "h = MatMul(x, a)  c = CastLike(two, h)  y = Mul(h, c)",
    two=np.array(2),
)
trap(
    "EyeLike follows its input",
    "h = MatMul(x, a)  e = EyeLike(h)  f = EyeLike<dtype = 1>(h)  y = Sum(h, e, f)",
)
trap(
    "noise takes its type from its input",
    "h = MatMul(x, a)  r = RandomUniformLike<low = 1.0, high = 1.00001>(h)  y = Mul(h, r)",
)
trap(
    "part of the model is already fp16",
    """n16 = Cast<to = 10>(x)  h = MatMul(n16, narrow)  w = Cast<to = 1>(h)  m = MatMul(w, b)
    d = Cast<to = 10>(m)  r = Relu(d)  y = Cast<to = 1>(r)""",
    narrow=matrix(W, W, 3).astype(np.float16),
)
trap(
    "part of the model is already quantized",
    """q = QuantizeLinear(x, step, zero)  d = DequantizeLinear(q, step, zero)
    w = DequantizeLinear(codes, fine, zero)
    h = MatMul(d, w)  y = MatMul(h, b)""",
    opset=19,
    step=0.03,
    fine=0.004,
    zero=np.int8(0),
    codes=(matrix(W, W, 3) * 100).astype(np.int8),
)
trap(
    "fp64 needs every digit",
    """h = MatMul(x, a)  w = Cast<to = 11>(h)  k = Constant<value = double {1e12}>()
    u = Add(w, k)  v = Sub(u, k)  f = Cast<to = 1>(v)  y = MatMul(f, b)""",
)

# Range

trap(
    "exp overflows",
    "h = MatMul(x, a)  s = Mul(h, six)  e = Exp(s)  t = Add(e, six)  l = Log(t)  y = MatMul(l, b)",
    six=6.0,
)
trap(
    "a product overflows and is scaled back",
    "h = MatMul(x, large)  s = Div(h, scale)  y = MatMul(s, b)",
    large=matrix(W, W, 3) * 4e4,
    scale=4e4,
)
trap(
    "weights are subnormal",
    "h = MatMul(x, tiny)  s = Mul(h, up)  y = MatMul(s, b)",
    tiny=matrix(W, W, 3) * 1e-7,
    up=1e7,
)
trap(
    "some channels have tiny weights",
    "h = MatMul(x, a)  y = MatMul(h, uneven)",
    uneven=matrix(W, W, 3) * np.where(np.arange(W) < 4, 1e-8, 1),
)
trap(
    "a large bias is taken off again",
    "h = MatMul(x, a)  u = Add(h, far)  v = Sub(u, far)  y = MatMul(v, b)",
    far=2000.0,
)
trap(
    "a mask that the samples never select",
    """h = MatMul(x, a)  off = Greater(x, never)  m = Where(off, lowest, zero)  s = Add(h, m)
    p = Softmax(s)  y = MatMul(p, b)""",
    never=50.0,
    lowest=np.finfo(np.float32).min,
    zero=0.0,
)
trap(
    "a mask is multiplied out",
    """h = MatMul(x, a)  off = Greater(x, zero)  f = Cast<to = 1>(off)  m = Mul(f, lowest)  s = Add(h, m)
    p = Softmax(s)  y = MatMul(p, b)""",
    lowest=np.finfo(np.float32).min,
    zero=0.0,
)
trap(
    "an RMS norm squares by multiplying",
    """s = Mul(x, loud)  h = MatMul(s, a)  q = Mul(h, h)  m = ReduceMean(q, last)  e = Add(m, tiny)
    r = Sqrt(e)
    d = Div(h, r)  y = MatMul(d, b)""",
    loud=300.0,
    tiny=1e-12,
    last=np.array([-1]),
)
trap(
    "a guard against zero is a clip",
    "h = MatMul(x, a)  r = Relu(h)  c = Clip(r, tiny)  d = Div(r, c)  m = Mul(d, r)  y = MatMul(m, b)",
    tiny=1e-10,
)

# Resolution

trap(
    "a long running sum",
    """h = MatMul(x, a)  g = Sigmoid(h)  t = Tile(g, many)  c = CumSum(t, one)
    y = Slice(c, from, to, axis)""",
    many=np.array([1, 600]),
    one=np.array(1),
    axis=np.array([1]),
    **{"from": np.array([-W]), "to": np.array([1 << 30])},
)
trap(
    "positions go through a product into a sine",
    """f = Cast<to = 1>(position)  angle = MatMul(f, rates)  s = Sin(angle)  h = MatMul(x, a)
    y = Mul(h, s)""",
    {"position": np.arange(4000, 4024)[:, None]},
    io=with_input("int64[n,1] position"),
    rates=0.6 ** np.arange(W)[None],
)
trap(
    "a float holds an index",
    """f = Cast<to = 1>(place)  flat = MatMul(f, strides)  i = Cast<to = 7>(flat)  e = Gather(table, i)
    h = MatMul(x, a)  y = Add(h, e)""",
    {"place": np.random.default_rng(0).integers(0, 70, (24, 2))},
    io=with_input("int64[n,2] place"),
    strides=np.array([70.0, 1.0]),
    table=normal(4900, W),
)
trap(
    "a threshold sits in a narrow band",
    """h = MatMul(x, a)  s = Mul(h, small)  u = Add(s, one)  c = Greater(u, one)  f = Cast<to = 1>(c)
    m = MatMul(x, b)  y = Mul(m, f)""",
    small=1e-4,
    one=1.0,
)
trap(
    "TopK ranks close scores",
    "h = MatMul(x, a)  u = Add(h, far)  top, order = TopK(u, k)  y = MatMul(x, b)",
    io=f"(float[n,{W}] x) => (float[n,{W}] y, int64[n,3] order)",
    far=1000.0,
    k=np.array([3]),
)
trap(
    "suppression gives a variable number of boxes",
    """h = MatMul(x, a)  g = Sigmoid(h)  scores = Reshape(g, by_class)
    kept = NonMaxSuppression(boxes, scores, most, half, half)
    y = MatMul(x, b)""",
    {"x": normal(24, 1, W, seed=7)},
    io=f"(float[1,{W}] x) => (float[1,{W}] y, int64[k,3] kept)",
    boxes=(normal(1, W, 2).repeat(2, 0).transpose(1, 0, 2).reshape(1, W, 4) + np.array([0, 0, 1, 1])),
    by_class=np.array([1, 1, W]),
    most=np.array([5]),
    half=np.array([0.5]),
)
