import contextlib
import struct

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.utils import serialize_byte_tensor

from narrowcast_client.codec import DTYPES, CodecError, coerce, datatype_of, decode, decode_contents, encode
from narrowcast_client.protos.inference_pb2 import InferTensorContents, ModelInferRequest

NUMERIC = [datatype for datatype in DTYPES if datatype != "BYTES"]


def example(datatype, shape):
    numbers = np.random.default_rng(0).integers(0, 100, shape)
    if datatype == "BYTES":
        return np.array([b"\0" * n for n in numbers.flat], object).reshape(shape)
    return numbers.astype(DTYPES[datatype])


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (2, 3)])
@pytest.mark.parametrize("datatype", DTYPES)
def test_round_trip(datatype, shape):
    array = example(datatype, shape)
    tensor = ModelInferRequest.InferInputTensor(shape=shape)
    result = decode("x", datatype_of(array.dtype), tensor.shape, encode(array))
    assert (result.dtype, result.shape, result.tolist()) == (array.dtype, shape, array.tolist())


def test_encoding_is_little_endian_and_row_major():
    array = np.arange(6, dtype=">i4").reshape(2, 3).T
    assert datatype_of(array.dtype) == "INT32"
    assert encode(array) == struct.pack("<6i", 0, 3, 1, 4, 2, 5)


def test_text_is_framed_as_tritonclient_does():
    words = np.array([["né", ""], ["a\0b", "ccc"]])
    assert encode(words) == serialize_byte_tensor(words.astype(object)).item()


def test_decode_copies_only_what_is_unaligned():
    buffer = np.zeros(16, np.uint8)
    assert np.shares_memory(decode("x", "FP32", [2], buffer.data[4:12]), buffer)
    assert decode("x", "FP32", [2], buffer.data[1:9]).flags.aligned


@pytest.mark.parametrize(
    "datatype, shape, raw, cause",
    [
        ("FP33", [1], b"", "unknown type 'FP33'"),
        (["FP32"], [1], b"", "unknown type"),
        ("FP32", [2], bytes(7), r"7 bytes, but FP32 \[2\] takes 8"),
        ("FP32", [], b"", "takes 4"),
        ("FP32", [0], bytes(4), "takes 0"),
        ("FP32", [-1], bytes(4), "0 or more"),
        ("FP32", [-1, -1], bytes(4), "0 or more"),
        ("FP32", [1.0], bytes(4), "must be integers"),
        ("FP32", [True], bytes(4), "must be integers"),
        ("FP32", [2**32, 2**32], b"", "overflows"),
        ("FP32", [0, 2**62, 2**62], b"", "overflows"),
        ("BYTES", [0, 2**70], b"", "overflows"),
        ("FP32", [1] * 65, bytes(4), "at most 64"),
        ("BOOL", [3], b"\0\1\2", "0 or 1"),
        ("BOOL", [], b"\xff", "0 or 1"),
        ("BYTES", [2**40], bytes(4), "too few"),
        ("BYTES", [1], b"\5\0\0\0abc", "ends inside element 0"),
        ("BYTES", [2], b"\3\0\0\0abc\0\0", "ends inside element 1"),
        ("BYTES", [1], b"\1\0\0\0abc", "2 bytes left over"),
    ],
)
def test_decode_refuses(datatype, shape, raw, cause):
    with pytest.raises(CodecError, match=f"tensor 'x' .*{cause}"):
        decode("x", datatype, shape, raw)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.sampled_from(list(DTYPES)), st.lists(st.integers(-1, 3), max_size=3), st.binary(max_size=12))
def test_whatever_decodes_encodes_to_the_same_bytes(datatype, shape, raw):
    with contextlib.suppress(CodecError):
        array = decode("x", datatype, shape, raw)
        assert (list(array.shape), encode(array)) == (shape, raw)


@pytest.mark.parametrize(
    "datatype, field, values",
    [
        ("BOOL", "bool_contents", [True, False]),
        ("INT8", "int_contents", [-128, 127]),
        ("INT32", "int_contents", [-(2**31), 1]),
        ("UINT16", "uint_contents", [0, 65535]),
        ("INT64", "int64_contents", [-(2**63), 2**63 - 1]),
        ("UINT64", "uint64_contents", [0, 2**64 - 1]),
        ("FP32", "fp32_contents", [0.5, float("inf")]),
        ("FP64", "fp64_contents", [0.1, 1e300]),
        ("BYTES", "bytes_contents", [b"a\0", b""]),
    ],
)
def test_typed_contents(datatype, field, values):
    array = decode_contents("x", datatype, [1, 2], InferTensorContents(**{field: values}))
    assert (array.dtype, array.tolist()) == (DTYPES[datatype], [values])
    assert decode_contents("x", datatype, [], InferTensorContents(**{field: values[:1]})).shape == ()
    assert decode_contents("x", datatype, [0, 2], InferTensorContents()).shape == (0, 2)


@pytest.mark.parametrize(
    "datatype, contents, cause",
    [
        ("INT8", {"int_contents": [128]}, "from -128 to 127, but holds 128"),
        ("UINT8", {"uint_contents": [256]}, "holds 256"),
        ("FP32", {"fp64_contents": [1]}, "belong in fp32_contents, not in fp64_contents"),
        ("FP32", {"fp32_contents": [1], "int_contents": [1]}, "not in int_contents"),
        ("FP32", {"fp32_contents": [1, 2]}, "2 values"),
        ("FP32", {}, "0 values"),
        ("FP16", {"fp32_contents": [1]}, "only in raw_input_contents"),
    ],
)
def test_typed_contents_refused(datatype, contents, cause):
    with pytest.raises(CodecError, match=f"tensor 'x' .*{cause}"):
        decode_contents("x", datatype, [1], InferTensorContents(**contents))


class Foreign:
    """A tensor of another library, which offers DLPack and nothing else."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize(
    "value, datatype, expected",
    [
        ([[0.1, 2]], "FP32", [[float(np.float32(0.1)), 2.0]]),
        (0.5, "BF16", 0.5),
        ([10**30], "FP64", [1e30]),
        ([float("inf")], "FP16", [float("inf")]),
        ([], "INT64", []),
        ([1.0, 2**53 + 1], "INT64", [1, 2**53 + 1]),
        ([1, 2**64 - 1], "UINT64", [1, 2**64 - 1]),
        (3.0, "INT8", 3),
        ([0, 1], "BOOL", [False, True]),
        (np.array([0.5, -np.inf]), "FP32", [0.5, -np.inf]),
        (np.array([1.5], ">f4"), "FP32", [1.5]),
        (np.array([3], ml_dtypes.bfloat16), "FP16", [3]),
        (np.array([3], ml_dtypes.bfloat16), "INT32", [3]),
        (np.float64(0.25), "FP32", 0.25),
        (Foreign(np.array([[1, 2]], np.int32)), "INT64", [[1, 2]]),
        ([["é", b"a\0"]], "BYTES", [["é".encode(), b"a\0"]]),
        ("word", "BYTES", b"word"),
        (b"word", "BYTES", b"word"),
        (np.array(["ab"]), "BYTES", [b"ab"]),
    ],
)
def test_coerce(value, datatype, expected):
    array = coerce("x", value, datatype)
    assert isinstance(array, np.ndarray)
    assert (array.dtype, array.tolist()) == (DTYPES[datatype], expected)


def test_coerce_keeps_nan():
    assert np.isnan(coerce("x", np.array([np.nan]), "FP16")).all()


@pytest.mark.parametrize(
    "value, datatype, cause",
    [
        (np.array([0.1]), "FP32", "float64 value 0.1 exactly; .* convert the array to float32"),
        (np.float64(0.1), "FP32", "exactly"),
        (np.array([2**24 + 1]), "FP32", "exactly"),
        ([70000.0], "FP16", "too large for FP16"),
        ([10**400], "FP64", "too large"),
        ([1.5], "INT64", "holds 1.5"),
        ([float("nan")], "INT64", "holds nan"),
        (np.array([2.0**63]), "INT64", "whole numbers"),
        (np.array([-1]), "UINT64", "holds -1"),
        ([2**64], "UINT64", "whole numbers"),
        ([2], "BOOL", "from 0 to 1"),
        (["1"], "FP32", "holds text"),
        ([1, None], "FP32", "holds None"),
        ([[1], [2, 3]], "FP32", "cannot be read as an array"),
        (np.array([1j]), "FP32", "complex"),
        ([1], "BYTES", "str or bytes, not 1"),
        (["\ud800"], "BYTES", "no UTF-8 form"),
    ],
)
def test_coerce_refuses(value, datatype, cause):
    with pytest.raises(CodecError, match=f"tensor 'x' .*{cause}"):
        coerce("x", value, datatype)


@pytest.mark.parametrize("source", NUMERIC)
def test_no_array_changes_value_in_any_coercion(source):
    edges = [
        sign * (2**bits + step)
        for bits in (0, 7, 8, 11, 15, 31, 53, 62)
        for step in (-1, 0, 1)
        for sign in (1, -1)
    ]
    with np.errstate(all="ignore"):
        values = np.array(edges).astype(DTYPES[source])
    accepted = 0
    for datatype in NUMERIC:
        for value in values.reshape(-1, 1):
            with contextlib.suppress(CodecError):
                assert coerce("x", value, datatype).tolist() == value.tolist(), (value, datatype)
                accepted += 1
    assert accepted > 2 * len(values)
