"""How far one array is from another. Needs only numpy, so that live traffic can use it."""

import numpy as np

from narrowcast.tensors import Array


def is_float(array: Array) -> bool:
    # numpy files ml_dtypes' floats under the kind "V".
    return array.dtype.kind == "f" or "float" in array.dtype.name


def squares(reference: Array, actual: Array) -> tuple[Array, Array]:
    """The squared difference and the squared reference, by element.

    An infinity or NaN that both hold counts as zero in each. Any other makes the difference infinite.
    """
    expected, got = reference.astype(np.float64), actual.astype(np.float64)
    with np.errstate(all="ignore"):
        difference, size = np.square(got - expected), np.square(expected)
    if not np.isfinite(difference).all():
        same = (expected == got) | (np.isnan(expected) & np.isnan(got))
        difference = np.where(same, 0, np.where(np.isnan(difference), np.inf, difference))
        size = np.where(np.isfinite(size), size, 0)
    return difference, size


def norm_ratio(difference: Array, size: Array) -> Array:
    """Relative L2 error from sums of squares; absolute where the reference is all zero."""
    return np.asarray(np.sqrt(difference / np.where(size > 0, size, 1)))


def relative_error(reference: Array, actual: Array) -> float:
    """Relative L2 error for floats, the share of elements that differ for other types, and 1 where the
    shapes differ."""
    if reference.shape != actual.shape:
        return 1.0
    if not is_float(reference):
        return float(np.mean(reference != actual)) if reference.size else 0.0
    difference, size = squares(reference, actual)
    return float(norm_ratio(difference.sum(), size.sum()))
