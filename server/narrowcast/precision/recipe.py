"""What an operator asks of the converter."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from narrowcast.errors import InvalidInput
from narrowcast.precision.op_names import onnx_ops
from narrowcast.records import Record
from narrowcast.tensors import ShapeRange

# fp32 is only compared with itself on another engine or device, so its bound is float rounding.
TOLERANCES = {"fp32": 1e-4, "tf32": 0.01, "fp16": 0.01, "bf16": 0.02, "int8": 0.05, "auto": 0.02}
PRECISIONS = tuple(TOLERANCES)

_ALIASES = {"float32": "fp32", "float16": "fp16", "half": "fp16", "bfloat16": "bf16"}


class Recipe(Record):
    precision: tuple[str, ...] = ("fp32",)  # the first is the default variant
    tolerance: float | None = None
    black_list: tuple[str, ...] = ()
    white_list: tuple[str, ...] = ()
    keep_fp32: tuple[str, ...] = ()  # globs over node names
    keep_io_types: bool = True
    optimize: bool = True
    shapes: dict[str, ShapeRange] = {}  # noqa: RUF012 (pydantic copies defaults)
    engine: str | None = None  # the only one to try, in lower case

    @classmethod
    def parse(cls, **options: object) -> "Recipe":
        """Builds a checked recipe from options as users type them, or as a recipe dumps them.

        None means the default. Recipes that ask for the same thing come out equal, and dump the same JSON.
        """
        given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        if unknown := sorted(given.keys() - cls.model_fields.keys()):
            raise InvalidInput(f"unknown option {unknown[0]!r}; a recipe has {', '.join(cls.model_fields)}")
        precisions = [parse_precision(word) for word in _words(given, "precision")]
        given["precision"] = tuple(dict.fromkeys(precisions)) or ("fp32",)
        for option in ("black_list", "white_list"):
            given[option] = sorted({op for word in _words(given, option) for op in onnx_ops(word)})
        if both := sorted({*given["black_list"]} & {*given["white_list"]}):
            raise InvalidInput(f"{', '.join(both)} cannot be in both the black list and the white list")
        given["keep_fp32"] = sorted(set(_words(given, "keep_fp32")))
        given["shapes"] = _shapes(given)
        if len(engines := {word.lower() for word in _words(given, "engine")}) > 1:
            raise InvalidInput(f"engine takes one name, not {', '.join(sorted(engines))}")
        given["engine"] = min(engines, default=None)
        try:
            recipe = cls(**given)
        except ValidationError as error:
            first = error.errors()[0]
            raise InvalidInput(f"{first['loc'][0]} is {first['input']!r}: {first['msg'].lower()}") from None
        if recipe.tolerance is not None and not 0 < recipe.tolerance <= 1:
            raise InvalidInput(
                f"tolerance is a relative error above 0 and at most 1, such as 0.02; got {recipe.tolerance:g}"
            )
        return recipe

    def tolerance_for(self, precision: str) -> float:
        return TOLERANCES[precision] if self.tolerance is None else self.tolerance


def parse_precision(text: str) -> str:
    precision = text.strip().lower()
    precision = _ALIASES.get(precision, precision)
    if precision not in TOLERANCES:
        raise InvalidInput(f"unknown precision {text!r}; the precisions are {', '.join(PRECISIONS)}")
    return precision


def _words(options: Mapping[str, object], option: str) -> list[str]:
    value = options.get(option, ())
    parts = value if isinstance(value, list | tuple | set | frozenset) else [value]
    if not all(isinstance(part, str) for part in parts):
        raise InvalidInput(f"{option} takes names, as a list or joined by commas; got {value!r}")
    return [word.strip() for word in ",".join(map(str, parts)).split(",") if word.strip()]


def _shapes(options: Mapping[str, object]) -> dict[str, ShapeRange]:
    ranges = options.get("shapes")
    if not isinstance(ranges, Mapping):
        ranges = dict[str, str]()
        for word in _words(options, "shapes"):
            name, _, text = word.rpartition("=")
            if not name:
                raise InvalidInput(f"shape {word!r} is not NAME=MIN:OPT:MAX, such as x=1x3:2x3:4x3")
            if ranges.setdefault(name, text) != text:
                raise InvalidInput(f"input {name!r} is given two shape ranges")
    return {name: _shape_range(name, ranges[name]) for name in sorted(ranges, key=str)}


def _shape_range(name: str, value: Any) -> ShapeRange:
    try:
        if isinstance(value, str):
            value = [part.lower().split("x") for part in value.split(":")]
        if isinstance(value, list | tuple):
            value = dict(zip(("min", "opt", "max"), value, strict=True))
        shapes = ShapeRange.model_validate(value)
    except ValueError:
        raise InvalidInput(
            f"the shape range of {name!r} must be three shapes of whole numbers, MIN:OPT:MAX, "
            "such as 1x3:2x3:4x3"
        ) from None
    if not len(shapes.min) == len(shapes.opt) == len(shapes.max):
        raise InvalidInput(f"the three shapes of {name!r} must have the same number of axes")
    for axis, (low, usual, high) in enumerate(zip(shapes.min, shapes.opt, shapes.max, strict=True)):
        if not 0 <= low <= usual <= high:
            raise InvalidInput(
                f"axis {axis} of {name!r} must have 0 <= MIN <= OPT <= MAX; got {low}:{usual}:{high}"
            )
    return shapes
