"""A lock that many hold together or one holds alone."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Gate:
    """Not re-entrant. One who waits to be alone goes before later sharers, so traffic cannot starve it."""

    def __init__(self) -> None:
        self._entrance = threading.Lock()
        self._left = threading.Condition()
        self._inside = 0

    @contextmanager
    def shared(self) -> Iterator[None]:
        with self._entrance, self._left:
            self._inside += 1
        try:
            yield
        finally:
            with self._left:
                self._inside -= 1
                self._left.notify()

    @contextmanager
    def alone(self) -> Iterator[None]:
        with self._entrance:
            with self._left:
                self._left.wait_for(lambda: not self._inside)
            yield
