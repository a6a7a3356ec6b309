"""The little that the store asks of a folder or a bucket."""

import random
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Protocol


class Entry(NamedTuple):
    key: str
    size: int
    tag: str  # differs after any change to the object


class Value(NamedTuple):
    data: bytes
    token: str  # what `swap` needs to replace exactly this value


class Lock(Protocol):
    def check(self) -> None:
        """Raises Unavailable unless the lock is sure to be ours for a while yet."""

    def release(self) -> None:
        """Never raises: a lock that cannot be given back runs out."""


class Backend(ABC):
    """Thread-safe. Keys are relative POSIX paths. A write is atomic, and durable once it returns.

    Raises Exhausted for lack of space, and Unavailable when the storage cannot be used.
    """

    location: str
    scratch: Path  # a local folder from which `put_file` can move files without copying them

    @abstractmethod
    def get(self, key: str) -> Value | None: ...

    @abstractmethod
    def list(self, folder: str) -> Iterator[Entry]:
        """Every object under a folder, at any depth."""

    @abstractmethod
    def put(self, key: str, data: bytes) -> None: ...

    @abstractmethod
    def swap(self, key: str, data: bytes, token: str | None) -> bool:
        """Writes only if the object is still the one that was read; with no token, only if it is absent."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """An absent object is no error."""

    @abstractmethod
    def put_file(self, key: str, source: Path) -> Path:
        """Moves a file in from `scratch`, and returns where `get_file` finds it."""

    @abstractmethod
    def get_file(self, key: str, *, fresh: bool = False) -> Path:
        """A local path that ends in the key, and is absent if the object is. `fresh` passes any cache by."""

    @abstractmethod
    def try_lock(self, key: str) -> Lock | None:
        """A lock that dies with this process, or None if it is taken. A dead holder's key stays listed."""

    def spend_reserve(self) -> None:  # noqa: B027 (only a folder can set room aside)
        """Gives up the room that is kept for a delete, which starts with a write."""

    def refill_reserve(self) -> None:  # noqa: B027
        """As far as there is room."""

    @abstractmethod
    def close(self) -> None: ...

    @contextmanager
    def lock(self, key: str, waiting: Callable[[], None] = lambda: None) -> Iterator[Lock]:
        """Waits for the lock, which is not re-entrant. `waiting` is called between tries, and may raise."""
        pause = 0.002
        while (lock := self.try_lock(key)) is None:
            waiting()
            time.sleep(random.uniform(pause / 2, pause))
            pause = min(2 * pause, 0.2)
        try:
            yield lock
        finally:
            lock.release()
