"""Takes a large message out of gRPC's read buffers with one copy, where grpcio would make two.

grpcio makes a bytes object of each of a message's slices, and then joins those. It does so as it walks a
finished batch's operations, so a batch can first copy the slices itself, and leave grpcio empty ones to free.
The structures are those of gRPC's public C headers, grpc_types.h and slice_type.h.
"""

import ctypes
import logging
import struct
from collections.abc import Iterator
from typing import Any

from narrowcast_client.codec import Memory
from narrowcast_client.framing import LARGE

_log = logging.getLogger(__name__)

_PROCESS = memoryview((ctypes.c_char * (1 << 62)).from_address(0)).cast("B")  # indexed by address
_WORD = struct.Struct("P")
# A grpc_byte_buffer's slices, their count, and their bytes together.
_BUFFER, _SIZE_AT = struct.Struct("32xPN8xN"), 56
# A grpc_slice's owner, length and address. One with no owner holds its few bytes, after a byte of length.
_SLICE, _LENGTH_AT, _INLINE_AT = struct.Struct("PNP8x"), 8, 9
_ALIGNMENT = 64


class Gathering:
    """A batch of one ReceiveMessageOperation. Where `gathered` stays None, that has the message as usual."""

    __slots__ = ("_memory", "_operation", "_result_at", "gathered")

    def __init__(self, operation: Any, memory: Memory) -> None:
        self._operation, self._memory = operation, memory
        self._result_at = 0
        self.gathered: memoryview | None = None

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[Any]:
        """grpcio walks a batch twice: to prepare it, and once it has finished."""
        if not self._result_at:
            yield self._operation
            self._result_at = _result_field(self._operation)
            return
        result_at, self._result_at = self._result_at, 0
        try:
            if buffer := _WORD.unpack_from(_PROCESS, result_at)[0]:
                self.gathered = _gather(buffer, self._memory)
        except Exception as error:  # it would end the polling
            _log.warning("the device gave no memory for a message: %s", error)
        yield self._operation


def _result_field(operation: object) -> int:
    """Where gRPC will leave the message: the one address in a prepared operation that points into itself."""
    start = id(operation)
    end = start + type(operation).__basicsize__
    inward = [word for word in _PROCESS[start:end].cast("P") if start <= word < end]
    return inward[0] if len(inward) == 1 else 0


def _gather(buffer: int, memory: Memory) -> memoryview | None:
    """The copy ends on a boundary, so that its last field, which as a rule is a tensor, is aligned."""
    first, count, size = _BUFFER.unpack_from(_PROCESS, buffer)
    if size <= LARGE:
        return None
    places = range(first, first + count * _SLICE.size, _SLICE.size)
    spans = [_span(place) for place in places]
    if sum(map(len, spans)) != size:
        return None
    padding = -size % _ALIGNMENT
    message, done = memory(padding + size).data[padding:], 0
    for span in spans:
        message[done : (done := done + len(span))] = span
    for place in places:
        _WORD.pack_into(_PROCESS, place + _LENGTH_AT, 0)
    _WORD.pack_into(_PROCESS, buffer + _SIZE_AT, 0)
    return message


def _span(place: int) -> memoryview:
    owner, length, address = _SLICE.unpack_from(_PROCESS, place)
    if not owner:
        length, address = _PROCESS[place + _LENGTH_AT], place + _INLINE_AT
    return _PROCESS[address : address + length]
