"""What is known about each value before any request: its type, its shape, and whether it is constant."""

from collections.abc import Iterator

import onnx
import onnx_ir as ir
from onnx.checker import ValidationError
from onnx.shape_inference import InferenceError

from narrowcast.graph.walk import map_tensors, reference_to
from narrowcast.tensors import Array

Shape = tuple[int | str | None, ...]

# Some exporters list every weight as an input. More defaults than this are taken for weights.
MAX_OPTIONAL_INPUTS = 8
_BULK_ELEMENTS = 1024
_WEIGHTED = ("Conv", "ConvTranspose", "Gather", "Gemm", "GRU", "LSTM", "MatMul", "RNN")

# ONNX's inference does not know onnxruntime's fused ops. These functions give results of the same shapes.
_RUNTIME_DOMAIN = "com.microsoft"
_SHAPED_LIKE = (
    "Attention (x) => (y) { some = Constant<value = bool[1] {1}>()  y = Compress<axis = 2>(x, some) }",
    "BiasGelu (x) => (y) { y = Identity(x) }",
    "FastGelu (x) => (y) { y = Identity(x) }",
    """SkipLayerNormalization (x) => (y, mean, spread, total) {
        y = Identity(x)  total = Identity(x)  wide = Cast<to = 1>(x)
        mean = ReduceMean<axes = [-1]>(wide)  spread = Identity(mean) }""",
)


def _stand_in(text: str) -> onnx.FunctionProto:
    return onnx.parser.parse_function(f'<domain: "{_RUNTIME_DOMAIN}", opset_import: ["": 17]> {text}')


def optional_inputs(model: ir.Model) -> set[ir.Value]:
    """The inputs with a default that a request may override. Before IR version 4 there are none."""
    listed = {value: value.const_value for value in model.graph.inputs if value.const_value is not None}
    if model.ir_version < 4 or len(listed) > MAX_OPTIONAL_INPUTS:
        return set()
    large = {value for value, default in listed.items() if default.size > _BULK_ELEMENTS}
    # Such an exporter's file lists all that it has, a layer's matrix included.
    exported = len(listed) == len(model.graph.initializers) and any(
        node.op_type in _WEIGHTED for value in large for node in value.consumers()
    )
    return listed.keys() - large if exported else set(listed)


def declared_shape(value: ir.Value) -> Shape | None:
    if value.shape is None:
        return None
    return tuple(
        (dim if dim >= 0 else None) if isinstance(dim, int) else dim.value or None for dim in value.shape
    )


def _values(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        yield from graph.inputs
        yield from graph.initializers.values()
        for node in graph:
            yield from node.outputs


class Facts:
    """For a model without local functions, which it leaves unchanged.

    Shapes follow from the inputs' alone: what a file says of the others is often left over from a trace.
    """

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.opset = model.opset_imports.get("", 0)
        self.optional = optional_inputs(model)
        # What a request sets.
        self.inputs = [v for v in model.graph.inputs if v.const_value is None or v in self.optional]
        self._inferred = self._infer()

    def _infer(self) -> dict[ir.Value, ir.Value]:
        light = self.model.clone()
        twins = dict(zip(_values(self.model), _values(light), strict=True))
        for twin in twins.values():
            if twin.const_value is not None and twin.is_initializer():
                twin.dtype, twin.shape = twin.const_value.dtype, ir.Shape(twin.const_value.shape.numpy())
            elif not (twin.is_graph_input() and twin.graph is light.graph):
                twin.shape = None
        for value in self.inputs:
            shape = declared_shape(value)
            twins[value].shape = None if shape is None else ir.Shape(shape)
        for value in self.optional:
            del light.graph.initializers[value.name or ""]
        map_tensors(light, without_bulk)
        proto = ir.serde.serialize_model(light)
        proto.ir_version = max(proto.ir_version, 4)
        if _RUNTIME_DOMAIN in light.opset_imports:
            proto.functions.extend(map(_stand_in, _SHAPED_LIKE))
        try:
            typed = ir.serde.deserialize_model(onnx.shape_inference.infer_shapes(proto))
        except (InferenceError, ValidationError, ValueError, ir.serde.SerdeError):
            return twins  # the engines say what is wrong with it, if anything
        found: dict[ir.Value, ir.Value] = {}
        for graph, typed_graph in zip(self.model.graphs(), typed.graphs(), strict=True):
            found.update(zip(graph.inputs, typed_graph.inputs, strict=True))
            for node, typed_node in zip(graph, typed_graph, strict=True):
                found.update(zip(node.outputs, typed_node.outputs, strict=False))
        return twins | found

    def type(self, value: ir.Value) -> ir.TypeProtocol | None:
        return self._inferred.get(value, value).type

    def dtype(self, value: ir.Value) -> ir.DataType | None:
        """The element type, of a sequence too."""
        return self._inferred.get(value, value).dtype

    def shape(self, value: ir.Value) -> Shape | None:
        tensor = self.tensor(value)
        return (
            declared_shape(self._inferred.get(value, value)) if tensor is None else (*tensor.shape.numpy(),)
        )

    def size(self, value: ir.Value, axis: int) -> int | None:
        """The size of an axis, where it is fixed."""
        shape = self.shape(value) or ()
        size = shape[axis] if -len(shape) <= axis < len(shape) else None
        return size if isinstance(size, int) else None

    def tensor(self, value: ir.Value) -> ir.TensorProtocol | None:
        if value in self.optional:
            return None
        if value.is_initializer():
            return value.const_value
        node = value.producer()
        if node is not None and node.op_type == "Constant" and not node.domain:
            return ir.convenience.get_const_tensor(value)
        return None

    def constant(self, value: ir.Value | None) -> Array | None:
        tensor = None if value is None else self.tensor(value)
        return None if tensor is None else tensor.numpy()


def without_bulk(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """For ONNX's own tools, which read only small tensors, such as shapes, and only from the model itself."""
    if tensor.dtype == ir.DataType.STRING:
        return tensor
    if tensor.size > _BULK_ELEMENTS:
        return reference_to(tensor, "absent", 0)
    return ir.Tensor(tensor.numpy(), tensor.dtype, name=tensor.name)
