"""Looks for NaN and infinity at the speed of memory, since every lowered request and answer is searched."""

import numpy as np

from narrowcast.tensors import Array

_FEW = 1 << 14  # values, up to which the cost of a call into numpy matters most


def all_finite(array: Array) -> bool:
    """For any float type. Other threads run while a large array is read."""
    if array.size <= _FEW:
        return 0 not in np.isfinite(array).tobytes()  # takes a third of the time of numpy's `all`
    if array.itemsize == 2:
        # numpy takes these one by one. As integers, each sign's NaNs and infinity lie above its numbers.
        infinity = int(np.array(np.inf, array.dtype).view(np.uint16))
        return bool(array.view(np.int16).max() < infinity and array.view(np.uint16).max() < infinity | 0x8000)
    # A sum is finite only if every term is, and einsum's is numpy's quickest. It may also just overflow.
    return bool(np.isfinite(np.einsum("i->", array.ravel("K"))) or np.isfinite(array).all())
