import numpy as np
import pytest

from narrowcast.serving.finite import all_finite
from narrowcast_client.codec import DTYPES


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [5, 100_003])
@pytest.mark.parametrize("datatype", ["FP16", "BF16", "FP32", "FP64"])
def test_one_odd_value_is_found_and_the_largest_numbers_pass(datatype, size):
    dtype = DTYPES[datatype]
    largest = (np.array(np.inf, dtype).view(f"u{dtype.itemsize}") - 1).view(dtype)
    for fill in (1, -1, largest, -largest):
        array = np.full(size, fill, dtype)
        assert all_finite(array)
        for odd in (np.nan, -np.nan, np.inf, -np.inf):
            for place in (0, size // 2, -1):
                spoiled = array.copy()
                spoiled[place] = odd
                assert not all_finite(spoiled)
                assert not all_finite(np.stack([spoiled, array], 1)[:, 0])
                assert all_finite(np.stack([spoiled, array], 1)[:, 1])
