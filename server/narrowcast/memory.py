"""This process's memory: how much there is, and how the allocator holds it."""

import ctypes
import gc
import mmap
import os
import platform
from pathlib import Path

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_MAP_FIXED, _MADV_COLLAPSE = 0x10, 25
HUGE_PAGE = 2 << 20
_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def usable_memory() -> int:
    """Physical memory, or the container's limit if that is lower."""
    limits = [
        text for path in _CGROUP_LIMITS if path.exists() and (text := path.read_text().strip()).isdigit()
    ]
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *map(int, limits)])


def keep_large_buffers() -> None:
    """Large requests are bound by page faults unless their buffers are reused."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 128 << 20)
        # Each arena keeps its own spare buffers, and the GIL leaves little contention to spread.
        _GLIBC.mallopt(_M_ARENA_MAX, 1)


def make_huge_page(descriptor: int, offset: int) -> bool:
    """Asks Linux 6.1 or later to move an aligned part of a file in memory to one huge page. Says if it did.

    The mapping that this takes is never read, so a file that shrinks meanwhile does no harm.
    """
    if not _GLIBC:
        return False
    with mmap.mmap(-1, 2 * HUGE_PAGE, mmap.MAP_PRIVATE) as room:
        start = ctypes.addressof(ctypes.c_char.from_buffer(room))
        address, size = ctypes.c_void_p(start + -start % HUGE_PAGE), ctypes.c_size_t(HUGE_PAGE)
        flags = mmap.MAP_SHARED | _MAP_FIXED
        _GLIBC.mmap(address, size, mmap.PROT_READ, flags, descriptor, ctypes.c_long(offset))
        return bool(_GLIBC.madvise(address, size, _MADV_COLLAPSE) == 0)


def collect_rarely() -> None:
    """By default, the objects of a few dozen waiting requests set off a collection, again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


def drop_garbage() -> None:
    """Graphs are full of cycles, and the collector counts their objects, not their weights."""
    gc.collect()
    return_free_memory()


def return_free_memory() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)
