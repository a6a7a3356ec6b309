"""Runs the converter on a model in memory, and judges its output with parts that it does not use."""

import warnings
from dataclasses import dataclass

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

import narrowcast
from narrowcast.precision.report import Report

FP32, FP16, BF16 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16


@dataclass
class Converted:
    model: onnx.ModelProto
    report: Report

    def types(self, op):
        """The element type of each such node's first output."""
        typed = onnx.shape_inference.infer_shapes(self.model)
        known = {
            value.name: value.type.tensor_type.elem_type
            for graph in graphs(typed.graph)
            for value in (*graph.value_info, *graph.output)
        }
        return [known[node.output[0]] for node in nodes(typed) if node.op_type == op]

    def reasons(self, op):
        return [node.reason for node in self.report.kept if node.op == op]


def save(folder, model, feeds=None):
    onnx.save(model, folder / "in.onnx")
    if feeds:
        np.savez(folder / "samples.npz", **feeds)
    return folder / "in.onnx", folder / "samples.npz" if feeds else None


def convert(folder, model, feeds=None, **options):
    """Every result must pass the full checker, with no redundant cast."""
    source, samples = save(folder, model, feeds)
    report = narrowcast.convert(source, folder / "out.onnx", samples=samples, **options)
    result = onnx.load(folder / "out.onnx")
    onnx.checker.check_model(result, full_check=True)
    theirs = {node.output[0] for node in nodes(model)} if len(model.functions) == 0 else set()
    assert not redundant_casts(result, theirs)
    return Converted(result, report)


def graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from graphs(attribute.g)


def nodes(model):
    return [node for graph in graphs(model.graph) for node in graph.node]


def redundant_casts(model, theirs=()):
    """Casts of a constant, twice of one value, or up and straight down again. `theirs` were uploaded."""
    casts = {
        node.output[0]: (node.input[0], node.attribute[0].i)
        for node in nodes(model)
        if node.op_type == "Cast"
    }
    inputs = {value.name for value in model.graph.input}
    constants = {tensor.name for graph in graphs(model.graph) for tensor in graph.initializer} - inputs
    found, seen = [], set()
    for name, (source, to) in casts.items():
        bounces = source in casts and casts[source][1] == FP32 and to in (FP16, BF16) and source not in theirs
        if name not in theirs and (source in constants or (source, to) in seen or bounces):
            found.append(name)
        seen.add((source, to))
    return found


def evaluate(model, feeds):
    """In numpy, where fp16 really rounds and overflows."""
    types = {value.name: value.type.tensor_type.elem_type for value in model.graph.input}
    typed = {
        name: array.astype(onnx.helper.tensor_dtype_to_np_dtype(types[name])) for name, array in feeds.items()
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ReferenceEvaluator(model).run(None, typed)


def worst_error(expected, actual):
    """Over the outputs, by column as well as overall. NaN where one is not finite."""
    errors = []
    for want, got in zip(expected, actual, strict=True):
        want, got = (np.atleast_2d(array).astype(np.float64) for array in (want, got))
        assert want.shape == got.shape
        errors.append(np.linalg.norm(got - want) / (np.linalg.norm(want) or 1))
        columns = [np.linalg.norm(a.reshape(-1, want.shape[-1]), axis=0) for a in (got - want, want)]
        errors.append(np.quantile(columns[0] / np.where(columns[1], columns[1], 1), 0.9) / 3)
    return np.max(errors)
