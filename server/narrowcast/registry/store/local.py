"""A store in a folder. Atomic writes are renames, and locks are the kernel's, so they die with a process."""

import errno
import fcntl
import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from narrowcast.errors import Exhausted, InvalidInput, Unavailable
from narrowcast.registry.store.backend import Backend, Entry, Value

FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_WRITE_LOCK = ".write-lock"
_PENDING = ".pending"
# Room that is set aside to be given up on a full disk: half for any change to a record, half for a delete.
_RESERVE, _RESERVE_BYTES = ".reserve", 128 << 10
_UNLISTED = (_WRITE_LOCK, _PENDING, _RESERVE, "lost+found")


@contextmanager
def disk_errors(location: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in FULL:
            raise Exhausted(f"the disk that holds {location} is full: {error.strerror}") from error
        raise Unavailable(f"cannot use the store at {location}: {error}") from error


def stamp(stat: os.stat_result) -> str:
    return f"{stat.st_ino}-{stat.st_size}-{stat.st_mtime_ns}-{stat.st_ctime_ns}"


def remove_file(root: Path, key: str) -> None:
    """Also removes the folders that this leaves empty, but for the topmost."""
    (root / key).unlink(missing_ok=True)
    with suppress(OSError):
        for parent in Path(key).parents[:-2]:
            (root / parent).rmdir()


class FileLock:
    def __init__(self, path: Path, descriptor: int) -> None:
        self._path, self._descriptor = path, descriptor

    @classmethod
    def attempt(cls, path: Path) -> "FileLock | None":
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        lock = None
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The last holder may have unlinked the file after we opened it.
            if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                lock = cls(path, descriptor)
        except (BlockingIOError, FileNotFoundError):
            pass
        finally:
            if lock is None:
                os.close(descriptor)
        return lock

    def check(self) -> None:
        """The kernel never takes a lock away."""

    def release(self) -> None:
        with suppress(OSError):
            self._path.unlink()
        os.close(self._descriptor)


class LocalBackend(Backend):
    def __init__(self, location: str) -> None:
        self._root = Path(location).expanduser().resolve()
        self.location = str(self._root)
        self.scratch = self._root / "scratch"
        with disk_errors(self.location):
            if self._root.exists() and not self._root.is_dir():
                raise InvalidInput(f"the store {self.location} is a file, not a folder")
            _make_folder(self._root)

    def get(self, key: str) -> Value | None:
        with disk_errors(self.location):
            try:
                data = (self._root / key).read_bytes()
            except FileNotFoundError:
                self._root.stat()  # a store that is gone must not pass for an empty one
                return None
        return Value(data, hashlib.sha256(data).hexdigest())

    def list(self, folder: str) -> Iterator[Entry]:
        with disk_errors(self.location):
            yield from self._walk(f"{folder}/" if folder else "")
            self._root.stat()

    def _walk(self, prefix: str) -> Iterator[Entry]:
        with suppress(FileNotFoundError), os.scandir(f"{self.location}/{prefix}") as children:
            for child in children:
                key = prefix + child.name
                if key in _UNLISTED:
                    continue
                if child.is_dir(follow_symlinks=False):
                    yield from self._walk(f"{key}/")
                    continue
                with suppress(FileNotFoundError):
                    stat = child.stat(follow_symlinks=False)
                    yield Entry(key, stat.st_size, stamp(stat))

    def put(self, key: str, data: bytes) -> None:
        with self._writing():
            self._write(key, data)

    def swap(self, key: str, data: bytes, token: str | None) -> bool:
        with self._writing():
            current = self.get(key)
            if (current.token if current else None) != token:
                return False
            try:
                self._write(key, data)
            except OSError as error:
                if current is None or error.errno not in FULL:
                    raise
                self._shrink_reserve(_RESERVE_BYTES // 2)
                self._write(key, data)
            if current is None:
                self._top_up_reserve()
            return True

    def delete(self, key: str) -> None:
        with self._writing():
            remove_file(self._root, key)

    def put_file(self, key: str, source: Path) -> Path:
        with disk_errors(self.location):
            _sync(source)
        with self._writing():
            self._top_up_reserve()
            return self._move_in(source, key)

    def get_file(self, key: str, *, fresh: bool = False) -> Path:
        return self._root / key

    def try_lock(self, key: str) -> FileLock | None:
        path = self._root / key
        with disk_errors(self.location):
            path.parent.mkdir(exist_ok=True)
            return FileLock.attempt(path)

    def spend_reserve(self) -> None:
        with self._writing():
            self._shrink_reserve(0)

    def refill_reserve(self) -> None:
        with self._writing():
            self._top_up_reserve()

    def _shrink_reserve(self, size: int) -> None:
        with suppress(FileNotFoundError):
            if (reserve := self._root / _RESERVE).stat().st_size > size:
                os.truncate(reserve, size)

    def _top_up_reserve(self) -> None:
        with suppress(OSError), open(self._root / _RESERVE, "ab") as reserve:
            reserve.write(os.urandom(max(0, _RESERVE_BYTES - reserve.tell())))  # will not compress

    def close(self) -> None:
        """Nothing stays open between calls."""

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """One writer at a time: `swap` is atomic, and a kill leaves no more than one pending file."""
        with disk_errors(self.location), open(self._root / _WRITE_LOCK, "ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def _write(self, key: str, data: bytes) -> None:
        pending = self._root / _PENDING
        pending.write_bytes(data)
        # The kernel's own timestamps are too coarse to tell two quick writes apart.
        os.utime(pending, ns=(time.time_ns(),) * 2)
        _sync(pending)
        self._move_in(pending, key)

    def _move_in(self, source: Path, key: str) -> Path:
        target = self._root / key
        _make_folder(target.parent)
        source.replace(target)
        _sync(target.parent)
        return target


def _make_folder(path: Path) -> None:
    if not path.is_dir():
        _make_folder(path.parent)
        path.mkdir(exist_ok=True)
        _sync(path.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
