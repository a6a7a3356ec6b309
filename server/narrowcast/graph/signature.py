"""A model's inputs and outputs, as the protocol describes them."""

import onnx_ir as ir

from narrowcast.errors import InvalidInput
from narrowcast.graph.facts import Facts, Shape, declared_shape
from narrowcast.graph.indices import input_bounds
from narrowcast.graph.walk import inlined
from narrowcast.tensors import Signature, TensorSpec
from narrowcast_client.codec import datatype_of


def read_signature(model: ir.Model) -> Signature:
    """Raises InvalidInput, naming the tensor, if the protocol cannot carry one."""
    try:
        return _signature(Facts(inlined(model)))
    except InvalidInput:
        raise
    except (TypeError, ValueError, IndexError, ir.serde.SerdeError) as error:
        # Such as an attribute of the wrong type, or a node without its operands.
        raise InvalidInput(f"the ONNX model is malformed: {str(error)[:300]}") from None


def _signature(facts: Facts) -> Signature:
    inputs = [
        TensorSpec(
            name=value.name or "",
            datatype=_datatype(value, "input", facts),
            shape=declared_shape(value),
            optional=value in facts.optional,
        )
        for value in facts.inputs
    ]
    named = {dim for spec in inputs for dim in spec.shape or ()}
    outputs = [
        TensorSpec(
            name=value.name or "",
            datatype=_datatype(value, "output", facts),
            shape=_output_shape(value, facts, named),
        )
        for value in dict.fromkeys(facts.model.graph.outputs)
    ]
    return Signature(inputs=tuple(inputs), outputs=tuple(outputs), bounds=input_bounds(facts))


def _output_shape(value: ir.Value, facts: Facts, named: set[int | str | None]) -> Shape | None:
    declared, inferred = declared_shape(value), facts.shape(value)
    if inferred is None:
        return declared
    # Inference makes up names for the sizes that it cannot follow.
    inferred = tuple(dim if isinstance(dim, int) or dim in named else None for dim in inferred)
    if declared is None or len(declared) != len(inferred):
        return inferred
    # A size fixed by a trace gives way to one that follows an input.
    return tuple(
        found if said is None or (isinstance(said, int) and found is not None) else said
        for said, found in zip(declared, inferred, strict=True)
    )


def _datatype(value: ir.Value, role: str, facts: Facts) -> str:
    kind = value.type or facts.type(value)
    if kind is None:
        raise InvalidInput(f"{role} {value.name!r} has no tensor type, and none can be inferred")
    if not isinstance(kind, ir.TensorType):
        raise InvalidInput(f"{role} {value.name!r} is of type {kind}; the protocol carries only tensors")
    try:
        return datatype_of(kind.dtype.numpy())
    except (ValueError, TypeError):
        raise InvalidInput(
            f"{role} {value.name!r} has the element type {kind.dtype.name}, which the protocol cannot carry"
        ) from None
