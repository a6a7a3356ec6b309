"""Pure functions over a model's routing record: what should be loaded, and what each command changes."""

from narrowcast.errors import NotFound
from narrowcast.precision.recipe import Recipe
from narrowcast.registry.records import Routing

ALL = "*"


def mark(version: int, precision: str) -> str:
    return f"{version}:{precision}"


def require_version(name: str, routing: Routing, version: int | str | None) -> int:
    """The version meant, which is the default if none is named."""
    found = routing.default_version
    if version:
        found = next((number for number in routing.versions if str(number) == str(version)), None)
    if found is None:
        listed = ", ".join(map(str, routing.versions)) or "none"
        raise NotFound(f"model {name!r} has no version {version!r}; its versions are {listed}")
    return found


def default_precision(routing: Routing, version: int, recipe: Recipe) -> str:
    return routing.default_precisions.get(version, recipe.precision[0])


def is_unloaded(routing: Routing, version: int, precision: str) -> bool:
    return mark(version, ALL) in routing.unloaded or mark(version, precision) in routing.unloaded


def offered(routing: Routing, version: int, recipe: Recipe) -> list[str]:
    """The precisions that an operator asked for, the default first."""
    loaded = [entry.partition(":")[2] for entry in routing.loaded if entry.startswith(mark(version, ""))]
    return list(dict.fromkeys([default_precision(routing, version, recipe), *recipe.precision, *loaded]))


def wanted(routing: Routing, default_recipe: Recipe | None) -> list[tuple[int, str]]:
    """The variants to have in memory before any request asks, the default first."""
    variants = [
        (int(version), precision) for version, precision in (each.split(":") for each in routing.loaded)
    ]
    if (version := routing.default_version) and default_recipe:
        variants[:0] = [(version, precision) for precision in offered(routing, version, default_recipe)]
    return [variant for variant in dict.fromkeys(variants) if not is_unloaded(routing, *variant)]


def load(routing: Routing, version: int, precisions: list[str], recipe: Recipe) -> Routing:
    marks = [mark(version, precision) for precision in precisions]
    # The default version's recipe is loaded anyway, and should drain when another version replaces it.
    implied = {mark(version, each) for each in recipe.precision if version == routing.default_version}
    loaded = _with(routing.loaded, [each for each in marks if each not in implied])
    unloaded = _lifted(routing, version, precisions, recipe)
    return routing.model_copy(update={"loaded": loaded, "unloaded": unloaded})


def _lifted(routing: Routing, version: int, precisions: list[str], recipe: Recipe) -> tuple[str, ...]:
    """Where the whole version was unloaded, the rest of its recipe stays so."""
    unloaded = routing.unloaded
    if mark(version, ALL) in unloaded:
        unloaded = _with(unloaded, [mark(version, precision) for precision in recipe.precision])
    return _without(unloaded, [mark(version, precision) for precision in (*precisions, ALL)])


def hand_over(routing: Routing, outgoing: int | None, version: int, warmed: list[str]) -> Routing:
    """What an operator loaded on the default version passes to the upload that replaces it."""
    moves = {mark(outgoing, precision): mark(version, precision) for precision in warmed} if outgoing else {}
    return routing.model_copy(update={"loaded": tuple(moves.get(entry, entry) for entry in routing.loaded)})


def unload(routing: Routing, versions: tuple[int, ...], precision: str) -> Routing:
    marks = [mark(version, precision or ALL) for version in versions]
    gone = tuple(mark(version, precision) for version in versions)
    loaded = tuple(entry for entry in routing.loaded if not entry.startswith(gone))
    return routing.model_copy(update={"loaded": loaded, "unloaded": _with(routing.unloaded, marks)})


def promote(routing: Routing, version: int, precision: str) -> Routing:
    """Also lifts any unload or demotion that would keep the variant from answering."""
    marks = [mark(version, precision), mark(version, ALL)]
    return routing.model_copy(
        update={
            "default_version": version,
            "default_precisions": routing.default_precisions | {version: precision},
            "unloaded": _without(routing.unloaded, marks),
            "demoted": _without(routing.demoted, marks),
        }
    )


def upload_again(routing: Routing, version: int, recipe: Recipe) -> Routing:
    """As if the version were new, except that a demotion stands: these are the bytes that drifted."""
    routing = promote(routing, version, recipe.precision[0]).model_copy(update={"demoted": routing.demoted})
    return load(routing, version, list(recipe.precision), recipe)


def demote(routing: Routing, version: int, precision: str) -> Routing:
    return routing.model_copy(update={"demoted": _with(routing.demoted, [mark(version, precision)])})


def _with(entries: tuple[str, ...], more: list[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys([*entries, *more]))


def _without(entries: tuple[str, ...], fewer: list[str]) -> tuple[str, ...]:
    return tuple(entry for entry in entries if entry not in fewer)
