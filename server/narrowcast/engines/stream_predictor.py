"""The predictor of every asynchronous device: gather, copy in, run or replay, copy out."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from narrowcast.engines.base import Execution, Predictor, RunPlan
from narrowcast.engines.buckets import bucket
from narrowcast.engines.buffers import Buffers, Slot, download, upload
from narrowcast.engines.failures import cause_of, device_failure, load_failure, run_failure
from narrowcast.engines.recordings import Recording, Recordings, Shapes
from narrowcast.engines.streams import DeviceTensors, Program, Recorder, Stream
from narrowcast.errors import DeviceLost, Exhausted, Refused, Unavailable
from narrowcast.tensors import Array, Tensors

log = logging.getLogger(__name__)

MAX_RECORDED_ROWS = 64  # launching is cheap beside the arithmetic of a larger batch
_MAX_RECORDED_BYTES = 64 << 20  # of inputs, whose buffers a recording holds on to
_REPLAY_TOLERANCE = 0.02  # a replay may pick other kernels, which round 16-bit values differently

_Columns = dict[str, list[Array]]  # each input's parts
_T = TypeVar("_T")


class StreamPredictor(Predictor):
    """Owns a stream, its buffers and the one thread that uses them.

    With two of them on a device, one batch is gathered and copied while another computes.
    """

    def __init__(
        self, new_stream: Callable[[], Stream], program: Program, plan: RunPlan, place: int = 0
    ) -> None:
        self.place = place
        self.batches = self.replays = 0
        self._program = program
        self._plan = plan
        self._recorder: Recorder | None = None
        self._recordings = Recordings()
        self._most_rows = 0  # up to which a batch is padded; none where rows may depend on each other
        self._thread = ThreadPoolExecutor(1, "narrowcast-stream")
        try:
            self._stream = self._on_thread(new_stream)
        except Exception as error:
            raise load_failure(error, plan.engine) from None
        self._inputs, self._outputs = Buffers(self._stream), Buffers(self._stream)

    @property
    def recorded_shapes(self) -> list[dict[str, tuple[int, ...]]]:
        return [dict(shapes) for shapes in sorted(self._recordings.kept)]

    def run(self, feeds: Tensors) -> Tensors:
        return self.run_batch([feeds])

    def run_batch(self, parts: Sequence[Tensors]) -> Tensors:
        return self._on_thread(lambda: self._run(parts))

    def warm_up(self, feeds: Tensors, batch_limit: int) -> None:
        self.run(feeds)
        self._on_thread(lambda: self._record_first(feeds, batch_limit))

    def cancel(self) -> None:
        self._stream.cancel()

    def execution(self) -> Execution:
        return self._on_thread(self._program.execution)

    def close(self) -> None:
        def release() -> None:
            self._recorder, self._recordings = None, Recordings()
            del self._inputs, self._outputs, self._program
            self._stream.close()
            del self._stream

        if hasattr(self, "_stream"):
            self._on_thread(release)
            self._thread.shutdown()

    def _on_thread(self, work: Callable[[], _T]) -> _T:
        return self._thread.submit(work).result()

    def _run(self, parts: Sequence[Tensors]) -> Tensors:
        columns = {name: [part[name] for part in parts] for name in sorted(parts[0])}
        exact = _shapes_of(columns)
        sizes = self._plan.row_sizes
        shapes = self._padded(exact) if not sizes or sizes.cover(parts[0]) else exact
        self.batches += 1
        try:
            recording = self._recordings.kept.get(shapes)
            if recording is None and self._is_due(shapes, columns):
                recording = self._try_recording(shapes, columns)
            if recording is None:
                return self._launch(self._slots(exact, columns), columns)
            self.replays += 1
            return self._replay(recording, columns, exact[0][1][0] if shapes != exact else None)
        except Exception as error:
            raise self._after_failure() or run_failure(error, parts[0]) from None

    def _after_failure(self) -> DeviceLost | None:
        """Queued copies must end before the buffers are used again. The wait also shows a dead device,
        which a library that met it first may have reported as a failure of its own.
        """
        try:
            self._stream.record().synchronize()
        except Exception as error:
            if isinstance(failure := device_failure(error), DeviceLost):
                return failure
        return None

    def _padded(self, shapes: Shapes) -> Shapes:
        """With as many rows as a recording for them would have."""
        counts = {shape[0] if shape else 0 for _, shape in shapes}
        if len(counts) != 1 or not 0 < (rows := counts.pop()) <= self._most_rows:
            return shapes
        return tuple((name, (min(bucket(rows), self._most_rows), *shape[1:])) for name, shape in shapes)

    def _slots(self, shapes: Shapes, columns: _Columns) -> dict[str, Slot]:
        return {name: self._inputs.slot(name, columns[name][0].dtype, shape) for name, shape in shapes}

    def _launch(self, slots: dict[str, Slot], columns: _Columns) -> Tensors:
        for name, slot in slots.items():
            upload(self._stream, slot, columns[name])
        outputs = self._program.launch(self._stream, _on_device(slots))
        targets = {name: self._outputs.host(name, one.dtype, one.shape) for name, one in outputs.items()}
        return self._collect(targets, outputs)

    def _replay(self, recording: Recording, columns: _Columns, rows: int | None = None) -> Tensors:
        for name, slot in recording.inputs.items():
            upload(self._stream, slot, columns[name])
        recording.replay()
        targets = {
            name: slot.host if rows is None or name in self._plan.guards else slot.host[:rows]
            for name, slot in recording.outputs.items()
        }
        return self._collect(targets, _on_device(recording.outputs))

    def _collect(self, targets: Tensors, outputs: DeviceTensors) -> Tensors:
        for name, target in targets.items():
            download(self._stream, target, outputs[name])
        self._stream.record().synchronize()
        return {name: target.copy() for name, target in targets.items()}

    def _record_first(self, feeds: Tensors, batch_limit: int) -> None:
        """Records the shapes of `feeds`; where rows are independent, at each bucket of rows instead."""
        self._recordings = Recordings()
        self._most_rows = min(batch_limit, MAX_RECORDED_ROWS) if batch_limit > 1 else 0
        self._recorder = None if self._plan.replay_obstacle else self._program.recorder(self._stream)
        if self._recorder is None:
            return
        counts = {min(bucket(rows), self._most_rows) for rows in range(1, self._most_rows + 1)}
        first = {name: array[:1] for name, array in feeds.items()} if counts else feeds
        pending = sorted(counts) or [1]
        while pending:
            columns = {name: [first[name]] * pending[-1] for name in sorted(first)}
            try:
                if _is_recordable(columns):
                    self._record(_shapes_of(columns), columns)
            except Unavailable:
                continue
            except Exception as error:
                cause = self._why_not_recorded(error)
                log.info("no graph was recorded for %s: %s", dict(_shapes_of(columns)), cause)
                if not isinstance(cause, Exhausted):  # fewer rows would fare no better
                    break
            pending.pop()
        if not (self._recordings.kept and self._program.records_any_shape):
            self._recorder = None

    def _is_due(self, shapes: Shapes, columns: _Columns) -> bool:
        too_many = self._most_rows and any(shape[:1] > (self._most_rows,) for _, shape in shapes)
        return bool(
            self._recorder and not too_many and _is_recordable(columns) and self._recordings.missed(shapes)
        )

    def _try_recording(self, shapes: Shapes, columns: _Columns) -> Recording | None:
        try:
            return self._record(shapes, columns)
        except Exception as error:
            log.debug("%s was not recorded: %s", shapes, self._why_not_recorded(error))
            return None

    def _why_not_recorded(self, error: Exception) -> Exception:
        if lost := self._after_failure():
            raise lost from None
        return (device_failure(error) or Refused(cause_of(error))).with_traceback(None)

    def _record(self, shapes: Shapes, columns: _Columns) -> Recording:
        """Records on other values than the batch's, and then holds a replay of the batch to a launch."""
        assert self._recorder
        inputs = self._slots(shapes, columns)
        expected = self._launch(inputs, columns)
        outputs = {name: self._outputs.slot(name, one.dtype, one.shape) for name, one in expected.items()}
        self._overwrite(inputs, {name: _other_values(slot.host) for name, slot in inputs.items()})
        recording = Recording(inputs, outputs, self._recorder(_on_device(inputs), _on_device(outputs)))
        # Or a replay that wrote nothing would pass.
        self._overwrite(outputs, {name: np.zeros_like(one) for name, one in expected.items()})
        for name, actual in self._replay(recording, columns).items():
            if not replay_agrees(expected[name], actual):
                raise Refused(f"a replay gives another {name!r} than a launch")
        self._recordings.keep(shapes, recording)
        return recording

    def _overwrite(self, slots: dict[str, Slot], values: Tensors) -> None:
        for name, slot in slots.items():
            upload(self._stream, slot, [values[name]])
        self._stream.record().synchronize()


def replay_agrees(expected: Array, actual: Array) -> bool:
    """NaN never does: a batch that gives it shows nothing."""
    wanted, got = expected.astype(np.float32), actual.astype(np.float32)
    differ = wanted != got
    error = np.linalg.norm(got[differ] - wanted[differ])
    return bool(error <= _REPLAY_TOLERANCE * np.linalg.norm(wanted[np.isfinite(wanted)]))


def _other_values(array: Array) -> Array:
    """One row. Integers may be indices, and only zero is sure to be in range."""
    return np.full_like(array[:1] if array.ndim else array, 0 if array.dtype.kind in "biu" else 0.5)


def _is_recordable(columns: _Columns) -> bool:
    sizes = [sum(part.nbytes for part in parts) for parts in columns.values()]
    return all(sizes) and sum(sizes) <= _MAX_RECORDED_BYTES


def _shapes_of(columns: _Columns) -> Shapes:
    return tuple(
        (name, (sum(map(len, parts)), *parts[0].shape[1:]) if len(parts) > 1 else parts[0].shape)
        for name, parts in columns.items()
    )


def _on_device(slots: dict[str, Slot]) -> DeviceTensors:
    return {name: slot.device for name, slot in slots.items()}
