"""Runs the samples once in fp32, and keeps what the quantizers need of the values inside the model."""

import math
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import ml_dtypes
import numpy as np
import onnx_ir as ir

from narrowcast.engines.base import Predictor
from narrowcast.engines.ort import reference
from narrowcast.graph.files import save_model
from narrowcast.precision.edits import values_of
from narrowcast.precision.int8.layers import Layer
from narrowcast.precision.int8.ranges import Range, channel_ends
from narrowcast.tensors import Array, Tensors

MAX_FEEDS = 128
MAX_SECONDS = 60
_MIN_ROWS, _MAX_ROWS = 64, 4096
_TRIAL_ROWS = 256
_KEPT_ELEMENTS = 64 << 20  # over all layers, at two bytes each


@dataclass
class Observations:
    """Both by name, so that they hold for any copy of the model."""

    drawn: dict[str, list[Array]] = field(default_factory=lambda: defaultdict(list))
    ranges: dict[str, Range] = field(default_factory=dict)  # only the finite ones

    def take_rows(self, layer: Layer) -> Array:
        """The finite input rows of a layer in random order, once. There are none inside a subgraph."""
        parts = self.drawn.pop(rows_key(layer), None) or [np.empty((0, layer.width))]
        rows = np.concatenate(parts).astype(np.float32)
        finite = np.flatnonzero(np.isfinite(rows).all(axis=1))
        return np.asarray(rows[np.random.default_rng(0).permutation(finite)])


def rows_key(layer: Layer) -> str:
    """Products of one input see the same rows; each convolution cuts its own."""
    return str(layer.node.outputs[0].name if layer.is_conv else layer.source.name)


def observe(
    model: ir.Model, feeds: Sequence[Tensors], layers: Sequence[Layer], images: Collection[ir.Value]
) -> Observations:
    """Draws input rows for `layers`, and takes the ranges of `images`, whose channels lie on axis 1."""
    seen = Observations()
    drawing = {rows_key(layer): layer for layer in layers if layer.source.graph is model.graph}
    feeds = feeds[:: math.ceil(len(feeds) / MAX_FEEDS) or 1]
    if not drawing or not feeds:
        return seen
    rows = np.clip(_KEPT_ELEMENTS // sum(layer.width for layer in drawing.values()), _MIN_ROWS, _MAX_ROWS)
    rng, deadline = np.random.default_rng(0), time.monotonic() + MAX_SECONDS
    ends: dict[str, list[Array]] = defaultdict(list)
    with TemporaryDirectory() as folder:
        probe = _probe(model, {*images, *(layer.source for layer in drawing.values())}, Path(folder))
        try:
            for feed in feeds:
                values = probe.run(feed)
                for key, layer in drawing.items():
                    drawn = layer.draw_rows(values[str(layer.source.name)], math.ceil(rows / len(feeds)), rng)
                    seen.drawn[key].append(drawn.astype(ml_dtypes.bfloat16))
                for image in images:
                    ends[str(image.name)].append(channel_ends(values[str(image.name)]))
                if time.monotonic() > deadline:
                    break
        finally:
            probe.close()
    seen.ranges = {name: found for name, each in ends.items() if (found := Range.over(each))}
    return seen


def _probe(model: ir.Model, wanted: Collection[ir.Value], folder: Path) -> Predictor:
    names = {value.name for value in wanted}
    copy = model.clone()
    copy.graph.outputs.clear()
    copy.graph.outputs.extend(value for value in values_of(copy.graph) if value.name in names)
    save_model(copy, folder / "probe.onnx")
    return reference(folder / "probe.onnx")


def split_rows(rows: Array) -> tuple[Array, Array]:
    """Rows to fit to, and others to measure on. Without samples, the latter are noise."""
    if not len(rows):
        return rows, np.random.default_rng(0).standard_normal((_MIN_ROWS, rows.shape[1]), np.float32)
    held = min(_TRIAL_ROWS, math.ceil(len(rows) / 8))
    return rows[held:] if len(rows) > 1 else rows, rows[:held]
