"""Flow control for one inference stream."""

import threading
from concurrent.futures import Future

from narrowcast.errors import Cancelled
from narrowcast.serving.request import Response

# A stream stops reading while this much of it is unanswered.
_REQUESTS, _BYTES = 128, 64 << 20


class Window:
    """The requests of one stream that are not yet answered."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._open: set[Future[Response]] = set()
        self._size = 0
        self._closed = False

    def enter(self, answer: Future[Response], size: int) -> None:
        """Returns once there is room for another."""
        with self._changed:
            self._open ^= {answer}  # a quick answer may leave before it enters
            self._size += size
            while not self._closed and (len(self._open) >= _REQUESTS or self._size >= _BYTES):
                self._changed.wait()
        if self._closed:
            answer.cancel()
            raise Cancelled("the caller went away")

    def leave(self, answer: Future[Response], size: int) -> None:
        with self._changed:
            self._open ^= {answer}
            self._size -= size
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            unanswered = list(self._open)
            self._changed.notify()
        for answer in unanswered:
            answer.cancel()
