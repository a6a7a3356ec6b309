"""Ways through a model's graphs, nodes and tensors."""

from collections.abc import Callable, Collection, Iterator

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from narrowcast.errors import InvalidInput

RANDOM = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    found: list[ir.Graph] = []
    for attribute in node.attributes.values():
        if attribute.is_ref():
            continue
        if attribute.type == ir.AttributeType.GRAPH:
            found.append(attribute.as_graph())
        elif attribute.type == ir.AttributeType.GRAPHS:
            found.extend(attribute.as_graphs())
    return found


def all_graphs(model: ir.Model) -> Iterator[ir.Graph]:
    """The main graph, the bodies of functions, and every subgraph of either."""
    for root in (model.graph, *(function.graph for function in model.functions.values())):
        yield root
        yield from root.subgraphs()


def map_tensors(model: ir.Model, change: Callable[[ir.TensorProtocol], ir.TensorProtocol]) -> None:
    """Replaces every initializer and tensor attribute. Safe on a clone, which shares them with its source."""
    for graph in all_graphs(model):
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = change(value.const_value)
    tables = [node.attributes for graph in all_graphs(model) for node in graph]
    for attributes in (*tables, *(function.attributes for function in model.functions.values())):
        for name, attribute in tuple(attributes.items()):
            if attribute.value is None:
                continue
            if attribute.type == ir.AttributeType.TENSORS:
                attributes[name] = ir.AttrTensors(name, [change(tensor) for tensor in attribute.value])
            elif attribute.type == ir.AttributeType.TENSOR:
                attributes[name] = ir.AttrTensor(name, change(attribute.value))


def all_tensors(model: ir.Model) -> list[ir.TensorProtocol]:
    found: list[ir.TensorProtocol] = []

    def note(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        found.append(tensor)
        return tensor

    map_tensors(model, note)
    return found


def reference_to(tensor: ir.TensorProtocol, location: str, offset: int) -> ir.ExternalTensor:
    """A tensor of the same type and shape, whose bytes lie in a file."""
    shape = ir.Shape(tensor.shape.numpy())
    return ir.ExternalTensor(
        location, offset, tensor.nbytes, tensor.dtype, shape=shape, name=tensor.name or ""
    )


def inline_functions(model: ir.Model) -> None:
    if not model.functions:
        return
    for function in model.functions.values():
        # ONNX lets the two versions differ only where the ops mean the same; the inliner wants them equal.
        for domain, version in function.opset_imports.items():
            function.opset_imports[domain] = model.opset_imports.setdefault(domain, version)
    try:
        InlinePass()(model)
    except (ValueError, ir.passes.PassError) as error:
        raise InvalidInput(f"the model's functions cannot be expanded: {error}") from None


def inlined(model: ir.Model) -> ir.Model:
    """The model without local functions, for reading only: it is `model` itself if that has none."""
    if model.functions:
        model = model.clone()
        inline_functions(model)
    return model


def from_request(model: ir.Model, sources: Collection[ir.Value] | None = None) -> set[ir.Value]:
    """The values that may depend on what a request holds, and not only on its shapes.

    `sources` narrows that to some of the model's inputs.
    """
    found = set(model.graph.inputs if sources is None else sources)
    found.update(value for graph in model.graph.subgraphs() for value in graph.inputs)
    for node in model.graph.all_nodes():
        if subgraphs(node) or (node.op_type not in ("Shape", "Size") and not found.isdisjoint(node.inputs)):
            found.update(node.outputs)
    return found


def add_tap(graph: ir.Graph, op: str, value: ir.Value, name: str, **attributes: int) -> ir.Value:
    """Adds a node that reads `value`, right after its producer, so that the value can be freed as early."""
    node = ir.node(op, [value], attributes, outputs=[ir.Value(name=name)])
    if (producer := value.producer()) is not None:
        graph.insert_after(producer, node)
    else:
        graph.append(node)
    return node.outputs[0]


def op_name(node: ir.Node) -> str:
    """The op type, after its domain unless that is the standard one."""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def operand(node: ir.Node, position: int) -> ir.Value | None:
    return node.inputs[position] if position < len(node.inputs) else None


def describe(node: ir.Node) -> str:
    """Names a node in a message. Exporters often leave nodes unnamed."""
    return f"{node.op_type} {node.name or next((value.name for value in node.outputs), '')!r}"
