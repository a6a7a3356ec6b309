"""What operators do to the registry. Each call returns once this process serves the new state."""

from contextlib import suppress

from narrowcast.errors import Damaged, InvalidInput
from narrowcast.registry import rollout
from narrowcast.registry.catalog import Catalog, split_name
from narrowcast.registry.jobs import Watcher
from narrowcast.registry.models import Model, Version
from narrowcast.registry.records import Routing
from narrowcast.registry.store import check_name
from narrowcast.registry.uploads import Upload, run_upload


class Admin:
    """Thread-safe."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def upload(self, upload: Upload, watcher: Watcher) -> tuple[int, bool]:
        return run_upload(self._catalog, upload, watcher)

    def load(self, name: str, version: int | None = None, precision: str = "") -> None:
        model, target, precision = self._target(name, version, precision)
        recipe = target.manifest.recipe
        precisions = [precision] if precision else rollout.offered(model.routing, target.number, recipe)

        def load(routing: Routing) -> Routing:
            if not version and not precision:  # undoes an unload of the whole model
                routing = routing.model_copy(update={"unloaded": ()})
            return rollout.load(routing, target.number, precisions, recipe)

        self._catalog.change_warm(target, precisions, load)

    def unload(self, name: str, version: int | None = None, precision: str = "") -> None:
        """With neither a version nor a precision, the whole model."""
        _, target, precision = self._target(name, version, precision)
        self._catalog.change_warm(
            target,
            (),
            lambda now: rollout.unload(
                now, (target.number,) if version or precision else now.versions, precision
            ),
        )

    def promote(self, name: str, version: int | None = None, precision: str = "") -> None:
        model, target, precision = self._target(name, version, precision)
        precision = precision or rollout.default_precision(
            model.routing, target.number, target.manifest.recipe
        )
        self._catalog.change_warm(
            target, [precision], lambda routing: rollout.promote(routing, target.number, precision)
        )
        self._catalog.loader.set_demoted(target.slots[precision], False)  # even if never recorded

    def delete(self, name: str, version: int | None = None, precision: str = "") -> None:
        name, precision = split_name(name, precision)
        if precision:
            raise InvalidInput("delete takes a model or a version; to stop one precision, unload it")
        with suppress(Damaged):  # deleting is one way to be rid of the damage
            rollout.require_version(name, self._current(name).routing, version)
        model = self._catalog.entry(name)
        with model.changing:
            self._catalog.apply(model, self._catalog.store.delete(name, version or None))

    def _current(self, name: str) -> Model:
        """The model as the store has it now: another replica may have changed it since the last poll."""
        catalog = self._catalog
        check_name(name)
        routing = catalog.store.routing(name)
        if routing.versions or name in catalog.models:
            model = catalog.entry(name)
            with model.changing:
                if routing.revision > model.routing.revision:
                    catalog.apply(model, routing)
        return catalog.model(name)

    def _target(self, name: str, version: int | None, precision: str) -> tuple[Model, Version, str]:
        name, precision = split_name(name, precision)
        model = self._current(name)
        return (
            model,
            self._catalog.version(model, rollout.require_version(name, model.routing, version)),
            precision,
        )
