"""The request path that every transport shares: `submit(request) -> future`."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from narrowcast.errors import Cancelled, Exhausted, Expired, NarrowcastError
from narrowcast.metrics import UNROUTED
from narrowcast.registry.catalog import Catalog, Unread
from narrowcast.registry.loader import Need
from narrowcast.registry.models import Slot
from narrowcast.serving.answer import Answer
from narrowcast.serving.binding import Binder
from narrowcast.serving.queue import Retired
from narrowcast.serving.request import Request, Start

MAX_WAITING = 256  # callers waiting for variants to load, over all models
_REMEMBERED_ROUTES = 4096


class Router:
    """Thread-safe."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._lock = threading.Lock()
        self._waiting: dict[Answer, int] = {}  # with the size of each one's inputs

    def submit(self, request: Request, start: Start = Start.WORKER) -> Answer:
        """Every failure is a NarrowcastError in the answer, and is counted. Cancelling it drops the request.

        Never waits, for a load or for the store, except to run the request with Start.HERE.
        """
        slot = None
        try:
            while True:
                try:
                    slot = self._find(request)
                except Unread as unread:
                    return self._wait_for(None, unread.read, request)
                variant = slot.variant
                if variant is None or not slot.asked_for:
                    loading = self._catalog.loader.ensure(slot, Need.REQUEST)
                    if not loading.done():
                        return self._wait_for(slot, lambda: loading, request)  # noqa: B023
                    variant = loading.result()
                try:
                    return variant.submit(request, start)
                except Retired:
                    continue
        except NarrowcastError as error:
            _count(slot, error)
            return Answer(error.with_traceback(None))  # a traceback would keep the inputs alive

    def _find(self, request: Request) -> Slot:
        routes, key = self._catalog.routes, (request.model, request.version, request.precision)
        slot = routes.get(key)
        if slot is None:
            slot = self._catalog.find(*key, wait=False)
            if len(routes) < _REMEMBERED_ROUTES and sum(map(len, key)) < 256:
                routes[key] = slot
        return slot

    def _wait_for(self, slot: Slot | None, begin: Callable[[], Future[Any]], request: Request) -> Answer:
        request.inputs = Binder.read(request.inputs)
        size, limit = sum(array.nbytes for _, array in request.inputs), self._catalog.settings.max_queue_size
        answer = Answer()
        with self._lock:
            sizes = self._waiting.values()
            if len(sizes) >= MAX_WAITING or (sizes and sum(sizes) + size > limit):
                raise Exhausted(
                    f"{slot or request.model} is still loading, "
                    f"and at most {MAX_WAITING} callers with {limit} bytes may wait"
                )
            self._waiting[answer] = size
        threading.Thread(target=self._wait, args=(slot, begin(), request, answer), daemon=True).start()
        return answer

    def _wait(self, slot: Slot | None, loading: Future[Any], request: Request, answer: Answer) -> None:
        woken = threading.Event()
        loading.add_done_callback(lambda _: woken.set())
        answer.then(lambda _: woken.set())
        woken.wait(None if request.deadline is None else min(request.deadline - time.monotonic(), 1e6))
        with self._lock:
            del self._waiting[answer]

        error: BaseException | None
        cancelled = answer.outcome is not None
        if request.expired(time.monotonic(), cancelled):
            error = Expired(
                f"the deadline passed while {slot or request.model} was being converted or loaded"
            )
        elif cancelled or not loading.done():
            error = Cancelled("the caller went away")
        else:
            error = loading.exception()
        if error:
            error = error if isinstance(error, NarrowcastError) else NarrowcastError(str(error))
            _count(slot, error)
            answer.settle(error)
            return
        answer.follow(self.submit(request))


def _count(slot: Slot | None, error: NarrowcastError) -> None:
    if slot:
        slot.metrics.failures[error.code] += 1
    else:
        UNROUTED.labels(error.code).inc()
