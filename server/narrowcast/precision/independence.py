"""Whether requests may share a batch: only if no row's result can depend on another row.

The graph's structure must show it, and an experiment must then agree.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx_ir as ir

from narrowcast.engines.base import Predictor
from narrowcast.engines.ort import reference
from narrowcast.errors import InvalidInput, NarrowcastError
from narrowcast.graph.facts import Facts
from narrowcast.graph.files import load_model, save_model
from narrowcast.graph.rows import BATCH, BATCH_SIZES, Coupled, RowTracker, request_values
from narrowcast.graph.walk import add_tap, inline_functions
from narrowcast.precision.compare import is_float, relative_error
from narrowcast.precision.samples import Samples
from narrowcast.tensors import Array, Signature, Tensors

ROUNDING = 1e-3  # kernels differ by batch size, and in a quantized model that moves some values a whole step
LOUDNESS = 300
_TOGETHER = ((0, 1), (2, 0, 1))  # the rows of one batch of each of BATCH_SIZES, in changing places


def batching_obstacle(path: Path, signature: Signature, samples: Samples) -> str | None:
    """Why the model's requests must run one at a time, or None if its rows are independent. Never raises."""
    for role, specs in (("input", signature.inputs), ("output", signature.outputs)):
        for spec in specs:
            if spec.optional:
                return f"input {spec.name!r} is optional"
            # An output's rank is often not declared, and the runs below show it.
            if (spec.shape is not None or role == "input") and isinstance((spec.shape or (1,))[0], int):
                return f"{role} {spec.name!r} has no free first axis"
    if not signature.inputs:
        return "the model has no inputs"
    try:
        _prove(load_model(path), _rows(samples))
    except Coupled as reason:
        return str(reason)
    except Exception as error:  # whatever went wrong, the model still serves without batching
        cause = error if isinstance(error, NarrowcastError) else type(error).__name__
        return f"a trial batch failed: {cause}"
    return None


def rows_hold(predictor: Predictor, samples: Samples, tolerance: float) -> bool:
    """Whether a loaded variant gives each row the same result, within `tolerance`, in any company."""
    try:
        rows = _rows(samples)
        batches = [predictor.run(_joined([rows[index] for index in order])) for order in _TOGETHER]
        _experiment(predictor.run, rows, batches, tolerance)
    except (Coupled, NarrowcastError):
        return False
    return True


def _prove(model: ir.Model, rows: list[Tensors]) -> None:
    inline_functions(model)
    for value in model.graph.inputs:
        assert value.shape is not None
        free = (
            dim if isinstance(dim, int) or dim.value else f"{value.name}.{i}"
            for i, dim in enumerate(value.shape)
        )
        value.shape = ir.Shape([BATCH, *list(free)[1:]])
    facts = Facts(model)
    graph, names = model.graph, [value.name or "" for value in model.graph.outputs]
    held, sized = request_values(facts)

    # The probe also returns the shape of every request value, and all that is computed from shapes.
    probe = model.clone()
    watched: dict[ir.Value, str] = {}
    originals = [*graph.inputs, *(value for node in graph for value in node.outputs)]
    copies = [*probe.graph.inputs, *(value for node in probe.graph for value in node.outputs)]
    for value, copy in zip(originals, copies, strict=True):
        if copy.producer() is not None:
            copy.shape = None  # a shape left by a trace must not be folded into the answer
        is_tensor = isinstance(facts.type(value), ir.TensorType | None)
        if value.name and is_tensor and (value in held or value in sized):
            watched[value] = f"narrowcast.probe.{len(watched)}"
            op = "Shape" if value in held else "Identity"
            probe.graph.outputs.append(add_tap(probe.graph, op, copy, watched[value]))
    probe.opset_imports.setdefault("", 13)

    with TemporaryDirectory(prefix="narrowcast-") as folder:
        save_model(probe, path := Path(folder, "model.onnx"))
        predictor = reference(path, tapped=True)

        def run(feeds: Tensors) -> Tensors:
            return {name: array for name, array in predictor.run(feeds).items() if name in names}

        try:
            runs = [predictor.run(_joined([rows[index] for index in order])) for order in _TOGETHER]
            seen = {value: [outputs[name] for outputs in runs] for value, name in watched.items()}
            shapes = {
                value: [tuple(array.tolist()) if value in held else array.shape for array in arrays]
                for value, arrays in seen.items()
            }
            RowTracker(facts, shapes, {value: seen[value] for value in seen.keys() & sized}).check()
            _experiment(run, rows, runs, ROUNDING)
        finally:
            predictor.close()


def _rows(samples: Samples) -> list[Tensors]:
    """Single rows of one shape, as many as the largest trial batch needs."""
    by_shape: dict[object, list[Tensors]] = defaultdict(list)
    for feed in samples.feeds:
        if not all(array.ndim and len(array) for array in feed.values()):
            raise Coupled("a sample has no rows")
        row = {name: array[:1] for name, array in feed.items()}
        by_shape[tuple(array.shape for array in row.values())].append(row)
    if not by_shape:
        raise Coupled("there are no samples to try")
    rows = max(by_shape.values(), key=len)
    return [rows[index % len(rows)] for index in range(max(BATCH_SIZES))]


def _joined(rows: Sequence[Tensors]) -> Tensors:
    return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}


def _experiment(
    run: Callable[[Tensors], Tensors], rows: list[Tensors], batches: list[Tensors], tolerance: float
) -> None:
    alone = [run(row) for row in rows]
    trials: list[tuple[Sequence[int], Tensors]] = list(zip(_TOGETHER, batches, strict=True))
    if any(map(is_float, rows[1].values())):
        try:
            loud = {name: _louder(array) for name, array in rows[1].items()}
            trials.append(((-1, 0), run(_joined([loud, rows[0]]))))
        except InvalidInput:
            pass  # the model takes no such row, and a batch that fails is run again row by row
    for order, outputs in trials:
        for place, index in enumerate(order):
            for name, expected in alone[index].items() if index >= 0 else ():
                actual = outputs[name]
                if actual.shape != (len(order), *expected.shape[1:]) or expected.shape[:1] != (1,):
                    raise Coupled(f"output {name!r} does not have one row for each input row")
                if not _difference(expected, actual[place : place + 1]) <= tolerance:
                    raise Coupled(f"output {name!r} changes with the other rows of its batch")


def _louder(array: Array) -> Array:
    if not is_float(array):
        return array
    largest = float(np.finfo(np.float16).max) if array.dtype == np.float16 else 1e38
    with np.errstate(over="ignore"):
        return np.clip(array.astype(np.float64) * LOUDNESS, -largest, largest).astype(array.dtype)


def _difference(expected: Array, actual: Array) -> float:
    if not is_float(expected):
        return float(np.mean(expected != actual)) if expected.size else 0.0
    finite = np.isfinite(expected)
    if not np.array_equal(finite, np.isfinite(actual)):
        return np.inf
    return relative_error(expected[finite], actual[finite])
