"""Gets a variant's build: from the store's cache if it is there, else from a job."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from pydantic import ValidationError

from narrowcast.engines.base import Device
from narrowcast.errors import Refused, Unavailable
from narrowcast.metrics import CONVERSIONS
from narrowcast.precision.recipe import Recipe
from narrowcast.precision.version import CONVERTER_VERSION
from narrowcast.registry.build import Order, Outcome
from narrowcast.registry.jobs import Jobs, Watcher
from narrowcast.registry.records import Bundle
from narrowcast.registry.store import Store, source_id
from narrowcast.settings import Settings
from narrowcast_client.files import MODEL_FILE

_REMEMBERED_REFUSALS = 256


@dataclass(frozen=True)
class Source:
    """All that a conversion depends on, apart from this machine."""

    model: Bundle
    samples: Bundle | None
    recipe: Recipe

    @property
    def id(self) -> str:
        return source_id(self.model, self.samples)


class Builder:
    """Thread-safe. Each variant is converted once, however many threads and replicas ask."""

    def __init__(self, store: Store, device: Device, settings: Settings) -> None:
        self.jobs = Jobs(settings)
        self._store, self._device, self._settings = store, device, settings
        self._fingerprint = device.fingerprint()
        # A refused upload leaves nothing in the store, so its refusal is remembered here.
        self._refusals: dict[str, Outcome] = {}
        self._known: dict[str, bytes | None] = {}

    def cached(self, source: Source, precision: str) -> Outcome | None:
        key = self._key(source, precision)
        if key in self._refusals:
            return self._refusals[key]
        try:
            data = self._known[key] = self._store.derived(source.id, key)
        except Unavailable:
            # Its files may well be on this disk, so a twin or an evicted variant loads through an outage.
            if not (data := self._known.get(key)):
                raise
        try:
            return Outcome.model_validate_json(data) if data else None
        except ValidationError:  # written by another release; converting again replaces it
            return None

    def forget(self, source: Source, precision: str) -> None:
        self._store.drop_derived(source.id, self._key(source, precision))

    def build(self, source: Source, precisions: Sequence[str], watcher: Watcher) -> dict[str, Outcome]:
        """Every outcome holds a build; raises Refused if any precision is."""
        outcomes, missing = self._look_up(source, precisions)
        if not missing:
            return outcomes
        with ExitStack() as claims:
            for precision in sorted(missing):  # one order everywhere, so that claims cannot deadlock
                claims.enter_context(
                    self._store.claim(self._key(source, precision), lambda: self.jobs.check_wanted(watcher))
                )
            outcomes, missing = self._look_up(source, precisions)
            return outcomes | self._convert(source, missing, watcher) if missing else outcomes

    def _look_up(self, source: Source, precisions: Sequence[str]) -> tuple[dict[str, Outcome], list[str]]:
        found = {
            precision: outcome for precision in precisions if (outcome := self.cached(source, precision))
        }
        return _unrefused(found), [precision for precision in precisions if precision not in found]

    def _convert(self, source: Source, precisions: list[str], watcher: Watcher) -> dict[str, Outcome]:
        with self._store.workspace() as workspace:
            for bundle in filter(None, (source.model, source.samples)):
                workspace.hold(bundle)
            order = Order(
                model=self._store.fetch(source.model) / MODEL_FILE,
                samples=self._store.fetch(source.samples) if source.samples else None,
                recipe=source.recipe,
                precisions=tuple(precisions),
                folder=workspace.path / "variants",
                device=self._device.name,
                threads=self._settings.threads,
                gpu_memory=self._settings.gpu_memory,
            )
            outcomes = self.jobs.run(order, watcher)
            for precision, outcome in outcomes.items():
                key, folder = self._key(source, precision), order.folder / precision
                CONVERSIONS.labels("built" if outcome.build else "refused").inc()
                if not outcome.build:
                    if len(self._refusals) >= _REMEMBERED_REFUSALS:
                        self._refusals.clear()
                    self._refusals[key] = outcome
                elif any(folder.iterdir()):
                    outcome = outcomes[precision] = outcome.model_copy(
                        update={"files": workspace.put(folder)}
                    )
                bundles = [outcome.files] if outcome.files else []
                self._known[key] = data = outcome.model_dump_json().encode()
                self._store.put_derived(source.id, key, data, bundles)
        return _unrefused(outcomes)

    def _key(self, source: Source, precision: str) -> str:
        options = source.recipe.model_dump(mode="json", exclude={"precision"})
        facts = [source.id, options, precision, CONVERTER_VERSION, self._fingerprint]
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


def _unrefused(outcomes: dict[str, Outcome]) -> dict[str, Outcome]:
    for outcome in outcomes.values():
        if not outcome.build:
            raise Refused(outcome.refusal)
    return outcomes
