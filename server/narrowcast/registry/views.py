"""Read-only descriptions of the registry, for every transport."""

from dataclasses import dataclass
from typing import Any

from narrowcast.errors import NarrowcastError
from narrowcast.precision.recipe import PRECISIONS
from narrowcast.registry import rollout
from narrowcast.registry.catalog import Catalog, split_name
from narrowcast.registry.loader import Need
from narrowcast.registry.models import Model, State, Version
from narrowcast.serving.binding import outer_signature
from narrowcast.serving.options import ServingOptions
from narrowcast.tensors import Signature


@dataclass(frozen=True)
class Description:
    """What a client needs in order to call a variant."""

    name: str
    versions: tuple[int, ...]
    precision: str
    signature: Signature
    options: ServingOptions
    batch_limit: int  # 1 if it is not batched, or not loaded
    device: str


class Views:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def is_ready(self, name: str, version: str) -> bool:
        try:
            return self._catalog.find(name, version, "").state is State.READY
        except NarrowcastError:
            return False

    def describe(self, name: str, version: str) -> Description:
        """Waits for the variant only if its types differ from the upload's."""
        catalog = self._catalog
        slot = catalog.find(name, version, "")
        manifest, pool = slot.version.manifest, slot.pool
        signature = outer_signature(manifest.signature, manifest.options)
        if not manifest.recipe.keep_io_types:
            signature = catalog.loader.ensure(slot, Need.REQUEST).result().binder.signature
        versions = catalog.entry(slot.version.name).routing.versions
        device = (pool.device if pool else catalog.pools.device).name
        limit = pool.batch_limit if pool else 1
        return Description(
            slot.version.name, versions, slot.precision, signature, manifest.options, limit, device
        )

    def models(self, name: str = "", missing_ok: bool = False) -> list[dict[str, Any]]:
        """In the shape of the registry service's ModelList."""
        catalog, name = self._catalog, split_name(name)[0]
        models = [model for model in catalog.listed() if name in ("", model.name)]
        if name and not models and not missing_ok:
            catalog.model(name)  # raises, naming those that exist
        return [
            {
                "name": model.name,
                "default_version": model.routing.default_version or 0,
                "versions": [self._version(model, number) for number in model.routing.versions]
                or [_damaged(0, model.damage)],
            }
            for model in models
        ]

    def report(self, name: str, number: int | None = None, precision: str = "") -> dict[str, Any]:
        name, only = split_name(name, precision)
        model = self._catalog.model(name)
        number = rollout.require_version(name, model.routing, number)
        version = self._catalog.version(model, number)
        offered = rollout.offered(model.routing, number, version.manifest.recipe)
        twin = version.slots.get("fp32")
        twin_bytes = twin.weight_bytes if twin and twin.variant and not twin.asked_for else 0

        variants, batching = [], ""
        for precision in [only] if only else dict.fromkeys([*offered, *PRECISIONS]):
            slot = version.slots.get(precision)
            status = _status(model, version, precision)
            pool = slot.pool if slot else None
            outcome = None if pool else self._catalog.builder.cached(version.source, precision)
            build = pool.build if pool else outcome.build if outcome else None
            if build and status["state"] is not State.FAILED:
                batching = batching or build.batching
                status |= build.report.model_dump(mode="json") | {
                    "error": build.report.error,
                    "default": precision == offered[0],
                    "live_error": slot.metrics.live_error if slot and pool else None,
                    "twin_bytes": 0 if precision == "fp32" else twin_bytes,
                }
            elif outcome and outcome.refusal:
                status |= {"state": State.FAILED, "reason": outcome.refusal}
            elif not (slot or only or precision in offered):
                continue
            variants.append(status)
        return {"model": name, "version": number, "batching": batching, "variants": variants}

    def _version(self, model: Model, number: int) -> dict[str, Any]:
        try:
            version = self._catalog.version(model, number)
        except NarrowcastError as error:
            return _damaged(number, str(error))
        offered = rollout.offered(model.routing, number, version.manifest.recipe)
        others = [precision for precision, slot in version.slots.items() if slot.state is not State.UNLOADED]
        variants = [_status(model, version, precision) for precision in dict.fromkeys(offered + others)]
        return {"version": number, "default_precision": offered[0], "variants": variants}


def _status(model: Model, version: Version, precision: str) -> dict[str, Any]:
    slot = version.slots.get(precision)
    state = slot.state if slot else State.UNLOADED
    demoted = rollout.mark(version.number, precision) in model.routing.demoted or bool(slot and slot.demoted)
    reason = ""
    if rollout.is_unloaded(model.routing, version.number, precision):
        state, reason = State.UNLOADED, "unloaded by an operator"
    elif state is State.UNLOADED:
        reason = "loads on request"
    elif slot and state is State.FAILED:
        reason = str(slot.error)
    elif demoted:
        reason = "drifted on live traffic, so fp32 answers; `promote` undoes that"
    elif slot and not slot.asked_for:
        reason = "in memory as the twin of the lowered variants"
    return {"precision": precision, "state": state, "reason": reason, "demoted": demoted}


def _damaged(number: int, reason: str) -> dict[str, Any]:
    return {"version": number, "variants": [{"state": State.FAILED, "reason": f"damaged: {reason}"}]}
