"""JSON in and out. Long arrays of numbers go slice by slice.

A parser holds the interpreter's lock and makes an object of each number. On a whole large body, that would
stop every other call for seconds and take ten times the body's size.
"""

import json
import math
import re
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from narrowcast.errors import InvalidInput, TooLarge
from narrowcast.tensors import Array
from narrowcast_client import codec

_SLICE_BYTES, _SLICE_VALUES = 256 << 10, 32 << 10
_MAX_VALUES = 2_000_000  # outside arrays of numbers
_DATA = re.compile(rb'"data"\s*:\s*\[')
_NO_BRACKETS = bytes.maketrans(b"[]", b"  ")


@dataclass(frozen=True)
class Numbers:
    """A long array, flat or nested, that has not been parsed yet."""

    text: bytes
    start: int
    end: int

    def slices(self) -> Iterator[list[Any]]:
        start = self.start
        while start < self.end:
            end = self.text.find(b",", start + _SLICE_BYTES, self.end)
            end = self.end if end < 0 else end
            yield _parse(b"[%s]" % self.text[start:end].translate(_NO_BRACKETS))
            start = end + 1


def read_object(text: bytes) -> dict[str, Any]:
    """An empty body counts as an empty object. The `data` of an input may come back as Numbers."""
    arrays: list[Numbers] = []
    if len(text) > _SLICE_BYTES:
        text = _lift_arrays(text, arrays)
        if sum(map(text.count, b",[{")) > _MAX_VALUES:
            raise TooLarge(f"the JSON has over {_MAX_VALUES} values that are not numbers; use binary tensors")
    value = _parse(text or b"{}")
    if not isinstance(value, dict):
        raise InvalidInput("the body must be a JSON object")
    for tensor in value["inputs"] if arrays and isinstance(value.get("inputs"), list) else ():
        match tensor:
            case {"data": {"\0": int(index)}} if 0 <= index < len(arrays):
                tensor["data"] = arrays[index]
    return value


def read_data(name: str, datatype: str, shape: list[int], data: object) -> Array:
    """Nesting means nothing: the values are taken in row-major order."""
    dims, count = codec.checked_shape(name, shape)
    pieces, found = [], 0
    for values in data.slices() if isinstance(data, Numbers) else [data]:
        pieces.append(codec.coerce(name, values, datatype).reshape(-1))
        if (found := found + pieces[-1].size) > count:
            break
    if found != count:
        told = "more" if found > count and isinstance(data, Numbers) else found
        raise InvalidInput(f"tensor {name[:200]!r} has {told} values, but the shape {dims} takes {count}")
    return codec.shaped(name, pieces[0] if len(pieces) == 1 else np.concatenate(pieces), dims)


def write_data(name: str, array: Array) -> Iterator[bytes]:
    """A flat JSON array, in pieces. As in Triton, NaN and Infinity are written as those words."""
    flat = array.ravel()
    if flat.size <= _SLICE_VALUES:
        yield _write_values(name, flat)
        return
    for start in range(0, flat.size, _SLICE_VALUES):
        yield (b"," if start else b"[") + _write_values(name, flat[start : start + _SLICE_VALUES])[1:-1]
    yield b"]"


def plain(message: Message) -> dict[str, Any]:
    """As Triton writes a message. Protobuf's own JSON would quote 64-bit integers."""

    def convert(field: Any, value: Any) -> Any:
        if field.type == FieldDescriptor.TYPE_ENUM:
            return field.enum_type.values_by_number[value].name
        return plain(value) if isinstance(value, Message) else value

    fields: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            fields[field.name] = {key: convert(field, value[key]) for key in sorted(value)}
        elif field.is_repeated:
            fields[field.name] = [convert(field, item) for item in value]
        elif not field.has_presence or message.HasField(field.name):
            fields[field.name] = convert(field, value)
    return fields


def _parse(text: bytes) -> Any:
    try:
        try:
            return orjson.loads(text)
        except ValueError:
            if b"NaN" not in text and b"Infinity" not in text:
                raise
        value = json.loads(text.decode(), parse_float=_finite)
        json.dumps(value, ensure_ascii=False).encode()  # unlike orjson, it lets half a surrogate pair in
        return value
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"the body is not valid JSON: {error}") from None


def _finite(text: str) -> float:
    if math.isinf(value := float(text)):
        raise ValueError(f"{reprlib.repr(text)} is too large for any float type")
    return value


def _lift_arrays(text: bytes, arrays: list[Numbers]) -> bytes:
    """Puts a marker in the place of each long `data` array that holds no string and no object."""
    kept: list[bytes] = []
    done = position = 0
    while match := _DATA.search(text, position):
        start = match.end() - 1
        position = text.find(b'"', start)
        position = len(text) if position < 0 else position
        brace = text.find(b"}", start, position)
        end = text.rfind(b"]", start, position if brace < 0 else brace) + 1
        if end - start > _SLICE_BYTES // 16 and _is_balanced(text, start, end):
            kept += (text[done:start], b'{"\\u0000":%d}' % len(arrays))
            arrays.append(Numbers(text, start, end))
            done = end
    return b"".join([*kept, text[done:]])


def _is_balanced(text: bytes, start: int, end: int) -> bool:
    depth = 0
    for at in range(start, end, _SLICE_BYTES):
        piece = np.frombuffer(text, np.uint8, min(_SLICE_BYTES, end - at), at)
        depth += int(np.count_nonzero(piece == ord("["))) - int(np.count_nonzero(piece == ord("]")))
    return depth == 0 and text.find(b"{", start, end) < 0


def _write_values(name: str, flat: Array) -> bytes:
    if flat.dtype.hasobject:
        try:
            return orjson.dumps([item.decode() if isinstance(item, bytes) else item for item in flat])
        except UnicodeDecodeError:
            raise InvalidInput(f"output {name!r} is not UTF-8 text; ask for it as binary_data") from None
    if flat.dtype.kind not in "biu" and flat.itemsize == 2:
        flat = flat.astype(np.float32)
    text = orjson.dumps(flat, option=orjson.OPT_SERIALIZE_NUMPY)
    return json.dumps(flat.tolist(), separators=(",", ":")).encode() if b"n" in text else text  # from "null"
