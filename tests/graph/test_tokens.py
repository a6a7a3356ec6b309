"""Padding is added only where the graph shows that it cannot reach an answer."""

import itertools
from contextlib import nullcontext

import numpy as np
import pytest

from narrowcast.engines.base import Padding
from narrowcast.engines.ort import reference
from narrowcast.engines.padded import Padded
from narrowcast.engines.unpadded import Unpadded
from narrowcast.graph.tokens.places import Reached
from narrowcast.serving import padding as search
from narrowcast.tensors import ShapeRange
from tests.networks import network, normal
from tests.texts import (
    ADDITIVE,
    CAUSAL,
    EVERY,
    FIRST,
    LAST,
    MASKED_MEAN,
    MASKED_SUM,
    PLAIN,
    POSITIONS,
    POSITIONS_OF,
    WORDS,
    attention,
    padding_of,
    sentences,
)

PLACES = "n2 = Gather(size, one)  r2 = Range(zero, n2, one)"
SAFE_EMBEDDINGS = {
    "no positions": PLAIN,
    "a slice of a table": "t = Slice(places, start, length)  e = Add(words, t)",
    "a lookup in a table": f"{PLACES}  t = Gather(places, r2)  e = Add(words, t)",
    "counted from the ids": """pad = Equal(ids, zero)  word = Not(pad)  step = Cast<to = 7>(word)
        c = CumSum(step, one)  t = Gather(places, c)  e = Add(words, t)""",
    "counted from the mask": "c = CumSum(mask, one)  t = Gather(places, c)  e = Add(words, t)",
    "rotary": f"""{PLACES}  at = Cast<to = 1>(r2)  g = Unsqueeze(at, last)  speed = Gather(table, zero)
        angle = Mul(g, speed)  cos = Cos(angle)  sin = Sin(angle)
        l, o = Split<axis = 2, num_outputs = 2>(words)  back = Neg(o)  turned = Concat<axis = 2>(back, l)
        e1 = Mul(words, cos)  e2 = Mul(turned, sin)  e = Add(e1, e2)""",
}
UNSAFE_EMBEDDINGS = {
    "Conv 'Conv": """c = Transpose<perm = [0, 2, 1]>(words)  d = Conv<pads = [1, 1]>(c, kernel)
        e = Transpose<perm = [0, 2, 1]>(d)""",
    "uses the length": f"{PLACES}  back = Sub(n2, r2)  t = Gather(places, back)  e = Add(words, t)",
    "CumSum": "c = CumSum<reverse = 1>(words, one)  e = Tanh(c)",
    "Slice": "lowest_end = Neg(end)  e = Slice(words, last, lowest_end, tokens, last)",
    "LayerNormalization": "scale = Gather(table, zero)  e = LayerNormalization<axis = 1>(words, scale)",
    "ReduceMax": f"{PLACES}  top = ReduceMax(r2)  at = Cast<to = 1>(top)  e = Add(words, at)",
    "ReduceSum": f"""{PLACES}  at = ReduceSum(r2)  twice = Mul(limit, limit)  many = Greater(at, twice)
        e = Where(many, unit, words)""",
}
# Each with whether a row may have zeros of its own in its mask.
SAFE_MASKINGS = {
    "added": (ADDITIVE, True),
    "chosen": ("real = Cast<to = 9>(key)  m = Where(real, s, lowest)", True),
    "filled": (
        "no = Equal(key, nought)  all = Shape(s)  hide = Expand(no, all)  m = Where(hide, lowest, s)",
        True,
    ),
    "relative": (
        f"""{POSITIONS_OF}  down = Unsqueeze(r, last)  gap = Sub(r, down)  apart = Abs(gap)
        near = Min(apart, two)  row = Gather(table, zero)  bias = Gather(row, near)  s2 = Add(s, bias)
        off = Sub(unit, key)  far = Mul(off, floor)  m = Add(s2, far)""",
        True,
    ),
    "in pairs": ("pair = Mul(key, u)  off = Sub(unit, pair)  far = Mul(off, lowest)  m = Add(s, far)", False),
    "causal": (CAUSAL, False),
    "causal, by Trilu": (
        """all = Shape(s)  wall = Expand(lowest, all)  ahead = Trilu(wall, one)  s2 = Add(s, ahead)
        off = Sub(unit, key)  far = Mul(off, floor)  m = Add(s2, far)""",
        False,
    ),
    "causal, from a table": (
        """rows = Slice(triangle, start, length)  past = Slice(rows, start, length, tokens)
        s2 = Where(past, s, lowest)  off = Sub(unit, key)  far = Mul(off, lowest)  m = Add(s2, far)""",
        False,
    ),
    "in a window": (
        f"""{POSITIONS_OF}  down = Unsqueeze(r, last)  gap = Sub(r, down)  apart = Abs(gap)
        near = LessOrEqual(apart, two)  real = Cast<to = 9>(key)  both = And(near, real)
        m = Where(both, s, lowest)""",
        False,
    ),
}
UNSAFE_MASKINGS = {
    "none": "m = Identity(s)",
    "weak": "off = Sub(unit, key)  far = Mul(off, weak)  m = Add(s, far)",
    "multiplied": "m = Mul(s, key)",
    "on the queries": "off = Sub(unit, u)  far = Mul(off, floor)  m = Add(s, far)",
    "inverted": "far = Mul(key, floor)  m = Add(s, far)",
    "lifted for a rare word": """is = Equal(ids, rare)  odd = Unsqueeze(is, last)  off = Sub(unit, key)
        far = Mul(off, floor)  s2 = Add(s, far)  m = Where(odd, s, s2)""",
    "all masked by a rare word": """is = Equal(ids, rare)  odd = Unsqueeze(is, last)  real = Cast<to = 9>(key)
        s2 = Where(odd, lowest, s)  m = Where(real, s2, lowest)""",
    "without the diagonal": CAUSAL.replace("LessOrEqual", "Less"),
}
SAFE_ENDINGS = {
    "every token": (EVERY, {"y": (1,)}),
    "the weights": ("y = Identity(p)", {"y": (1, 2)}),
    "channels first": ("y = Transpose<perm = [0, 2, 1]>(h)", {"y": (2,)}),
    "first token": (FIRST, {}),
    "first token, sliced": ("y = Slice(h, start, tokens, tokens)", {}),
    "masked sum": (MASKED_SUM, {}),
    "masked mean": (MASKED_MEAN, {}),
    "pooled by a product": ("y = MatMul(key, h)", {}),
    "pooled by Einsum": ('y = Einsum<equation = "bt,btd->bd">(seen, h)', {}),
}
UNSAFE_ENDINGS = {
    "plain mean": ("y = ReduceMean(h, tokens)", "ReduceMean"),
    "plain sum": ("y = ReduceSum(h, tokens)", "sums over the padding"),
    "masked, then shifted": ("w = Mul(h, u)  x = Add(w, unit)  y = ReduceSum(x, tokens)", "sums over"),
    "masked, over the length": ("w = Mul(h, u)  y = ReduceMean(w, tokens)", "ReduceMean"),
    "masked maximum": ("w = Mul(h, u)  y = ReduceMax(w, tokens)", "ReduceMax"),
    "last place": (LAST, "picks a place"),
    "last place, sliced": ("y = Slice(h, last, end, tokens)", "Slice"),
    "third place": ("y = Gather<axis = 1>(h, two)", "picks a place"),
    "largest id": ("i = ArgMax<axis = 1>(ids)  y = GatherND<batch_dims = 1>(h, i)", "ArgMax"),
    "scaled by the length": ("f = Cast<to = 1>(length)  y = Div(h, f)", "uses the length"),
    "changed when long": ("long = Greater(length, limit)  y = Where(long, floor, h)", "uses the length"),
    "changed at one length": ("just = Equal(length, limit)  y = Where(just, floor, h)", "uses the length"),
    "counts a rare pad id": (
        """pad_id = Equal(ids, rare)  f = Cast<to = 1>(pad_id)  pads = ReduceSum(f, tokens)
        first = Gather<axis = 1>(h, zero)  y = Add(first, pads)""",
        "sums over the padding",
    ),
}


@pytest.fixture
def graph_alone(monkeypatch):
    """No experiment, which would hide a mistake of the proof's."""
    monkeypatch.setattr(
        search._Experiment, "run", lambda self: self._padding.model_copy(update={"longest": self._longest()})
    )


def requests(seed, longest=40):
    """Of all lengths and all words, with masks that are whole, have holes, or are no masks."""
    rng = np.random.default_rng(seed)
    for length, high in itertools.product((1, 2, 5, 8, 11, longest), (0, 2, 2, 3)):
        shape = (rng.integers(1, 4), length)
        mask = rng.integers(0, high, shape) if high else np.ones(shape, np.int64)
        yield {"ids": rng.integers(0, WORDS, shape), "mask": mask}


def assert_same_answers(folder, padding, seed=0):
    plain = reference(folder / "in.onnx")
    wrapped = Padded(plain, padding) if padding.added else Unpadded(plain, padding, 1)
    for feeds in requests(seed):
        np.testing.assert_allclose(wrapped.run(feeds)["y"], plain.run(feeds)["y"], rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("name", SAFE_EMBEDDINGS)
def test_positions_that_do_not_follow_the_length(tmp_path, name):
    padding = padding_of(tmp_path, attention(embedding=SAFE_EMBEDDINGS[name]), added=True)
    ends = {"a slice of a table": 0, "a lookup in a table": 0, "counted from the ids": 1}
    assert padding.longest == (POSITIONS - ends[name] if name in ends else 512)
    assert_same_answers(tmp_path, padding)


@pytest.mark.parametrize("name", SAFE_MASKINGS)
def test_spellings_of_a_mask(tmp_path, name):
    masking, holes = SAFE_MASKINGS[name]
    padding = padding_of(tmp_path, attention(masking=masking), added=True)
    assert padding.holes == holes
    assert_same_answers(tmp_path, padding)


@pytest.mark.parametrize("name", SAFE_ENDINGS)
def test_outputs_that_padding_cannot_reach(tmp_path, name):
    ending, outputs = SAFE_ENDINGS[name]
    padding = padding_of(tmp_path, attention(ending), added=True)
    assert padding.outputs == outputs
    assert_same_answers(tmp_path, padding)


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        *(pytest.param({"embedding": text}, why, id=why) for why, text in UNSAFE_EMBEDDINGS.items()),
        *(pytest.param({"masking": text}, "Softmax", id=name) for name, text in UNSAFE_MASKINGS.items()),
        *(pytest.param({"ending": text}, why, id=name) for name, (text, why) in UNSAFE_ENDINGS.items()),
    ],
)
def test_the_graph_alone_shows_each_obstacle(tmp_path, graph_alone, parts, reason):
    with pytest.raises(Reached, match=reason):
        padding_of(tmp_path, attention(**parts), added=True)


@pytest.mark.parametrize(("options", "holes"), [("", True), (", is_causal = 1", False)])
def test_the_attention_op(tmp_path, options, holes):
    ending = f"""real = Cast<to = 9>(key)  all = Shape(s)  pairs = Expand(real, all)
        heads = Unsqueeze(pairs, tokens)
        y = Attention<q_num_heads = 2, kv_num_heads = 2 {options}>(q, e, e, heads)"""
    model = attention(ending, opset=23)
    padding = padding_of(tmp_path, model, added=True)
    assert padding.holes == holes
    assert_same_answers(tmp_path, padding)
    with pytest.raises(Reached, match="gives weight to the padding"):
        padding_of(
            tmp_path,
            attention("y = Attention<q_num_heads = 2, kv_num_heads = 2>(q, e, e)", opset=23),
            added=True,
        )


def test_whatever_the_graph_alone_accepts_is_right(tmp_path, graph_alone):
    rng, verdicts = np.random.default_rng(0), []
    choices = {
        "embedding": [*SAFE_EMBEDDINGS.values()] * 4 + [*UNSAFE_EMBEDDINGS.values()],
        "masking": [text for text, _ in SAFE_MASKINGS.values()] * 4 + [*UNSAFE_MASKINGS.values()],
        "ending": [text for text, _ in [*SAFE_ENDINGS.values()] * 2 + [*UNSAFE_ENDINGS.values()]]
        + [LAST] * 6,
    }
    for seed in range(120):
        model = attention(**{part: texts[rng.integers(len(texts))] for part, texts in choices.items()})
        try:
            padding = padding_of(tmp_path, model, added=bool(seed % 2))
        except Reached:
            padding = None
        else:
            assert_same_answers(tmp_path, padding, seed)
        verdicts.append(padding and (padding.added, padding.leading))
    assert {None, (True, False), (False, False), (False, True)} == set(verdicts)


def test_the_experiment_refutes_scores_that_outweigh_the_mask(tmp_path):
    loud = "big = Mul(weak, weak)  e = Mul(words, big)"
    with pytest.raises(Reached, match="changed with the padding in a trial"):
        padding_of(tmp_path, attention(embedding=loud), added=True)


@pytest.mark.parametrize(("floor", "safe"), [(-1e4, False), (-1e9, False), (-np.inf, True), (-3e38, True)])
def test_only_an_endless_mask_holds_against_scores_that_a_request_can_make_large(tmp_path, floor, safe):
    model = network(
        """(float[n,t,4] x, bool[n,t] mask) => (float[n,t,4] y) {
            k = Transpose<perm = [0, 2, 1]>(x)  s = MatMul(x, k)  key = Unsqueeze(mask, tokens)
            m = Where(key, s, floor)  p = Softmax(m)  y = MatMul(p, x) }""",
        tokens=[1],
        floor=np.float32(floor),
    )
    feeds = {"x": normal(8, 24, 4), "mask": sentences(range(3, 11))["mask"] > 0}
    with nullcontext() if safe else pytest.raises(Reached, match="gives weight to the padding"):
        assert padding_of(tmp_path, model, feeds, added=True).mask == "mask"


def test_a_range_bounds_the_length(tmp_path):
    ranges = {"ids": ShapeRange(min=(1, 1), opt=(1, 8), max=(8, 30))}
    assert padding_of(tmp_path, attention(), added=True, ranges=ranges).longest == 30


def test_the_mask_is_found_by_what_it_does(tmp_path):
    model = network(
        """(float[n,t,4] x, int64[n,t] mask, bool[n,t] third) => (float[n,4] y) {
            f = Cast<to = 1>(third)  u = Unsqueeze(f, last)  w = Mul(x, u)
            y = ReduceSum<keepdims = 0>(w, tokens) }""",
        last=[-1],
        tokens=[1],
    )
    mask = sentences(range(3, 11))["mask"]
    feeds = {"x": normal(8, 24, 4), "mask": mask, "third": mask > 0}
    expected = Padding(mask="third", inputs=("x", "mask", "third"), longest=512, added=True)
    assert padding_of(tmp_path, model, feeds, added=True) == expected
