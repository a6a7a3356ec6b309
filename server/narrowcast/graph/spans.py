"""Intervals, and what each op makes of them. A rule must contain every result that its op can give."""

import math
from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import NamedTuple

INF = math.inf
_HUGE = 2**70  # past every integer type, so there is no need to count further


class Origin(IntEnum):
    """The most variable thing that a value is computed from."""

    CONSTANT = 0
    SIZE = 1  # the shapes of tensors
    REQUEST = 2  # the values in a request


class Span(NamedTuple):
    """Every element of a tensor lies in low..high."""

    low: float
    high: float
    origin: Origin = Origin.REQUEST
    sources: int = 0  # a bit for each input whose limit moves the span

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    def holds(self, number: float) -> bool:
        return self.low <= number <= self.high

    def within(self, low: float, high: float) -> bool:
        return low <= self.low and self.high <= high


Ends = tuple[float, float]
UNBOUNDED: Ends = (-INF, INF)


def derive(ends: Ends, operands: Iterable[Span]) -> Span:
    origin, sources = Origin.CONSTANT, 0
    for operand in operands:
        origin, sources = max(origin, operand.origin), sources | operand.sources
    low, high = ends
    # Written so that a NaN, from infinity minus infinity, is unbounded too.
    return Span(
        min(low, _HUGE) if low > -_HUGE else -INF, max(high, -_HUGE) if high < _HUGE else INF, origin, sources
    )


def hull(*spans: Span) -> Ends:
    return min(span.low for span in spans), max(span.high for span in spans)


def product(a: Span, b: Span) -> Ends:
    corners = [x * y if x and y else 0 for x in a[:2] for y in b[:2]]
    return min(corners), max(corners)


def power(base: Span, exponent: float) -> Ends:
    """For any whole exponent from 0 up to this one."""
    largest = max(base.magnitude, 1)
    if largest > 1:
        largest = largest**exponent if exponent * math.log2(largest) < 70 else INF
    return (0 if base.low >= 0 else -largest), largest


def _absolute(a: Span) -> Ends:
    return max(a.low, -a.high, 0), a.magnitude


def _rounded(a: Span) -> Ends:
    return (math.floor(a.low) if a.low > -INF else -INF), (math.ceil(a.high) if a.high < INF else INF)


def _quotient(a: Span, b: Span) -> Ends:
    if b.holds(0):
        return UNBOUNDED
    corners = [x / y if abs(x) < INF else math.copysign(INF, x * y) for x in a[:2] for y in b[:2]]
    return min(corners), max(corners)


def _integer_quotient(a: Span, b: Span) -> Ends:
    if b.low > 0 and a.magnitude < 2**52:
        low, high = _quotient(a, b)
        return math.trunc(low), math.trunc(high)
    return (0 if min(a.low, b.low) >= 0 else -a.magnitude), a.magnitude


def remainder(a: Span, b: Span, *, sign_of_dividend: bool, whole: bool) -> Ends:
    largest = max(b.magnitude - whole, 0)
    signs = a if sign_of_dividend else b
    return (-largest if signs.low < 0 else 0), (largest if signs.high > 0 else 0)


def _bits(a: Span, b: Span) -> Ends:
    largest = 2 * max(a.magnitude, b.magnitude)
    return (0 if min(a.low, b.low) >= 0 else -largest), largest


def _masked(a: Span, b: Span) -> Ends:
    caps = [span.high for span in (a, b) if span.low >= 0]
    return (0, min(caps)) if caps else _bits(a, b)


def clipped(a: Span, low: Ends, high: Ends) -> Ends:
    return min(max(a.low, low[0]), high[0]), min(max(a.high, low[1]), high[1])


# Ops whose every operand is an element of the computation, and that need no attribute.
ELEMENTWISE: dict[str, Callable[..., Ends]] = {
    "Abs": _absolute,
    "Add": lambda a, b: (a.low + b.low, a.high + b.high),
    "Div": _quotient,
    "Max": lambda *all: (max(a.low for a in all), max(a.high for a in all)),
    "Min": lambda *all: (min(a.low for a in all), min(a.high for a in all)),
    "Mul": product,
    "Neg": lambda a: (-a.high, -a.low),
    "Relu": lambda a: (max(a.low, 0), max(a.high, 0)),
    "Sqrt": lambda a: (0, math.sqrt(a.magnitude)),
    "Sub": lambda a, b: (a.low - b.high, a.high - b.low),
    "Sum": lambda *all: (sum(a.low for a in all), sum(a.high for a in all)),
    **dict.fromkeys(("Ceil", "Floor", "Round"), _rounded),
    **dict.fromkeys(("Cos", "Erf", "Sign", "Sin", "Softsign", "Tanh"), lambda a: (-1, 1)),
    **dict.fromkeys(("Hardmax", "HardSigmoid", "Sigmoid", "Softmax"), lambda a: (0, 1)),
}
ELEMENTWISE_INTEGER = ELEMENTWISE | {
    "BitwiseAnd": _masked,
    "BitwiseOr": _bits,
    "BitwiseXor": _bits,
    "Div": _integer_quotient,
}

# Ops that copy elements and compute nothing, with the operands that the elements come from.
_FIRST, _ALL = slice(1), slice(None)
COPYING: dict[str, slice] = {
    **dict.fromkeys(("Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"), _FIRST),
    **dict.fromkeys(("Expand", "Gather", "GatherElements", "GatherND", "Slice", "Split", "Tile"), _FIRST),
    "Concat": _ALL,
}
# Ops whose first result lies among, or between, the elements of these operands.
CHOOSING: dict[str, slice] = {
    **dict.fromkeys(("Compress", "DepthToSpace", "MaxPool", "ReverseSequence", "SpaceToDepth"), _FIRST),
    **dict.fromkeys(("ReduceMax", "ReduceMin", "TopK", "Unique"), _FIRST),
    **dict.fromkeys(("ConcatFromSequence", "SequenceAt", "SequenceErase", "SplitToSequence"), _FIRST),
    **dict.fromkeys(("Range", "SequenceInsert"), slice(2)),
    "OneHot": slice(2, 3),
    "SequenceConstruct": _ALL,
    "Where": slice(1, 3),
}
