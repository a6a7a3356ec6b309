"""Folders of files on their way into the store and out of it."""

import hashlib
import json
import os
import shutil
import threading
from pathlib import Path
from weakref import WeakValueDictionary

from narrowcast.errors import Damaged, InvalidInput, Unavailable
from narrowcast.registry.records import Bundle, FileEntry
from narrowcast.registry.store import layout
from narrowcast.registry.store.backend import Backend
from narrowcast.registry.store.local import disk_errors, stamp


def bundle_of(files: dict[str, FileEntry]) -> Bundle:
    for name in files:
        if {"", ".", ".."} & set(name.split("/")) or not name.isprintable():
            raise InvalidInput(f"bad file name {name!r}: expected a plain relative path")
    files = dict(sorted(files.items()))
    listing = json.dumps([[name, entry.sha256, entry.size] for name, entry in files.items()])
    return Bundle(digest=layout.sha256(listing.encode()), files=files)


def _measure(path: Path) -> FileEntry:
    with path.open("rb") as file:
        return FileEntry(sha256=hashlib.file_digest(file, "sha256").hexdigest(), size=file.tell())


def _key(bundle: Bundle, name: str) -> str:
    return f"blobs/{bundle.digest}/{name}"


class Blobs:
    """The stored files. Remembers which local copies it has seen whole, so that each is hashed once."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._verified: dict[str, str] = {}
        self._mutex = threading.Lock()
        self._busy: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()

    def put(self, bundle: Bundle, folder: Path) -> None:
        # Writing over a stored copy costs no more than checking it, and mends it.
        for name in bundle.files:
            key = _key(bundle, name)
            self._verified[key] = stamp(self._backend.put_file(key, folder / name).stat())

    def fetch(self, bundle: Bundle) -> Path:
        with self._mutex:
            busy = self._busy.setdefault(bundle.digest, threading.Lock())
        with busy, disk_errors(self._backend.location):
            for name, entry in bundle.files.items():
                key = _key(bundle, name)
                path = self._backend.get_file(key)
                # The first fault may lie in a cached copy alone.
                if self._fault(key, path, entry) and (
                    fault := self._fault(key, self._backend.get_file(key, fresh=True), entry)
                ):
                    raise Damaged(f"the stored file {self._backend.location}/{key} {fault}")
        return path.parents[name.count("/")]

    def _fault(self, key: str, path: Path, entry: FileEntry) -> str | None:
        try:
            seen = stamp(path.stat())
            if self._verified.get(key) != seen and _measure(path) != entry:
                return "does not match its checksum"
        except FileNotFoundError:
            return "is missing"
        self._verified[key] = seen
        return None

    def require(self, bundle: Bundle) -> None:
        """Guards a commit: an outage can cost a workspace its lease, and with it its bundles."""
        stored = {entry.key for entry in self._backend.list(f"blobs/{bundle.digest}")}
        for name in bundle.files:
            if _key(bundle, name) not in stored:
                raise Unavailable(f"{name} left the store before it could be committed; try again")


class Workspace:
    """A scratch folder, and a hold on bundles that no record refers to yet. Made by `Store.workspace`."""

    def __init__(self, backend: Backend, blobs: Blobs, name: str) -> None:
        self.path = backend.scratch / name
        self.holds: set[str] = set()
        self._backend, self._blobs = backend, blobs

    def put(self, folder: Path, files: dict[str, FileEntry] | None = None) -> Bundle:
        """Moves a folder from under `path` into the store, and holds it. Checksums in `files` are trusted."""
        if not folder.resolve().is_relative_to(self.path):
            raise ValueError(f"{folder} is not in the workspace")
        with disk_errors(self._backend.location):
            found = {p.relative_to(folder).as_posix(): p for p in folder.rglob("*") if not p.is_dir()}
            if not found or any(path.is_symlink() for path in found.values()):
                raise InvalidInput("a stored folder needs at least one file, and can hold no links")
            if files is None:
                files = {name: _measure(path) for name, path in found.items()}
            sizes = {name: os.path.getsize(path) for name, path in found.items()}
            if sizes != {name: entry.size for name, entry in files.items()}:
                raise InvalidInput("the files that arrived are not the ones that were announced")
            bundle = bundle_of(files)
            self.hold(bundle)
            self._blobs.put(bundle, folder)
            if folder.resolve() != self.path:
                shutil.rmtree(folder)
        return bundle

    def hold(self, bundle: Bundle) -> None:
        """Keeps a bundle, and what is derived from it, from collection until the workspace ends."""
        key = f"holds/{self.path.name}/{bundle.digest}"
        if key not in self.holds:
            with self._backend.lock(layout.REFERENCES_LOCK):
                self._backend.put(key, b"")
            self.holds.add(key)
