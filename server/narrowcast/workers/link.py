"""The server's end of the pipes to one thread of a worker: calls, and batches on their way in and out."""

import select
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from narrowcast.errors import DeviceLost, NarrowcastError, TooLarge
from narrowcast.tensors import Array, Tensors
from narrowcast.workers import wire
from narrowcast.workers.blocks import Blocks, block_of
from narrowcast.workers.wire import Packed
from narrowcast.workers.worker import Cause, Worker

_NO_ROOM = (0, 0)


class Lost(Exception):
    """The worker ended during the call."""


class Unsent(Lost):
    """The call never reached the worker."""


class Link:
    """One call at a time. `cancel` and `retire` are for any thread."""

    def __init__(
        self, worker: Worker, inputs: Blocks, largest_answer: int, under_way: dict["Link", float]
    ) -> None:
        """It is in `under_way`, with the time of the start, during each run or load."""
        self._under_way = under_way
        self.worker, self._inputs, self._largest_answer = worker, inputs, largest_answer
        self.number, self._wire = worker.connect()
        self._sending = threading.Lock()
        self.started = 0.0  # of the run under way, if there is one
        self.cancelled_at = 0.0
        self.stalled = self.hung = (
            False  # the supervisor cancelled the latest run; it killed the worker for it
        )
        self.replayed = False  # the latest run replayed a recording
        self.engine_seconds = 0.0  # of that run
        self._run = 0
        self._held: list[Array] = []  # what the worker may be reading
        self._room: Array | None = None  # and writing
        self._room_bytes = 0

    def __del__(self) -> None:
        with suppress(AttributeError):
            self._wire.close()

    def call(self, *message: object, timeout: float | None = None) -> Any:
        """Raises the worker's error, Lost, or TimeoutError, after which the link is of no more use."""
        if message[0] in (wire.LOAD, wire.WARM_UP):
            self._under_way[self] = time.monotonic()
        try:
            self._send(message)
            if timeout is not None and not self._wire.poll(1e3 * timeout):
                raise TimeoutError
            return self._result(*self._receive())
        finally:
            self._under_way.pop(self, None)

    def warm_up(self, feeds: Tensors, batch_limit: int) -> None:
        try:
            self.call(wire.WARM_UP, self._columns([feeds]), batch_limit)
        finally:
            self._held.clear()

    def start(self, parts: Sequence[Tensors]) -> None:
        """Sends a batch, which `finish` must follow unless this raises."""
        self._run += 1
        self.cancelled_at, self.stalled = 0.0, False
        try:
            message = wire.RUN, self._run, self._columns(parts), self._new_room(self._room_bytes)
            self._under_way[self] = self.started = time.monotonic()
            self._send(message)
        except BaseException:
            self._let_go()
            raise

    def answers_within(self, seconds: float) -> bool:
        """False too if the worker has ended."""
        events = self._wire.poll(1e3 * seconds)
        return bool(events) and events[0][1] == select.POLLIN

    def finish(self) -> Tensors:
        """Large outputs are views of a block that is lent to nothing else for as long as they live."""
        try:
            kind, result = self._receive()
            if kind == wire.ROOM:
                kind, result = self._give_room(result)
            run, packed, filled, self.engine_seconds, self.replayed = self._result(kind, result)
            if run != self._run:  # an earlier one was left unfinished, and this is its caller's answer
                self.worker.kill(Cause.CRASH, "its answers were out of step")
                raise Lost
            self._room_bytes = max(filled, self._room_bytes * 7 // 8)
            room: Any = self._room
            if filled and 2 * filled < len(room):  # a small answer must not keep a large block
                room = room[:filled].copy()
            return {name: wire.unpack(one, lambda _: room) for name, one in packed.items()}
        finally:
            self._let_go()

    def cancel(self) -> None:
        """Never blocks. It may come too early for the worker, so call it again while the run lasts."""
        run = self._run
        if self.started:
            self.cancelled_at = self.cancelled_at or time.monotonic()
            self.worker.cancel(self.number, run)

    def retire(self) -> None:
        """The worker closes the predictor, after any call that is under way."""
        with self._sending:
            self._wire.outgoing.close()

    def close(self) -> None:
        """Returns once the predictor is closed."""
        self.retire()
        self._wire.incoming.read(1)

    def _send(self, message: tuple[Any, ...]) -> None:
        with self._sending:
            if self._wire.outgoing.closed:
                raise Unsent
            try:
                self._wire.send(message)
            except OSError:
                self.worker.wait()
                raise Unsent from None

    def _receive(self) -> Any:
        try:
            return self._wire.receive()
        except OSError:
            self.worker.wait()
            raise Lost from None

    def _result(self, kind: int, result: Any) -> Any:
        if kind == wire.DONE:
            return result
        if isinstance(result, DeviceLost):
            self.worker.kill(Cause.DEVICE, str(result))
            self.worker.wait()
            raise Lost
        raise type(result)(str(result))  # a copy, or its traceback would tie the tensors into a cycle

    def _let_go(self) -> None:
        self._under_way.pop(self, None)
        self.started, self._room = 0.0, None
        self._held.clear()

    def _give_room(self, size: int) -> Any:
        try:
            if size > self._largest_answer:
                raise TooLarge(f"the outputs take {size} bytes, over a quarter of --worker-memory")
            room = self._new_room(size)
        except NarrowcastError:
            self._send(_NO_ROOM)
            self._receive()
            raise
        self._send(room)
        return self._receive()

    def _new_room(self, size: int) -> tuple[int, int]:
        if size <= wire.INLINE_BYTES:
            return _NO_ROOM
        self._room = self.worker.answers.take(1 << (size - 1).bit_length())
        block = block_of(self._room)
        assert block is not None
        self.worker.share(block)
        return block.number, len(self._room)

    def _columns(self, parts: Sequence[Tensors]) -> dict[str, list[Packed]]:
        if len(parts) == 1:
            return {
                name: [wire.inline(array)] if wire.is_inline(array) else self._shared([array])
                for name, array in parts[0].items()
            }
        columns = {}
        for name in parts[0]:
            arrays = [part[name] for part in parts]
            if arrays[0].dtype.hasobject or sum([array.nbytes for array in arrays]) <= wire.INLINE_BYTES:
                columns[name] = [wire.inline(np.concatenate(arrays))]
            else:
                columns[name] = self._shared(arrays)
        return columns

    def _shared(self, arrays: list[Array]) -> list[Packed]:
        """Where they lie, if that is in shared memory already. Otherwise they are joined there."""
        if not all(map(_is_shared, arrays)):
            first = arrays[0]
            memory = self._inputs.take(sum([array.nbytes for array in arrays]))
            joined = memory.view(first.dtype).reshape(-1, *first.shape[1:])
            arrays = [np.concatenate(arrays, out=joined, casting="no")]
        self._held += arrays
        packed: list[Packed] = []
        for array in arrays:
            block = block_of(array)
            assert block is not None
            self.worker.share(block)
            place = block.number, array.ctypes.data - block.address
            packed.append((wire.type_name(array.dtype), array.shape, place))
        return packed


def _is_shared(array: Array) -> bool:
    block = block_of(array)
    return block is not None and not block.writable and array.flags.c_contiguous and array.flags.aligned
