"""What a model takes and gives, in the terms that every layer shares."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowcast.records import Record

# Host arrays by name. BF16 is ml_dtypes.bfloat16; BYTES is an object array of str on the way into an
# engine, and of str or bytes on the way out.
Array = NDArray[Any]
Tensors = dict[str, Array]

# Exporters write these for any free size, so they do not tie two axes together.
_PLACEHOLDERS = frozenset({"", "?", "*", "-1", "none", "unk", "unknown", "dynamic"})


def is_size_name(size: int | str | None) -> bool:
    """Whether all axes that are declared so must be equal."""
    return isinstance(size, str) and size.lower() not in _PLACEHOLDERS


class TensorSpec(Record):
    name: str
    datatype: str  # the protocol's name: FP32, INT64, BYTES...
    # An int is a fixed size, a str a named free size, None an unnamed one. No tuple: even the rank is free.
    shape: tuple[int | str | None, ...] | None
    optional: bool = False  # an input with a default in the graph


class IndexBound(Record):
    """Every element of an input is used as an index, so it must lie in low..high, both included."""

    input: str
    low: int
    high: int
    node: str  # where it is used, for the error message


class Signature(Record):
    """Inputs and outputs in declared order."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    bounds: tuple[IndexBound, ...] = ()


class ShapeRange(Record):
    """The shapes that an input may take: `opt` is the one to tune for."""

    min: tuple[int, ...]
    opt: tuple[int, ...]
    max: tuple[int, ...]


def join_rows(parts: Sequence[Tensors]) -> Tensors:
    """Along axis 0. A lone part is not copied."""
    if len(parts) == 1:
        return parts[0]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
