"""A request's body, in the pieces in which it came: joining them would copy its tensors once more."""

from collections import deque
from collections.abc import Iterable

import numpy as np

from narrowcast_client.codec import Memory


class Body:
    """Is read once, from the front, and lets go of what has been read. Its length is what is left."""

    def __init__(self, pieces: Iterable[bytes]) -> None:
        self._pieces: deque[bytes | memoryview] = deque(pieces)
        self._size = sum(map(len, self._pieces))

    def __len__(self) -> int:
        return self._size

    def read(self, size: int | None = None) -> bytes:
        return b"".join(self._take(self._size if size is None else size))

    def read_into(self, memory: Memory, size: int) -> memoryview:
        copy, start = memory(size), 0
        for piece in self._take(size):
            copy[start : start + len(piece)] = np.frombuffer(piece, np.uint8)
            start += len(piece)
        return copy.data

    def _take(self, size: int) -> list[bytes | memoryview]:
        self._size -= size
        taken = []
        while size:
            piece = self._pieces.popleft()
            if len(piece) > size:
                self._pieces.appendleft(memoryview(piece)[size:])
                piece = memoryview(piece)[:size]
            taken.append(piece)
            size -= len(piece)
        return taken
