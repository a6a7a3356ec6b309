"""Runs a fused model beside the unfused one, in fp32 on the CPU.

The rewrites are meant to be exact by their structure. This catches one that is not.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx_ir as ir

from narrowcast.engines.ort import reference
from narrowcast.errors import InvalidInput, Refused
from narrowcast.graph.facts import declared_shape
from narrowcast.graph.files import save_model
from narrowcast.precision.compare import relative_error
from narrowcast.precision.evidence import as_arrays
from narrowcast.precision.fusion.rewrite import Fused
from narrowcast.tensors import Array, Tensors

_SAMPLES = 4
# Adding a mask of -10000 to all of a row's scores costs the unfused model itself nearly this much.
_ROUNDING = 1e-3


def difference(model: ir.Model, fused: Fused, samples: Sequence[Tensors], scratch: Path) -> str | None:
    """How the two differ, on some samples and at other shapes and masks. None if they agree."""
    requests = [*samples[:_SAMPLES], *_reshaped(model, samples[0]), *_remasked(samples[0], fused.masks)]
    try:
        expected, actual = (_answers(one, requests, scratch) for one in (model, fused.model))
    except Refused as refusal:
        return f"they do not load on the CPU: {refusal}"
    if not any(isinstance(answer, dict) for answer in expected):
        return "no sample runs"
    for wanted, got in zip(expected, actual, strict=True):
        if isinstance(wanted, InvalidInput):
            continue
        if isinstance(got, InvalidInput):
            return f"they fail on a request that the upload answers: {got}"
        for name, array in wanted.items():
            if not (error := _error(array, got[name])) <= _ROUNDING:
                return f"in fp32 they change {name!r} by {error:.3g}"
    return None


def _answers(model: ir.Model, requests: list[Tensors], scratch: Path) -> list[Tensors | InvalidInput]:
    answers: list[Tensors | InvalidInput] = []
    with TemporaryDirectory(dir=scratch) as folder:
        save_model(model, Path(folder, "model.onnx"))
        with closing(reference(Path(folder, "model.onnx"))) as predictor:
            for feeds in requests:
                try:
                    answers.append(as_arrays(predictor.run(feeds)))
                except InvalidInput as error:
                    answers.append(InvalidInput(str(error)))  # its traceback would hold the session
    return answers


def _error(expected: Array, actual: Array) -> float:
    """Where the unfused model gives NaN, as some do for a row with no token, any answer will do."""
    if expected.dtype.kind == "f" and expected.shape == actual.shape:
        actual = np.where(np.isnan(expected), expected, actual)
    return relative_error(expected, actual)


def _reshaped(model: ir.Model, sample: Tensors) -> Iterator[Tensors]:
    """Three times the rows, and then shorter too, on whichever axes are free."""
    free = {
        value.name: [not isinstance(size, int) for size in declared_shape(value) or ()]
        for value in model.graph.inputs
    }

    def changed(name: str, array: Array, share: float) -> Array:
        for axis, (size, is_free) in enumerate(zip(array.shape, free[name], strict=False)):
            if is_free and size:
                places = range(3 * size) if axis == 0 else range(max(int(size * share), 1))
                array = array.take(places, axis, mode="wrap")
        return array

    for share in (1, 0.6):
        yield {name: changed(name, array, share) for name, array in sample.items()}


def _remasked(sample: Tensors, masks: Collection[str]) -> Iterator[Tensors]:
    """With holes, with padding on the left, with nothing, and with values other than 0 and 1."""
    varied = {name: array for name, array in sample.items() if name in masks and array.ndim and array.size}
    for kind in range(4) if varied else ():
        feeds = dict(sample)
        for name, array in varied.items():
            at = np.arange(array.shape[-1])
            pattern = (at % 3 > 0, at > at.mean(), at < 0, at % 3)[kind]
            feeds[name] = np.broadcast_to(pattern, array.shape).astype(array.dtype)
        yield feeds
