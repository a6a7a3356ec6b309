"""What an operator asks of the converter."""

from narrowcast.errors import InvalidInput
from narrowcast.records import Record
from narrowcast.tensors import ShapeRange

# fp32 is only compared with itself on another engine or device, so its bound is float rounding.
TOLERANCES = {"fp32": 1e-4, "tf32": 0.01, "fp16": 0.01, "bf16": 0.02, "int8": 0.05, "auto": 0.02}
PRECISIONS = tuple(TOLERANCES)


class Recipe(Record):
    precision: tuple[str, ...] = ("fp32",)  # the first is the default variant
    tolerance: float | None = None
    black_list: tuple[str, ...] = ()
    white_list: tuple[str, ...] = ()
    keep_fp32: tuple[str, ...] = ()  # globs over node names
    keep_io_types: bool = True
    optimize: bool = True
    shapes: dict[str, ShapeRange] = {}  # noqa: RUF012 (pydantic copies defaults)

    @classmethod
    def parse(cls, **options: object) -> "Recipe":
        """Builds a checked, normalised recipe from options as users type them."""
        raise NotImplementedError

    def tolerance_for(self, precision: str) -> float:
        return TOLERANCES[precision] if self.tolerance is None else self.tolerance


def parse_precision(text: str) -> str:
    precision = text.strip().lower()
    if precision not in TOLERANCES:
        raise InvalidInput(f"unknown precision {text!r}; the precisions are {', '.join(PRECISIONS)}")
    return precision
