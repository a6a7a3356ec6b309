"""ONNX's own type inference and opset conversion, run on a copy that holds no weights.

Both take a serialised model, which would double the memory and cannot exceed 2 GB.
Value names must be unique over all scopes.
"""

import functools
from collections.abc import Sequence

import onnx
import onnx.version_converter
import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass

from narrowcast.errors import Refused
from narrowcast.graph.facts import without_bulk
from narrowcast.precision.edits import make_names_unique, op_of, values_of


@functools.cache
def schema_of(op: str, opset: int) -> onnx.defs.OpSchema | None:
    return onnx.defs.get_schema(op, opset) if onnx.defs.has(op, opset) else None


def opset_of(model: ir.Model) -> int:
    return model.opset_imports.get("", 1)


def formal_types(node: ir.Node, schema: onnx.defs.OpSchema) -> tuple[list[str], list[str]]:
    """The type parameter ("T") or fixed type of each input and of each output."""

    def spread(formals: Sequence[onnx.defs.OpSchema.FormalParameter], count: int) -> list[str]:
        return [formals[min(index, len(formals) - 1)].type_str for index in range(count)]

    return spread(schema.inputs, len(node.inputs)), spread(schema.outputs, len(node.outputs))


def infer_types(model: ir.Model) -> None:
    """Fills in the types and shapes that can be known. What the model declares stays."""
    inferred = ir.from_proto(onnx.shape_inference.infer_shapes(_without_weights(model), data_prop=True))
    found = {value.name: value for value in values_of(inferred.graph)}
    for value in values_of(model.graph):
        twin = found[value.name]
        value.type = value.type or twin.type
        if value.shape is None:
            value.shape = twin.shape
    for node in model.graph.all_nodes():
        _share_types(node, opset_of(model))
        if node.outputs and node.outputs[0].shape is None and (rank := _rank(node)) is not None:
            node.outputs[0].shape = ir.Shape([None] * rank)


def raise_opset(model: ir.Model, version: int) -> ir.Model:
    """A model at that opset or later that shares `model`'s weights. Refused if some op cannot follow."""
    if opset_of(model) >= version:
        return model
    try:
        proto = onnx.version_converter.convert_version(_without_weights(model), version)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise Refused(f"the model cannot move from opset {opset_of(model)} to {version}: {error}") from None
    raised = ir.from_proto(proto)
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", version)])
    raised.ir_version = max(model.ir_version, needed)
    raised.metadata_props.update(model.metadata_props)
    weights = {value.name: value.const_value for value in values_of(model.graph)}
    for value in values_of(raised.graph):
        if isinstance(value.const_value, ir.ExternalTensor):
            value.const_value = weights[value.name]
    # The converter drops the nodes' metadata, and writes attributes that became inputs as Constant nodes.
    before = {node.name: node for node in model.graph.all_nodes()}
    for node in raised.graph.all_nodes():
        if node.name in before:
            node.metadata_props.update(before[node.name].metadata_props)
    for ours, theirs in zip(model.graph.outputs, raised.graph.outputs, strict=True):
        theirs.shape = ours.shape
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(raised)
    make_names_unique(raised)
    infer_types(raised)
    return raised


def _without_weights(model: ir.Model) -> onnx.ModelProto:
    copy = model.clone()
    for value in values_of(copy.graph):
        if value.const_value is not None:
            value.const_value = without_bulk(value.const_value)
    return ir.serde.serialize_model(copy)


def _share_types(node: ir.Node, opset: int) -> None:
    """Inference stops at an op of another domain. A weight of known type lets it start again."""
    schema = None if node.domain else schema_of(node.op_type, opset)
    if schema is None or node.op_type in ("If", "Loop", "Scan", "SequenceMap"):  # "V" is any mix of types
        return
    inputs, outputs = formal_types(node, schema)
    slots = list(zip((*node.inputs, *node.outputs), inputs + outputs, strict=True))
    known = {formal: value.type for value, formal in slots if value is not None and value.type is not None}
    for value, formal in slots:
        if value is not None and value.name and value.type is None:
            value.type = known.get(formal)


def _rank(node: ir.Node) -> int | None:
    """Old opsets lose the rank at a computed Reshape. Without it, the opset converter wraps each Softmax
    in two more reshapes, and engines no longer recognise attention."""
    op = op_of(node)
    if op == "Transpose" and "perm" in node.attributes:
        return len(node.attributes["perm"].as_ints())
    shapes = [value.shape for value in node.inputs if value is not None]
    if op == "Reshape" and (target := shapes[-1]) is not None and len(shapes) == 2 and target.is_static():
        return target.numpy()[0] if len(target) == 1 else None
    ranks = [len(shape) for shape in shapes if shape is not None]
    if not ranks or len(ranks) < len(shapes):
        return None
    broadcasts = op in ("Add", "Sub", "Mul", "Div", "Where", "Softmax", "Cast")
    return max(ranks) if broadcasts or (op == "MatMul" and min(ranks) > 1) else None
