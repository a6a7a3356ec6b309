"""Locks in a bucket: objects that their holder keeps rewriting, and that anyone may take once it stops.

Age is judged by the server's clock and a holder's own standing by its monotonic clock, so replicas' clocks
need not agree. A holder counts on its lease for only half of its term, which leaves the other half for
requests that are still in flight.
"""

import logging
import threading
import time
import uuid
from contextlib import suppress

from narrowcast.errors import NarrowcastError, Unavailable, Unsupported
from narrowcast.registry.store.bucket import Bucket

log = logging.getLogger(__name__)

TERM = 30.0  # seconds
_CLOCK = "clock"
_CLOCK_TRUSTED_FOR = 600.0


class Lease:
    def __init__(self, bucket: Bucket, key: str, etag: str, asked: float) -> None:
        self._bucket, self._key, self._etag = bucket, key, etag
        self._sure_until = asked + TERM / 2
        self._released = threading.Event()
        self._keeper = threading.Thread(
            target=self._keep, args=(asked,), name="narrowcast-lease", daemon=True
        )
        self._keeper.start()

    def check(self) -> None:
        if not self._is_sure():
            raise Unavailable(
                f"lost touch with the store at {self._bucket.location} during a change; try again"
            )

    def release(self) -> None:
        self._released.set()
        self._keeper.join()
        # S3 servers differ on conditional deletes, so a lease that may be another's is left to run out.
        if self._is_sure():
            with suppress(NarrowcastError):
                self._bucket.delete(self._key)

    def _is_sure(self) -> bool:
        return time.monotonic() < self._sure_until

    def _keep(self, asked: float) -> None:
        while not self._released.wait(asked + TERM / 6 - time.monotonic()):
            asked = time.monotonic()
            if not self._renew():
                return
            # Success proves nothing after a lapse: some servers pass any condition on a deleted object.
            if self._is_sure():
                self._sure_until = asked + TERM / 2

    def _renew(self) -> bool:
        """Every try writes the same bytes, by which it knows an earlier one that arrived after all."""
        data = _unique()
        while True:
            try:
                etag = self._bucket.swap(self._key, data, self._etag)
            except NarrowcastError as error:
                log.warning("could not renew a lease: %s", error)
                if self._released.wait(TERM / 30):
                    return False
                continue
            if etag is None:
                self._sure_until = 0.0
                return False
            self._etag = etag
            return True


class Leases:
    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._clock: tuple[float, float] | None = None  # the server's time and ours, at one moment

    def attempt(self, key: str) -> Lease | None:
        now = self._server_time()
        current = self._bucket.get(key)
        if current and now < current.written + 1 + TERM:
            return None
        asked = time.monotonic()
        etag = self._bucket.swap(key, _unique(), current.etag if current else None)
        return Lease(self._bucket, key, etag, asked) if etag else None

    def _server_time(self) -> float:
        """Errs on the early side."""
        clock = self._clock
        if clock is None or time.monotonic() > clock[1] + _CLOCK_TRUSTED_FOR:
            clock = self._clock = self._read_clock(), time.monotonic()
        return clock[0] + time.monotonic() - clock[1]

    def _read_clock(self) -> float:
        """Also refuses a server that ignores conditions, on which replicas would overwrite each other."""
        self._bucket.put(_CLOCK, _unique())
        ignored = any(self._bucket.swap(_CLOCK, _unique(), etag) for etag in (None, '"0"'))
        stored = self._bucket.get(_CLOCK)
        if ignored or stored is None:
            raise Unsupported(
                f"the server of {self._bucket.location} does not honour conditional writes "
                "(If-Match and If-None-Match), which the store needs"
            )
        return stored.written


def _unique() -> bytes:
    """An ETag follows the contents, so no two writes may have the same."""
    return uuid.uuid4().hex.encode()
