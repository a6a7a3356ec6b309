"""Which inputs and outputs of a node change type when it is lowered, by its op's schema."""

from typing import NamedTuple

import onnx
import onnx_ir as ir

from narrowcast.graph.walk import subgraphs
from narrowcast.precision.edits import is_fp32, op_of
from narrowcast.precision.inference import formal_types, schema_of


class Half(NamedTuple):
    """A 16-bit float type, under each of its names."""

    precision: str
    name: str  # as schemas and devices spell it
    dtype: ir.DataType
    bits: int  # of precision
    largest: float
    smallest: float  # of the normal numbers

    @property
    def reach(self) -> float:
        """Rounding may move any value by 2**-bits of itself, so up to here `largest` is a fair rounding.

        That matters for fp32's lowest number, which masks use, and which bf16 misses by less than that.
        """
        return self.largest / (1 - 2.0**-self.bits)


HALVES = {
    "fp16": Half("fp16", "float16", ir.DataType.FLOAT16, 11, (2 - 2.0**-10) * 2.0**15, 2.0**-14),
    "bf16": Half("bf16", "bfloat16", ir.DataType.BFLOAT16, 8, (2 - 2.0**-7) * 2.0**127, 2.0**-126),
}

# Their schemas allow a mix of float types, but their kernels want one.
_ONE_TYPE = ("BatchNormalization", "Pow", "RMSNormalization", "Attention")
# They name a type in an attribute, or take it from an input, so retyping an operand would change more.
_SETS_TYPE = ("BitCast", "Cast", "CastLike", "DynamicQuantizeLinear", "QuantizeLinear", "Range")
# onnxruntime's own, as the fusion writes them: every float is of one type.
_FUSED = tuple(
    f"com.microsoft.{op}"
    for op in ("Attention", "BiasGelu", "FastGelu", "MultiHeadAttention", "SkipLayerNormalization")
)


class Slots(NamedTuple):
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def slots_of(node: ir.Node, opset: int, half: Half) -> Slots | None:
    """None if the node cannot take `half` at that opset.

    The slots are those that share the type of the first float operand: a Resize's scales stay fp32.
    """
    if op_of(node) in _FUSED:
        held = [
            [at for at, value in enumerate(side) if is_fp32(value)] for side in (node.inputs, node.outputs)
        ]
        return Slots(tuple(held[0]), tuple(held[1]))
    schema = None if node.domain else schema_of(node.op_type, opset)
    if schema is None or node.op_type in _SETS_TYPE or subgraphs(node):
        return None
    inputs, outputs = formal_types(node, schema)
    floats = [formal for formal, value in zip(inputs, node.inputs, strict=True) if is_fp32(value)]
    lowered = set(floats if node.op_type in _ONE_TYPE else floats[:1])
    if not lowered or not all(formal in _allowing(schema, half.name) for formal in lowered):
        return None
    results = []
    for index, (formal, value) in enumerate(zip(outputs, node.outputs, strict=True)):
        if formal in lowered and value.name:
            results.append(index)
        elif value.name and value.dtype in (None, ir.DataType.FLOAT) and node.op_type != "LayerNormalization":
            return None  # its type follows the operand's in some way that the schema does not state
    operands = [index for index, formal in enumerate(inputs) if formal in lowered and node.inputs[index]]
    values = [*(node.inputs[index] for index in operands), *(node.outputs[index] for index in results)]
    return Slots(tuple(operands), tuple(results)) if all(map(is_fp32, values)) else None


def op_takes(op: str, opset: int, half: Half) -> bool:
    """Whether a node of `op` on fp32 operands could be lowered at that opset."""
    if (schema := schema_of(op, opset)) is None:
        return False
    floats = [formal.type_str for formal in schema.inputs if formal.type_str in _allowing(schema, "float")]
    return bool(floats) and _allowing(schema, half.name).issuperset(floats if op in _ONE_TYPE else floats[:1])


def _allowing(schema: onnx.defs.OpSchema, dtype: str) -> set[str]:
    """The type parameters that may be `dtype`."""
    return {
        one.type_param_str for one in schema.type_constraints if f"tensor({dtype})" in one.allowed_type_strs
    }
