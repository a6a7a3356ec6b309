"""Tensors to and from the protocol's bytes. The server decodes every request here, so nothing is trusted."""

import math
import reprlib
import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from narrowcast_client.framing import LARGE

if TYPE_CHECKING:
    from narrowcast_client.protos.inference_pb2 import InferTensorContents

Array = NDArray[Any]
Raw = bytes | bytearray | memoryview
Memory = Callable[[int], Array]  # gives that many aligned bytes

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    "UINT8": np.dtype(np.uint8),
    "UINT16": np.dtype(np.uint16),
    "UINT32": np.dtype(np.uint32),
    "UINT64": np.dtype(np.uint64),
    "INT8": np.dtype(np.int8),
    "INT16": np.dtype(np.int16),
    "INT32": np.dtype(np.int32),
    "INT64": np.dtype(np.int64),
    "FP16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "FP32": np.dtype(np.float32),
    "FP64": np.dtype(np.float64),
    "BYTES": np.dtype(object),
}
_DATATYPES = {dtype: datatype for datatype, dtype in DTYPES.items()}
# The field of InferTensorContents that carries each type, and that field's own type.
_CONTENTS = {
    "BOOL": ("bool_contents", "BOOL"),
    **dict.fromkeys(("INT8", "INT16", "INT32"), ("int_contents", "INT32")),
    "INT64": ("int64_contents", "INT64"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), ("uint_contents", "UINT32")),
    "UINT64": ("uint64_contents", "UINT64"),
    "FP32": ("fp32_contents", "FP32"),
    "FP64": ("fp64_contents", "FP64"),
    "BYTES": ("bytes_contents", "BYTES"),
}
_TEXT_KINDS = "OSTU"
_LENGTH = struct.Struct("<I")
_MAX_RANK = 64  # numpy's
_DLPACK_CPU = 1


class CodecError(ValueError):
    """A tensor is malformed, or does not fit its type. The message names it and what was expected."""


def datatype_of(dtype: DTypeLike) -> str:
    """The protocol's name for a numpy type."""
    dtype = np.dtype(dtype)
    if dtype.kind in _TEXT_KINDS:
        return "BYTES"
    datatype = _DATATYPES.get(dtype) or _DATATYPES.get(dtype.newbyteorder("="))
    if datatype is None:
        raise CodecError(f"the protocol has no type for {dtype}; its types are {', '.join(DTYPES)}")
    return datatype


def encode(array: Array) -> bytes:
    """The raw form of an array. Text is written as UTF-8."""
    dtype = array.dtype
    if dtype.kind in _TEXT_KINDS:
        parts: list[bytes] = []
        for item in array.ravel().tolist():
            data = item.encode() if isinstance(item, str) else item
            parts += (_LENGTH.pack(len(data)), data)
        return b"".join(parts)
    return (array if dtype.isnative else array.astype(dtype.newbyteorder("="))).tobytes()


def new_memory(size: int) -> Array:
    return np.empty(size, np.uint8)


def decode(
    name: str, datatype: str, shape: Sequence[int], raw: Raw, memory: Memory = new_memory, share: bool = True
) -> Array:
    """A view of `raw` if it is aligned and may be shared, or else a copy: in `memory`, if it is large.

    BYTES gives an object array.
    """
    dtype = _dtype(name, datatype)
    dims, count = checked_shape(name, shape)
    if datatype == "BYTES":
        return shaped(name, _unframe(name, count, bytes(raw)), dims)
    if count * dtype.itemsize != len(raw):
        raise _error(
            name, f"has {len(raw)} bytes, but {datatype} {list(dims)} takes {count * dtype.itemsize}"
        )
    if not count:
        return shaped(name, np.empty(0, dtype), dims)
    array: Array = np.ndarray(dims, dtype, raw)
    if datatype == "BOOL" and array.view(np.uint8).max() > 1:
        raise _error(name, "is BOOL, so each byte must be 0 or 1")
    # A slice of a larger buffer may start anywhere, and the engines assume aligned values.
    if share and (type(raw) is bytes or array.flags.aligned):
        return array
    if len(raw) <= LARGE:
        return array.copy()
    copy = memory(len(raw))
    copy[:] = np.frombuffer(raw, np.uint8)  # other threads run meanwhile
    return np.ndarray(dims, dtype, copy)


def decode_contents(name: str, datatype: str, shape: Sequence[int], contents: "InferTensorContents") -> Array:
    """An array from typed values."""
    dtype = _dtype(name, datatype)
    dims, count = checked_shape(name, shape)
    filled = [field.name for field, _ in contents.ListFields()]
    if not count and not filled:
        return shaped(name, np.empty(0, dtype), dims)
    if datatype not in _CONTENTS:
        raise _error(name, f"is {datatype}, which travels only in raw_input_contents")
    field, carried_as = _CONTENTS[datatype]
    if wrong := [other for other in filled if other != field]:
        raise _error(name, f"is {datatype}, so its values belong in {field}, not in {wrong[0]}")
    values = getattr(contents, field)
    if len(values) != count:
        raise _error(name, f"has {len(values)} values in {field}, but the shape {list(dims)} takes {count}")
    array = np.array(list(values) if datatype == "BYTES" else values, DTYPES[carried_as])
    return (array if carried_as == datatype else _to_integers(name, array, datatype)).reshape(dims)


def coerce(name: str, value: object, datatype: str) -> Array:
    """An array of the given type from an array, a DLPack tensor, a Python value or nested lists of them.

    No value changes, with one exception: Python's numbers have no width of their own, so they round to a
    float type. An array that already has the type is returned as it is.
    """
    dtype = _dtype(name, datatype)
    if datatype == "BYTES":
        return _to_bytes(name, value)
    if type(value) is np.ndarray and value.dtype == dtype:
        return value
    from_python = type(value) in (list, tuple, float, int, bool)
    array = _as_array(name, value)
    to_integers = dtype.kind in "biu"
    if from_python and (array.dtype.kind == "O" or (to_integers and array.dtype.kind == "f")):
        # numpy rounds a large integer that shares a list with a float, or with one of another width.
        array = _as_array(name, value, object)
        for item in array.flat:
            if not isinstance(item, int | float | np.integer | np.floating):
                raise _error(name, f"is {datatype}, but holds {reprlib.repr(item)}")
    elif array.dtype.kind not in "biuf" and array.dtype != DTYPES["BF16"]:
        found = "text" if array.dtype.kind in "STU" else f"values of type {array.dtype}"
        raise _error(name, f"is {datatype}, but holds {found}")
    with np.errstate(all="ignore"):
        if to_integers:
            return _to_integers(name, array, datatype)
        return _to_floats(name, array, datatype, rounding=from_python)


def _error(name: str, problem: str) -> CodecError:
    return CodecError(f"tensor {name[:200]!r} {problem}")


def _dtype(name: str, datatype: str) -> np.dtype[Any]:
    try:
        return DTYPES[datatype]
    except (KeyError, TypeError):
        known = ", ".join(DTYPES)
        raise _error(name, f"has the unknown type {reprlib.repr(datatype)}; the types are {known}") from None


def checked_shape(name: str, shape: Sequence[int]) -> tuple[Sequence[int], int]:
    """The sizes and their product."""
    if len(shape) > _MAX_RANK:
        raise _error(name, f"has {len(shape)} dimensions; at most {_MAX_RANK} are allowed")
    dims = shape[:]  # the quickest way out of a protobuf container
    for size in dims:
        if type(size) is not int or size < 0:
            raise _error(name, f"has the shape {reprlib.repr(dims)}; sizes must be integers, 0 or more")
    count = math.prod(dims)
    if count >> 63:
        raise _error(name, f"has the shape {reprlib.repr(dims)}, whose size overflows 64 bits")
    return dims, count


def shaped(name: str, flat: Array, dims: Sequence[int]) -> Array:
    try:
        return flat.reshape(dims)
    except ValueError:  # a zero hid the other sizes from the product
        raise _error(name, f"has the shape {reprlib.repr(dims)}, whose size overflows 64 bits") from None


def _unframe(name: str, count: int, raw: bytes) -> Array:
    size = len(raw)
    if count * _LENGTH.size > size:
        raise _error(name, f"has {size} bytes, too few for {count} BYTES elements with 4-byte lengths")
    items = []
    end = 0
    for index in range(count):
        start = end + _LENGTH.size
        if start > size or (end := start + _LENGTH.unpack_from(raw, end)[0]) > size:
            raise _error(name, f"ends inside element {index} of {count}; each follows its 4-byte length")
        items.append(raw[start:end])
    if end != size:
        raise _error(name, f"has {size - end} bytes left over after its {count} BYTES elements")
    return np.array(items, object)


def _as_array(name: str, value: Any, dtype: DTypeLike | None = None) -> Array:
    try:
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            on_host = value.__dlpack_device__()[0] == _DLPACK_CPU
            return np.from_dlpack(value) if on_host else np.from_dlpack(value, device="cpu")
        return np.asarray(value, dtype)
    except (ValueError, TypeError, BufferError, RuntimeError) as error:
        raise _error(name, f"cannot be read as an array: {error}") from None


def _to_bytes(name: str, value: object) -> Array:
    source = _as_array(name, value, object)
    items = source.ravel().tolist()
    for index, item in enumerate(items):
        if isinstance(item, str):
            try:
                items[index] = item.encode()
            except UnicodeEncodeError as error:
                raise _error(name, f"holds text that has no UTF-8 form: {error}") from None
        elif not isinstance(item, bytes):
            raise _error(name, f"is BYTES, so each element must be str or bytes, not {reprlib.repr(item)}")
    return np.array(items, object).reshape(source.shape)


def _to_integers(name: str, array: Array, datatype: str) -> Array:
    dtype = DTYPES[datatype]
    if not array.size or np.can_cast(array.dtype, dtype):
        return array.astype(dtype, copy=False)
    low, high = (0, 1) if datatype == "BOOL" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    expected = f"is {datatype}, which takes whole numbers from {low} to {high}, but holds"
    if array.dtype.kind not in "iu":
        fractional = np.asarray(array % 1 != 0)  # true for NaN and infinity too
        if fractional.any():
            raise _error(name, f"{expected} {array[fractional][0]}")
    for extreme in (int(array.min()), int(array.max())):
        if not low <= extreme <= high:
            raise _error(name, f"{expected} {reprlib.repr(extreme)}")
    return array.astype(dtype)


def _to_floats(name: str, array: Array, datatype: str, *, rounding: bool) -> Array:
    dtype = DTYPES[datatype]
    try:
        array = array.astype(np.float64) if array.dtype.kind == "O" else array
    except OverflowError:
        raise _error(name, f"holds an integer that is too large for {datatype}") from None
    result = array.astype(dtype, copy=False)
    if result is array:
        return result
    overflowed = np.isinf(result)
    if overflowed.any() and (overflowed := overflowed & np.isfinite(array)).any():
        raise _error(name, f"holds {array[overflowed][0]}, which is too large for {datatype}")
    if not rounding and (changed := (result.astype(array.dtype) != array) & ~np.isnan(result)).any():
        raise _error(
            name,
            f"is {datatype}, which cannot hold the {array.dtype} value {array[changed][0]} exactly; "
            f"to round it, convert the array to {dtype} first",
        )
    return result
