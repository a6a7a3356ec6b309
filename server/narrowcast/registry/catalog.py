"""Keeps this process in step with the store's routing records, whoever changed them."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from narrowcast.errors import (
    Damaged,
    Exhausted,
    InvalidInput,
    NarrowcastError,
    NotFound,
    Refused,
    Unavailable,
)
from narrowcast.precision.recipe import parse_precision
from narrowcast.registry import rollout
from narrowcast.registry.builder import Builder
from narrowcast.registry.loader import Loader, Need, retry_time
from narrowcast.registry.models import Model, Slot, Version
from narrowcast.registry.pools import Pool, Pools
from narrowcast.registry.records import Routing
from narrowcast.registry.store import Store
from narrowcast.settings import Settings
from narrowcast.tracing import Tracer

_log = logging.getLogger(__name__)

_POLL = 1.0
_NAMES_SHOWN = 20


def split_name(model: str, precision: str = "") -> tuple[str, str]:
    """The model and the precision, if any, that `NAME[:PRECISION]` and a separate precision ask for."""
    name, colon, suffix = model.partition(":")
    asked = {
        parse_precision(text) for text in ([suffix] if colon else []) + ([precision] if precision else [])
    }
    if len(asked) > 1:
        raise InvalidInput(f"the name {model!r} and the precision {precision!r} disagree; give one of them")
    return name, asked.pop() if asked else ""


class Unread(Exception):
    """The version's manifest is not in memory. `read` starts to fetch it."""

    def __init__(self, read: Callable[[], Future[Version]]) -> None:
        self.read = read


class Catalog:
    """Thread-safe."""

    def __init__(self, settings: Settings, tracer: Tracer | None) -> None:
        self.settings = settings
        self.store = Store(settings.store)
        self.pools = Pools(self.store, settings)
        self.builder = Builder(self.store, self.pools.device, settings)
        self.loader = Loader(self.builder, self.pools, settings, self._record_demotion, tracer)
        self.models: dict[str, Model] = {}
        self.routes: dict[tuple[str, str, str], Slot] = {}  # a cache of `find`; replaced on every change
        self._seen = self.store.changes()
        self._readers = ThreadPoolExecutor(8, "manifest")
        self._following: set[str] = set()
        self._retries: dict[str, tuple[str | None, float]] = {}  # the routing's tag, and when to try it again
        for name in self._seen:
            model = self.entry(name)
            try:
                model.routing = self.store.routing(name)
            except Damaged as damage:
                model.damage = str(damage)
                _log.warning("model %s is damaged: %s", name, damage)

    def start(self) -> None:
        """Returns once every stored default serves or has failed, and from then on follows the store."""
        for model in list(self.models.values()):
            while model.routing.versions:
                started = time.monotonic()
                with model.changing:
                    passing = self.apply(model, model.routing)
                if not isinstance(passing, Unavailable):  # with the store away, this replica is not ready
                    self._settle(model.name, self._seen.get(model.name), passing, started)
                    break
                time.sleep(_POLL)
        threading.Thread(target=self._poll, name="store", daemon=True).start()

    def entry(self, name: str) -> Model:
        return self.models.setdefault(name, Model(name))

    def listed(self) -> list[Model]:
        return [model for _, model in sorted(self.models.items()) if model.routing.versions or model.damage]

    def model(self, name: str) -> Model:
        model = self.models.get(name)
        if model and model.damage:
            raise Damaged(f"model {name!r} is damaged: {model.damage}")
        if not model or not model.routing.versions:
            names = [model.name for model in self.listed()]
            shown = ", ".join(names[:_NAMES_SHOWN]) + (", ..." if names[_NAMES_SHOWN:] else "")
            raise NotFound(f"unknown model {name[:200]!r}; the models are: {shown or 'none yet'}")
        return model

    def version(self, model: Model, number: int) -> Version:
        if number not in model.versions:
            model.versions.setdefault(
                number, Version(model.name, number, self.store.manifest(model.name, number))
            )
        return model.versions[number]

    def find(self, model_name: str, version_name: str, precision: str, wait: bool = True) -> Slot:
        """The variant that a request means, loaded or not. Without `wait`, raises Unread for the store."""
        name, precision = split_name(model_name, precision)
        model = self.model(name)
        routing = model.routing
        number = rollout.require_version(name, routing, version_name)
        if not wait and number not in model.versions:
            raise Unread(lambda: self._readers.submit(self.version, model, number))
        version = self.version(model, number)
        offered = rollout.offered(routing, number, version.manifest.recipe)
        precision = precision or offered[0]
        if rollout.is_unloaded(routing, number, precision):
            raise Refused(
                f"{name} version {number} in {precision} is unloaded; `narrowcast load` brings it back"
            )
        if precision not in offered and not self.settings.convert_on_demand:
            raise NotFound(
                f"{name} version {number} has no {precision} variant, and conversion on demand is off; "
                f"it has {', '.join(offered)}"
            )
        slot = self.loader.slot(version, precision)
        if rollout.mark(number, precision) in routing.demoted:
            self.loader.set_demoted(slot, True)
        return slot

    def change(self, model: Model, change: Callable[[Routing], Routing]) -> None:
        with model.changing:
            self.apply(model, self.store.update_routing(model.name, change))

    def change_warm(
        self, version: Version, precisions: Iterable[str], change: Callable[[Routing], Routing]
    ) -> None:
        """Loads those precisions first, so that one that cannot serve raises before anything is recorded."""
        for precision in precisions:
            self.loader.ensure(self.loader.slot(version, precision), Need.OPERATOR).result()

        def checked(routing: Routing) -> Routing:
            rollout.require_version(version.name, routing, version.number)
            return change(routing)

        self.change(self.entry(version.name), checked)

    def apply(
        self, model: Model, routing: Routing, pools: Mapping[tuple[int, str], Pool] = {}
    ) -> BaseException | None:
        """Loads what `routing` wants, switches traffic at one stroke, then drains what it no longer wants.

        `pools` are already warm. Call it holding `model.changing`. Returns an error that may pass.
        """
        before = model.routing
        for (number, precision), pool in pools.items():
            self.loader.install(self.loader.slot(self.version(model, number), precision), pool)
        errors = self._load_wanted(model, routing)
        if errors and errors[0] and before.default_version in routing.versions:
            # This replica cannot serve the new default, and the old one is better than none.
            routing = routing.model_copy(update={"default_version": before.default_version})
        model.routing, model.damage = routing, ""
        self.routes = {}

        replaced = before.default_version if before.default_version != routing.default_version else None
        for number, version in list(model.versions.items()):
            if number not in routing.versions:
                self.loader.delete(model.versions.pop(number))
                continue
            is_default = number == routing.default_version
            recipe = version.manifest.recipe
            version.default = rollout.default_precision(routing, number, recipe) if is_default else None
            for precision, slot in version.slots.items():
                mark = rollout.mark(number, precision)
                if mark in routing.demoted or mark in before.demoted:
                    self.loader.set_demoted(slot, mark in routing.demoted)
                drained = number == replaced and mark not in routing.loaded
                if drained or (slot.asked_for and rollout.is_unloaded(routing, number, precision)):
                    self.loader.unload(slot)
        return next((error for error in errors if isinstance(error, Unavailable | Exhausted)), None)

    def _load_wanted(self, model: Model, routing: Routing) -> list[BaseException | None]:
        """The result of each load, the default's first."""
        try:
            default = self.version(model, routing.default_version) if routing.default_version else None
        except NarrowcastError as error:
            _log.warning("model %s cannot serve: %s", model.name, error)
            return [error]
        errors: list[BaseException | None] = []
        for number, precision in rollout.wanted(routing, default.manifest.recipe if default else None):
            try:
                slot = self.loader.slot(self.version(model, number), precision)
                if default and not errors and slot.version is default:
                    default.default = precision  # safe from eviction by the loads that follow
                errors.append(self.loader.ensure(slot, Need.OPERATOR).exception())
            except NarrowcastError as error:
                errors.append(error)
        return errors

    def _record_demotion(self, slot: Slot) -> None:
        def record() -> None:
            version = slot.version
            try:
                self.change(
                    self.entry(version.name), lambda r: rollout.demote(r, version.number, slot.precision)
                )
            except NarrowcastError as error:
                _log.warning("%s is demoted on this replica only: %s", slot, error)

        threading.Thread(target=record, name="demote", daemon=True).start()

    def _poll(self) -> None:
        reachable = True
        while True:
            time.sleep(_POLL)
            try:
                changes = self.store.changes()
            except (NarrowcastError, OSError) as error:
                if reachable:
                    _log.warning("serving what is loaded, as the store cannot be read: %s", error)
                reachable = False
                continue
            reachable = True
            for name, tag in changes.items():
                failed, due = self._retries.get(name, (None, 0.0))
                is_due = self._seen.get(name) != tag or (failed == tag and time.monotonic() >= due)
                if is_due and name not in self._following:
                    self._following.add(name)
                    threading.Thread(
                        target=self._follow, args=(name, tag), name="follow", daemon=True
                    ).start()

    def _settle(self, name: str, tag: str | None, passing: BaseException | None, started: float) -> None:
        if passing:
            self._retries[name] = tag, retry_time(started)
        else:
            self._retries.pop(name, None)

    def _follow(self, name: str, tag: str) -> None:
        model, started = self.entry(name), time.monotonic()
        try:
            with model.changing:
                routing = self.store.routing(name)
                applied = routing == model.routing and name not in self._retries
                self._settle(name, tag, None if applied else self.apply(model, routing), started)
            self._seen[name] = tag
        except Damaged as damage:
            self._seen[name] = tag
            _log.warning("model %s keeps its last known routing: %s", name, damage)
        except NarrowcastError as error:
            _log.warning("could not follow model %s: %s", name, error)
        finally:
            self._following.discard(name)
