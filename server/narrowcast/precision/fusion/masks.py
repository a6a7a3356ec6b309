"""Gives a fused attention its mask, in a form that 16 bits hold and that means the same for any request.

The mask becomes a bias whose largest entry for each query is 0, and whose least is finite. That changes no
softmax, but an upload does one of two more things where a query has no key left:

- In fp32, a huge bias swallows the scores that it is added to, so the keys share the weight whatever they
  hold. No 16-bit bias does that. So such a row's tokens are all replaced by their mean before the attention,
  which then has that mean's value to give, whatever its weights.
- Minus infinity gives NaN, which exporters turn into weights of zero. Such a query's result is zeroed.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from narrowcast.precision.edits import constant, op_of
from narrowcast.precision.fusion.attention import Attention, Fill
from narrowcast.precision.fusion.compact import Compactor
from narrowcast.precision.fusion.nodes import made_by, operands, scalar
from narrowcast.precision.fusion.sizes import ONE
from narrowcast.precision.fusion.views import REARRANGING, behind
from narrowcast.precision.fusion.writer import Writer

_FLOOR = -(2.0**15)  # exact in every type, and a score can be added to it in fp16
_SWALLOWS = 2.0**27  # from here on, fp32 rounds to multiples of 16
_HIDES = -1e4  # a score that is set to this gets no weight beside a real one
_SMALL = 2.0**10  # beside the floor
_MODEST = (*REARRANGING, "Add", "Cast", "Mul", "Neg", "Sub", "Where")  # these keep small numbers small


class Mask(NamedTuple):
    bias: ir.Value | None = None  # [batch or 1, heads or 1, tokens, tokens]
    mixing: ir.Value | None = None  # [batch or 1, tokens, tokens], to multiply the input by
    empty: ir.Value | None = None  # [batch or 1, tokens or 1, 1], true where the result is zero


class Masks:
    """Layers with the same mask and as many tokens share all of its nodes."""

    def __init__(self, writer: Writer) -> None:
        self._writer, self._sizes = writer, writer.sizes
        self._compact = Compactor(writer)

    def of(self, attention: Attention) -> Mask | None:
        """None if no fused attention can mean the same."""
        if not attention.masks:
            return Mask()
        *tables, last = attention.masks
        mask = self._filled(attention, last) if isinstance(last, Fill) else self._biased(attention, last)
        for table in tables:
            if mask is None or isinstance(table, Fill) or not _is_small_table(table):
                return None
            if (term := self._compact(table)) is None:
                return None
            total = term if mask.bias is None else self._writer.add("Add", mask.bias, term, lead=True)
            mask = mask._replace(bias=total if mask.bias else self._spread(attention, total))
        return mask

    def _filled(self, attention: Attention, fill: Fill) -> Mask | None:
        if (switch := self._compact(fill.switch)) is None or fill.level > _HIDES:
            return None
        if (number := scalar(switch)) is not None:
            return Mask() if bool(number) != fill.hides else None
        return self._switched(attention, switch, fill.hides, fill.level)

    def _biased(self, attention: Attention, term: ir.Value) -> Mask | None:
        if (bias := self._compact(term)) is None:
            return None
        if (number := scalar(bias)) is not None:
            return Mask() if number == 0 else None
        if (choice := made_by(bias, "Where")) is not None:
            switch, if_true, if_false = operands(choice)
            test = made_by(switch, "Cast")  # Where(Cast(x), level, x) has 0 wherever it takes x
            first = scalar(if_true)
            second = 0 if test is not None and test.inputs[0] is if_false else scalar(if_false)
            for hides, hidden, seen in ((True, first, second), (False, second, first)):
                if seen == 0 and hidden is not None and hidden < -_SWALLOWS:
                    return self._switched(attention, switch, hides, hidden)
        return self._added(attention, bias)

    def _switched(self, attention: Attention, switch: ir.Value, hides: bool, level: float) -> Mask | None:
        """Each key is either seen, or hidden at a level that leaves nothing of its score."""
        add, constant = self._writer.add, self._writer.constant
        shape, floor = self._sizes.shape(switch), constant(_FLOOR)
        averages, zeroes = level > -np.inf, level == -np.inf and attention.zeroes_nan
        if not shape or (averages and shape[1:3] != (ONE, ONE)) or (zeroes and shape[1] != ONE):
            return None
        bias = add("Where", switch, *((floor, constant(0)) if hides else (constant(0), floor)), lead=True)
        top = add("Squeeze", add("ReduceMax", bias, axes=[3], lead=True), axes=[1])
        # `top` is the floor where no key is seen, so the diagonal stands out only in the other rows.
        mixing = add("Softmax", add("Where", self._diagonal(attention), top, floor), axis=2, lead=True)
        empty = add("Cast", top, to=int(ir.DataType.BOOL))
        return Mask(self._spread(attention, bias), mixing if averages else None, empty if zeroes else None)

    def _added(self, attention: Attention, given: ir.Value) -> Mask | None:
        """Any other bias. It is shifted and clamped in fp32, where it was computed."""
        add, constant = self._writer.add, self._writer.constant
        shape, extreme = self._sizes.shape(given), _may_be_extreme(given)
        if not shape or (extreme and shape[1:3] != (ONE, ONE)):
            return None
        top = add("ReduceMax", given, axes=[3])
        bias = self._spread(attention, add("Max", add("Sub", given, top), constant(_FLOOR)))
        if not extreme:
            return Mask(bias)
        top = add("Squeeze", top, axes=[1])
        swallowed = add("Greater", add("Abs", top), constant(_SWALLOWS))
        shares = add("Softmax", add("Squeeze", bias, axes=[1]), axis=2, lead=True)
        same = add("Cast", self._diagonal(attention), to=int(ir.DataType.FLOAT))
        empty = add("IsNaN", add("Sub", top, top)) if attention.zeroes_nan else None
        return Mask(bias, add("Where", swallowed, shares, same, lead=True), empty)

    def _length(self, attention: Attention) -> ir.Value:
        """The number of tokens, as a tensor of one element."""
        _, tokens, _ = self._sizes.shape(attention.input) or ()
        return self._writer.size(tokens)

    def _spread(self, attention: Attention, bias: ir.Value) -> ir.Value:
        """The kernels repeat a bias over the batch and the heads, but not over the queries."""
        length = self._length(attention)
        return self._writer.add("Expand", bias, self._writer.add("Concat", length, length, axis=0), lead=True)

    def _diagonal(self, attention: Attention) -> ir.Value:
        add, constant = self._writer.add, self._writer.constant
        count = add("Squeeze", self._length(attention), axes=[0])
        places = add("Range", constant(0, np.int64), count, constant(1, np.int64))
        return add("Equal", add("Unsqueeze", places, axes=[1]), places)


def _may_be_extreme(bias: ir.Value) -> bool:
    """Whether the largest entry for some query could be huge or infinite. Whole numbers count as small."""
    source = bias
    while node := made_by(source, "Squeeze", "Unsqueeze"):
        source = operands(node)[0]
    if (array := constant(source)) is not None and array.ndim > 1 and array.shape[-1] > 1:
        return not (np.abs(array.max(axis=-1)) < _SWALLOWS).all()
    seen, pending = {bias}, [bias]
    while pending:
        value = pending.pop()
        if (array := constant(value)) is not None:
            if not (np.abs(array) < _SWALLOWS).all():
                return True
        elif (node := value.producer()) is None or op_of(node) not in _MODEST:
            return True
        else:
            floats = {one for one in operands(node) if one.dtype is None or one.dtype.is_floating_point()}
            pending += floats - seen
            seen |= floats
    return False


def _is_small_table(bias: ir.Value) -> bool:
    """Whether it is only drawn from constants that are too small to uncover a hidden key."""
    table = constant(behind(bias)[0])
    return table is not None and bool((np.abs(table) < _SMALL).all())
