"""Host memory, as the runtimes need it and leave it."""

import ctypes

from narrowcast.tensors import Array


def dense(array: Array) -> Array:
    """The array itself, or a copy if a kernel could not read it through a plain pointer."""
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy()


def release_freed_memory() -> None:
    """glibc keeps freed memory for the process, and loading or closing a model frees a great deal."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
