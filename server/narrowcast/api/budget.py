"""Bounds the bytes that calls hold outside the variants' queues."""

import threading
from typing import Self

from narrowcast.errors import Exhausted, TooLarge

# A call this small is never refused for memory: the limits on calls and connections bound those.
_FREE = 64 << 10


def check_size(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise TooLarge(f"{what} is larger than {limit} bytes (--max-message-size)")


class Budget:
    """Thread-safe."""

    def __init__(self, size: int) -> None:
        self._size, self._used = size, 0
        self._lock = threading.Lock()

    def check(self, more: int) -> None:
        if more > _FREE and self._used + more > self._size:
            raise self._refusal()

    def change(self, by: int) -> None:
        with self._lock:
            if by > 0 and self._used + by > self._size:
                raise self._refusal()
            self._used += by

    def _refusal(self) -> Exhausted:
        return Exhausted(f"calls under way may hold {self._size} bytes together (--max-queue-size)")


class Hold:
    """One call's share of a budget, given back when the block ends."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self._size = budget, 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.resize(0)

    def add(self, size: int) -> None:
        self.resize(self._size + size)

    def resize(self, size: int) -> None:
        if change := max(size, _FREE) - max(self._size, _FREE):
            self._budget.change(change)
        self._size = size
