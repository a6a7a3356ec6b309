"""Holds a server's answers to onnxruntime's, for requests sent alone, after another's, and in company."""

import tempfile
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime

from narrowcast.engines.base import RunPlan
from narrowcast.engines.cpu import CpuDevice
from narrowcast.engines.empties import fatal_if_empty
from narrowcast.engines.staging import stage
from narrowcast_client import ClientError, InvalidArgument


def reference_for(model):
    """A function from feeds to onnxruntime's outputs in fp32, or to None where it has no answer."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    data = model.SerializeToString()
    if fatal_if_empty(parsed := ir.from_proto(model)):  # as it is, it would end this process
        with tempfile.TemporaryDirectory() as folder:
            data = stage(parsed, CpuDevice(1), RunPlan(engine="onnxruntime"), Path(folder)).path.read_bytes()
    session = onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"])
    names = [output.name for output in model.graph.output]

    def run(feeds):
        try:
            return dict(zip(names, session.run(names, feeds), strict=True))
        except Exception:
            return None

    return run


def answers_to(client, name, odd, ordinary):
    """Yields each odd request's place with an answer or error: three times each, and then all together."""

    def many(requests):
        return list(client.infer_many(name, requests, return_exceptions=True))

    for place, feeds in enumerate(odd):
        client.infer(name, ordinary(), replay=False)
        for _ in range(2):  # after another caller's, and then after itself
            try:
                yield place, client.infer(name, feeds, replay=False)
            except ClientError as error:
                yield place, error
    # Requests of one shape may share a batch, so each has a neighbour that holds other values.
    mixed = [one for feeds in odd for one in (feeds, {k: np.flip(v) for k, v in feeds.items()}, ordinary())]
    together = many(mixed)
    assert not [error for error in together[2::3] if isinstance(error, ClientError)]
    yield from enumerate(together[::3])


def fault(answer, expected, tolerance, slack=None):
    """What is wrong with the answer, or "". `slack` is a further distance that some outputs may be off."""
    if expected is None:
        return "" if isinstance(answer, InvalidArgument) else f"should be refused, but got {answer!r:.200}"
    if isinstance(answer, ClientError):
        return f"should be answered, but got {answer!r}"
    for name, array in expected.items():
        actual, finite = answer[name], np.isfinite(array)
        if (actual.shape, actual.dtype) != (array.shape, array.dtype):
            return f"{name} is {actual.dtype} {actual.shape}, not {array.dtype} {array.shape}"
        if not np.array_equal(actual[~finite], array[~finite], equal_nan=True):
            return f"{name} has lost a NaN or an infinity, in {answer.precision}"
        wanted = array[finite].astype(float)
        bound = 3 * tolerance * np.linalg.norm(wanted) * (array.dtype.kind == "f")
        error = np.linalg.norm(actual[finite] - wanted)
        if not error <= bound + (slack or {}).get(name, 0):
            return f"{name} is off by {error:.3g} in {np.linalg.norm(wanted):.3g}, in {answer.precision}"
    return ""
