"""What the CPU's two engines each need of a graph before they see it."""

import numpy as np
import onnx_ir as ir

from narrowcast.engines.empties import bypass_empty_einsums

_BF16, _FP32 = ir.DataType.BFLOAT16, ir.DataType.FLOAT
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "precision", "softmax_precision")


def skip_norm_casts(model: ir.Model) -> None:
    """OpenVINO would put a cast on each side of a bf16 layer norm, though its kernel sums in fp32 anyway."""
    for node in model.graph.all_nodes():
        if node.op_type == "LayerNormalization" and len(node.outputs) == 1 and node.outputs[0].dtype == _BF16:
            node.attributes["stash_type"] = ir.AttrInt64("stash_type", _BF16)


def for_onnxruntime(model: ir.Model) -> None:
    widen_bf16(model)
    bypass_empty_einsums(model)
    leave_opset_22(model)


def leave_opset_22(model: ir.Model) -> None:
    """For a graph that computes nothing in bf16, which is all that this opset brought.

    The converter moves there for Conv's sake, and onnxruntime lacks kernels there, such as RoiAlign's.
    """
    if model.opset_imports.get("") == 22:
        model.opset_imports[""] = 21


def widen_bf16(model: ir.Model) -> None:
    """Retypes bf16 as fp32 in place, since onnxruntime has next to no bf16 kernels for the CPU.

    Weights keep their rounded values, and the model's inputs and outputs keep their types.
    """
    main = model.graph
    inputs = [value for value in main.inputs if value.dtype == _BF16]
    outputs = [value for value in main.outputs if value.dtype == _BF16 and not value.is_graph_input()]
    for graph in model.graphs():
        values = [*graph.inputs, *graph.initializers.values()]
        for node in graph:
            _widen_attributes(node)
            values += node.outputs
        for value in values:
            if value not in inputs:
                _widen_value(value)
    for value in inputs:
        if uses := list(value.uses()):
            cast = _cast(value, _FP32, f"{value.name}/widened")
            main.insert_before(main[0], cast)
            for user, position in uses:
                user.replace_input_with(position, cast.outputs[0])
    for value in dict.fromkeys(outputs):
        name, value.name = value.name, f"{value.name}/widened"
        cast = _cast(value, _BF16, name)
        main.append(cast)
        for position, output in enumerate(main.outputs):
            if output is value:
                main.outputs[position] = cast.outputs[0]


def _widen_value(value: ir.Value) -> None:
    if value.const_value is not None and value.const_value.dtype == _BF16:
        value.const_value = _widened(value.const_value)
    if value.type is not None and value.dtype == _BF16:
        value.type = _widened_type(value.type)


def _widened_type(kind: ir.TypeProtocol) -> ir.TypeProtocol:
    # A new object: the caller's model shares the old one.
    if isinstance(kind, ir.SequenceType | ir.OptionalType):
        return type(kind)(_widened_type(kind.elem_type))
    return ir.TensorType(_FP32)


def _widen_attributes(node: ir.Node) -> None:
    for name, attribute in list(node.attributes.items()):
        if attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype == _BF16:
            node.attributes[name] = ir.AttrTensor(name, _widened(attribute.value))
        elif name in _TYPE_ATTRIBUTES and attribute.value == _BF16:
            node.attributes[name] = ir.AttrInt64(name, _FP32)


def _widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    def widen() -> ir.TensorProtocol:
        return ir.Tensor(tensor.numpy().astype(np.float32))

    return ir.LazyTensor(widen, _FP32, ir.Shape(tensor.shape.numpy()), name=tensor.name)


def _cast(value: ir.Value, to: ir.DataType, name: str | None) -> ir.Node:
    output = ir.Value(name=name, type=ir.TensorType(to), shape=value.shape)
    return ir.node("Cast", [value], {"to": int(to)}, outputs=[output], name=f"{name}/Cast")
