"""The predictor of every asynchronous device: gather, copy in, run or replay, copy out."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple, TypeVar

import numpy as np

from narrowcast.engines.base import Execution, Predictor, RunPlan
from narrowcast.engines.buffers import Buffers, Slot, download, upload
from narrowcast.engines.failures import load_failure, run_failure
from narrowcast.engines.gate import Gate
from narrowcast.engines.streams import DeviceTensors, Program, Replay, Stream
from narrowcast.errors import DeviceLost, Refused
from narrowcast.tensors import Array, Tensors

log = logging.getLogger(__name__)

# Recording a CUDA graph fails if any other thread of the process touches a GPU meanwhile.
GATE = Gate()
MAX_RECORDED_ROWS = 64  # launching is cheap beside the arithmetic of a larger batch
_REPLAY_TOLERANCE = 0.02  # a replay may pick other kernels, which round 16-bit values differently

_Shapes = dict[str, tuple[int, ...]]
_T = TypeVar("_T")


class _Recording(NamedTuple):
    inputs: dict[str, Slot]
    outputs: dict[str, Slot]
    replay: Replay


class StreamPredictor(Predictor):
    """Owns a stream, its buffers and the one thread that uses them.

    With two of them on a device, one batch is gathered and copied while another computes.
    """

    def __init__(
        self, new_stream: Callable[[], Stream], program: Program, plan: RunPlan, place: int = 0
    ) -> None:
        self.place = place
        self._program = program
        self._plan = plan
        self._recordings: list[_Recording] = []  # the smallest first
        self._pads = False
        self._thread = ThreadPoolExecutor(1, "narrowcast-stream")
        try:
            self._stream = self._on_thread(new_stream)
        except Exception as error:
            raise load_failure(error, plan.engine) from None
        self._inputs, self._outputs = Buffers(self._stream), Buffers(self._stream)

    @property
    def recorded_shapes(self) -> list[_Shapes]:
        return [{name: slot.host.shape for name, slot in one.inputs.items()} for one in self._recordings]

    def run(self, feeds: Tensors) -> Tensors:
        return self.run_batch([feeds])

    def run_batch(self, parts: Sequence[Tensors]) -> Tensors:
        return self._on_thread(lambda: self._run(parts))

    def warm_up(self, feeds: Tensors, batch_limit: int) -> None:
        self.run(feeds)
        try:
            self._thread.submit(self._record, feeds, batch_limit).result()
        except Exception as error:
            failure = load_failure(error, self._plan.engine)
            if isinstance(failure, DeviceLost):
                raise failure from None
            log.info("the model runs without recorded graphs: %s", failure)

    def execution(self) -> Execution:
        return self._on_thread(self._program.execution)

    def close(self) -> None:
        def release() -> None:
            self._recordings = []
            del self._inputs, self._outputs, self._program
            self._stream.close()
            del self._stream

        if hasattr(self, "_stream"):
            self._on_thread(release)
            self._thread.shutdown()

    def _on_thread(self, work: Callable[[], _T]) -> _T:
        with GATE.shared():
            return self._thread.submit(work).result()

    def _run(self, parts: Sequence[Tensors]) -> Tensors:
        columns = {name: [part[name] for part in parts] for name in parts[0]}
        shapes = {name: _joined_shape(arrays) for name, arrays in columns.items()}
        try:
            for recording in self._recordings:
                if self._fits(shapes, recording):
                    return self._replay(recording, columns)
            slots = {name: self._inputs.slot(name, columns[name][0].dtype, shapes[name]) for name in columns}
            return self._launch(slots, columns)
        except Exception as error:
            with suppress(Exception):  # queued copies must end before the buffers are used again
                self._stream.record().synchronize()
            raise run_failure(error, parts[0]) from None

    def _fits(self, shapes: _Shapes, recording: _Recording) -> bool:
        if shapes.keys() != recording.inputs.keys():
            return False
        pairs = [(shape, recording.inputs[name].host.shape) for name, shape in shapes.items()]
        if not self._pads:
            return all(shape == recorded for shape, recorded in pairs)
        rows = {shape[:1] for shape, _ in pairs}
        return len(rows) == 1 and all(
            shape[1:] == recorded[1:] and (0,) < shape[:1] <= recorded[:1] for shape, recorded in pairs
        )

    def _launch(self, slots: dict[str, Slot], columns: dict[str, list[Array]]) -> Tensors:
        for name, slot in slots.items():
            upload(self._stream, slot, columns[name])
        outputs = self._program.launch(self._stream, _on_device(slots))
        targets = {name: self._outputs.host(name, one.dtype, one.shape) for name, one in outputs.items()}
        return self._collect(targets, outputs)

    def _replay(self, recording: _Recording, columns: dict[str, list[Array]]) -> Tensors:
        for name, slot in recording.inputs.items():
            upload(self._stream, slot, columns[name])
        recording.replay()
        targets = {name: slot.host for name, slot in recording.outputs.items()}
        if self._pads:
            rows = sum(map(len, next(iter(columns.values()))))
            targets |= {name: host[:rows] for name, host in targets.items() if name not in self._plan.guards}
        return self._collect(targets, _on_device(recording.outputs))

    def _collect(self, targets: Tensors, outputs: DeviceTensors) -> Tensors:
        for name, target in targets.items():
            download(self._stream, target, outputs[name])
        self._stream.record().synchronize()
        return {name: target.copy() for name, target in targets.items()}

    def _record(self, feeds: Tensors, batch_limit: int) -> None:
        """Records the shapes of `feeds`; where rows are independent, at each power of two instead."""
        with GATE.shared():
            self._recordings = []
            recorder = self._program.recorder(self._stream)
        if recorder is None:
            return
        self._pads = batch_limit > 1
        recordings, checks = [], []
        for batch in _batches(feeds, min(batch_limit, MAX_RECORDED_ROWS)) if self._pads else [feeds]:
            columns = {name: [array] for name, array in batch.items()}
            with GATE.shared():
                inputs = {name: self._inputs.slot(name, one.dtype, one.shape) for name, one in batch.items()}
                expected = self._launch(inputs, columns)
                outputs = {name: self._outputs.slot(name, a.dtype, a.shape) for name, a in expected.items()}
            with GATE.alone():
                recordings.append(
                    _Recording(inputs, outputs, recorder(_on_device(inputs), _on_device(outputs)))
                )
            checks.append((columns, expected))
        with GATE.shared():  # only now, in case a later recording disturbed an earlier one
            for recording, (columns, expected) in zip(recordings, checks, strict=True):
                self._verify(recording, columns, expected)
        self._recordings = recordings[::-1]

    def _verify(self, recording: _Recording, columns: dict[str, list[Array]], expected: Tensors) -> None:
        for slot in recording.outputs.values():  # or a replay that wrote nothing would pass
            upload(self._stream, slot, [np.zeros_like(slot.host)])
        for name, actual in self._replay(recording, columns).items():
            wanted = expected[name].astype(np.float64)
            if not np.linalg.norm(actual.astype(np.float64) - wanted) <= _REPLAY_TOLERANCE * np.linalg.norm(
                wanted
            ):
                raise Refused(f"a replay gives another {name!r} than a launch")


def _joined_shape(arrays: Sequence[Array]) -> tuple[int, ...]:
    first = arrays[0]
    return first.shape if len(arrays) == 1 else (sum(map(len, arrays)), *first.shape[1:])


def _on_device(slots: dict[str, Slot]) -> DeviceTensors:
    return {name: slot.device for name, slot in slots.items()}


def _batches(feeds: Tensors, limit: int) -> list[Tensors]:
    """The feeds with their rows repeated up to each size, the largest first."""
    sizes = sorted({limit, *(1 << power for power in range(limit.bit_length()))}, reverse=True)
    return [{name: array[np.arange(rows) % len(array)] for name, array in feeds.items()} for rows in sizes]
