"""Remembers requests that did harm, by a digest, so that sending one again costs next to nothing."""

import hashlib
import pickle
import threading
import time
from typing import Generic, TypeVar

import numpy as np

from narrowcast.tensors import Tensors

_MOST = 256  # of shapes, and of requests with the same shapes
_T = TypeVar("_T")
_Shapes = frozenset[tuple[str, tuple[int, ...]]]


class Repeats(Generic[_T]):
    """Thread-safe. Only a request with the shapes of a remembered one is read."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.known: dict[_Shapes, dict[bytes, tuple[_T, float]]] = {}

    def remember(self, feeds: Tensors, fact: _T, seconds: float) -> None:
        digest = _digest(feeds)
        with self._lock:
            alike = self.known.setdefault(_shapes(feeds), {})
            alike.pop(digest, None)
            alike[digest] = fact, time.monotonic() + seconds
            if len(alike) > _MOST:
                del alike[next(iter(alike))]
            if len(self.known) > _MOST:
                del self.known[next(iter(self.known))]

    def recall(self, feeds: Tensors) -> _T | None:
        if not self.known or not (alike := self.known.get(shapes := _shapes(feeds))):
            return None
        now = time.monotonic()
        with self._lock:
            if all(until < now for _, until in alike.values()):
                self.known.pop(shapes, None)
                return None
        fact, until = alike.get(_digest(feeds), (None, now))
        return fact if until > now else None


def _shapes(feeds: Tensors) -> _Shapes:
    return frozenset([(name, array.shape) for name, array in feeds.items()])


def _digest(feeds: Tensors) -> bytes:
    digest = hashlib.sha256()
    for _, array in sorted(feeds.items()):
        flat = array.ravel()
        digest.update(pickle.dumps(flat.tolist()) if flat.dtype.hasobject else flat.view(np.uint8).data)
    return digest.digest()
