"""Small reads and edits that the passes share."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from narrowcast.graph.walk import op_name, reference_to
from narrowcast.tensors import Array

# Set in a node's metadata_props by a quantizer: a later 16-bit pass must leave the node alone.
PINNED = "narrowcast.pinned"


def op_of(node: ir.Node | None) -> str:
    """Takes what `Value.producer()` gives. An op of another domain matches no standard name."""
    return "" if node is None else op_name(node)


def is_constant(value: ir.Value | None) -> bool:
    """An initializer that is also an input is only a default: a request may replace it."""
    return value is not None and value.const_value is not None and not value.is_graph_input()


def constant(value: ir.Value | None) -> Array | None:
    if value is None or value.const_value is None or value.is_graph_input():
        return None
    return array_of(value.const_value)


def array_of(tensor: ir.TensorProtocol) -> Array:
    """External data is mapped anew, so that it leaves memory with the array and not with the model."""
    if isinstance(tensor, ir.ExternalTensor):
        tensor = reference_to(tensor, str(tensor.path), tensor.offset or 0)
    return tensor.numpy()


def is_fp32(value: ir.Value | None) -> bool:
    return value is not None and isinstance(value.type, ir.TensorType) and value.dtype == ir.DataType.FLOAT


def values_of(graph: ir.Graph) -> Iterator[ir.Value]:
    """Every named value that `graph` and its subgraphs define, once each."""
    for scope in (graph, *graph.subgraphs()):
        yield from dict.fromkeys((*scope.inputs, *scope.initializers.values()))
        for node in scope:
            yield from (value for value in node.outputs if value.name)


class Names:
    """Hands out names that nothing in the model has, in any scope."""

    def __init__(self, model: ir.Model) -> None:
        self._taken = {value.name for value in values_of(model.graph)}
        self._taken.update(node.name for node in model.graph.all_nodes())
        self._counts: dict[str, int] = {}

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name


def add_constant(graph: ir.Graph | None, name: str, data: Array | ir.TensorProtocol) -> ir.Value:
    assert graph is not None
    tensor = ir.tensor(np.asarray(data)) if isinstance(data, np.ndarray | np.generic) else data
    value = ir.Value(
        name=name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(tensor.shape.numpy()), const_value=tensor
    )
    graph.register_initializer(value)
    return value


def make_names_unique(model: ir.Model) -> None:
    """Names every node, and makes node and value names unique over all scopes. ONNX asks for neither."""
    names = Names(model)
    seen: set[str | None] = set()
    for value in list(values_of(model.graph)):  # the main graph comes first, so its names stay
        if value.name in seen:
            value.name = names.fresh(str(value.name))
        seen.add(value.name)
    seen = {None, ""}
    for node in model.graph.all_nodes():
        if node.name in seen:
            node.name = names.fresh(node.name or node.op_type)
        seen.add(node.name)
