"""Reusable pairs of host and device memory, and the copies between them."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from narrowcast.engines.streams import Buffer, DeviceTensor, Stream
from narrowcast.tensors import Array

_SMALLEST = 256


class Slot(NamedTuple):
    """One tensor's place on both sides."""

    host: Array
    device: DeviceTensor


class Buffers:
    """One pair for each tensor name, grown on demand. A slot keeps its memory even after the pair grows."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._host: dict[str, Array] = {}
        self._device: dict[str, tuple[int, Buffer]] = {}

    def host(self, name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if name not in self._host or self._host[name].size < size:
            self._host[name] = self._stream.allocate_host(_rounded_up(size))
        return self._host[name][:size].view(dtype).reshape(shape)

    def slot(self, name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Slot:
        host = self.host(name, dtype, shape)
        if name not in self._device or self._device[name][0] < host.nbytes:
            self._device.pop(name, None)  # freed first: memory may be short
            capacity = _rounded_up(host.nbytes)
            self._device[name] = capacity, self._stream.allocate(capacity)
        return Slot(host, DeviceTensor(self._device[name][1], dtype, shape))


def upload(stream: Stream, slot: Slot, parts: Sequence[Array]) -> None:
    """Queues the parts for the slot's first rows, and fills any others with copies of those.

    Padding is never left over from an earlier batch, whose rows could fail this one's index guards.
    The parts must stay alive until the stream has been waited for.
    """
    host, address = slot.host, slot.device.buffer.address
    filled = sum(part.nbytes for part in parts)
    if not filled:
        return
    if all(part.flags.c_contiguous and stream.reaches(part) for part in parts):
        for offset, part in zip(accumulate((part.nbytes for part in parts), initial=0), parts, strict=False):
            stream.copy_to_device(address + offset, part.ctypes.data, part.nbytes)
    else:
        if host.ndim:
            np.concatenate(parts, out=host[: sum(map(len, parts))], casting="no")
        else:
            host[...] = parts[0]
        stream.copy_to_device(address, host.ctypes.data, filled)
    while size := min(filled, host.nbytes - filled):
        stream.copy_on_device(address + filled, address, size)
        filled += size


def download(stream: Stream, target: Array, source: DeviceTensor) -> None:
    """Queues a copy of as much as `target` holds."""
    if target.size:
        stream.copy_to_host(target.ctypes.data, source.buffer.address, target.nbytes)


def _rounded_up(size: int) -> int:
    """By an eighth at most, so that slowly growing batches do not allocate each time."""
    step = max(_SMALLEST, 1 << max(0, size.bit_length() - 4))
    return max(1, -(-size // step)) * step
