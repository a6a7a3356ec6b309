"""Memory that the server shares with its workers. It has no name, so only they can reach it."""

import itertools
import mmap
import os
import threading
import time
import weakref
from collections import defaultdict, deque

import numpy as np

from narrowcast.errors import Exhausted
from narrowcast.tensors import Array

_MOST_BYTES, _MOST_BLOCKS = 1 << 30, 1024  # a GPU pins them, and each holds two descriptors
_KEPT_SECONDS = 30
_numbers = itertools.count()


class Block(mmap.mmap):
    """Its number is never used again, and its pages never change, so a worker maps and pins it once."""

    number: int
    descriptor: int
    address: int
    writable: bool  # by workers


def block_of(array: Array) -> Block | None:
    """The block that the array is a view of."""
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner if isinstance(owner, Block) else None


class Blocks:
    """Thread-safe. Mapping and pinning take longer than a copy, so blocks are kept for reuse.

    A block is lent whole, and comes back only once no array refers to it. It is not cleared.
    """

    def __init__(self, *, writable: bool) -> None:
        self._writable = writable
        self._lock = threading.Lock()
        self._free: dict[int, deque[tuple[Block, float]]] = defaultdict(deque)  # by size, the coldest first
        self._bytes = self._count = 0

    def take(self, size: int) -> Array:
        """Even past the limits, which a few running batches cannot pass by much."""
        lent = self._lend(size, within_limits=False)
        assert lent is not None
        return lent

    def offer(self, size: int) -> Array:
        """Ordinary memory once the limits are reached."""
        try:
            lent = self._lend(size, within_limits=True)
        except Exhausted:
            lent = None
        return np.empty(size, np.uint8) if lent is None else lent

    def trim(self) -> list[int]:
        """Drops blocks that have lain idle, sooner when near a limit. Returns their numbers."""
        dropped, now = [], time.monotonic()
        with self._lock:
            for size, free in self._free.items():
                while free and now - free[0][1] > (1 if self._near_limits() else _KEPT_SECONDS):
                    dropped.append(free.popleft()[0].number)
                    self._bytes, self._count = self._bytes - size, self._count - 1
        return dropped

    def _near_limits(self) -> bool:
        return 2 * self._bytes > _MOST_BYTES or 2 * self._count > _MOST_BLOCKS

    def _lend(self, size: int, within_limits: bool) -> Array | None:
        capacity = max(1 << (size - 1).bit_length(), mmap.PAGESIZE)  # pages cost nothing until they are used
        with self._lock:
            if free := self._free[capacity]:
                block = free.pop()[0]
            elif within_limits and (self._bytes + capacity > _MOST_BYTES or self._count >= _MOST_BLOCKS):
                return None
            else:
                block = _new_block(capacity, self._writable)
                self._bytes, self._count = self._bytes + capacity, self._count + 1
        lent = np.frombuffer(block, np.uint8, size)  # every view keeps this array alive
        weakref.finalize(lent, lambda: free.append((block, time.monotonic())))
        return lent


def _new_block(size: int, writable: bool) -> Block:
    try:
        with open(os.memfd_create("narrowcast"), "r+b", buffering=0) as file:
            file.truncate(size)
            block = Block(file.fileno(), size)
            block.descriptor = os.dup(file.fileno())
    except OSError as error:
        raise Exhausted(f"{size} bytes of shared memory cannot be had: {error.strerror}") from None
    weakref.finalize(block, os.close, block.descriptor)
    block.number, block.writable = next(_numbers), writable
    block.address = np.frombuffer(block, np.uint8).ctypes.data
    return block
