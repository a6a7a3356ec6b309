"""Which of a device's engines a recipe allows. Light to import: the server checks uploads with it."""

from collections.abc import Sequence

from narrowcast.engines.base import Device
from narrowcast.errors import InvalidInput, Refused
from narrowcast.precision.recipe import PRECISIONS, Recipe


def allows(recipe: Recipe, engine: str) -> bool:
    return recipe.engine in (None, engine.lower())


def engines_for(device: Device, precision: str, recipe: Recipe) -> Sequence[str]:
    """Never empty. Raises Refused with the choices.

    fp32 backs every other variant, so where the recipe's engine lacks it, it keeps its usual ones.
    """
    offered = _offered(device) if precision == "auto" else device.engines(precision)
    if allowed := [engine for engine in offered if allows(recipe, engine)]:
        return allowed
    if precision == "fp32":
        return offered
    raise Refused(_lack(device, precision, str(recipe.engine)))


def check_engine(device: Device, recipe: Recipe) -> None:
    """Raises InvalidInput unless the recipe's engine runs what was asked. Beside others, fp32 is exempt."""
    if recipe.engine is None:
        return
    for precision in [one for one in recipe.precision if one != "fp32"] or ["fp32"]:
        if not any(allows(recipe, engine) for engine in _offered(device, precision)):
            raise InvalidInput(_lack(device, precision, recipe.engine))


def _offered(device: Device, precision: str = "auto") -> list[str]:
    if precision == "auto":
        return list(dict.fromkeys(e for one in PRECISIONS if one != "auto" for e in _offered(device, one)))
    try:
        return list(device.engines(precision))
    except Refused:
        return []


def _lack(device: Device, precision: str, engine: str) -> str:
    runs = [one for one in PRECISIONS if engine in map(str.lower, _offered(device, one))]
    if not runs:
        cause = device.missing_engines().get(engine, f"there is no engine {engine[:100]!r} on {device.name}")
        return f"{cause}; the engines here are {', '.join(_offered(device))}"
    try:
        choices = f"for {precision} the engines are {', '.join(device.engines(precision))}"
    except Refused as refusal:
        choices = str(refusal)
    return f"on {device.name}, {engine} runs {', '.join(runs)}, but not {precision}; {choices}"
