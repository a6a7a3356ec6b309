"""Versions, routing and derived records, over either backend."""

import logging
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from narrowcast.errors import Damaged, Exhausted, InvalidInput, NarrowcastError, NotFound
from narrowcast.registry.records import Bundle, Manifest, Routing
from narrowcast.registry.store import layout
from narrowcast.registry.store.backend import Backend
from narrowcast.registry.store.bundles import Blobs, Workspace
from narrowcast.registry.store.collector import Collector
from narrowcast.registry.store.local import FULL, LocalBackend, disk_errors

log = logging.getLogger(__name__)


class Store:
    """Safe for many threads, and for many processes on one folder or bucket.

    Raises Exhausted when the disk is full, Unavailable when the storage cannot be reached, and Damaged for
    bytes that have changed.
    """

    def __init__(self, location: str) -> None:
        self._backend = _open_backend(location)
        self.location = self._backend.location
        self._blobs = Blobs(self._backend)
        self._collector = Collector(self._backend)
        try:
            layout.check_format(self._backend)
        except NarrowcastError:
            self.close()
            raise
        with _tidying():
            if self._collector.finds_leavings():
                self.collect()

    def close(self) -> None:
        self._backend.close()

    # Files

    @contextmanager
    def workspace(self) -> Iterator[Workspace]:
        """At its end the scratch folder goes, with every bundle that it held and that nothing refers to."""
        with self._working() as name:
            workspace = Workspace(self._backend, self._blobs, name)
            try:
                with disk_errors(self.location):
                    self._backend.scratch.mkdir(exist_ok=True)
                    workspace.path.mkdir()
                yield workspace
            except OSError as error:  # from the caller's own writes
                if error.errno not in FULL:
                    raise
                with disk_errors(workspace.path.parent):
                    raise
            finally:
                shutil.rmtree(workspace.path, ignore_errors=True)
                with _tidying():
                    for key in workspace.holds:
                        self._backend.delete(key)
                    if workspace.holds:
                        self.collect()

    def fetch(self, bundle: Bundle) -> Path:
        """A local folder with the bundle's files, their checksums verified. Do not write to it."""
        return self._blobs.fetch(bundle)

    def collect(self) -> None:
        self._collector.collect()

    # Models

    def changes(self) -> dict[str, str]:
        """By model, a tag that changes with its routing. A deleted model stays, with an empty routing."""
        tags = {entry.key.removeprefix("routing/"): entry.tag for entry in self._backend.list("routing")}
        return {name: tag for name, tag in tags.items() if layout.is_name(name)}

    def routing(self, name: str) -> Routing:
        key = layout.routing_key(name)
        value = self._backend.get(key)
        return layout.read_record(Routing, key, value.data) if value else Routing()

    def update_routing(self, name: str, change: Callable[[Routing], Routing]) -> Routing:
        """Calls `change` again whenever another writer was first. If it raises, nothing is written."""
        key = layout.routing_key(name)
        while True:
            value = self._backend.get(key)
            old = layout.read_record(Routing, key, value.data) if value else Routing()
            new = change(old).model_copy(update={"revision": old.revision + 1})
            if self._backend.swap(key, layout.write_record(new), value.token if value else None):
                return new

    def manifest(self, name: str, version: int) -> Manifest:
        key = layout.manifest_key(name, version)
        value = self._backend.get(key)
        if value and value.data:
            manifest = layout.read_record(Manifest, key, value.data)
            later = self._backend.get(key := layout.later_options_key(key))
            return layout.with_later_options(manifest, key, later.data) if later else manifest
        _require_version(name, self.routing(name), version)
        raise Damaged(f"the stored record {key} is missing")

    def add_version(
        self, name: str, manifest: Manifest, *, number: int | None = None, make_default: bool = True
    ) -> int:
        """Commits a version whose bundles a workspace holds. A model's only version is its default."""
        if number is not None and not 0 < number < 2**63:
            raise InvalidInput(f"bad version {number}: versions are 1, 2, 3...")
        with self._backend.lock(layout.REFERENCES_LOCK) as lock:
            self._blobs.require(manifest.model)
            if manifest.samples:
                self._blobs.require(manifest.samples)
            self._mend_routing(name)
            record, later = layout.write_manifest(manifest)
            version = self._claim_number(name, record, number)
            if later:
                self._backend.put(layout.later_options_key(layout.manifest_key(name, version)), later)

            def add(routing: Routing) -> Routing:
                lock.check()
                default = version if make_default else routing.default_version or version
                versions = tuple(sorted({*routing.versions, version}))
                return routing.model_copy(update={"versions": versions, "default_version": default})

            self.update_routing(name, add)
        return version

    def delete(self, name: str, version: int | None = None) -> Routing:
        """Unlists one version or all, and then frees what only they needed."""
        try:
            return self._delete(name, version)
        except Exhausted:
            self._backend.spend_reserve()
            return self._delete(name, version)

    def _delete(self, name: str, version: int | None) -> Routing:
        def remove(routing: Routing) -> Routing:
            _require_version(name, routing, version)
            return Routing() if version is None else _without(routing, version)

        with self._working():
            if numbers := self._numbers(name):  # an unknown name leaves no trace
                self._mend_routing(name)
            for lost in set(self.routing(name).versions) - set(numbers):  # its number must stay taken
                self._backend.swap(layout.manifest_key(name, lost), b"", None)
            routing = self.update_routing(name, remove)
            with _tidying():
                self.collect()
                self._backend.refill_reserve()
        return routing

    def _numbers(self, name: str) -> dict[int, bool]:
        """Every number ever claimed, and whether it still has its manifest."""
        entries = self._backend.list(f"versions/{layout.check_name(name)}")
        return {int(n): bool(entry.size) for entry in entries if (n := Path(entry.key).name).isdecimal()}

    def _claim_number(self, name: str, manifest: bytes, wanted: int | None) -> int:
        listed = self.routing(name).versions  # taken even if their manifests are lost
        number = wanted or max((0, *listed, *self._numbers(name))) + 1
        while number in listed or not self._backend.swap(layout.manifest_key(name, number), manifest, None):
            if wanted:
                raise InvalidInput(
                    f"version {wanted} of {name!r} has been used, and numbers are never reused"
                )
            number += 1
        return number

    def _mend_routing(self, name: str) -> None:
        """Writes a routing where it is absent or damaged, listing every manifest that is left."""
        key = layout.routing_key(name)
        value = self._backend.get(key)
        try:
            if value:
                layout.unseal(key, value.data)
                return
        except Damaged as error:
            log.warning("%s; listing the versions that are left", error)
        numbers = self._numbers(name)
        versions = tuple(sorted(number for number, present in numbers.items() if present))
        # The lost revision is unknown, but it counted changes and so was below the time in milliseconds.
        revision = time.time_ns() // 10**6 if numbers else 0
        routing = Routing(versions=versions, default_version=max(versions, default=None), revision=revision)
        self._backend.swap(key, layout.write_record(routing), value.token if value else None)

    # Derived records

    def derived(self, source: str, key: str) -> bytes | None:
        """A damaged record reads as absent, since it can be made again."""
        path = layout.derived_key(source, key)
        value = self._backend.get(path)
        try:
            return layout.read_derived(path, value.data)[1] if value else None
        except Damaged as error:
            log.warning("%s", error)
            return None

    def put_derived(self, source: str, key: str, data: bytes, bundles: Sequence[Bundle]) -> None:
        """Kept, with its bundles, while a listed version has this source or a workspace holds its model."""
        with self._backend.lock(layout.REFERENCES_LOCK):
            for bundle in bundles:
                self._blobs.require(bundle)
            self._backend.put(layout.derived_key(source, key), layout.write_derived(bundles, data))

    def drop_derived(self, source: str, key: str) -> None:
        """Its bundles go with the next collection."""
        self._backend.delete(layout.derived_key(source, key))

    @contextmanager
    def claim(self, key: str, waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Waits until no thread, process or replica holds this key. A claim dies with its holder.

        `waiting` is called several times a second until then, and may raise to give up.
        """
        with self._backend.lock(f"locks/claim-{layout.sha256(key.encode())}", waiting):
            yield

    @contextmanager
    def _working(self) -> Iterator[str]:
        """Takes a lock that a kill leaves behind, telling the next start that there is garbage."""
        name = layout.WORKSPACE_PREFIX + uuid.uuid4().hex
        with self._backend.lock(f"locks/{name}"):
            yield name


def _open_backend(location: str) -> Backend:
    if location.startswith("s3://"):
        from narrowcast.registry.store.s3 import S3Backend

        return S3Backend(location)
    if "://" in location or not location:
        raise InvalidInput(f"bad store {location!r}: expected a folder or s3://BUCKET/PREFIX")
    return LocalBackend(location)


@contextmanager
def _tidying() -> Iterator[None]:
    """Garbage can wait for the next collection; failing to free it must not fail a committed change."""
    try:
        yield
    except NarrowcastError as error:
        log.warning("could not tidy the store: %s", error)


def _require_version(name: str, routing: Routing, version: int | None) -> None:
    if not routing.versions:
        raise NotFound(f"there is no model {name!r}")
    if version is not None and version not in routing.versions:
        listed = ", ".join(map(str, routing.versions))
        raise NotFound(f"model {name!r} has no version {version}; its versions are {listed}")


def _without(routing: Routing, version: int) -> Routing:
    def others(variants: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(variant for variant in variants if not variant.startswith(f"{version}:"))

    versions = tuple(other for other in routing.versions if other != version)
    default = routing.default_version
    successor = max(versions, key=lambda other: (f"{other}:*" not in routing.unloaded, other), default=None)
    return routing.model_copy(
        update={
            "versions": versions,
            "default_version": default if default in versions else successor,
            "default_precisions": {v: p for v, p in routing.default_precisions.items() if v != version},
            "loaded": others(routing.loaded),
            "unloaded": others(routing.unloaded),
            "demoted": others(routing.demoted),
        }
    )
