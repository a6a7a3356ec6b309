"""What makes a parsed model unusable. Ops and types are left to the engines, which know what they run."""

import math
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter

import numpy as np
import onnx
import onnx_ir as ir

from narrowcast.errors import InvalidInput
from narrowcast.graph.walk import all_graphs, describe, subgraphs

MAX_NESTING = 24  # subgraphs and function calls, one inside another
MAX_CALLED_NODES = 500_000  # what function calls may expand to
MAX_DENSE_BYTES = 1 << 30  # what sparse tensors may expand to


def _node_lists(proto: onnx.ModelProto) -> Iterator[onnx.GraphProto | onnx.FunctionProto]:
    pending: list[onnx.GraphProto | onnx.FunctionProto] = [proto.graph, *proto.functions]
    while pending:
        holder = pending.pop()
        yield holder
        for node in holder.node:
            for attribute in node.attribute:
                pending.extend([attribute.g] if attribute.HasField("g") else attribute.graphs)


def densify(proto: onnx.ModelProto) -> None:
    """Makes sparse tensors dense, as onnxruntime does. onnx_ir would drop them."""
    room = MAX_DENSE_BYTES

    def dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
        nonlocal room
        if sparse.values.external_data or sparse.indices.external_data:
            raise InvalidInput(f"sparse tensor {sparse.values.name!r} may not use external data")
        values, indices = (onnx.numpy_helper.to_array(part) for part in (sparse.values, sparse.indices))
        room -= math.prod(sparse.dims) * values.itemsize
        if room < 0:
            raise InvalidInput(f"the sparse tensors expand past the limit of {MAX_DENSE_BYTES >> 30} GiB")
        array = np.zeros(tuple(sparse.dims), values.dtype)
        array.flat[indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, array.shape)] = values
        return onnx.numpy_helper.from_array(array, sparse.values.name)

    for holder in _node_lists(proto):
        if isinstance(holder, onnx.GraphProto):
            holder.initializer.extend(map(dense, holder.sparse_initializer))
            del holder.sparse_initializer[:]
        for node in holder.node:
            for attribute in node.attribute:
                if attribute.name == "sparse_value" and node.op_type == "Constant":
                    attribute.CopyFrom(onnx.helper.make_attribute("value", dense(attribute.sparse_tensor)))


def drop_map_types(proto: onnx.ModelProto) -> None:
    """onnx_ir cannot hold them. Inside a graph they are annotations; at its edge they cannot be served."""

    def is_map(info: onnx.ValueInfoProto) -> bool:
        return info.type.HasField("map_type") or info.type.sequence_type.elem_type.HasField("map_type")

    for role, infos in (("input", proto.graph.input), ("output", proto.graph.output)):
        for info in filter(is_map, infos):
            advice = "; with skl2onnx, export with options={'zipmap': False}" * (role == "output")
            raise InvalidInput(
                f"{role} {info.name!r} holds maps, and the protocol carries only tensors{advice}"
            )
    for holder in _node_lists(proto):
        for info in filter(is_map, holder.value_info):
            info.ClearField("type")


def check_text(proto: onnx.ModelProto) -> None:
    """protobuf hands over a name that is not UTF-8 as bytes."""
    names = [opset.domain for opset in proto.opset_import]
    for holder in _node_lists(proto):
        names.append(holder.name)
        for node in holder.node:
            names += (node.name, node.op_type, node.domain, *node.input, *node.output)
            names += (attribute.name for attribute in node.attribute)
        if isinstance(holder, onnx.GraphProto):
            names += (tensor.name for tensor in holder.initializer)
            for info in (*holder.input, *holder.output, *holder.value_info):
                names += (info.name, *(dim.dim_param for dim in info.type.tensor_type.shape.dim))
    for name in names:
        if not isinstance(name, str):
            raise InvalidInput(f"the ONNX model is corrupt: the name {name[:100]!r} is not UTF-8")


def check_structure(model: ir.Model) -> None:
    """Also sorts the nodes: onnxruntime takes them in any order, and the analyses need producers first."""
    if not model.graph.outputs:
        raise InvalidInput("the model has no outputs")
    _check_nesting(model)
    seen: set[ir.Value] = set()
    if not all(_in_order(graph, seen) for graph in all_graphs(model)):
        for graph in all_graphs(model):
            _check_defined(graph)
        try:
            for root in (model.graph, *(function.graph for function in model.functions.values())):
                root.sort()
        except ValueError:
            raise InvalidInput("the model's graph has a cycle") from None


def _in_order(graph: ir.Graph, seen: set[ir.Value]) -> bool:
    seen.update(graph.inputs, graph.initializers.values())
    for node in graph:
        if any(value is not None and value not in seen for value in node.inputs):
            return False
        if not all(_in_order(inner, seen) for inner in subgraphs(node)):
            return False
        seen.update(node.outputs)
    return seen.issuperset(graph.outputs)


def _check_defined(graph: ir.Graph) -> None:
    reads = [(value, f"an input of {describe(node)}") for node in graph for value in node.inputs if value]
    for value, role in (*reads, *((value, "an output of the graph") for value in graph.outputs)):
        if value.producer() is None and not value.is_graph_input() and not value.is_initializer():
            raise InvalidInput(f"nothing in the model produces {value.name!r}, {role}")


def _check_nesting(model: ir.Model) -> None:
    calls = {
        key: {node.op_identifier() for node in function.all_nodes()} & model.functions.keys()
        for key, function in model.functions.items()
    }
    extents: dict[ir.OperatorIdentifier, tuple[int, int]] = {}

    def extent(graph: ir.Graph) -> tuple[int, int]:
        """The depth of nesting below `graph`, and its count of nodes once calls are expanded."""
        inner = [extent(body) for node in graph for body in subgraphs(node)]
        inner += [extents[key] for node in graph if (key := node.op_identifier()) in extents]
        return max((depth + 1 for depth, _ in inner), default=0), len(graph) + sum(n for _, n in inner)

    try:
        for key in TopologicalSorter(calls).static_order():
            extents[key] = extent(model.functions[key].graph)
    except CycleError as error:
        raise InvalidInput(f"the model's function {error.args[1][0][1]!r} calls itself") from None
    depth, nodes = extent(model.graph)
    if depth > MAX_NESTING:
        raise InvalidInput(f"subgraphs and functions nest {depth} deep; the limit is {MAX_NESTING}")
    if nodes > MAX_CALLED_NODES + sum(len(graph) for graph in all_graphs(model)):
        raise InvalidInput(f"function calls expand to {nodes:,} nodes; the limit is {MAX_CALLED_NODES:,}")
