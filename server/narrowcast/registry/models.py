"""What this process knows of each stored model."""

import threading
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import StrEnum

from narrowcast.errors import NarrowcastError
from narrowcast.metrics import VariantMetrics
from narrowcast.registry.builder import Source
from narrowcast.registry.pools import Pool
from narrowcast.registry.records import Manifest, Routing
from narrowcast.serving.variant import Variant


class State(StrEnum):
    UNLOADED = "UNLOADED"
    LOADING = "LOADING"
    READY = "READY"
    FAILED = "FAILED"


@dataclass(eq=False)
class Slot:
    """The place of one variant, loaded or not. Only the loader changes it; anyone may read it."""

    version: "Version"
    precision: str
    metrics: VariantMetrics
    variant: Variant | None = None
    pool: Pool | None = None
    loading: Future[Variant] | None = None
    error: NarrowcastError | None = None
    retry_at: float = 0.0
    asked_for: bool = False  # false for an fp32 variant that is in memory only as a twin
    demoted: bool = False
    weight_bytes: int = 0  # held or reserved

    @property
    def state(self) -> State:
        if self.variant:
            return State.READY
        return State.LOADING if self.loading else State.FAILED if self.error else State.UNLOADED

    def __str__(self) -> str:
        return f"{self.version.name} version {self.version.number} in {self.precision}"


@dataclass(eq=False)
class Version:
    name: str
    number: int
    manifest: Manifest
    slots: dict[str, Slot] = field(default_factory=dict)
    default: str | None = None  # the precision that is never evicted, on the default version
    deleted: bool = False

    @property
    def source(self) -> Source:
        return Source(self.manifest.model, self.manifest.samples, self.manifest.recipe)


@dataclass(eq=False)
class Model:
    name: str
    routing: Routing = field(default_factory=Routing)  # as applied here: a new default shows once it is warm
    versions: dict[int, Version] = field(default_factory=dict)  # those whose manifests have been read
    damage: str = ""  # why its routing record cannot be read
    changing: threading.RLock = field(default_factory=threading.RLock)  # never taken by a request
