"""Writes the fused model."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from narrowcast.graph.walk import from_request
from narrowcast.precision.edits import array_of, is_constant
from narrowcast.precision.fusion.attention import Attention
from narrowcast.precision.fusion.gelu import gelu_op
from narrowcast.precision.fusion.layers import Layer, Residual, find_layers, nodes_between
from narrowcast.precision.fusion.masks import Mask, Masks
from narrowcast.precision.fusion.nodes import made_by, operands
from narrowcast.precision.fusion.norms import Norm, find_norms
from narrowcast.precision.fusion.sizes import ONE, Sizes
from narrowcast.precision.fusion.surroundings import (
    embedding_terms,
    fold_fixed_sizes,
    settle_shapes,
    without_class_token,
)
from narrowcast.precision.fusion.writer import Writer
from narrowcast.precision.inference import opset_of
from narrowcast.tensors import Array

_FIRST_OPSET = 11  # for Range, and for Pad's present form


@dataclass(frozen=True)
class Fused:
    model: ir.Model  # prepared, in fp32
    layers: int
    masks: frozenset[str]  # the inputs whose values reach a fused attention's mask
    leaders: frozenset[str]  # the nodes that keep a layer in one type, whatever list their op is on
    # For some of its values, those of the unfused model that their nodes compute. The first is as large.
    stands_for: dict[str, list[str]]


def fuse(model: ir.Model, keep: Callable[[ir.Node], bool] = lambda _: False) -> Fused | None:
    """A copy of a prepared model, which shares its weights. None if it has no layer to fuse.

    A layer with any node to `keep` stays as it is. The result has yet to be proved.
    """
    attends = any(node.op_type in ("Attention", "Softmax") for node in model.graph)
    if not attends or opset_of(model) < _FIRST_OPSET:
        return None
    model = model.clone()
    fold_fixed_sizes(model)
    nodes, sizes = list(model.graph), Sizes(model)
    found = find_layers(model.graph, find_norms(model.graph, sizes), sizes)
    writer = Writer(model, sizes)
    masks = Masks(writer)
    layers = [
        (layer, mask)
        for layer in found
        if not any(map(keep, layer.nodes)) and (mask := masks.of(layer.attention)) is not None
    ]
    if not layers:
        return None
    ends = {layer.second.total for layer in found}
    for layer, mask in layers:
        if layer.before is not None and layer.before.input not in ends:
            _opening(layer.before, writer, keep)
        context = _attention(layer.attention, mask, writer)
        if layer.token is not None:
            context = writer.like(layer.token, context, layer.token.inputs[1])
            writer.stands_for[str(context.name)] = [str(layer.token.outputs[0].name)]
        _residual(layer.first, context, layer.middle, writer)
        _activation(layer, writer)
        after = layer.after if layer.after and not any(map(keep, _parts(layer.after))) else None
        _residual(layer.second, layer.second.dense.input, after, writer)
    settle_shapes(nodes, writer)
    writer.finish()
    biases = {mask.bias for _, mask in layers}
    masking = (str(v.name) for v in model.graph.inputs if not biases.isdisjoint(from_request(model, [v])))
    return Fused(model, len(layers), frozenset(masking), frozenset(writer.leaders), writer.stands_for)


def _attention(attention: Attention, mask: Mask, writer: Writer) -> ir.Value:
    parts, (*_, channels) = attention.projections, writer.sizes.shape(attention.input) or ()
    width = sum(len(part.columns) for part in parts)

    def matrix() -> Array:
        return np.concatenate([dense.matrix().take(columns, axis=1) for dense, columns in parts], axis=1)

    def bias() -> Array:
        return np.concatenate([_vector(dense.bias, dense.width).take(columns) for dense, columns in parts])

    weights = writer.weight(
        tuple((dense.weight, dense.transposed, columns) for dense, columns in parts),
        (channels.number, width),
        matrix,
    )
    biases = writer.weight(tuple((dense.bias, columns) for dense, columns in parts), (width,), bias)
    tokens = attention.input
    if mask.mixing is not None:
        tokens = writer.add("MatMul", mask.mixing, tokens)
        writer.stands_for[str(tokens.name)] = [str(attention.input.name)]
    (context,) = writer.fused(
        "Attention",
        [tokens, weights, biases, None, None, mask.bias],
        str(attention.node.name),
        num_heads=attention.heads,
        scale=attention.scale,
    )
    inner = (attention.input, attention.output, attention.scores, *(part.dense.output for part in parts))
    writer.stands_for[str(context.name)] = [str(value.name) for value in inner if value is not None]
    if mask.empty is not None:
        context = writer.add("Where", mask.empty, writer.constant(0), context)
        writer.stands_for[str(context.name)] = [str(attention.input.name), str(attention.output.name)]
    return context


def _residual(residual: Residual, source: ir.Value, norm: Norm | None, writer: Writer) -> None:
    """A layer's scale goes into the weights."""
    dense, gain, skip, total = residual
    weight, bias = dense.weight, dense.bias
    if gain is not None or dense.transposed:
        weight = writer.weight(
            (weight, dense.transposed, gain),
            dense.matrix().shape,
            lambda: dense.matrix() * (1 if gain is None else _vector(gain, dense.width)),
        )
    if gain is not None and bias is not None:
        bias = writer.weight(
            (bias, gain),
            (dense.width,),
            lambda: _vector(dense.bias, dense.width) * _vector(gain, dense.width),
        )
    product = writer.add("MatMul", source, weight, name=str(dense.node.name))
    add = total.producer()
    assert add is not None
    writer.stands_for[str(product.name)] = [str(value.name) for value in operands(add) if value is not skip]
    if norm is not None:
        _skip_norm(norm, product, skip, bias, writer)
    else:
        biased = product if bias is None else writer.add("Add", product, bias)
        writer.replace(total, writer.add("Add", biased, skip, name=str(add.name)))


def _activation(layer: Layer, writer: Writer) -> None:
    dense, result = layer.widening, layer.activation[-1].outputs[0]
    if (op := gelu_op(dense.output, layer.activation)) is not None:
        zeros = writer.weight(dense.width, (dense.width,), lambda: _vector(None, dense.width))
        product = dense.node.outputs[0]
        inputs = [product, zeros if product is dense.output else dense.bias]
        writer.replace(result, writer.fused(op, inputs, str(layer.activation[-1].name))[0], dense.output)


def _opening(norm: Norm, writer: Writer, keep: Callable[[ir.Node], bool]) -> None:
    """The norm before a stack of layers takes in the last sum of the embeddings.

    The lookups stay standard Gathers, whose indices can be guarded: the fused kernel for them checks none.
    """
    add, sizes = made_by(norm.input, "Add"), writer.sizes
    if any(map(keep, _parts(norm))):
        return
    if made_by(norm.output, "LayerNormalization"):
        writer.lead(norm.output)
    if add is None or keep(add):
        return
    writer.lead(norm.input)
    shape, (terms, bias) = sizes.shape(norm.input) or (), embedding_terms(add, writer, keep)
    for term, skip in (terms, terms[::-1]):
        rows, tokens, channels = (ONE, ONE, ONE, *(sizes.shape(skip) or ()))[-3:]
        fits = rows in (ONE, shape[0]) and channels == shape[2] and sizes.agree(tokens, shape[1])
        if sizes.shape(term) != shape or not fits or len(sizes.shape(skip) or ()) < 2:
            continue
        if parts := without_class_token(term, writer):
            term, skip = parts[0], _sum(parts[1], skip, writer)
        _skip_norm(norm, term, skip, bias, writer)
        return


def _sum(first: ir.Value, second: ir.Value, writer: Writer) -> ir.Value:
    a, b = first.const_value, second.const_value
    if a is None or b is None or not is_constant(second) or b.size > a.size:
        return writer.add("Add", first, second)
    return writer.weight((first, second), a.shape.numpy(), lambda: array_of(a) + array_of(b))


def _skip_norm(norm: Norm, term: ir.Value, skip: ir.Value, bias: ir.Value | None, writer: Writer) -> None:
    last = norm.output.producer()
    assert last is not None
    inputs = [term, skip, norm.gain, norm.shift, bias]
    outputs = writer.fused("SkipLayerNormalization", inputs, str(last.name), 4, epsilon=norm.epsilon)
    writer.replace(norm.output, outputs[0], norm.input)
    writer.replace(norm.input, outputs[3])


def _parts(norm: Norm) -> set[ir.Node]:
    return nodes_between(norm.input, norm.output)


def _vector(value: ir.Value | None, width: int) -> Array:
    tensor = None if value is None else value.const_value
    return np.zeros(width, np.float32) if tensor is None else array_of(tensor)
