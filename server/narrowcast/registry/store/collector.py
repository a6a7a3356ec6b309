"""Frees what nothing needs: unlisted manifests, derived records, bundles, and dead processes' leavings."""

import logging
import shutil
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Generic, TypeVar

from narrowcast.errors import Damaged
from narrowcast.registry.records import Manifest, Routing
from narrowcast.registry.store import layout
from narrowcast.registry.store.backend import Backend, Entry

log = logging.getLogger(__name__)
T = TypeVar("T")


class Index(Generic[T]):
    """A summary of every record in one folder, read again only where the listing shows a change."""

    def __init__(self, backend: Backend, folder: str, summarise: Callable[[str, bytes], T]) -> None:
        self._backend, self._folder, self._summarise = backend, folder, summarise
        self._known: dict[Entry, T | None] = {}

    def read(self) -> dict[Entry, T | None]:
        """None stands for a record that is empty or damaged."""
        known = self._known
        self._known = current = {
            entry: known[entry] if entry in known else self._load(entry)
            for entry in self._backend.list(self._folder)
        }
        return current

    def _load(self, entry: Entry) -> T | None:
        value = self._backend.get(entry.key) if entry.size else None
        try:
            return self._summarise(entry.key, value.data) if value else None
        except Damaged:
            return None


def _listed(key: str, data: bytes) -> tuple[int, ...]:
    return layout.read_record(Routing, key, data).versions


def _source(key: str, data: bytes) -> str:
    manifest = layout.read_record(Manifest, key, data)
    return layout.source_id(manifest.model, manifest.samples)


def _owner(entry: Entry) -> str:
    """The model, source, digest or workspace that a key belongs to."""
    return entry.key.split("/")[1]


class Collector:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._routings = Index(backend, "routing", _listed)
        self._manifests = Index(backend, "versions", _source)
        self._derived = Index(backend, "derived", lambda key, data: layout.read_derived(key, data)[0])

    def collect(self) -> None:
        with self._backend.lock(layout.REFERENCES_LOCK) as lock, ExitStack() as dead:
            held, garbage = self._sweep_workspaces(dead)
            sources, unlisted, unreadable = self._listed_sources()
            if unreadable:
                log.warning("%s is damaged, so no files are freed until it is deleted", unreadable[0])
            else:
                garbage += self._unreferenced(sources, held)
            garbage += self._lone_options(unlisted)
            # Records go before the files that they name, so a kill leaves none dangling.
            for key in unlisted:
                lock.check()
                self._backend.put(key, b"")
            for key in garbage:
                lock.check()
                self._backend.delete(key)

    def finds_leavings(self) -> bool:
        """Whether some process died at work. Every change that can leave garbage runs in a workspace."""
        for entry in self._backend.list("locks"):
            if _owner(entry).startswith(layout.WORKSPACE_PREFIX) and (
                lock := self._backend.try_lock(entry.key)
            ):
                lock.release()
                return True
        return False

    def _sweep_workspaces(self, dead: ExitStack) -> tuple[set[str], list[str]]:
        """Returns the digests that live workspaces hold, and the keys of dead ones' holds.

        Dead processes' locks go into `dead`, and so stay behind as a sign if this process is killed too.
        """
        holds = defaultdict(list)
        for entry in self._backend.list("holds"):
            holds[_owner(entry)].append(entry.key)
        locks = {_owner(entry) for entry in self._backend.list("locks")}
        folders = {path.name for path in self._backend.scratch.glob(f"{layout.WORKSPACE_PREFIX}*")}
        held: set[str] = set()
        stale: list[str] = []
        for name in {*holds, *locks, *folders}:
            key = f"locks/{name}"
            if key != layout.REFERENCES_LOCK and (lock := self._backend.try_lock(key)):
                dead.callback(lock.release)
                shutil.rmtree(self._backend.scratch / name, ignore_errors=True)
                stale += holds[name]
            else:
                held.update(key.rpartition("/")[2] for key in holds[name])
        return held, stale

    def _listed_sources(self) -> tuple[set[str], list[str], list[str]]:
        """Returns the sources of listed versions, and the keys of unlisted and of unreadable manifests."""
        routings = {_owner(entry): versions for entry, versions in self._routings.read().items()}
        listed = {f"versions/{name}/{n}" for name, versions in routings.items() for n in versions or ()}
        sources, unlisted, missing = set(), [], set(listed)
        for entry, source in self._manifests.read().items():
            # Where the routing is damaged or lost, any of the model's versions may have been listed.
            if entry.key in listed or (entry.size and routings.get(_owner(entry)) is None):
                if source:
                    sources.add(source)
                    missing.discard(entry.key)
                elif entry.key.rpartition("/")[2].isdecimal():  # not some file manager's dropping
                    missing.add(entry.key)
            elif entry.size:
                unlisted.append(entry.key)
        return sources, unlisted, sorted(missing)

    def _lone_options(self, unlisted: list[str]) -> list[str]:
        """The later options of versions that are gone, which an older release may have deleted."""
        if not (keys := {entry.key for entry in self._backend.list("recipes")}):
            return []
        manifests = {entry.key for entry in self._backend.list("versions") if entry.size} - {*unlisted}
        return sorted(keys - {layout.later_options_key(key) for key in manifests})

    def _unreferenced(self, sources: set[str], held: set[str]) -> list[str]:
        needed = held | {digest for source in sources for digest in source.split("-")}
        garbage = []
        for entry, digests in self._derived.read().items():
            source = _owner(entry)
            # A damaged derived record reads as absent and is made again, so nothing can reach its bundles.
            if digests is not None and (source in sources or source.partition("-")[0] in held):
                needed.update(digests)
            else:
                garbage.append(entry.key)
        return garbage + [entry.key for entry in self._backend.list("blobs") if _owner(entry) not in needed]
