"""What every engine of every device must do."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial

import numpy as np
import pytest
from ml_dtypes import bfloat16

from narrowcast.engines.base import RunPlan
from narrowcast.engines.staging import stage
from narrowcast.errors import InvalidInput, Refused
from tests.engines.helpers import loaded, model_of, normal

TYPES = {
    "bool": np.bool_,
    "float": np.float32,
    "double": np.float64,
    "float16": np.float16,
    "bfloat16": bfloat16,
    **{f"{sign}int{bits}": np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
WEIGHT = normal(8, 4, seed=1)
close = partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5)


def linear():
    return model_of("(float[n, 8] x) => (float[n, 4] y) { y = MatMul(x, w) }", w=WEIGHT)


@pytest.fixture
def load(target, tmp_path):
    """A graph that OpenVINO turns down goes to onnxruntime, as it does in a server."""
    device, engine = target

    def attempt(model, **plan):
        if engine == "openvino":
            with suppress(Refused):
                return closing(device.load(stage(model, device, RunPlan(engine=engine, **plan), tmp_path)))
        return loaded(model, device, "onnxruntime" if engine == "openvino" else engine, tmp_path, **plan)

    return attempt


@pytest.fixture
def fewest_rows(target):
    """OpenVINO declines an empty tensor, and fp32 answers in its place."""
    return int(target[1] == "openvino")


@pytest.mark.parametrize("kind", TYPES)
def test_every_type_comes_back_unchanged(load, fewest_rows, kind):
    model = model_of(
        f"({kind}[a, b] x, {kind} s) => ({kind}[b, a] y, {kind} t) {{ y = Transpose(x) t = Identity(s) }}"
    )
    with load(model) as predictor:
        for shape in [(2, 3), (fewest_rows, 3), (5, 1)]:
            x = np.arange(np.prod(shape)).reshape(shape).astype(TYPES[kind])
            outputs = predictor.run({"x": x, "s": np.array(1, TYPES[kind])})
            assert list(outputs) == ["y", "t"]
            np.testing.assert_array_equal(outputs["y"], x.T, strict=True)
            np.testing.assert_array_equal(outputs["t"], np.array(1, TYPES[kind]), strict=True)


@pytest.mark.parametrize("beside", ["float", "bfloat16"])
def test_strings(load, beside):
    model = model_of(
        f"(string[n] s, {beside}[1] x) => (string[n] t, {beside}[1] y) {{ t = Identity(s) y = Identity(x) }}"
    )
    words = np.array(["", "naïve", "a\0b"], object)
    with load(model) as predictor:
        outputs = predictor.run({"s": words, "x": np.ones(1, TYPES[beside])})
    assert outputs["t"].tolist() == words.tolist()
    assert outputs["y"].dtype == TYPES[beside]


def test_an_optional_input_has_its_default_and_can_be_overridden(load):
    model = model_of("(float[2] x, float[2] b) => (float[2] y) { y = Add(x, b) }", b=np.ones(2, np.float32))
    x = normal(2)
    with load(model) as predictor:
        close(predictor.run({"x": x, "b": x})["y"], 2 * x)
        close(predictor.run({"x": x})["y"], x + 1)


def test_inputs_bind_by_name_in_any_order(load):
    other = normal(8, 4, seed=2)
    body = "{ p = MatMul(a, v) q = MatMul(b, w) y = Add(p, q) }"
    model = model_of(f"(float[n, 8] a, float[n, 8] b) => (float[n, 4] y) {body}", v=other, w=WEIGHT)
    a, b = normal(3, 8), normal(3, 8, seed=3)
    with load(model) as predictor:
        forward, backward = predictor.run({"a": a, "b": b}), predictor.run({"b": b, "a": a})
    np.testing.assert_array_equal(forward["y"], backward["y"])
    close(forward["y"], a @ other + b @ WEIGHT)


def test_odd_names_and_roles(load):
    model = model_of(
        '(float[n] "in:0", float[1] unused, float[n] "a, b/é")'
        ' => (float[n] "a, b/é", float[n] "out/sink_port_0", float[n] same, float[n] cast, float[2] w)'
        '{ "out/sink_port_0" = Neg("in:0") same = Dropout("out/sink_port_0") cast = Cast<to=1>("in:0") }',
        w=np.ones(2, np.float32),
    )
    x, z = normal(3), normal(3, seed=1)
    expected = {"a, b/é": z, "out/sink_port_0": -x, "same": -x, "cast": x, "w": np.ones(2)}
    with load(model) as predictor:
        for _ in range(2):
            outputs = predictor.run({"in:0": x, "unused": x[:1], "a, b/é": z})
            assert list(outputs) == list(expected)
            for name, array in outputs.items():
                np.testing.assert_array_equal(array, expected[name], name)
                array[...] = 7  # must reach neither the feeds nor the weights


def test_outputs_outlive_later_runs_and_the_predictor(load):
    feeds = [normal(rows, 8, seed=seed) for seed, rows in enumerate([2, 2, 40, 1, 2])]
    with load(linear()) as predictor:
        outputs = [predictor.run({"x": x})["y"] for x in feeds]
    for x, y in zip(feeds, outputs, strict=True):
        close(y, x @ WEIGHT)


def test_feeds_may_be_read_only_unaligned_or_strided(load):
    x = normal(6, 8)
    unaligned = np.frombuffer(b"." + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    with load(linear()) as predictor:
        for feed in (unaligned, np.asfortranarray(x), x[::-2], np.broadcast_to(x[0], x.shape)):
            close(predictor.run({"x": feed})["y"], feed @ WEIGHT)


def test_batches_of_every_size_after_a_warm_up(load, fewest_rows):
    with load(linear()) as predictor:
        predictor.warm_up({"x": normal(1, 8)}, batch_limit=6)
        for sizes in [(1,), (1, 2), (2, 1, 2), (3, 3), (9, 4), (1, 1), (fewest_rows,)]:
            parts = [{"x": normal(rows, 8, seed=seed)} for seed, rows in enumerate(sizes)]
            joined = np.concatenate([part["x"] for part in parts])
            close(predictor.run_batch(parts)["y"], joined @ WEIGHT, strict=True)


def test_an_output_whose_shape_follows_the_values(load):
    model = model_of("(float[n, 4] x) => (int64[2, m] y) { y = NonZero(x) }")
    with load(model) as predictor:
        predictor.warm_up({"x": np.ones((1, 4), np.float32)}, batch_limit=1)
        for row in ([1, 1, 1, 1], [0, 2, 0, 0], [0, 0, 0, 0], [1, 0, 1, 0]):
            x = np.array([row], np.float32)
            np.testing.assert_array_equal(predictor.run({"x": x})["y"], np.array(np.nonzero(x)), strict=True)


def test_bad_feeds_are_named_and_do_no_lasting_harm(load, capfd):
    model = model_of("(float[n, k] x, float[j, 4] w) => (float[n, 4] y) { y = MatMul(x, w) }")
    x = normal(2, 8)
    with load(model) as predictor:
        for _ in range(3):
            with pytest.raises(InvalidInput, match=r"'x' \[2, 5\], 'w' \[8, 4\]") as caught:
                predictor.run({"x": x[:, :5], "w": WEIGHT})
        close(predictor.run({"x": x, "w": WEIGHT})["y"], x @ WEIGHT)
    assert not any(trace in str(caught.value) for trace in (".cc", ".cpp", ".h:", ".hpp", "::"))
    assert capfd.readouterr() == ("", "")


def test_a_computed_index_out_of_range_is_an_error(load):
    body = "{ i = ArgMax<axis=1, keepdims=0>(x) y = Gather(w, i) }"
    with load(model_of(f"(float[n, k] x) => (float[n, 4] y) {body}", w=WEIGHT)) as predictor:
        one_hot = np.eye(9, dtype=np.float32)
        with pytest.raises(InvalidInput):
            predictor.run({"x": one_hot[[0, 8]]})
        outputs = predictor.run({"x": one_hot[[7, 0]]})
    assert list(outputs) == ["y"]
    close(outputs["y"], WEIGHT[[7, 0]])


@pytest.mark.parametrize("kind", ["int32", "int64"])
def test_the_one_division_that_overflows_does_not_end_the_process(target, load, kind):
    model = model_of(
        f"({kind}[n] a, {kind}[n] b) => ({kind}[n] q, {kind}[n] r) {{ q = Div(a, b) r = Mod(a, b) }}"
    )
    assert not target[0].takes_untouched(model, target[1])
    a, b = np.array([7, 7, -8, np.iinfo(kind).min], kind), np.array([-1, 2, -2, -1], kind)
    with load(model) as predictor:
        outputs = predictor.run({"a": a, "b": b})
    assert outputs["q"][:3].tolist() == [-7, 3, 4]
    assert outputs["r"][:3].tolist() == [0, 1, 0]


def test_fp32_is_not_narrowed(load):
    w, x = normal(512, 256), normal(64, 512, seed=1)
    with load(model_of("(float[n, 512] x) => (float[n, 256] y) { y = MatMul(x, w) }", w=w)) as predictor:
        y = predictor.run({"x": x})["y"]
        assert predictor.execution().widened
    exact = x.astype(np.float64) @ w
    assert np.linalg.norm(y - exact) < 1e-5 * np.linalg.norm(exact)  # TF32 is off by 3e-4, bf16 by 2e-3


def test_a_pool_runs_from_many_threads(target, tmp_path):
    device, engine = target
    pool = device.load_pool(stage(linear(), device, RunPlan(engine=engine), tmp_path))
    assert len(pool) == device.slots

    def work(seed):
        x = normal(1 + seed % 5, 8, seed=seed)
        close(pool[seed % len(pool)].run({"x": x})["y"], x @ WEIGHT)

    with ThreadPoolExecutor(len(pool) + 2) as threads:
        for start in range(0, 40 * len(pool), len(pool)):
            list(threads.map(work, range(start, start + len(pool))))
    for predictor in pool:
        predictor.close()


def test_a_graph_that_cannot_load_is_refused_with_the_cause(load):
    model = model_of("(float[2] x) => (float[2] y) { y = nobody.Mystery(x) }")
    model.opset_imports["nobody"] = 1
    with pytest.raises(Refused, match="Mystery"), load(model):
        pass
