"""What passes between the server and a worker.

A worker has one socket for notices, which get no reply and may carry descriptors. It has a pair of pipes
for each predictor, where a thread of its own answers one call at a time.
"""

import pickle
import select
import struct
from collections.abc import Callable
from functools import cache
from io import FileIO
from typing import Any, NamedTuple

import numpy as np

from narrowcast.engines.arrays import BFLOAT16
from narrowcast.tensors import Array

# Notices: one of these, a number and a value.
LINK, BLOCK, DROP, CANCEL = range(4)
NOTICE = struct.Struct("qqq")
# Calls and replies are tuples that start with one of these.
OPEN, ASK, LOAD, ADOPT, WARM_UP, RUN, ROOM, DONE, FAILED = range(9)

INLINE_BYTES = 32 << 10  # a tensor up to this size costs less in the message than in a block
_ALIGNMENT = 64
_LENGTH = struct.Struct("q")
_BUFFER_BYTES = 64 << 10

Place = tuple[int, int]  # a block's number, and an offset in it
Packed = tuple[str, tuple[int, ...], bytes | list[Any] | Place]  # type, shape, and its values or their place


class Terms(NamedTuple):
    """What a worker opens."""

    device: str
    threads: int | None
    gpu_memory: int | None


class Facts(NamedTuple):
    """What the server needs to know of a device."""

    name: str
    reason: str
    slots: int
    batch_bytes: int
    fingerprint: str


class Wire:
    """One end of a pair of pipes, on which the two sides take turns. A socket takes half as long again."""

    def __init__(self, incoming: int, outgoing: int) -> None:
        self.incoming, self.outgoing = FileIO(incoming), FileIO(outgoing, "w")
        poll = select.poll()
        poll.register(incoming, select.POLLIN)
        self.poll = poll.poll
        self._buffer = memoryview(bytearray(_BUFFER_BYTES))

    def send(self, message: tuple[Any, ...]) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        data = _LENGTH.pack(len(data)) + data
        while (written := self.outgoing.write(data)) < len(data):
            data = data[written:]

    def receive(self) -> Any:
        """Raises ConnectionError once the other end has closed."""
        buffer = self._buffer
        filled = self.incoming.readinto(buffer) or 0
        if filled < _LENGTH.size:
            filled = self._fill(buffer, filled, _LENGTH.size)
        end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
        if filled < end:
            if end > len(buffer):
                buffer = memoryview(bytearray(end))
                buffer[:filled] = self._buffer[:filled]
            self._fill(buffer, filled, end)
        return pickle.loads(buffer[_LENGTH.size : end])

    def close(self) -> None:
        self.incoming.close()
        self.outgoing.close()

    def _fill(self, buffer: memoryview, filled: int, wanted: int) -> int:
        while filled < wanted:
            if not (count := self.incoming.readinto(buffer[filled:])):
                raise ConnectionResetError
            filled += count
        return filled


def is_inline(array: Array) -> bool:
    return array.nbytes <= INLINE_BYTES or array.dtype.hasobject


def inline(array: Array) -> Packed:
    kind = array.dtype
    return type_name(kind), array.shape, array.ravel().tolist() if kind.hasobject else array.tobytes()


def unpack(packed: Packed, memory: Callable[[int], Array]) -> Array:
    """`memory` gives a block's bytes by its number. The result is a view of them, or of the message's."""
    kind, shape, values = packed
    if type(values) is bytes:
        return np.ndarray(shape, _named_type(kind), values)
    if type(values) is tuple:
        return np.ndarray(shape, _named_type(kind), memory(values[0]), values[1])
    return np.array(values, object).reshape(shape)


def aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


@cache
def type_name(kind: np.dtype[Any]) -> str:
    return "bfloat16" if kind == BFLOAT16 else kind.str


@cache
def _named_type(name: str) -> np.dtype[Any]:
    return BFLOAT16 if name == "bfloat16" else np.dtype(name)
