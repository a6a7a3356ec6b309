"""Protobuf's framing, for fields that are too large or too frequent to copy into a message first."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from mmap import mmap
from typing import TypeVar

from google.protobuf.message import Message

Data = bytes | memoryview
_Message = TypeVar("_Message", bound=Message)

LARGE = 64 << 10  # bytes, past which a copy costs more than the work of avoiding it
_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_MOST_FIELDS = 512  # past this many, protobuf's own parser is the quicker


@lru_cache(maxsize=4096)
def field_start(number: int, size: int) -> bytes:
    """The key of a length-delimited field whose number is under 16, and its size as a varint."""
    start = [number << 3 | _DELIMITED]
    while size > 0x7F:
        start.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*start, size])


def parse_apart(kind: type[_Message], data: Data, field: str) -> tuple[_Message, Sequence[Data]]:
    """A message, and the values of one repeated bytes field, to be read in place of the message's own.

    protobuf copies each value twice, so those of a large message are views of `data`. Raises DecodeError.
    """
    if len(data) > LARGE and (split := split_off(data, kind.DESCRIPTOR.fields_by_name[field].number)):
        return kind.FromString(split[0]), split[1]
    message = kind.FromString(data)  # type: ignore[arg-type]
    return message, getattr(message, field)


def split_off(data: Data, wanted: int) -> tuple[bytes, list[memoryview]] | None:
    """The other fields, and the values. None leaves all that is unusual to the judgement of protobuf."""
    view, start, kept = memoryview(data), 0, 0
    others, values = [], []
    try:
        for position, (number, value, end) in enumerate(fields(data, slice(0, len(data)))):
            if position >= _MOST_FIELDS:
                return None
            if number == wanted:
                if not isinstance(value, slice):
                    return None
                if data[start : value.start] != field_start(number, end - value.start):
                    return None
                others.append(view[kept:start])
                values.append(view[value])
                kept = end
            start = end
    except ValueError:
        return None
    return (b"".join([*others, view[kept:]]), values) if values else None


def fields(data: Data | mmap, message: slice) -> Iterator[tuple[int, int | slice, int]]:
    """Each field's number; its value if it is a varint, or else the place of its bytes; and its end."""
    at, end = message.start, message.stop
    while at < end:
        start = at
        key, at = _varint(data, at, end)
        number, wire_type = key >> 3, key & 7
        if not number or not (wire_type in (_VARINT, _DELIMITED) or wire_type in _FIXED_SIZES):
            raise ValueError(f"byte {start} starts no field")
        if wire_type == _VARINT:
            value, at = _varint(data, at, end)
            yield number, value, at
            continue
        size, at = _varint(data, at, end) if wire_type == _DELIMITED else (_FIXED_SIZES[wire_type], at)
        if at + size > end:
            raise ValueError(f"the field at byte {start} lacks its last {at + size - end} bytes")
        yield number, slice(at, at + size), at + size
        at += size


def _varint(data: Data | mmap, at: int, end: int) -> tuple[int, int]:
    value = shift = 0
    while at < end and shift < 70:
        byte = data[at]
        at += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
        shift += 7
    raise ValueError(f"a number is cut short at byte {at}")
