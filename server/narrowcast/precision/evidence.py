"""The samples with fp32's answers to them, in shares that keep the search and the final check apart."""

import random
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from narrowcast.engines.ort import reference
from narrowcast.errors import InvalidInput, Refused
from narrowcast.precision.compare import is_float
from narrowcast.precision.samples import Samples
from narrowcast.tensors import Array, Tensors

FEW = 8  # with fewer requests than this, holding some out would leave both shares meaningless
_OWN_CALIBRATION = 96  # from this many, a quantizer gets a share of its own, and cannot flatter the search
_ANSWER_BYTES = 256 << 20


class Row(NamedTuple):
    feeds: Tensors
    expected: Tensors


@dataclass(frozen=True)
class Evidence:
    search: list[Row]
    held_out: list[Row]  # the same list as `search` where there are few
    calibrated_on: list[Row]  # a share of its own, or the same list as `search`
    seconds: float  # that one fp32 inference takes
    notes: tuple[str, ...]

    @property
    def calibration(self) -> list[Tensors]:
        return [row.feeds for row in self.calibrated_on]

    @property
    def few(self) -> bool:
        return self.held_out is self.search


def as_arrays(outputs: Mapping[str, object]) -> Tensors:
    """A sequence or map, which only an offline conversion meets, is compared as one row of its elements."""
    return {
        name: one if isinstance(one, np.ndarray) else _elements(one)[None, None]
        for name, one in outputs.items()
    }


def _elements(value: object) -> Array:
    if isinstance(value, dict):
        return np.array(list(value.values()))
    if isinstance(value, list) and value:
        return np.concatenate([_elements(part) for part in value])
    return np.ravel(np.asarray([] if value is None else value))


def shuffled(samples: Samples) -> list[Tensors]:
    """Files are often sorted, by class or by length."""
    return random.Random(0).sample(samples.feeds, len(samples.feeds))


def gather(
    path: Path, samples: Samples, limit: int, *, calibrate: bool = False, derived: Sequence[Tensors] = ()
) -> Evidence:
    """Runs up to `limit` samples through the upload itself. Raises Refused if generated ones do not run.

    Feeds `derived` from the samples join them, where they run.
    """
    made_up = {id(feed) for feed in (*derived, *(samples.feeds if samples.generated else ()))}
    samples = replace(samples, feeds=[*samples.feeds, *derived])
    feeds = shuffled(samples)[:limit]
    rows, seconds = _answer(path, feeds, made_up)
    rows = [row._replace(feeds=samples.as_run(row.feeds)) for row in rows]
    notes = []
    if samples.generated and len(defined := [row for row in rows if not _has_nan(row)]) >= FEW:
        rows = defined
    if any(map(_has_nan, rows)):
        notes.append("fp32 itself gives NaN on some samples; those elements only had to be NaN too")
    apart = len(rows) // 3 if calibrate and len(rows) >= _OWN_CALIBRATION else 0
    own, rows = rows[:apart], rows[apart:]
    if len(rows) < FEW:
        search = held_out = rows
    else:
        search, held_out = rows[: len(rows) // 2], rows[len(rows) // 2 :]
    return Evidence(search, held_out, own or search, seconds, tuple(notes))


def _answer(path: Path, feeds: list[Tensors], made_up: set[int]) -> tuple[list[Row], float]:
    rows: list[Row] = []
    times, size, cause = [], 0, "there are none"
    with closing(reference(path)) as predictor:
        for feed in feeds:
            start = time.perf_counter()
            try:
                rows.append(Row(feed, as_arrays(predictor.run(feed))))
            except InvalidInput as error:
                if id(feed) not in made_up:
                    raise InvalidInput(f"a sample does not run in fp32: {error}") from None
                cause = str(error)
                continue
            times.append(time.perf_counter() - start)
            size += sum(array.nbytes for array in rows[-1].expected.values())
            if size > _ANSWER_BYTES and len(rows) >= 2 * FEW:
                break
    if not rows:
        raise Refused(f"the generated inputs do not run, so real ones are needed (--samples): {cause}")
    return rows, float(np.median(times))


def _has_nan(row: Row) -> bool:
    return any(is_float(array) and np.isnan(array).any() for array in row.expected.values())
