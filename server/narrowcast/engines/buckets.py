"""The sizes that batches are padded to, so that few shapes need a recording."""

_STEPS_PER_DOUBLING = 4


def bucket(size: int, least_step: int = 1) -> int:
    """The next of 1 to 8, 10, 12, 14, 16, 20, 24...: under a fifth of it is padding, but for `least_step`."""
    below = 1 << max((size - 1).bit_length() - 1, 0)
    step = max(below // _STEPS_PER_DOUBLING, least_step)
    return -(-size // step) * step
