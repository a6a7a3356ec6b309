"""A worker's program: it opens one device, and runs what the server sends."""

import logging
import mmap
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress

import numpy as np

from narrowcast import errors
from narrowcast.engines.base import Device, Graph, Predictor
from narrowcast.engines.devices import open_device
from narrowcast.engines.failures import device_failure
from narrowcast.engines.plugins import report_broken
from narrowcast.engines.wrapper import innermost
from narrowcast.errors import Cancelled, DeviceLost, NarrowcastError
from narrowcast.logs import configure_logging
from narrowcast.memory import collect_rarely, keep_large_buffers, return_free_memory
from narrowcast.processes import die_with_parent, forbid_core_dumps
from narrowcast.tensors import Array, Tensors
from narrowcast.workers import wire
from narrowcast.workers.wire import Facts, Packed, Terms, Wire

_log = logging.getLogger("narrowcast.workers.host")  # its own name is __main__

_Columns = dict[str, list[Packed]]  # each input, whole or in parts
_Room = tuple[int, int]  # the number of a block for the outputs, and how much of it they may fill


class _Mappings:
    """The server's blocks. Those for inputs are read-only, unless the device has to pin them."""

    def __init__(self, device: Callable[[], Device]) -> None:
        self._device = device
        self._changed = threading.Condition()
        self._arrived: dict[int, tuple[int, bool]] = {}
        self._mapped: dict[int, Array] = {}
        self._unpin: dict[int, Callable[[], None]] = {}

    def add(self, number: int, descriptor: int, writable: bool) -> None:
        with self._changed:
            self._arrived[number] = descriptor, writable
            self._changed.notify_all()

    def drop(self, number: int) -> None:
        with self._changed:
            self._mapped.pop(number, None)
            if number in self._arrived:
                os.close(self._arrived.pop(number)[0])
            if unpin := self._unpin.pop(number, None):
                threading.Thread(target=unpin, daemon=True).start()  # it may wait for the device

    def get(self, number: int) -> Array:
        if (memory := self._mapped.get(number)) is not None:
            return memory
        with self._changed:  # its notice was sent before the call, but by another way
            self._changed.wait_for(lambda: number in self._arrived or number in self._mapped)
            if number not in self._mapped:
                self._mapped[number] = self._map(number, *self._arrived[number])
                os.close(self._arrived.pop(number)[0])
            return self._mapped[number]

    def _map(self, number: int, descriptor: int, writable: bool) -> Array:
        pins = self._device().pins_inputs and not writable
        access = mmap.ACCESS_WRITE if writable or pins else mmap.ACCESS_READ
        memory = np.frombuffer(mmap.mmap(descriptor, 0, access=access), np.uint8)
        memory.flags.writeable = writable
        if pins and (unpin := self._device().pin(memory)):
            self._unpin[number] = unpin
        return memory


class _Host:
    device: Device

    def __init__(self) -> None:
        self.links: dict[int, _Link] = {}
        self.mappings = _Mappings(lambda: self.device)

    def follow(self, notices: socket.socket) -> None:
        """Returns when the server has gone."""
        while True:
            data, descriptors, *_ = socket.recv_fds(notices, wire.NOTICE.size, 2)
            if not data:
                return
            kind, number, value = wire.NOTICE.unpack(data)
            if kind == wire.LINK:
                self.links[number] = _Link(self, number, Wire(*descriptors))
                threading.Thread(target=self.links[number].serve, name="predictor", daemon=True).start()
            elif kind == wire.BLOCK:
                self.mappings.add(number, descriptors[0], bool(value))
            elif kind == wire.DROP:
                self.mappings.drop(number)
            elif link := self.links.get(number):
                link.cancel(value)


class _Link:
    """Answers the calls on one pair of pipes, and closes its predictors when the server closes those."""

    def __init__(self, host: _Host, number: int, pipes: Wire) -> None:
        self._host, self._number, self._wire = host, number, pipes
        self._memory = host.mappings.get
        self.predictors: list[Predictor] = []
        self._engine: Predictor | None = None  # inside the wrappers
        self._lock = threading.Lock()  # so that a late cancellation cannot reach the next run
        self._running = self._cancelled = 0  # the numbers of runs

    def serve(self) -> None:
        calls: dict[int, Callable[..., object]] = {
            wire.OPEN: self._open,
            wire.ASK: lambda method, *arguments: getattr(self._host.device, method)(*arguments),
            wire.LOAD: self._load,
            wire.ADOPT: self._adopt,
            wire.WARM_UP: self._warm_up,
            wire.RUN: self._run,
        }
        with closing(self._wire), suppress(OSError):
            try:
                while True:
                    kind, *arguments = self._wire.receive()
                    try:
                        reply = wire.DONE, calls[kind](*arguments)
                    except BaseException as error:
                        reply = wire.FAILED, _explained(error)
                    self._wire.send(reply)
                    del reply, arguments
            finally:
                self._close()

    def cancel(self, run: int) -> None:
        with self._lock:
            if run == self._running:
                self._cancelled = run
                try:
                    self.predictors[0].cancel()
                except Exception:
                    _log.exception("could not cancel a run")

    def _open(self, terms: Terms, first: bool) -> Facts:
        if first:
            report_broken()
        device = open_device(terms.device, threads=terms.threads, gpu_memory=terms.gpu_memory)
        self._host.device = device
        facts = Facts(device.name, device.reason, device.slots, device.batch_bytes, device.fingerprint())
        collect_rarely()
        return facts

    def _load(self, graph: Graph, count: int | None) -> list[int]:
        self.predictors = list(self._host.device.load_pool(graph, count))
        return [predictor.place for predictor in self.predictors]

    def _adopt(self, loader: int) -> None:
        self.predictors = [self._host.links[loader].predictors.pop(0)]
        self._engine = innermost(self.predictors[0])

    def _warm_up(self, columns: _Columns, batch_limit: int) -> None:
        self.predictors[0].warm_up(self._parts(columns)[0], batch_limit)
        return_free_memory()

    def _run(
        self, run: int, columns: _Columns, room: _Room
    ) -> tuple[int, dict[str, Packed], int, float, bool]:
        """The run's number, its outputs, the room that they fill, its time, and whether it was a replay."""
        predictor, parts = self.predictors[0], self._parts(columns)
        replays = getattr(self._engine, "replays", 0)
        self._running, started = run, time.monotonic()
        try:
            outputs = predictor.run(parts[0]) if len(parts) == 1 else predictor.run_batch(parts)
        except Exception as error:
            if self._cancelled == run and not isinstance(error, DeviceLost):
                raise Cancelled("the run was cut short") from None
            raise
        finally:
            with self._lock:
                self._running = 0
        seconds = time.monotonic() - started
        return run, *self._pack(outputs, room), seconds, getattr(self._engine, "replays", 0) != replays

    def _parts(self, columns: _Columns) -> list[Tensors]:
        """One, unless an input was left in its callers' own blocks."""
        whole, apart = {}, {}
        for name, column in columns.items():
            if len(column) == 1:
                whole[name] = wire.unpack(column[0], self._memory)
            else:
                apart[name] = [wire.unpack(packed, self._memory) for packed in column]
        if not apart:
            return [whole]
        parts, start = [], 0
        for index, leader in enumerate(next(iter(apart.values()))):
            rows = slice(start, start := start + len(leader))
            parts.append(
                {name: apart[name][index] if name in apart else whole[name][rows] for name in columns}
            )
        return parts

    def _pack(self, outputs: Tensors, room: _Room) -> tuple[dict[str, Packed], int]:
        needed = sum([wire.aligned(array.nbytes) for array in outputs.values() if not wire.is_inline(array)])
        if needed > room[1]:
            self._wire.send((wire.ROOM, needed))
            if (room := self._wire.receive())[1] < needed:
                raise Cancelled("the server has no room for the outputs")
        packed, offset = {}, 0
        for name, array in outputs.items():
            if wire.is_inline(array):
                packed[name] = wire.inline(array)
            else:
                packed[name] = wire.type_name(array.dtype), array.shape, (room[0], offset)
                wire.unpack(packed[name], self._memory)[...] = array
                offset += wire.aligned(array.nbytes)
        return packed, needed

    def _close(self) -> None:
        self._engine = None
        if self.predictors:
            while self.predictors:
                self.predictors.pop().close()
            return_free_memory()
        del self._host.links[self._number]


def _explained(error: BaseException) -> NarrowcastError:
    """As one of our own classes: the server must not have to import a plug-in to read it."""
    known = device_failure(error) if isinstance(error, Exception) else None
    if known is None:
        _log.error("the engine failed", exc_info=error)
        return NarrowcastError(f"the engine failed: {error}")
    kind: type[NarrowcastError] = next(
        one for one in type(known).__mro__ if one.__module__ == errors.__name__
    )
    return kind(str(known))


def main() -> None:
    die_with_parent()
    forbid_core_dumps()
    keep_large_buffers()
    configure_logging(os.environ.get("NARROWCAST_LOG_FORMAT", "text"))
    try:
        _Host().follow(socket.socket(fileno=int(sys.argv[1])))
    except ConnectionError:
        pass
    except Exception:
        _log.exception("the worker failed")
    os._exit(1)  # an engine that hangs would hold up an ordinary exit


if __name__ == "__main__":
    main()
