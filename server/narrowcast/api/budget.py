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
    """Thread-safe. Calls are admitted up to `size`, and may grow to twice that, so that they finish."""

    def __init__(self, size: int) -> None:
        self._size, self._used = size, 0
        self._lock = threading.Lock()

    def change(self, by: int, admitted: bool) -> None:
        with self._lock:
            if by > 0 and self._used + by > self._size * (2 if admitted else 1):
                raise Exhausted(f"calls under way have used up their {self._size} bytes (--max-queue-size)")
            self._used += by


class Hold:
    """One call's share of a budget, given back when the block ends."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self.size = budget, 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.resize(0)

    def admit(self, more: int) -> None:
        """For what a caller sends."""
        self.resize(self.size + more, admitted=False)

    def add(self, more: int) -> None:
        """For what the server makes of it."""
        self.resize(self.size + more)

    def resize(self, size: int, admitted: bool = True) -> None:
        if change := max(size, _FREE) - max(self.size, _FREE):
            self._budget.change(change, admitted)
        self.size = size
