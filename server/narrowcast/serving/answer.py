"""The future of one request."""

import threading
from collections.abc import Callable

from narrowcast.errors import Cancelled, NarrowcastError
from narrowcast.serving.request import Response

Outcome = Response | NarrowcastError


def response_of(outcome: Outcome) -> Response:
    if isinstance(outcome, Response):
        return outcome
    raise type(outcome)(str(outcome))  # a copy, or its traceback would tie the request's tensors into a cycle


class Answer:
    """The first outcome stands, and later ones are dropped.

    Thread-safe without the locks that make the library's future slow, as each step is one list operation.
    """

    __slots__ = ("_callbacks", "_outcomes")

    def __init__(self, outcome: Outcome | None = None) -> None:
        self._outcomes = [] if outcome is None else [outcome]
        self._callbacks: list[Callable[[Outcome], object]] = []

    @property
    def outcome(self) -> Outcome | None:
        return self._outcomes[0] if self._outcomes else None

    def settle(self, outcome: Outcome) -> None:
        self._outcomes.append(outcome)
        self._call_back()

    def cancel(self) -> None:
        """A request that has not started then never runs."""
        if not self._outcomes:
            self.settle(Cancelled("the caller went away"))

    def then(self, callback: Callable[[Outcome], object]) -> None:
        """Calls back once, on this thread or on the one that settles it. The callback must not raise."""
        self._callbacks.append(callback)
        if self._outcomes:
            self._call_back()

    def follow(self, other: "Answer") -> None:
        """Takes the other's outcome, and passes on a cancellation."""
        self.then(lambda _: other.cancel())
        other.then(self.settle)

    def result(self) -> Response:
        """Waits if need be."""
        if not self._outcomes:
            settled = threading.Event()
            self.then(lambda _: settled.set())
            settled.wait()
        return response_of(self._outcomes[0])

    def _call_back(self) -> None:
        while self._callbacks:
            try:
                callback = self._callbacks.pop(0)
            except IndexError:  # another thread took the last
                return
            callback(self._outcomes[0])
