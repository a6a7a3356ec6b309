import pickle
import zipfile

import ml_dtypes
import numpy as np
import pytest

from narrowcast.errors import InvalidInput
from narrowcast.precision import samples
from narrowcast.precision.samples import load_samples
from narrowcast.tensors import IndexBound, ShapeRange, Signature, TensorSpec
from narrowcast_client.codec import DTYPES
from tests.graph.building import floats


def takes(bounds=(), **inputs):
    specs = tuple(TensorSpec(name=name, datatype=kind, shape=shape) for name, (kind, shape) in inputs.items())
    return Signature(inputs=specs, outputs=(), bounds=bounds)


VECTORS = takes(x=("FP32", ("N", 3)))
TEXT = takes(
    ids=("INT64", ("N", "S")),
    mask=("INT64", ("N", "S")),
    bounds=(IndexBound(input="ids", low=-10, high=9, node="embed"),),
)


@pytest.fixture
def load(tmp_path):
    def save_and_load(signature, shapes=None, **arrays):
        np.savez_compressed(tmp_path / "samples.npz", **arrays)
        return load_samples(tmp_path / "samples.npz", signature, shapes or {})

    return save_and_load


def shapes_of(result, name):
    return [feed[name].shape for feed in result.feeds]


@pytest.mark.parametrize(
    ("shape", "saved", "expected"),
    [
        (("N", 3), (5, 3), [(1, 3)] * 5),
        (("N", 3), (3,), [(1, 3)]),
        (("N", 3), (2, 2, 3), [(1, 3)] * 4),
        (("N", 1), (5,), [(1, 1)] * 5),
        ((1, 3), (5, 3), [(1, 3)] * 5),
        ((2, 3), (5, 3), [(2, 3)] * 2),
        ((4, 3), (3,), [(4, 3)]),
        ((3,), (5, 3), [(3,)] * 5),
        ((), (5,), [()] * 5),
        ((), (), [()]),
        (None, (2, 7), [(1, 7)] * 2),
        (("N", "N"), (4, 4), [(4, 4)]),
    ],
)
def test_layouts(load, shape, saved, expected):
    array = np.arange(np.prod(saved), dtype=np.float64).reshape(saved) / 10
    result = load(takes(x=("FP32", shape)), x=array)
    assert shapes_of(result, "x") == expected
    values = np.concatenate([feed["x"].ravel() for feed in result.feeds])
    assert values.dtype == np.float32
    np.testing.assert_array_equal(values, np.resize(array, values.size).astype(np.float32))


@pytest.mark.parametrize(
    ("datatype", "array", "first"),
    [
        ("INT64", np.int32([7]), 7),
        ("INT32", np.int64([7]), 7),
        ("INT64", np.float64([7]), 7),
        ("INT64", np.array([True]), 1),
        ("BOOL", np.int64([1]), True),
        ("FP32", np.uint8([200]), 200),
        ("FP32", np.array([2.5], ">f4"), 2.5),
        ("BF16", np.array([2.5], ml_dtypes.bfloat16), 2.5),
        ("BYTES", np.array(["é"]), "é"),
        ("BYTES", np.array(["é".encode()]), "é"),
    ],
)
def test_types(load, datatype, array, first):
    [feed] = load(takes(x=(datatype, ("N",))), x=array).feeds
    assert (feed["x"].dtype, feed["x"][0]) == (DTYPES[datatype], first)


def test_labels_are_ignored_and_settings_are_shared(load):
    result = load(
        takes(x=("FP32", ("N", 3)), heat=("FP32", ())), x=floats(4, 3), heat=0.5, labels=np.arange(4)
    )
    assert [(sorted(feed), feed["heat"]) for feed in result.feeds] == [(["heat", "x"], 0.5)] * 4
    assert (result.origin, result.generated) == ("4 samples from samples.npz", False)


def test_inputs_with_sizes_of_their_own_make_one_request(load):
    result = load(takes(x=("FP32", ("nodes", 3)), e=("FP32", ("edges", 2))), x=floats(4, 3), e=floats(9, 2))
    assert shapes_of(result, "e") == [(9, 2)]


def test_a_shape_range_sets_the_fewest_rows(load):
    limits = {"x": ShapeRange(min=(2, 3), opt=(4, 3), max=(8, 3))}
    assert shapes_of(load(VECTORS, limits, x=floats(5, 3)), "x") == [(2, 3)] * 2


def test_unnamed_arrays(tmp_path):
    np.save(tmp_path / "anything.npy", floats(2, 3))
    np.savez(tmp_path / "ordered.npz", np.full((1, 4), 7), np.ones((1, 4)))
    assert len(load_samples(tmp_path / "anything.npy", VECTORS, {}).feeds) == 2
    assert load_samples(tmp_path / "ordered.npz", TEXT, {}).feeds[0]["ids"][0, 0] == 7


def test_a_folder_with_differing_lengths_and_litter(tmp_path):
    for length in (3, 5):
        np.savez(tmp_path / f"{length}.npz", ids=np.arange(length), mask=np.ones(length))
    for folder in ("__MACOSX", "apart"):
        (tmp_path / folder).mkdir()
    for name in ("ids", "mask"):
        np.save(tmp_path / "apart" / name, np.ones((1, 8)))
    for litter in ("__MACOSX/3.npz", "._3.npz", ".DS_Store", "README.md"):
        (tmp_path / litter).write_text("litter")
    assert shapes_of(load_samples(tmp_path, TEXT, {}), "ids") == [(1, 3), (1, 5), (1, 8)]


@pytest.mark.parametrize(
    ("signature", "arrays", "cause"),
    [
        (VECTORS, {"x": floats(2, 4)}, r"'x' has the shape \[2, 4\], but the model takes \[N, 3\]"),
        (VECTORS, {"x": floats(0, 3)}, "'x' has no rows"),
        (VECTORS, {"x": [[0, 0, 0], [0, np.nan, 0]]}, r"'x' holds NaN at \[1, 1\]"),
        (VECTORS, {"x": [[0, 0, 1e300]]}, "too large for FP32"),
        (VECTORS, {"x": [["a", "b", "c"]]}, "'x' is FP32, but holds text"),
        (TEXT, {"ids": [[1]], "masks": [[1]]}, r"no array for the inputs \['mask'\]"),
        (TEXT, {"ids": [[10]], "mask": [[1]]}, "'ids' holds 10.* -10..9"),
        (TEXT, {"ids": [[1.5]], "mask": [[1]]}, "'ids' is INT64.*1.5"),
        (TEXT, {"ids": [[1]] * 3, "mask": [[1]] * 2}, "'ids' has 3 rows, but 'mask' has 2"),
    ],
)
def test_wrong_samples_are_named(load, signature, arrays, cause):
    with pytest.raises(InvalidInput, match=f"samples in 'samples.npz': .*{cause}"):
        load(signature, **arrays)


def test_nothing_is_unpickled(load, monkeypatch):
    monkeypatch.setattr(pickle, "load", lambda *args, **options: pytest.fail("unpickled"))
    with pytest.raises(InvalidInput, match="pickled objects, which are never loaded"):
        load(VECTORS, x=np.array([[1], [2, 3]], object))


def test_damaged_files_are_refused(tmp_path):
    path = tmp_path / "samples.npz"
    np.savez_compressed(path, x=floats(2, 3))
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        with pytest.raises(InvalidInput, match=r"samples\.npz"):
            load_samples(path, VECTORS, {})
    for _ in range(500):
        damaged = bytearray(whole)
        damaged[rng.integers(len(whole))] = rng.integers(256)
        path.write_bytes(damaged)
        try:
            feeds = load_samples(path, VECTORS, {}).feeds
        except InvalidInput:
            continue
        np.testing.assert_array_equal(np.concatenate([feed["x"] for feed in feeds]), floats(2, 3))


def test_a_header_that_claims_more_than_the_file_holds(tmp_path):
    with zipfile.ZipFile(tmp_path / "big.npz", "w") as archive, archive.open("x.npy", "w") as member:
        np.lib.format.write_array_header_1_0(
            member, {"descr": "<f4", "fortran_order": False, "shape": (10**13, 3)}
        )
    with pytest.raises(InvalidInput, match=r"big\.npz"):
        load_samples(tmp_path / "big.npz", VECTORS, {})


def test_limits(load, monkeypatch):
    assert load(VECTORS, x=np.zeros((10_000, 3))).origin == "4096 of 10000 samples from samples.npz"
    monkeypatch.setattr(samples, "MAX_BYTES", 1 << 20)
    with pytest.raises(InvalidInput, match="limit of 1 MiB once decompressed"):
        load(VECTORS, x=np.zeros((100_000, 3)))
