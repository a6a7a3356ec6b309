import numpy as np
import pytest

from narrowcast.errors import InvalidInput
from narrowcast.graph.signature import read_signature
from narrowcast.precision.generate import generate_samples
from narrowcast.tensors import ShapeRange
from tests.graph.building import floats, model, on_onnxruntime

ENCODER = """(int64[N, S] input_ids, int64[N, S] attention_mask, int64[N, S] token_type_ids) => (float[] y) {
    narrow = Cast<to=6>(input_ids) words = Gather(vocabulary, narrow) kinds = Gather(types, token_type_ids)
    length = Shape<start=1>(attention_mask) places = Slice(positions, first, length)
    y = Sum(words, kinds, places) }"""


def encoder():
    tables = {"vocabulary": floats(50, 2), "types": floats(2, 2), "positions": floats(20, 2)}
    return model(ENCODER, first=[0], **tables)


def generated(source, shapes=None):
    """The feeds, after checking that each one runs and gives finite results."""
    samples = generate_samples(source, read_signature(source), shapes or {})
    assert samples.generated
    run = on_onnxruntime(source)
    for feed in samples.feeds:
        assert all(array.dtype == object or np.isfinite(array).all() for array in run(feed).values())
    return samples.feeds


def test_text_is_valid_varied_and_seeded():
    feeds = generated(encoder())
    np.testing.assert_equal(feeds, generated(encoder()))
    assert len(feeds) == 64
    assert len({feed["input_ids"].shape for feed in feeds}) == 3
    assert set(np.concatenate([feed["input_ids"][0] for feed in feeds])) == set(range(50))
    masks = [feed["attention_mask"][0].tolist() for feed in feeds]
    assert all(mask == sorted(mask, reverse=True) and mask[0] == 1 for mask in masks)
    assert {mask[-1] for mask in masks} == {0, 1}
    assert {feed["token_type_ids"].max() for feed in feeds} == {0, 1}


def test_a_shape_range_is_honoured_by_inputs_that_share_its_axes():
    feeds = generated(encoder(), {"attention_mask": ShapeRange(min=(2, 5), opt=(4, 12), max=(8, 18))})
    assert {feed["input_ids"].shape for feed in feeds} == {(2, 12), (2, 8), (2, 5)}


@pytest.mark.parametrize(
    ("name", "cause"), [("ids", "--shape names 'ids'"), ("input_ids", r"takes \[N, S\]")]
)
def test_a_wrong_shape_range_is_refused(name, cause):
    with pytest.raises(InvalidInput, match=cause):
        generated(encoder(), {name: ShapeRange(min=(1,), opt=(1,), max=(1,))})


@pytest.mark.parametrize(
    ("declared", "body", "weight", "expected"),
    [
        ("N, C, H, W", "y = Conv(x, w)", (1, 3, 1, 1), (1, 3, 224, 224)),
        ("N, 1, H, W", "f = Flatten(x) y = MatMul(f, w)", (784, 1), (1, 1, 28, 28)),
        ("N, K", "y = MatMul(x, w)", (37, 2), (1, 37)),
        ("N, N", "y = MatMul(x, x)", (1,), (48, 48)),
        ("N, 4", "y = Log(x)", (1,), (1, 4)),
        ("", "y = MatMul(x, w)", (37, 2), (1, 37)),
    ],
)
def test_sizes_and_values_are_tried_until_the_model_runs(declared, body, weight, expected):
    source = model(f"(float[{declared}] x) => (float[] y) {{ {body} }}", w=floats(*weight))
    assert generated(source)[0]["x"].shape == expected


def test_strings_booleans_and_scalars():
    text = "(string[N] s, bool[N] b, int64 k) => (string[] y, int64 z) { y = Where(b, s, s) z = Identity(k) }"
    feeds = generated(model(text))
    assert len({feed["s"][0] for feed in feeds}) > 40
    assert {feed["b"][0] for feed in feeds} == {True, False}


def test_large_inputs_get_fewer_feeds_and_absurd_ones_none():
    text = "(uint8[N, {}] x) => (int64[2] y) {{ y = Shape(x) }}"
    assert len(generated(model(text.format(1 << 24)))) == 8
    with pytest.raises(InvalidInput, match="too much to generate"):
        generated(model(text.format(1 << 40)))


def test_a_model_that_never_runs_still_gets_feeds():
    source = model("(float[N, 2] x) => (float[] y) { y = Reshape(x, shape) }", shape=[1009])
    assert generate_samples(source, read_signature(source), {}).feeds[0]["x"].shape == (1, 2)
