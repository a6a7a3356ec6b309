"""The onnx package's node tests, run directly on onnxruntime and then through a server."""

import ctypes
import importlib
import pkgutil
import warnings

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
from onnx.backend.test.case import node as generators

from narrowcast_client import codec
from tests.wire import output, request

OPERATORS = sorted(
    module.name for module in pkgutil.walk_packages(generators.__path__, f"{generators.__name__}.")
)


def generate(operators):
    """Importing an operator's module makes its cases, from numpy's global generator."""
    with warnings.catch_warnings(action="ignore"):
        for operator in operators:
            np.random.seed(0)
            importlib.import_module(operator)
    return list(generators._NodeTestCases)


def obstacle(case):
    """Why the case says nothing about the server, if it does not."""
    graph = case.model.graph
    if not all(value.type.HasField("tensor_type") for value in (*graph.input, *graph.output)):
        return "not all tensors"
    try:
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        session = onnxruntime.InferenceSession(
            case.model.SerializeToString(), options, ["CPUExecutionProvider"]
        )
        for feeds, expected in data_sets(case):
            compare(case, _run(session, feeds, expected), expected)
    except Exception:
        return "onnxruntime does not pass it"
    return None


def check(case, server, wire):
    name = case.name[:100]
    server.upload(name, case.model)
    for feeds, expected in data_sets(case):
        reply = wire.infer(request(name, feeds))
        assert [tensor.name for tensor in reply.outputs] == [value.name for value in case.model.graph.output]
        compare(case, [output(reply, position) for position in range(len(reply.outputs))], expected)
    server.client.delete(name)


def _run(session, feeds, expected):
    """onnxruntime takes and gives bfloat16 only in its own values."""
    if not any(array.dtype == ml_dtypes.bfloat16 for array in (*feeds.values(), *expected)):
        return session.run(None, feeds)
    for array in (*feeds.values(), *expected):
        codec.datatype_of(array.dtype)  # raises for the types that numpy cannot lay out for it
    wrap = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type
    copies = {name: array.copy() for name, array in feeds.items()}
    values = {
        name: wrap(array, onnx.helper.np_dtype_to_tensor_dtype(array.dtype)) for name, array in copies.items()
    }
    return [
        np.frombuffer(
            ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()),
            onnx.helper.tensor_dtype_to_np_dtype(value.element_type()),
        ).reshape(value.shape())
        for value in session.run_with_ort_values(None, values)
    ]


def data_sets(case):
    def array(value):
        return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)

    for inputs, outputs in case.data_sets:
        names = [value.name for value in case.model.graph.input]
        yield dict(zip(names, map(array, inputs), strict=True)), [array(value) for value in outputs]


def compare(case, actual, expected):
    for found, wanted in zip(actual, expected, strict=True):
        assert found.shape == wanted.shape
        if wanted.dtype.kind in "OSU":
            assert codec.encode(found) == codec.encode(wanted)
            continue
        assert found.dtype == wanted.dtype
        if wanted.dtype.kind in "biu":
            np.testing.assert_array_equal(found, wanted)
        else:
            np.testing.assert_allclose(found, wanted, case.rtol, case.atol)
