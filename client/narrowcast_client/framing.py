"""Protobuf's framing, for fields that are too large or too frequent to copy into a message first."""

from functools import lru_cache


@lru_cache(maxsize=4096)
def field_start(number: int, size: int) -> bytes:
    """The key of a length-delimited field whose number is under 16, and its size as a varint."""
    start = [number << 3 | 2]
    while size > 0x7F:
        start.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*start, size])
