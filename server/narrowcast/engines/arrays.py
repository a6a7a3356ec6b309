"""Host arrays, as the runtimes need them."""

import ml_dtypes
import numpy as np

from narrowcast.tensors import Array

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def dense(array: Array) -> Array:
    """The array itself, or a copy if a kernel could not read it through a plain pointer."""
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy()
