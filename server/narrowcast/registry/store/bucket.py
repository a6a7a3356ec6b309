"""Requests to S3, with short timeouts and our own errors."""

import random
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from obstore import exceptions
from obstore.store import S3Store

from narrowcast.errors import Exhausted, InvalidInput, Unavailable
from narrowcast.registry.store.backend import Entry

if TYPE_CHECKING:
    from obstore.store import ClientConfig, RetryConfig

RECORD_TIMEOUT = timedelta(seconds=5)
# No try starts later than this many timeouts after the first. So one that times out is sent again, and the
# last still ends inside the half of a lease's term that is left for it.
_RETRY_WINDOW = 1.5
_RETRIES, _FIRST_PAUSE = 3, 0.1
_STALL_TIMEOUT = timedelta(seconds=60)  # also bounds the sending of one part of a file
_PART_BYTES = 8 << 20  # S3 allows 10,000 parts, so a file can have 78 GiB
_CONFLICT = "409 Conflict"
_FULL = ("XMinioStorageFull", "QuotaExceeded", "507 Insufficient Storage")


class Stored(NamedTuple):
    data: bytes
    etag: str
    written: float  # by the server's clock, in whole seconds


class Bucket:
    """Endpoint, region and credentials come from the usual AWS_* variables."""

    def __init__(self, location: str) -> None:
        self.location = location.rstrip("/")
        # Plain HTTP is used only where the operator's own endpoint says http://.
        common: ClientConfig = {"allow_http": True, "connect_timeout": timedelta(seconds=2)}
        retry: RetryConfig = {
            "max_retries": _RETRIES,
            "retry_timeout": _RETRY_WINDOW * RECORD_TIMEOUT,
            "backoff": {
                "init_backoff": timedelta(seconds=_FIRST_PAUSE),
                "max_backoff": timedelta(seconds=1),
                "base": 2,
            },
        }
        try:
            brief: ClientConfig = {**common, "timeout": RECORD_TIMEOUT}
            self._records = S3Store.from_url(self.location, client_options=brief, retry_config=retry)
            self._swaps = S3Store.from_url(
                self.location, client_options=brief, retry_config={**retry, "max_retries": 0}
            )
            self._files = S3Store.from_url(
                self.location,
                client_options={**common, "timeout": timedelta(days=1), "read_timeout": _STALL_TIMEOUT},
                retry_config={**retry, "retry_timeout": 3 * _STALL_TIMEOUT},
            )
        except (exceptions.BaseError, ValueError) as error:
            raise InvalidInput(f"bad store {location!r}: {_cause(error)}") from error

    def get(self, key: str) -> Stored | None:
        with self._errors():
            try:
                result = self._records.get(key)
            except FileNotFoundError as error:
                if "NoSuchBucket" in str(error):  # must not pass for an empty store
                    raise
                return None
            meta = result.meta
            return Stored(bytes(result.bytes()), meta["e_tag"] or "", meta["last_modified"].timestamp())

    def list(self, folder: str) -> Iterator[Entry]:
        with self._errors():
            for page in self._records.list(folder or None, chunk_size=1000):
                for meta in page:
                    if meta["path"] != folder:  # some tools make an object for the folder itself
                        yield Entry(meta["path"], meta["size"], f"{meta['e_tag']}{meta['last_modified']}")

    def put(self, key: str, data: bytes) -> None:
        with self._errors():
            self._records.put(key, data, use_multipart=False)

    def swap(self, key: str, data: bytes, etag: str | None) -> str | None:
        """Returns the new ETag, or None if the condition did not hold."""
        with self._errors(), suppress(exceptions.AlreadyExistsError, exceptions.PreconditionError):
            return self._put_if(key, data, etag)
        # A request whose reply was lost is sent again, and then conflicts with its own first attempt.
        current = self.get(key)
        return current.etag if current and current.data == data else None

    def _put_if(self, key: str, data: bytes, etag: str | None) -> str | None:
        """The client itself would not send a conditional write again after a timeout, nor after a 409.

        A 409 says only that another write was under way, which may have failed too.
        """
        last_start = time.monotonic() + _RETRY_WINDOW * RECORD_TIMEOUT.total_seconds()
        pauses = [_FIRST_PAUSE * 2**number * random.uniform(1, 2) for number in range(_RETRIES)]
        while True:
            try:
                return self._swaps.put(key, data, mode={"e_tag": etag} if etag else "create")["e_tag"]
            except (exceptions.AlreadyExistsError, exceptions.GenericError) as error:
                if isinstance(error, exceptions.AlreadyExistsError) and _CONFLICT not in str(error):
                    raise
                if not pauses or time.monotonic() + pauses[0] > last_start:
                    raise self._failure(error) from error
            time.sleep(pauses.pop(0))

    def delete(self, key: str) -> None:
        with self._errors():
            self._records.delete(key)

    def upload(self, key: str, source: Path) -> None:
        with self._errors():
            self._files.put(key, source, chunk_size=_PART_BYTES, max_concurrency=4)

    def download(self, key: str, target: Path) -> bool:
        """False if there is no such object."""
        with self._errors():
            try:
                self._records.head(key)  # finds an outage sooner than the patient client would
                result = self._files.get(key)
            except FileNotFoundError:
                return False
            with target.open("wb") as file:
                file.writelines(result.stream(min_chunk_size=_PART_BYTES))
        return True

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (exceptions.BaseError, FileNotFoundError) as error:
            raise self._failure(error) from error

    def _failure(self, error: Exception) -> Exhausted | Unavailable:
        if any(sign in str(error) for sign in _FULL):
            return Exhausted(f"the store at {self.location} is full: {_cause(error)}")
        return Unavailable(f"cannot use the store at {self.location}: {_cause(error)}")


def _cause(error: Exception) -> str:
    """The server's own words if it answered: the rest of its reply can hold the access key's id."""
    text = str(error)
    answer = re.search(r"<Code>(.*?)</Code>\s*<Message>(.*?)</Message>", text)
    return f"{answer[1]}: {answer[2]}" if answer else text.partition("\n")[0]
