"""Lets go of a model file's pages once a runtime has made its own copy of the weights."""

import ctypes
import mmap
import sys
from pathlib import Path


def drop_mapped_pages(folder: Path) -> None:
    """Only read-only maps of files in `folder`. A page that is needed again is read back by the kernel."""
    if sys.platform != "linux":
        return
    madvise = ctypes.CDLL(None).madvise
    prefix = f"{folder.resolve()}/"
    for line in Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines():
        span, access, *_, name = line.split(maxsplit=5)
        if name.startswith(prefix) and access.startswith("r--"):
            start, end = (int(address, 16) for address in span.split("-"))
            madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
