"""Small text models, put together from parts, and sentences for them."""

import numpy as np

from narrowcast.graph.files import load_model
from narrowcast.graph.signature import read_signature
from narrowcast.precision.independence import independent_sizes
from narrowcast.precision.samples import load_samples
from narrowcast.serving.padding import find_padding
from tests.networks import matrix, network, normal
from tests.precision.converting import save

WORDS, POSITIONS = 50, 60
RARE = WORDS - 1  # in no sample
PLAIN = "e = Identity(words)"
ADDITIVE = "off = Sub(unit, key)  far = Mul(off, floor)  m = Add(s, far)"
POSITIONS_OF = "n = Gather(size, one)  r = Range(zero, n, one)"
CAUSAL = f"""{POSITIONS_OF}  down = Unsqueeze(r, last)  past = LessOrEqual(r, down)  real = Cast<to = 9>(key)
    both = And(past, real)  far = Where(both, nought, lowest)  m = Add(s, far)"""
FIRST, LAST, EVERY = "y = Gather<axis = 1>(h, zero)", "y = Gather<axis = 1>(h, minus)", "y = Identity(h)"
MASKED_SUM = "w = Mul(h, u)  y = ReduceSum<keepdims = 0>(w, tokens)"
MASKED_MEAN = """w = Mul(h, u)  sum = ReduceSum<keepdims = 0>(w, tokens)  count = ReduceSum(seen, tokens)
    y = Div(sum, count)"""


def attention(ending=EVERY, *, masking=ADDITIVE, embedding=PLAIN, opset=18):
    """`embedding` makes e from words; `masking` makes m from the scores s; `ending` makes y from h."""
    body = f"""words = Gather(table, ids)  size = Shape(ids)  length = Shape<start = 1>(ids)
        seen = Cast<to = 1>(mask)  key = Unsqueeze(seen, tokens)  u = Unsqueeze(seen, last)
        {embedding}  q = MatMul(e, a)  k = Transpose<perm = [0, 2, 1]>(e)  s = MatMul(q, k)
        {masking}  p = Softmax(m)  v = MatMul(p, e)  h = MatMul(v, a)  {ending}"""
    numbers = {"zero": 0, "one": 1, "two": 2, "minus": -1, "limit": 40, "rare": RARE}
    lists = {"start": [0], "tokens": [1], "third": [2], "last": [-1], "end": [2**62]}
    floats = {"nought": 0, "unit": 1, "weak": -20, "floor": -1e4, "lowest": np.finfo(np.float32).min}
    return network(
        f"(int64[n,t] ids, int64[n,t] mask) => (float[] y) {{ {body} }}",
        opset,
        table=normal(WORDS, 16) / 2,
        places=normal(POSITIONS, 16, seed=1) / 2,
        a=matrix(16, 16),
        kernel=normal(16, 16, 3) / 7,
        triangle=np.tri(POSITIONS, dtype=bool),
        **numbers,
        **lists,
        **{name: np.float32(value) for name, value in floats.items()},
    )


def sentences(lengths, width=24, seed=0, left=False):
    mask = (np.arange(width) < np.array(lengths)[:, None]).astype(np.int64)
    mask = mask[:, ::-1].copy() if left else mask
    return {"ids": np.random.default_rng(seed).integers(1, RARE, mask.shape) * mask, "mask": mask}


def sentence(length, seed=0):
    return sentences([length], length, seed)


def padding_of(folder, model, feeds=None, *, added, ranges=None):
    """Leaves the model at in.onnx. Raises Reached."""
    path, file = save(folder, model, feeds or sentences(range(3, 19)))
    signature = read_signature(load_model(path))
    samples = load_samples(file, signature, {})
    sizes = independent_sizes(path, signature, samples)
    return find_padding(path, signature, samples, sizes, ranges or {}, added=added)
