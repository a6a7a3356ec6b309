"""Triton's classification extension: an output becomes its best classes, as `SCORE:INDEX[:LABEL]`."""

import math

import numpy as np

from narrowcast.errors import InvalidInput
from narrowcast.registry.records import Manifest
from narrowcast.serving.binding import outer_signature, wire_shape
from narrowcast.tensors import Array


def classify(name: str, scores: Array, count: int, manifest: Manifest) -> Array:
    """Of shape [rows, count] if the output has a batch axis, else [count]. Ties go to the lower index."""
    if scores.dtype.kind in "Ob":
        raise InvalidInput(f"output {name!r} does not hold numbers, so it cannot be classified")
    rows = scores.shape[:1] if _has_rows(name, manifest) else ()
    scores = scores.reshape(*rows, math.prod(scores.shape[len(rows) :]))
    whole = scores.dtype.kind in "iu"
    scores = scores if whole else scores.astype(np.float64)
    # Both keys reverse the order without overflow, and NaN sorts last.
    best = np.argsort(~scores if whole else -scores, kind="stable")[..., :count]
    labels = manifest.options.labels.get(name, ())
    classes = []
    for score, index in zip(np.take_along_axis(scores, best, -1).flat, best.flat, strict=True):
        label = f":{labels[index]}" if index < len(labels) and labels[index] else ""
        classes.append(f"{score:{'d' if whole else 'f'}}:{index}{label}")
    return np.array(classes, object).reshape(best.shape)


def _has_rows(name: str, manifest: Manifest) -> bool:
    if manifest.options.max_batch_size is not None:
        return manifest.options.max_batch_size > 0
    outputs = outer_signature(manifest.signature, manifest.options).outputs
    shape = next(wire_shape(spec) for spec in outputs if spec.name == name)
    return len(shape) > 1 and shape[0] < 0
