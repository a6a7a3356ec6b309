"""A small model, and traffic that checks every answer."""

import threading
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx.parser
import tritonclient.grpc as triton
from onnx import numpy_helper

from tests.programs import wait_until

ROOT = Path(__file__).parent.parent.parent
DEPLOY = ROOT / "deploy"
X = np.random.default_rng(0).standard_normal((2, 16), np.float32)


def weights(seed):
    return np.random.default_rng(seed).standard_normal((16, 16), np.float32)


def linear(seed):
    model = onnx.parser.parse_model(
        """<ir_version: 9, opset_import: ["": 17]>
        linear (float[n, 16] x) => (float[n, 16] y) { y = MatMul(x, w) }"""
    )
    model.graph.initializer.append(numpy_helper.from_array(weights(seed), "w"))
    return model


def infer_once(stock_client, name, x):
    """Unlike our own client, this one checks nothing first and never tries again."""
    tensor = triton.InferInput("x", x.shape, "FP32")
    tensor.set_data_from_numpy(x)
    return stock_client.infer(name, [tensor]).as_numpy("y")


def is_answer(y, seed, x=X):
    expected = x @ weights(seed)
    return np.linalg.norm(y - expected) < 0.02 * np.linalg.norm(expected)


class Traffic:
    """Counts calls by outcome: True, False for a wrong answer, or an error's text."""

    def __init__(self):
        self._seen = []

    def outcomes(self):
        return Counter(list(self._seen))

    def wait_for(self, calls):
        target = len(self._seen) + calls
        wait_until(lambda: len(self._seen) >= target)

    def call(self, check):
        try:
            self._seen.append(bool(check()))
        except Exception as error:
            self._seen.append(str(error))


@contextmanager
def traffic(*checks):
    """Calls each check over and over, in a thread of its own."""
    record, done = Traffic(), threading.Event()

    def repeat(check):
        while not done.wait(0.001):
            record.call(check)

    threads = [threading.Thread(target=repeat, args=(check,)) for check in checks]
    for thread in threads:
        thread.start()
    try:
        yield record
    finally:
        done.set()
        for thread in threads:
            thread.join()
