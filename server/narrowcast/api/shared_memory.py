"""Regions of system shared memory that callers pass tensors in.

Regions are read and written through a descriptor, never a mapping. So one that shrinks gives an error
and no SIGBUS, and a caller cannot change an input after it has been checked.
"""

import contextlib
import os
import stat
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from narrowcast.errors import Exhausted, InvalidInput, NotFound, Unsupported
from narrowcast.memory import HUGE_PAGE, make_huge_page
from narrowcast_client.codec import Memory
from narrowcast_client.framing import LARGE

_FOLDER = "/dev/shm/"  # where shm_open keeps its objects
_MAX_REGIONS = 1024
_MAX_NAME = 255
_BACKGROUND = ThreadPoolExecutor(1, "huge pages")


class Region:
    """Stays open while a request uses it, even if it is unregistered or unlinked meanwhile."""

    def __init__(self, name: str, key: str, offset: int, size: int) -> None:
        self.name, self.key, self.offset, self.size = name, key, offset, size
        self._tried_pages: set[int] = set()
        file = key.lstrip("/")
        # glibc keeps named semaphores in the same folder.
        if not file or "/" in file or not file.isprintable() or file.startswith("sem."):
            raise InvalidInput(f"the key {key[:_MAX_NAME]!r} is not a shared memory name, such as '/input'")
        try:
            self.descriptor = os.open(_FOLDER + file, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError as error:
            raise InvalidInput(f"cannot open shared memory {key[:_MAX_NAME]!r}: {error.strerror}") from None
        weakref.finalize(self, os.close, self.descriptor)
        found = os.fstat(self.descriptor)
        if not stat.S_ISREG(found.st_mode):
            raise InvalidInput(f"{key!r} is not a shared memory object")
        if offset + size > found.st_size:
            raise InvalidInput(
                f"region {name!r} would end at byte {offset + size}, but {key!r} has {found.st_size} bytes"
            )

    def speed_up(self, start: int, end: int) -> None:
        """The kernel reads huge pages twice as fast, so those that hold these bytes of the file become so."""
        for page in range(start - start % HUGE_PAGE, end, HUGE_PAGE):
            if page in self._tried_pages or not self.offset <= page <= self.offset + self.size - HUGE_PAGE:
                continue
            with contextlib.suppress(OSError):  # it has shrunk
                if os.lseek(self.descriptor, page, os.SEEK_HOLE) >= page + HUGE_PAGE:  # or it would grow
                    self._tried_pages.add(page)
                    _BACKGROUND.submit(self._make_huge, page)

    def _make_huge(self, page: int) -> None:
        make_huge_page(self.descriptor, page)


@dataclass(frozen=True)
class Span:
    """The part of a region that one tensor uses."""

    tensor: str
    region: Region
    offset: int
    size: int

    def __post_init__(self) -> None:
        if self.offset + self.size > self.region.size:
            raise InvalidInput(
                f"tensor {self.tensor!r} would end at byte {self.offset + self.size} "
                f"of region {self.region.name!r}, which has {self.region.size} bytes"
            )

    def read(self, memory: Memory) -> memoryview:
        copy = rest = memory(self.size).data
        while rest:  # one call moves under 2 GiB
            moved = os.preadv(self.region.descriptor, [rest], self._start + self.size - len(rest))
            if not moved:
                raise self._shrunk()
            rest = rest[moved:]
        if self.size > LARGE:
            self.region.speed_up(self._start, self._start + self.size)
        return copy

    def check_room(self, size: int) -> None:
        if size > self.size:
            raise InvalidInput(
                f"output {self.tensor!r} has {size} bytes, but its shared_memory_byte_size is {self.size}"
            )
        if self._start + size > os.fstat(self.region.descriptor).st_size:  # a write would grow it again
            raise self._shrunk()

    def write(self, data: bytes | memoryview) -> None:
        done = 0
        try:
            while done < len(data):
                done += os.pwrite(self.region.descriptor, memoryview(data)[done:], self._start + done)
        except OSError as error:
            raise Exhausted(f"cannot write to region {self.region.name!r}: {error.strerror}") from None

    @property
    def _start(self) -> int:
        return self.region.offset + self.offset

    def _shrunk(self) -> InvalidInput:
        return InvalidInput(f"region {self.region.name!r} has shrunk, and no longer holds {self.tensor!r}")


class Regions:
    """Thread-safe. An empty name means every region."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self._lock = threading.Lock()
        self._regions: dict[str, Region] = {}

    def register(self, name: str, key: str, offset: int, size: int) -> None:
        self._require()
        if not 0 < len(name) <= _MAX_NAME or len(key) > _MAX_NAME:
            raise InvalidInput(f"a region needs a name and a key of 1 to {_MAX_NAME} characters")
        with self._lock:
            if name in self._regions:
                raise InvalidInput(f"region {name!r} is already registered")
            if len(self._regions) >= _MAX_REGIONS:
                raise Exhausted(f"{_MAX_REGIONS} regions are registered, which is the limit")
            self._regions[name] = Region(name, key, offset, size)

    def unregister(self, name: str) -> None:
        """As in Triton, a name that is not registered is no error."""
        self._require()
        with self._lock:
            self._regions = {
                other: region for other, region in self._regions.items() if name not in ("", other)
            }

    def listed(self, name: str) -> list[Region]:
        self._require()
        return [self.find(name)] if name else list(self._regions.values())

    def find(self, name: str) -> Region:
        self._require()
        if region := self._regions.get(name):
            return region
        raise NotFound(f"no shared memory region is registered as {name[:_MAX_NAME]!r}")

    def _require(self) -> None:
        if not self.enabled:
            raise Unsupported("system shared memory is off; start the server with --shared-memory")
