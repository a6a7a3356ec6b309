"""A store in an S3 bucket. Files are loaded from a cache of this process's own, in the temporary folder."""

import os
import shutil
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from narrowcast.errors import NarrowcastError
from narrowcast.registry.store.backend import Backend, Entry, Lock, Value
from narrowcast.registry.store.bucket import Bucket
from narrowcast.registry.store.leases import Leases
from narrowcast.registry.store.local import FileLock, disk_errors, remove_file

PRUNE_EVERY = 60.0  # seconds
_PREFIX = "narrowcast-s3-"


class S3Backend(Backend):
    def __init__(self, location: str) -> None:
        self._bucket = Bucket(location)
        self._leases = Leases(self._bucket)
        self.location = self._bucket.location
        temporary = Path(tempfile.gettempdir()).resolve()
        self._cache = temporary / f"{_PREFIX}{uuid.uuid4().hex}"
        self.scratch = self._cache / "scratch"
        with disk_errors(temporary):
            _sweep_dead_caches(temporary)
            while (lock := FileLock.attempt(self._cache.with_suffix(".lock"))) is None:
                time.sleep(0.01)  # another process's sweep is looking at it
            self._cache_lock = lock
            self._cache.mkdir(mode=0o700)
        self._moving = threading.Lock()  # keeps pruning from removing a folder that a file is entering
        self._closed = threading.Event()
        threading.Thread(target=self._prune, name="narrowcast-cache", daemon=True).start()

    def get(self, key: str) -> Value | None:
        stored = self._bucket.get(key)
        return Value(stored.data, stored.etag) if stored else None

    def list(self, folder: str) -> Iterator[Entry]:
        return self._bucket.list(folder)

    def put(self, key: str, data: bytes) -> None:
        self._bucket.put(key, data)

    def swap(self, key: str, data: bytes, token: str | None) -> bool:
        return self._bucket.swap(key, data, token) is not None

    def delete(self, key: str) -> None:
        self._bucket.delete(key)
        self._uncache(key)

    def put_file(self, key: str, source: Path) -> Path:
        self._bucket.upload(key, source)
        return self._keep(key, source)

    def get_file(self, key: str, *, fresh: bool = False) -> Path:
        path = self._cache / key
        if fresh or not path.exists():
            partial = self._cache / uuid.uuid4().hex
            with disk_errors(self._cache):
                try:
                    if self._bucket.download(key, partial):
                        self._keep(key, partial)
                finally:
                    partial.unlink(missing_ok=True)
        return path

    def try_lock(self, key: str) -> Lock | None:
        return self._leases.attempt(key)

    def close(self) -> None:
        if not self._closed.is_set():
            self._closed.set()
            shutil.rmtree(self._cache, ignore_errors=True)
            self._cache_lock.release()

    def _keep(self, key: str, source: Path) -> Path:
        target = self._cache / key
        with self._moving, disk_errors(self._cache):
            target.parent.mkdir(parents=True, exist_ok=True)
            return source.replace(target)

    def _uncache(self, key: str) -> None:
        with self._moving:
            remove_file(self._cache, key)

    def _prune(self) -> None:
        """Drops the copies of files that other replicas have deleted."""
        while not self._closed.wait(PRUNE_EVERY):
            with suppress(NarrowcastError, OSError):
                cached = {path: path.stat().st_ctime_ns for path in self._cache.glob("blobs/**/*")}
                stored = {entry.key for entry in self.list("blobs")} if cached else set()
                for path, changed in cached.items():
                    key = path.relative_to(self._cache).as_posix()
                    if key not in stored and path.is_file() and path.stat().st_ctime_ns == changed:
                        self._uncache(key)


def _sweep_dead_caches(temporary: Path) -> None:
    for path in temporary.glob(f"{_PREFIX}*.lock"):
        with suppress(OSError):
            if path.lstat().st_uid == os.getuid() and (lock := FileLock.attempt(path)):
                shutil.rmtree(path.with_suffix(""), ignore_errors=True)
                lock.release()
