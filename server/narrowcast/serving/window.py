"""Keeps a stream's requests from running far ahead of its reader, since a reply may dwarf its request."""

from typing import TYPE_CHECKING

from narrowcast.errors import Cancelled

if TYPE_CHECKING:
    from narrowcast.serving.request import Request

WINDOW_BYTES = 64 << 20
_SLIGHT = 64 << 10  # replies up to this size are bounded well enough by their count


class Postponed(Cancelled):
    """The outcome of a request that did not run, and is to be submitted again once its window admits it."""

    request: "Request"


class Window:
    """The replies of one stream that are made but not sent. Requests are known by their place in the stream.

    The scheduler asks under its own lock, so this takes none: each step is one operation on a value.
    """

    def __init__(self) -> None:
        self.has_postponed = False
        self._oldest = 0
        self._reply_size = WINDOW_BYTES // 4  # the latest; until there is one, only a few requests run
        self._unsent: dict[int, int] = {}

    def admits(self, place: int) -> bool:
        if (ahead := place - self._oldest) * self._reply_size >= WINDOW_BYTES:
            return False
        return not (ahead and self._unsent) or sum(self._unsent.values()) < WINDOW_BYTES

    def postpone(self, request: "Request") -> Postponed:
        self.has_postponed = True
        outcome = Postponed("the stream's reader is behind")
        outcome.request = request
        return outcome

    def made(self, place: int, size: int) -> None:
        self._reply_size = size
        if size > _SLIGHT:
            self._unsent[place] = size

    def sent_oldest(self) -> None:
        self._unsent.pop(self._oldest, None)
        self._oldest += 1
