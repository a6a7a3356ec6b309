"""The second layer of the device interface, for devices that have their own memory and run asynchronously.

Such a device supplies a Stream and a Program. StreamPredictor does the rest.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from narrowcast.engines.base import Execution
from narrowcast.tensors import Array


class Buffer(NamedTuple):
    """Device memory, which lasts as long as `owner` does."""

    address: int
    owner: object


class DeviceTensor(NamedTuple):
    """Dense and row-major."""

    buffer: Buffer
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


DeviceTensors = dict[str, DeviceTensor]


class Event(Protocol):
    def synchronize(self) -> None:
        """Blocks until the work queued before the event is done. Raises if any of it failed."""


class Stream(ABC):
    """Runs work in order. Copies only queue it: their memory is in use until a later event is reached.

    A stream is made, used and closed on one thread. No size is zero.
    """

    @abstractmethod
    def allocate(self, size: int) -> Buffer:
        """Raises Exhausted or MemoryError."""

    @abstractmethod
    def allocate_host(self, size: int) -> Array:
        """Host bytes that the device can copy to and from without the host's help: pinned, on a GPU."""

    @abstractmethod
    def copy_to_device(self, target: int, source: int, size: int) -> None: ...

    @abstractmethod
    def copy_on_device(self, target: int, source: int, size: int) -> None: ...

    @abstractmethod
    def copy_to_host(self, target: int, source: int, size: int) -> None: ...

    @abstractmethod
    def record(self) -> Event: ...

    def reaches(self, array: Array) -> bool:
        """Whether the array lies in memory like `allocate_host`'s already, and so needs no copy into it."""
        return False

    def cancel(self) -> None:  # noqa: B027 (optional)
        """The one call from another thread: cuts short a launch that is under way."""

    def close(self) -> None:  # noqa: B027 (optional)
        """Called once nothing is queued."""


Replay = Callable[[], None]  # queues one run on the stream
Recorder = Callable[[DeviceTensors, DeviceTensors], Replay]


class Program(ABC):
    """A loaded graph. The predictors of a variant may share one, and call it at the same time."""

    # Whether its recorder takes shapes in any order, so that those of live traffic can be recorded too.
    records_any_shape = False

    @abstractmethod
    def launch(self, stream: Stream, inputs: DeviceTensors) -> DeviceTensors:
        """Runs after what `stream` holds. Whatever is queued on it next sees the outputs."""

    def recorder(self, stream: Stream) -> Recorder | None:
        """For a device that replays a recorded run faster than it launches one, as with CUDA graphs.

        The recorder gets inputs and outputs that never move: at warm-up, the largest first. Other streams
        may be running. It raises if those shapes cannot be recorded, and they are then launched instead;
        Unavailable means that it could be done later.
        """
        return None

    def execution(self) -> Execution:
        return Execution()
